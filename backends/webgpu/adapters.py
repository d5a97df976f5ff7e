"""The GPUs that wgpu can reach."""

import contextlib
import os
from functools import cache
from typing import Literal

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

APIS = ("Metal", "Vulkan", "D3D12")  # the first that has a GPU is used, or one GPU would be listed twice
KINDS = ("discrete", "integrated", "software")


@cache
def first_process() -> int:
    """The one that loaded the drivers."""
    return os.getpid()


@cache
def adapters() -> list[wgpu.GPUAdapter]:
    """Discrete GPUs first, and software last."""
    first_process()
    with contextlib.suppress(RuntimeError):  # the program has set wgpu up for itself
        set_instance_extras(backends=["Primary"])
    found = [adapter for adapter in wgpu.gpu.enumerate_adapters_sync() if api_of(adapter) in APIS]
    found.sort(key=lambda adapter: (kind_of(adapter) == "software", APIS.index(api_of(adapter))))
    usable = [adapter for adapter in found if api_of(adapter) == api_of(found[0])]
    return sorted(usable, key=lambda adapter: KINDS.index(kind_of(adapter)))


def api_of(adapter: wgpu.GPUAdapter) -> str:
    return adapter.info["backend_type"]


def kind_of(adapter: wgpu.GPUAdapter) -> Literal["discrete", "integrated", "software"]:
    """A virtual machine's GPU counts as integrated, so that it has to prove its speed."""
    if adapter.info["adapter_type"] == "DiscreteGPU":
        return "discrete"
    return "software" if adapter.info["adapter_type"] == "CPU" else "integrated"


def describe(adapter: wgpu.GPUAdapter) -> str:
    return ", ".join(filter(None, [adapter.info["device"], api_of(adapter), adapter.info["description"]]))
