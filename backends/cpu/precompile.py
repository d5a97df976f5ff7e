"""Compile a model's kernels on several cores, the first time that it runs.

Numba compiles on one thread, so helpers are processes. All of them, and the caller, take kernels from one
list and leave the results in the disk cache. Nothing depends on a helper: a kernel that is not in the cache
when it is needed is compiled then, as ever.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from numba.core import serialize

from refllm.backends.cpu.calls import Kernel, address_of, is_compiled
from refllm.backends.cpu.pool import compiled_replay
from refllm.backends.cpu.simd import Static
from refllm.machine import collector_paused, usable_cores

KERNELS_PER_PROCESS = 3  # a helper takes as long to start as two kernels take to compile
MAX_PROCESSES = 4  # with more, all would wait for the one that compiles attention

Variant = tuple[Kernel, tuple]  # a kernel, and the types of its arguments

_HELPER = "import sys; from refllm.backends.cpu.precompile import run_as_helper; run_as_helper(sys.argv[1])"


def precompile(variants: Sequence[Variant], threads: int) -> None:
    missing = [variant for variant in dict.fromkeys(variants) if not is_compiled(*variant)]
    if not missing:
        return
    n_processes = min(threads, usable_cores(), len(missing) // KERNELS_PER_PROCESS, MAX_PROCESSES)
    if n_processes < 2:
        return
    missing.sort(key=lambda variant: -len(variant[0].function.__code__.co_code))  # so that all end together
    statics = [kind.value for _, kinds in missing for kind in kinds if isinstance(kind, Static)]
    no_help = OSError, pickle.PicklingError, TypeError  # no folder or process, or a format cannot be pickled
    with contextlib.suppress(*no_help), collector_paused(), contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="refllm-")))
        (folder / "work").write_bytes(serialize.dumps((statics, missing)))
        helpers = []
        for _ in range(n_processes - 1):
            helpers.append(helper := cleanup.enter_context(_start_helper(folder)))
            cleanup.callback(helper.kill)
        compiled_replay()  # while they start
        _compile_unclaimed(missing, folder)
        for helper in helpers:
            helper.wait()


def run_as_helper(folder: str) -> None:
    with collector_paused():
        statics, variants = pickle.loads(Path(folder, "work").read_bytes())
        for value in statics:
            Static(value)  # a pickled type has only the name of its value
        _compile_unclaimed(variants, Path(folder))
        os._exit(0)  # the caller is waiting, and an orderly exit takes a fifth of a second


def _start_helper(folder: Path) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _HELPER, folder],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )


def _compile_unclaimed(variants: Sequence[Variant], folder: Path) -> None:
    """Creating a file is atomic, so whichever process makes one has that kernel to itself."""
    for number, variant in enumerate(variants):
        try:
            (folder / str(number)).touch(exist_ok=False)
        except FileExistsError:
            continue
        address_of(*variant)
