"""Every shader must translate for Metal and Direct3D. This runs naga, but not their compilers."""

import json
import re
import subprocess

import pytest

from refllm.backends import CacheSpec
from refllm.backends.webgpu.ops.attention import cache_kernel
from refllm.backends.webgpu.ops.products import TILE, TOKENS_AT_ONCE, expert_kernel, product_kernel
from refllm.backends.webgpu.ops.rows import row_kernel
from refllm.backends.webgpu.shader import FOLDER, kernel
from refllm.backends.webgpu.weights import layout_for
from refllm.quant import FORMATS

TRANSLATE = """
import { readFileSync } from "node:fs";
import { parseWgsl, validate, writeHlsl, writeMsl } from "naga-wasm";

console.log(JSON.stringify(JSON.parse(readFileSync(0)).map((source) => {
  const module = parseWgsl(source), info = validate(module);
  return [writeMsl(module, info, { langVersion: [2, 4] }), writeHlsl(module, info, { shaderModel: "5_1" })];
})));
"""


def entry_points(pattern):
    text = "".join(path.read_text("utf-8") for path in FOLDER.glob(f"kernels/{pattern}.wgsl"))
    return re.findall(r"@compute .*\nfn (\w+)", text)


def all_kernels():
    yield from map(row_kernel, entry_points("rows"))
    yield from map(expert_kernel, entry_points("experts"))
    for layout in map(layout_for, FORMATS.values()):
        yield from (product_kernel(layout, layout, tokens) for tokens in (1, TOKENS_AT_ONCE, TILE))
    yield product_kernel(layout_for(FORMATS["Q4_K"]), layout_for(FORMATS["IQ3_S"]), 1)
    specs = [CacheSpec(2, 128, kind, kind) for kind in ("f32", "f16", "q8_0", "q4_0")]
    yield cache_kernel("attend", specs[1], QUADS=4, HEADS=4, SINK_VECTORS=1)
    for spec in (*specs, CacheSpec(1, 576, value_dim=512, latent=True)):
        yield cache_kernel("store", spec)
        yield cache_kernel("attend", spec, QUADS=1, HEADS=4, SINK_VECTORS=2)
    yield from (
        kernel("scan", "kernels/scan", DELTA=delta, KEY_DIM=128, COLUMNS=16) for delta in (True, False)
    )
    yield from (
        kernel(name, f"kernels/{name}", TAPS=4, LOADS=16) for name in ("merge", "gates", "convolve", "sweep")
    )


def test_the_list_has_every_kernel():
    assert {one.name for one in all_kernels()} == set(entry_points("*"))


@pytest.mark.peer
def test_every_shader_translates_to_msl_and_hlsl(tmp_path):
    """wgpu's Linux wheel lacks those writers, so they come from npm."""
    subprocess.run(
        ["npm", "install", "--ignore-scripts", "--prefix", tmp_path, "naga-wasm@30.1.0"], check=True
    )
    kernels = list(all_kernels())
    sources = json.dumps([one.source for one in kernels])
    command = ["node", "--input-type=module", "--eval", TRANSLATE]
    result = subprocess.run(command, input=sources, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    for one, (msl, hlsl) in zip(kernels, json.loads(result.stdout), strict=True):
        assert f"kernel void {one.name}" in msl
        assert re.search(rf"\[numthreads.*\]\nvoid {one.name}", hlsl)
