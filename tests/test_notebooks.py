"""Every notebook runs from top to bottom, offline, and what is saved with it is fit to publish."""

import ctypes
import json
import os
import re
import subprocess

import numpy as np
import pytest

from refllm.backends.cuda.compiler import run_nvrtc
from tests.outside import ROOT
from tests.real_models import smollm2

FOLDER = ROOT / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
KERNELS = FOLDER / "05_kernels.ipynb"

# Enough of CUDA for a kernel whose threads share nothing, so that they can run one after another.
ONE_THREAD_AT_A_TIME = r"""
#include <bit>
#define __global__
#define __int_as_float std::bit_cast<float>
#define asm(...) d = std::bit_cast<_Float16>(scales[block * lanes + lane])
struct { int x; } blockIdx, threadIdx, blockDim{128};
int __dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
    return sum;
}
KERNEL
extern "C" void run(unsigned* words, unsigned short* scales, int* x, float* y, int n, int size, int lanes) {
    for (int row = 0; row < n; row++) {
        blockIdx.x = row / 128, threadIdx.x = row % 128;
        product(words, scales, x, y, size, lanes);
    }
}
"""


@pytest.fixture
def execute(tmp_path):
    import nbformat
    from nbclient import NotebookClient

    smollm2()  # the one download
    env = {**os.environ, "PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1", "PATH": ""}  # and no compiler
    env |= {"IPYTHONDIR": str(tmp_path), "OPENBLAS_NUM_THREADS": "1"}
    env.pop("LLAMA_CPP_LIB_PATH", None)

    def execute(path, afterwards=""):
        notebook = nbformat.read(path, 4)
        notebook.cells.append(nbformat.v4.new_code_cell(afterwards))
        NotebookClient(notebook, timeout=900).execute(cwd=FOLDER, env=env)
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        assert not [output.text for output in outputs if "Warning" in output.get("text", "")]
        assert any("image/png" in output.get("data", {}) for output in outputs)

    return execute


@pytest.mark.real
@pytest.mark.parametrize("path", [path for path in NOTEBOOKS if path != KERNELS], ids=lambda path: path.stem)
def test_runs(execute, path):
    execute(path)


@pytest.mark.real
def test_the_kernels_run_and_their_cuda_twin_compiles_and_agrees(execute, tmp_path):
    from cupy.cuda import nvrtc

    saved, library = tmp_path / "saved.npz", tmp_path / "kernel.so"
    execute(KERNELS, f"np.savez({str(saved)!r}, CUDA, words, scales, x_words, rounded_truth)")
    with np.load(saved) as arrays:
        source, words, scales, x, expected = arrays.values()
    assert run_nvrtc(nvrtc, str(source), "sm_75")[0].startswith(b"\x7fELF")

    command = ["g++", "-std=c++20", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
    subprocess.run(command, input=ONE_THREAD_AT_A_TIME.replace("KERNEL", str(source)), text=True, check=True)
    y = np.zeros_like(expected)
    pointers = (array.ctypes for array in (words, scales, x, y))
    ctypes.CDLL(library).run(*pointers, len(y), len(x), words.shape[-1])
    np.testing.assert_allclose(y, expected, atol=1e-4)


def test_the_index_lists_all_ten():
    listed = re.findall(r"\((\w+\.ipynb)\)", (FOLDER / "README.md").read_text(encoding="utf-8"))
    assert listed == [path.name for path in NOTEBOOKS] and len(listed) == 10


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_is_saved_after_one_clean_run(path):
    text = path.read_text(encoding="utf-8")
    code = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    assert "error" not in {output["output_type"] for cell in code for output in cell["outputs"]}
    assert "check(" in "".join(code[-1]["source"]) and code[-1]["metadata"]["tags"] == ["solution"]
    assert len(text) < 200_000
    assert not re.search(r"[\s\"'>(]/(home|root|Users|opt|tmp)/", text)
