"""Every notebook runs offline as a learner uses it, and what is saved with it is fit to publish."""

import ctypes
import json
import os
import re
import subprocess
import symtable
from collections import Counter

import numpy as np
import pytest

from refllm.backends.cuda.compiler import run_nvrtc
from tests.notebook_answers import CHANGES, WRONG_ANSWERS
from tests.outside import ROOT
from tests.real_models import smollm2, smolvlm

FOLDER = ROOT / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
KERNELS = FOLDER / "05_kernels.ipynb"
VISION = FOLDER / "13_vision.ipynb"
# .ci/run goes through these only once, and leaves running their cells again to .ci/full.
COSTLY = [path for path in NOTEBOOKS if int(path.name[:2]) in (3, 4, 5, 7, 8, 10, 13, 14)]
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)

MUST_BE_REJECTED = """
try:
    check({name})
except AssertionError:
    pass
else:
    raise RuntimeError("the check accepted a wrong answer")
"""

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


def cells_of(path, kind="code"):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return [cell | {"source": "".join(cell["source"])} for cell in cells if cell["cell_type"] == kind]


def answer_name(path):
    """What the exercise asks the learner to define. The check's parameter has that name."""
    return re.search(r"def check\((\w+)\)", cells_of(path)[-2]["source"])[1]


def shown(outputs):
    """The text and the pictures, however the text was split into messages."""
    text = "".join(output.get("text", "") for output in outputs)
    return text, [output["data"] for output in outputs if "data" in output]


@pytest.fixture
def run(tmp_path):
    """Runs code in one kernel, and returns what it showed. An error or a warning fails the test."""
    import nbformat
    from nbclient import NotebookClient

    smollm2()  # the kernel is offline, so download here
    env = {**os.environ, "PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1", "PATH": ""}  # and no compiler
    env |= {"IPYTHONDIR": str(tmp_path), "OPENBLAS_NUM_THREADS": "1"}
    env.pop("LLAMA_CPP_LIB_PATH", None)
    client = NotebookClient(nbformat.v4.new_notebook(), timeout=900)

    def run(source):
        client.nb.cells = [nbformat.v4.new_code_cell(source)]
        text, data = shown(client.execute_cell(client.nb.cells[0], 0).outputs)
        assert "Warning" not in text
        return text, data

    with client.setup_kernel(cwd=FOLDER, env=env):
        yield run


def learn(run, path, rerun):
    """Go through a notebook, with wrong answers. `rerun` also repeats, goes back and changes a value."""
    if path == VISION:
        smolvlm()
    cells = cells_of(path)
    number = int(path.name[:2])
    name = answer_name(path)
    results = []

    def run_again(index):
        result = run(cells[index]["source"])
        if "timed" not in cells[index]["metadata"].get("tags", []):
            assert result == results[index], f"this cell showed something else:\n{cells[index]['source']}"

    for index, cell in enumerate(cells):
        if cell is cells[-1]:  # the folded solution must not replace the learner's answer
            run(f"{name} = {WRONG_ANSWERS[number][0]}")
        results.append(run(cell["source"]))
        if rerun:
            run_again(index)
    assert any("image/png" in item for _, data in results for item in data)
    assert "Correct" in results[-1][0]

    run(MUST_BE_REJECTED.format(name=name))
    for answer in WRONG_ANSWERS[number][1:]:
        run(f"{name} = {answer}" + MUST_BE_REJECTED.format(name=name))
    run("import tqdm.auto")  # as the first download does; it warns where there is no ipywidgets
    if not rerun:
        return

    for index in [*reversed(range(len(cells))), -1]:  # the last needs what the first has just made anew
        run_again(index)
    if number in CHANGES:
        old, new = CHANGES[number]
        first = next(index for index, cell in enumerate(cells) if old in cell["source"])
        run(cells[first]["source"].replace(old, new))
        for cell in cells[first + 1 :]:
            run(cell["source"])


@pytest.mark.real
@pytest.mark.parametrize("path", [path for path in NOTEBOOKS if path != KERNELS], ids=lambda path: path.stem)
def test_runs(run, path):
    learn(run, path, rerun=path not in COSTLY)


