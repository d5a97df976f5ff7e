"""When the CUDA kernels are compared with `reference`. `backends/self_check.py` has the cases.

A fast kernel (`fast_kernels.py`) that fails gives way to the plain one. A plain one that fails is an error.
"""

import logging
from collections.abc import Callable, Hashable
from typing import Any

from refllm.backends.cuda.device import Device
from refllm.backends.cuda.fast_kernels import SWITCH
from refllm.backends.gpu import OutOfGpuMemory, SelfCheckFailed
from refllm.backends.interface import Backend
from refllm.backends.self_check import FAMILIES, run_once
from refllm.errors import BackendError

log = logging.getLogger(__name__)

Names = frozenset[str]

FAST_IN_FAMILY = {
    "products": ("matvec_ahead", "few_tokens", "many_tokens"),
    "experts": ("matvec_ahead", "many_tokens"),
    "attention": ("prompt_attention",),
}

_trusted: dict[Hashable, Names] = {}


def verify(
    device: Device, open_unchecked: Callable[[Names], Backend], fast: Names, family: str, *variant: Any
) -> Names:
    """Those of the `fast` kernels that this variant of a family may use. It is tried once for each GPU."""
    fast = fast.intersection(FAST_IN_FAMILY.get(family, ()))
    key = device.cuda, device.index, family, *variant

    def check(names: Names) -> None:
        run_once((key, names), device.name, lambda: open_unchecked(names), lambda: FAMILIES[family](*variant))

    if (key, fast) not in _trusted:
        _trusted[key, fast] = _passing(check, fast, device.name)
    return _trusted[key, fast]


def _passing(check: Callable[[Names], None], fast: Names, gpu: str) -> Names:
    def fault_with(names: Names) -> BaseException | None:
        try:
            check(names)
        except BackendError as error:  # a wrong answer, a compiler's error or a crash
            if not names or isinstance(error, OutOfGpuMemory):
                raise
            return error.__cause__ if isinstance(error, SelfCheckFailed) else error
        return None

    if not (fault := fault_with(fast)):
        return fast
    try:
        check(frozenset())
    except (SelfCheckFailed, OutOfGpuMemory):
        raise
    except BackendError as error:  # after a crash, CUDA fails every call until the process ends
        raise SelfCheckFailed(f"{gpu} failed the self-check; try {SWITCH}=all. {fault}") from error

    # If each passes alone, the fault comes and goes, and none can be trusted.
    faults = {name: found for name in fast if (found := fault_with(frozenset([name])))}
    faults = faults or dict.fromkeys(fast, fault)
    for name in sorted(faults):
        log.warning("%s: %s failed the self-check, so a slower kernel stands in. %s", gpu, name, faults[name])
    return fast.difference(faults)
