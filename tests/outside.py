"""What some tests need from outside the project: real models, a llama.cpp build and test vectors."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PEER = Path(os.environ.get("REFLLM_PEER") or Path.home() / ".cache" / "refllm-peer")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

needs_signals = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
needs_symlinks = pytest.mark.skipif(os.name == "nt", reason="symbolic links need a privilege on Windows")


def shared_file(name):
    """A file of third-party test data kept beside the checkout. The test skips without it."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"{name} is not beside the checkout")
    return path


def peer_path(relative):
    """A path in the folder that `.ci/peer` fills: `source/` is llama.cpp's tree, `build/` its build."""
    path = PEER / relative
    if not path.exists():
        pytest.fail(f"{path} is missing: run .ci/peer, or set REFLLM_PEER")
    return path


def run_peer(program, *args, **options):
    """Run one of llama.cpp's programs, which must succeed."""
    command = [peer_path(f"build/bin/{program}"), *map(str, args)]
    result = subprocess.run(command, capture_output=True, timeout=1200, **options)
    assert result.returncode == 0, result.stderr[-2000:]
    return result


def run_python(*args, env=None, **options):
    """Run this Python in a new process that imports this checkout."""
    env = {**os.environ, "PYTHONPATH": str(ROOT), **{k: str(v) for k, v in (env or {}).items()}}
    options = {"capture_output": True, "encoding": "utf-8", "timeout": 600, **options}
    return subprocess.run([sys.executable, *map(str, args)], env=env, **options)


def run_refllm(*args, **options):
    return run_python("-m", "refllm", *args, **options)
