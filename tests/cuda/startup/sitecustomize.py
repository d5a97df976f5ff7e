"""With this folder in PYTHONPATH, every Python process finds a made-up GPU, with no self-check.

PRETEND_GPU is "idle", for a driver that does nothing, or "emulated". PRETEND_FAULT is "OLD => NEW", a change
to the kernels' source.
"""

import os
import sys
from pathlib import Path
from types import SimpleNamespace


def pretend(kind, fault):
    sys.path.insert(0, str(Path(__file__).resolve().parents[3]))
    from refllm.backends.cuda import self_check
    from refllm.backends.cuda.compiler import KernelSource
    from tests.cuda.emulator import Machine
    from tests.cuda.emulator.idle import IdleMachine

    machine = IdleMachine() if kind == "idle" else Machine(archs=(90, 90), memory=(32 << 20,))
    machine.install(SimpleNamespace(setattr=replace))
    self_check.verify = lambda device, open_unchecked, fast, *family: fast
    if fault:
        text = KernelSource.text
        KernelSource.text = lambda source, arch: text(source, arch).replace(*fault.split(" => "))


def replace(*arguments):
    """As pytest's `monkeypatch.setattr`, for good."""
    if len(arguments) == 2:
        module, _, name = arguments[0].rpartition(".")
        arguments = __import__(module, fromlist=[name]), name, arguments[1]
    setattr(*arguments)


if os.environ.get("PRETEND_GPU"):
    pretend(os.environ["PRETEND_GPU"], os.environ.get("PRETEND_FAULT"))
