"""A format of one's own that says how its blocks split into codes and scales."""

from dataclasses import replace

import numpy as np
import pytest

from refllm.backends import open_backend
from refllm.errors import InvalidInputError
from refllm.quant import Codes, Format, PackedTensor, dequantize
from tests.outside import ROOT, run_refllm
from tests.tiny_models import tiny_model

NF4 = [-127, -88, -67, -50, -36, -23, -12, 0, 10, 20, 31, 43, 56, 71, 92, 127]
slow = pytest.mark.slow


def described(levels, block_size, n_groups, has_offset):
    block = np.dtype([("codes", "u1", block_size), ("numbers", "<f2", (2, n_groups))])

    def split(blocks):
        return blocks["codes"], *blocks["numbers"].swapaxes(0, 1)[: 1 + has_offset]

    def decode(blocks):
        scales, offsets = (
            blocks["numbers"].astype(np.float32).swapaxes(0, 1).repeat(block_size // n_groups, 2)
        )
        return scales * np.float32(levels)[blocks["codes"]] + offsets * has_offset

    return Format("MINE", 1001, block_size, block, decode, codes=Codes(levels, split=split))


def random_matrix(format, rng):
    blocks = np.zeros(37 * 384 // format.block_size, format.block)
    blocks["codes"] = rng.integers(len(format.codes.levels), size=blocks["codes"].shape)
    blocks["numbers"] = rng.normal(0, 0.1, blocks["numbers"].shape)
    return PackedTensor(format, (37, 384), blocks.view(np.uint8))


@pytest.mark.parametrize(
    ("levels", "block_size", "n_groups", "has_offset", "bits_in_memory"),
    [
        (NF4, 64, 1, False, 4.5),
        pytest.param(NF4, 16, 1, True, 8, marks=slow),
        pytest.param([-1, 1], 128, 1, False, 1.25, marks=slow),
        pytest.param([1, 2, 3], 96, 3, True, 4, marks=slow),
        pytest.param(range(-4, 4), 64, 4, False, 6, marks=slow),
        pytest.param(range(-31, 32), 32, 1, True, 10, marks=slow),
    ],
)
def test_it_runs_packed_and_equals_decode_then_multiply(
    levels, block_size, n_groups, has_offset, bits_in_memory, caplog
):
    rng = np.random.default_rng(0)
    packed = random_matrix(described(levels, block_size, n_groups, has_offset), rng)
    x = rng.integers(-127, 128, (40, 384)).astype(np.float32)
    x[:, ::32] = 127  # so that rounding to int8 loses nothing
    expected = x.astype(float) @ dequantize(packed).T
    with open_backend("cpu", 1) as cpu:
        matrix = cpu.load_matrix(packed)
        for n_tokens in (1, 40):
            found = cpu.to_numpy(cpu.matmul(cpu.from_numpy(x[:n_tokens]), matrix))
            assert found == pytest.approx(expected[:n_tokens], abs=1e-5 * np.abs(expected).max())
    assert matrix.source.format.bits_per_weight == bits_in_memory
    assert "F32" not in caplog.text


def test_a_split_that_contradicts_decode_is_refused():
    format = described(NF4, 64, 1, False)
    wrong = replace(format, codes=Codes(NF4[::-1], split=format.codes.split))
    with open_backend("cpu", 1) as cpu, pytest.raises(InvalidInputError, match="give different weights"):
        matrix = cpu.load_matrix(random_matrix(wrong, np.random.default_rng(0)))
        cpu.matmul(cpu.from_numpy(np.ones((1, 384), np.float32)), matrix)
    with pytest.raises(InvalidInputError, match="-128 to 127"):
        Codes([0, 0.5])


def test_commands_find_a_format_that_a_package_lists(tmp_path):
    example = (ROOT / "docs/formats.md").read_text("utf-8").split("```python")[-1].split("```")[0]
    (tmp_path / "my_package.py").write_text(example[: example.index("register_format(Q8_64)")], "utf-8")
    info = tmp_path / "my_package-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: my-package\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[refllm.formats]\nQ8_64 = my_package:Q8_64\n")
    source, output = tiny_model(tmp_path / "m.gguf"), tmp_path / "out.gguf"
    made = run_refllm("quantize", "--pure", source, output, "q8_64", cwd=tmp_path)
    assert made.returncode == 0, made.stderr
    assert "Q8_64" in made.stdout
    assert "Q8_64" in run_refllm("inspect", output, cwd=tmp_path).stdout
