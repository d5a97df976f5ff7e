"""The README's commands and snippets run as they stand, and the manual's links lead somewhere."""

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


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    notebooks = [*ROOT.glob("notebooks/*.md"), *ROOT.glob("notebooks/*.ipynb")]
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *notebooks]:
        prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)
        for link, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
            target = page.parent / link if link else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}#{anchor}")
    assert not broken
