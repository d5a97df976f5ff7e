"""The manual's links lead somewhere, and some test runs each of its Python examples."""

import re
import sys

import numpy as np
import pytest

from refllm import Llama
from refllm.cli.main import COMMANDS
from tests.outside import ROOT
from tests.tiny_models import tiny_model

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# tests/release runs each example that a release's manual has too, letter for letter. These run the rest.
RUN_BY = {
    "README-1": "test_readme.py::test_commands_and_snippets_run_from_another_folder",
    "embeddings-1": "test_manual.py::test_the_embedder_and_the_reranker_find_the_llamas",
    "formats-2": "quant/test_formats.py::test_a_model_runs_in_an_outside_format",
    "models-1": "diff/test_docs.py::test_the_example_architecture_agrees",
    "python-2": "test_manual.py::test_langchain_runs_on_refllm",
    "tracing-1": "diff/test_tracer.py::test_the_pages_examples_run",
    "tracing-2": "test_manual.py::test_a_numpy_model_is_traced",
}


def read(path):
    return path.read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"```.*?```", "", read(page), flags=re.S)


def links(page):
    """The file and the anchor of each link that stays in the repository."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


EXAMPLES = {
    f"{page.stem}-{number}": block
    for page in PAGES
    for number, block in enumerate(re.findall(r"```python\n(.*?)```", read(page), re.S), 1)
}


def run(example):
    names = {}
    exec(compile(EXAMPLES[example], example, "exec"), names)
    return names


def test_links_lead_somewhere():
    broken = [
        f"{page.name}: {target}#{anchor}"
        for page in [*PAGES, *ROOT.glob("notebooks/*.md"), *ROOT.glob("notebooks/*.ipynb")]
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_readme_links_every_page():
    linked = {target.name for target, _ in links(PAGES[0])}
    assert [page.name for page in PAGES[1:] if page.name not in linked] == []


def test_the_table_of_commands_is_whole():
    table = read(ROOT / "docs/cli.md").split("\n## ")[0]
    assert [command for command in COMMANDS if f"`{command}`" not in table] == []


def test_some_test_runs_each_example():
    released = {read(path) for path in ROOT.glob("tests/release/*/examples/*.txt")}
    assert [name for name, code in EXAMPLES.items() if code not in released and name not in RUN_BY] == []
    for example, test in RUN_BY.items():
        path, function = test.split("::")
        assert example in EXAMPLES and f"def {function}(" in read(ROOT / "tests" / path)


def test_a_numpy_model_is_traced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model(tmp_path / "model.gguf", "Q8_0")
    run("tracing-2")  # it asserts that the trace agrees


@pytest.mark.real
def test_the_embedder_and_the_reranker_find_the_llamas():
    names = run("embeddings-1")
    assert np.shape(names["vectors"]) == (2, 384)
    np.testing.assert_allclose(np.linalg.norm(names["vectors"], axis=1), 1, rtol=1e-5)
    assert names["scores"][1] > names["scores"][0]


@pytest.mark.peer
def test_langchain_runs_on_refllm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model(tmp_path / "model.gguf", "Q8_0")
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")

    def forget_llama_cpp():
        names = [name for name in sys.modules if name.split(".")[0] == "llama_cpp"]
        return {name: sys.modules.pop(name) for name in names}

    real = forget_llama_cpp()
    try:
        run("python-2")
        assert sys.modules["llama_cpp"].Llama is Llama
    finally:
        forget_llama_cpp()
        sys.modules.update(real)
