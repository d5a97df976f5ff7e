"""When the CUDA kernels are compared with `reference`. `backends/self_check.py` has the cases."""

from collections.abc import Callable
from typing import Any

from refllm.backends.cuda.device import Device
from refllm.backends.interface import Backend
from refllm.backends.self_check import FAMILIES, run_once


def verify(device: Device, open_unchecked: Callable[[], Backend], family: str, *variant: Any) -> None:
    """Once in a process for each GPU and each variant of a family of kernels."""
    key = device.cuda, device.index, family, *variant
    run_once(key, device.name, open_unchecked, lambda: FAMILIES[family](*variant))
