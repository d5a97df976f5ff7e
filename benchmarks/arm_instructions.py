"""Instructions in the products' hot loops on Arm, counted on any machine.

    python benchmarks/arm_instructions.py PEER_FOLDER

Ours are traced as for that tier and compiled by LLVM. llama.cpp's, from the folder that `.ci/peer` filled,
need aarch64-linux-gnu-g++. A figure is the instructions for 256 multiply-adds: sdot does 16, and smmla 32.
"""

import ctypes
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
from llvmlite import binding, ir

TRIPLE = "aarch64-unknown-linux-gnu"
FORMATS = ("Q4_0", "Q8_0", "Q1_0")
# For each tier: a processor, GCC's name for its features, and the panels that llama.cpp then uses.
TIERS = {
    "neon-sdot": ("neoverse-n1", "+dotprod", "4x4"),
    "neon-i8mm": ("neoverse-v1", "+dotprod+i8mm", "4x8"),
}


def loops(assembly: str) -> Iterator[list[str]]:
    """The instructions from each label to a branch back to it."""
    assembly = re.sub(r"^\s*(\d+:)", r"\1\n", assembly, flags=re.MULTILINE)  # labels in inline assembly
    lines = [line.split("//")[0].strip() for line in assembly.splitlines()]
    labels: dict[str, int] = {}
    for number, line in enumerate(lines):
        branch = re.fullmatch(r"(?:b\.?\w\w|cbn?z|tbn?z)\s.*?([.\w]+?)b?", line)
        if line.endswith(":"):
            labels[line[:-1]] = number
        elif branch and branch[1] in labels:
            body = lines[labels[branch[1]] : number + 1]
            yield [one for one in body if one[:1].isalpha() and not one.endswith(":")]


def cost(assembly: str) -> float:
    """Of the loop that is densest in products. llama.cpp spells some as `.inst`, named in a comment."""
    named = re.sub(r"\.inst\s+\w+\s*//\s*", "", assembly)
    counts = [
        (len(loop), sum(16 * one.startswith("sdot") + 32 * one.startswith("smmla") for one in loop))
        for loop in loops(named)
    ]
    return min(256 * length / products for length, products in counts if products)


def our_loop(tier: str, name: str, prompt: bool) -> str:
    from numba.core import cgutils

    from refllm.backends.cpu.formats import layout_for
    from refllm.backends.cpu.kernels.matmul import add_block
    from refllm.backends.cpu.simd import Array, Vec, store, zeros
    from refllm.backends.cpu.simd.vector import BUILDER
    from refllm.quant import get_format

    layout = layout_for(get_format(name), 4096)
    height = layout.tile if prompt else 1
    word = ir.IntType(64)
    module = ir.Module()
    pointers = [ir.IntType(8).as_pointer()] * 3
    function = ir.Function(
        module, ir.FunctionType(ir.VoidType(), [*pointers, *[word] * (1 + height)]), "loop"
    )
    builder = ir.IRBuilder(function.append_basic_block())
    BUILDER.set(builder)
    panel, x, out, n_blocks, *offsets = function.args
    cells = [cgutils.alloca_once_value(builder, row) for row in zeros(height).rows]
    with cgutils.for_range(builder, n_blocks) as loop:
        index = Vec([loop.index], np.int64)
        sums = Vec([builder.load(cell) for cell in cells], np.float32)
        operands = (
            Array(panel, (1, 0), np.dtype(np.uint8)),  # one stream
            Vec([word(0)], np.int64),
            index,
            Array(x, (), np.dtype(np.int32)),
            Vec(offsets, np.int64),
        )
        sums = add_block(
            sums,
            layout.expanded if prompt else layout,
            *operands,
            False if prompt else index * layout.block_bytes,
        )
        for row, cell in zip(sums.rows, cells, strict=True):
            builder.store(row, cell)
    store(Array(out, (), np.dtype(np.float32)), 0, Vec([builder.load(cell) for cell in cells], np.float32))
    builder.ret_void()

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(TRIPLE).create_target_machine(TIERS[tier][0], opt=3)
    compiled = binding.parse_assembly(str(module))
    compiled.triple = TRIPLE
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(compiled, passes)
    return machine.emit_assembly(compiled)


def their_functions(source: Path, tier: str) -> dict[str, str]:
    folder = source / "ggml" / "src"
    includes = [f"-I{path}" for path in (folder, folder / "ggml-cpu", source / "ggml" / "include")]
    flags = "-O3", "-DNDEBUG", f"-march=armv8.4-a{TIERS[tier][1]}", "-S", "-o", "-"
    command = [
        "aarch64-linux-gnu-g++",
        *flags,
        *includes,
        folder / "ggml-cpu" / "arch" / "arm" / "repack.cpp",
    ]
    assembly = subprocess.check_output(command, text=True)
    return dict(re.findall(r"^(ggml_gem\w+):\n(.*?)\.size", assembly, re.MULTILINE | re.DOTALL))


def report(source: Path, tier: str) -> None:
    """A process has one tier, which it takes from a processor that claims every feature."""
    from refllm import jit

    jit.processor()  # Numba must see the true one

    library = mock.Mock(getauxval=lambda _: -1)
    with (
        mock.patch.object(binding, "get_process_triple", lambda: TRIPLE),
        mock.patch.object(ctypes, "CDLL", lambda _: library),
    ):
        import refllm.backends.cpu.simd.tier  # noqa: F401
    theirs = their_functions(source, tier)
    for name in FORMATS:
        cells = []
        for prompt, kind in ((False, "gemv"), (True, "gemm")):
            function = theirs[f"ggml_{kind}_{name.lower()}_{TIERS[tier][2]}_q8_0"]
            cells += [cost(our_loop(tier, name, prompt)), cost(function)]
        print(f"| `{tier}` | {name} | {' | '.join(f'{cell:.0f}' for cell in cells)} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        report(Path(sys.argv[1]) / "source", sys.argv[2])
    else:
        print(
            "| Tier | Format | Decode | llama.cpp | Prompt | llama.cpp |\n|---|---|---:|---:|---:|---:|",
            flush=True,
        )
        for tier in TIERS:
            subprocess.run(
                [sys.executable, *sys.argv, tier], env=os.environ | {"REFLLM_CPU_TIER": tier}, check=True
            )