@pytest.mark.peer
@pytest.mark.parametrize("path", COSTLY, ids=lambda path: path.stem)
def test_costly_cells_can_be_run_again(run, path):
    learn(run, path, rerun=True)


@pytest.mark.real
def test_the_kernels_run_and_their_cuda_twin_compiles_and_agrees(run, tmp_path):
    from cupy.cuda import nvrtc

    saved, library = tmp_path / "saved.npz", tmp_path / "kernel.so"
    learn(run, KERNELS, rerun=False)
    run(f"np.savez({str(saved)!r}, CUDA, words, scales, x_words, rounded_truth)")
    with np.load(saved) as arrays:
        source, words, scales, x, expected = arrays.values()
    assert run_nvrtc(nvrtc, str(source), "sm_75")[0].startswith(b"\x7fELF")

    command = ["g++", "-std=c++20", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
    subprocess.run(command, input=ONE_THREAD_AT_A_TIME.replace("KERNEL", str(source)), text=True, check=True)
    y = np.zeros_like(expected)
    pointers = (array.ctypes for array in (words, scales, x, y))
    ctypes.CDLL(library).run(*pointers, len(y), len(x), words.shape[-1])
    np.testing.assert_allclose(y, expected, atol=1e-4)


def test_the_index_lists_every_notebook():
    listed = re.findall(r"\((\w+\.ipynb)\)", (FOLDER / "README.md").read_text(encoding="utf-8"))
    assert listed == [path.name for path in NOTEBOOKS] and len(listed) == 14


@pytest.mark.parametrize("path", [*NOTEBOOKS, FOLDER / "README.md"], ids=lambda path: path.stem)
def test_links_open_in_jupyterlab(path):
    """It serves the folder that the command names, or else the current one, and no hidden file."""
    index = (FOLDER / "README.md").read_text(encoding="utf-8")
    served = (ROOT / re.search(r"&& jupyter lab *(.*)", index)[1]).resolve()
    text = index if path.suffix == ".md" else "\n".join(cell["source"] for cell in cells_of(path, "markdown"))
    links = re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", text)
    assert links
    for link, anchor in links:
        target = (FOLDER / link).resolve()
        assert target.is_file() and target.is_relative_to(served), link
        assert not any(part.startswith(".") for part in target.relative_to(served).parts), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], f"{link}#{anchor}"


def names_in(source):
    """The names that a cell binds, and those that it reads but another cell could have bound last."""
    top = symtable.symtable(source, "cell", "exec")
    bound = {
        symbol.get_name() for symbol in top.get_symbols() if symbol.is_assigned() or symbol.is_imported()
    }
    read = set()
    scopes = [top]
    for scope in scopes:
        scopes += scope.get_children()
        used = {
            symbol.get_name()
            for symbol in scope.get_symbols()
            if symbol.is_global() and symbol.is_referenced()
        }
        runs_at_once = scope is top or scope.get_name() in ("listcomp", "dictcomp", "setcomp", "genexpr")
        read |= used - bound if runs_at_once else used
    return bound, read


@each_notebook
def test_a_name_that_cells_share_has_one_meaning(path):
    """Or a cell that is run again could find a later cell's value."""
    bound, read = zip(*(names_in(cell["source"]) for cell in cells_of(path)), strict=True)
    n_cells_binding = Counter(name for names in bound for name in names)
    assert not [name for name in set().union(*read) if n_cells_binding[name] > 1]


@each_notebook
def test_the_answer_is_left_to_the_learner(path):
    name = answer_name(path)
    assert f"`{name}" in cells_of(path, "markdown")[-2]["source"]
    assert not any(name in names_in(cell["source"])[0] for cell in cells_of(path))


@each_notebook
def test_is_saved_after_one_clean_run(path):
    text = path.read_text(encoding="utf-8")
    code = cells_of(path)
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    assert "error" not in {output["output_type"] for cell in code for output in cell["outputs"]}
    assert "check(" in code[-1]["source"] and code[-1]["metadata"]["tags"] == ["solution"]
    assert len(text) < 200_000
    assert not re.search(r"[\s\"'>(]/(home|root|Users|opt|tmp)/", text)
