"""The README's commands and snippets run as they stand, and its reading list is as short as it says."""

import ast
import re
import shlex

import pytest

from tests.outside import ROOT, run_python, run_refllm

README = (ROOT / "README.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.S)


@pytest.mark.real
def test_commands_and_snippets_run_from_another_folder(tmp_path):
    commands = [part for block in blocks("sh") for part in re.split(r"\n| && ", block)]
    printed = []
    for command in (command for command in commands if command.startswith("refllm ")):
        result = run_refllm(*shlex.split(command)[1:], cwd=tmp_path, input="")
        assert result.returncode == 0, result.stderr
        printed.append(result.stdout)
    assert printed[0].strip() == blocks("text")[0].strip()
    assert printed[1].startswith("The capital of France is Paris")
    for snippet in blocks("python"):
        result = run_python("-c", snippet, cwd=tmp_path)
        assert "Paris" in result.stdout, result.stderr


def test_ci_runs_the_readmes_test_command():
    (command,) = (block.strip() for block in blocks("sh") if "pytest" in block)
    assert command in (ROOT / ".ci" / "run").read_text().replace(" --quiet", "")


def lines_to_read(path, parts):
    """The numbers of a file's lines that an entry asks for: all, all up to a definition, or those named."""
    source = (ROOT / path).read_text(encoding="utf-8")
    names = re.findall(r"`([\w.]+)`", parts)
    lines = set() if names else set(range(1, len(source.splitlines()) + 1))
    for name in names:
        node = ast.parse(source)
        for step in name.split("."):
            (node,) = (child for child in node.body if getattr(child, "name", None) == step)
        first = 1 if "up to" in parts else min(start.lineno for start in [node, *node.decorator_list])
        lines.update(range(first, node.end_lineno + 1))
    return lines


def test_the_reading_list_is_under_2000_lines():
    section = README.split("## Read it")[1].split("\n## ")[0]
    entries = re.findall(r"\]\(([\w/]+\.py)\)([^;|]*)", section)
    assert ("refllm/models/llama.py", "") in entries
    assert sum(len(lines_to_read(path, parts)) for path, parts in entries) < 2000
