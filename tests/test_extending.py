"""docs/extending.md works as written: the manual's three examples, as a package of their own."""

import re
import shlex
import shutil
import tomllib

import pytest

from tests.outside import ROOT, run_python


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.S)


def example(page, word):
    return next(block for block in blocks(page, "python") if word in block)


@pytest.mark.slow
def test_the_commands_find_a_format_an_architecture_and_a_backend(tmp_path):
    parts = [
        example("formats.md", "Q8_64"),
        example("models.md", "GraniteModel"),
        example("backends.md", "Einsum"),
    ]
    source = re.sub(r"^(check_format|register_\w+)\(.*", "", "\n".join(parts), flags=re.M)
    (tmp_path / "my_package.py").write_text(source)

    # What pip would leave behind. `python -m` puts the working folder on the path.
    project, installed = (
        tomllib.loads(*blocks("extending.md", "toml"))["project"],
        tmp_path / "my_package-1.dist-info",
    )
    installed.mkdir()
    (installed / "METADATA").write_text(f"Name: {project['name']}\nVersion: 1\n")
    with (installed / "entry_points.txt").open("w") as file:
        for group, entries in project["entry-points"].items():
            print(
                f"[{group}]", *(f"{name} = {target}" for name, target in entries.items()), sep="\n", file=file
            )

    def run(command):
        return run_python(*shlex.split(re.sub("^refllm", "python -m refllm", command))[1:], cwd=tmp_path)

    writing = "from dataclasses import replace\n" + example("models.md", "tiny-granite")
    assert run_python("-c", writing, cwd=tmp_path).returncode == 0
    for command in "".join(blocks("extending.md", "sh")).splitlines():
        result = run(command)
        assert result.returncode == 0, result.stderr
    assert "Q8_64" in result.stdout and "AGREE: einsum" in result.stdout

    shutil.rmtree(installed)
    assert run("refllm inspect tiny-q8_64.gguf").returncode == 0
    assert "type 1000" in run("refllm diff -m tiny-q8_64.gguf --against reference").stderr
