import os
import subprocess

import pytest

from tests.commands.helpers import says
from tests.outside import ROOT, needs_symlinks

SUFFIX = ".cmd" if os.name == "nt" else ""


def test_a_launcher_passes_on_arguments_and_status(run, path, tmp_path):
    folder = tmp_path / "my bin"
    for _ in "12":
        run("shims", folder, model=None)
    names = ["llama-bench", "llama-cli", "llama-server", "main"]
    assert sorted(file.name for file in folder.iterdir()) == [name + SUFFIX for name in names]
    (folder / "numpy.py").write_text("raise SystemExit('the wrong numpy')")

    def launch(name, *args):
        env = {**os.environ, "PYTHONPATH": str(ROOT)}
        command = [folder / (name + SUFFIX), *args]
        return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)

    assert (
        launch("main", "-m", path, "--backend", "reference", "-p", "a '$b'", *says("!")).stdout == "a '$b'!\n"
    )
    refused = launch("llama-cli", "--nope")
    assert refused.returncode == 2 and refused.stderr.startswith("refllm cli: error")


@pytest.mark.parametrize("link", ["hardlink_to", pytest.param("symlink_to", marks=needs_symlinks)])
def test_the_real_programs_are_replaced_only_by_force_and_never_through_a_link(run, tmp_path, link):
    (real := tmp_path / "real").write_bytes(b"\x7fELF")
    getattr(launcher := tmp_path / f"main{SUFFIX}", link)(real)
    assert "--force" in run("shims", tmp_path, model=None, status=1).err
    assert not (tmp_path / f"llama-cli{SUFFIX}").exists()
    run("shims", tmp_path, "--force", "--all", model=None)
    assert real.read_bytes() == b"\x7fELF" and b"refllm completion" in launcher.read_bytes()
    assert os.access(tmp_path / f"llama-quantize{SUFFIX}", os.X_OK)
