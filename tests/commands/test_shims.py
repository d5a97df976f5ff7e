import os
import subprocess

import pytest

from tests.commands.helpers import says
from tests.outside import ROOT

pytestmark = pytest.mark.skipif(os.name == "nt", reason="these launchers are shell scripts")


def test_a_launcher_passes_on_arguments_and_status(run, path, tmp_path):
    folder = tmp_path / "my bin"
    for _ in "12":
        run("shims", folder, model=None)
    assert sorted(file.name for file in folder.iterdir()) == [
        "llama-bench",
        "llama-cli",
        "llama-server",
        "main",
    ]
    (folder / "numpy.py").write_text("raise SystemExit('the wrong numpy')")

    def launch(*args):
        env = {**os.environ, "PYTHONPATH": str(ROOT)}
        return subprocess.run(args, cwd=folder, env=env, capture_output=True, text=True, timeout=600)

    assert (
        launch("./main", "-m", path, "--backend", "reference", "-p", "a '$b'", *says("!")).stdout
        == "a '$b'!\n"
    )
    refused = launch("./llama-cli", "--nope")
    assert refused.returncode == 2 and refused.stderr.startswith("refllm cli: error")


def test_the_real_programs_are_replaced_only_by_force_and_never_through_a_link(run, tmp_path):
    (real := tmp_path / "real").write_bytes(b"\x7fELF")
    (tmp_path / "main").symlink_to(real)
    assert "--force" in run("shims", tmp_path, model=None, status=1).err
    assert not (tmp_path / "llama-cli").exists()
    run("shims", tmp_path, "--force", "--all", model=None)
    assert real.read_bytes() == b"\x7fELF" and "refllm completion" in (tmp_path / "main").read_text()
    assert os.access(tmp_path / "llama-quantize", os.X_OK)
