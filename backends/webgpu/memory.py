"""How much memory a GPU has left. WebGPU does not tell."""

import ctypes
import sys

import numpy as np
import wgpu

from refllm import machine
from refllm.backends.webgpu.adapters import adapters, api_of, kind_of

SHARED_MEMORY = 2 / 3  # of RAM, which is what macOS lets its GPU have


def free_bytes(adapter: wgpu.GPUAdapter, taken: int) -> int:
    """`taken` is what the backend has allocated so far."""
    room = int(SHARED_MEMORY * machine.usable_memory())
    if kind_of(adapter) == "discrete" and api_of(adapter) == "Vulkan":
        return _vulkan_budget(adapter, taken)
    if kind_of(adapter) == "discrete" and api_of(adapter) == "Metal":
        room = min(room, adapter.limits["max-buffer-size"])  # which is no more than the card has
    return max(0, room - taken)


def _vulkan_budget(adapter: wgpu.GPUAdapter, taken: int) -> int:
    """Of the largest heap on the device. Vulkan's structs are arrays of 64-bit words here."""
    vulkan = ctypes.CDLL("vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1")
    version_1_1 = 1 << 22 | 1 << 12
    application = _struct(0, 0, 0, 0, 0, version_1_1 << 32)
    instance = ctypes.c_void_p()
    vulkan.vkCreateInstance(_struct(1, 0, 0, application.ctypes.data).ctypes, None, ctypes.byref(instance))
    budget = _struct(1000237000)  # VkPhysicalDeviceMemoryBudgetPropertiesEXT
    memory = _struct(1000059006, budget.ctypes.data)  # VkPhysicalDeviceMemoryProperties2
    vulkan.vkGetPhysicalDeviceMemoryProperties2(_physical_device(vulkan, instance, adapter), memory.ctypes)
    vulkan.vkDestroyInstance(instance, None)
    sizes, flags = memory[35:67].reshape(16, 2).T
    heap = np.argmax(sizes * (flags & 1))
    allowed, used = budget[2:34].reshape(2, 16)[:, heap].tolist()
    return max(0, allowed - used if allowed else int(sizes[heap]) - taken)  # an old driver gives no budget


def _physical_device(
    vulkan: ctypes.CDLL, instance: ctypes.c_void_p, adapter: wgpu.GPUAdapter
) -> ctypes.c_void_p:
    """Cards of one model are told apart by their order."""
    handles = (ctypes.c_void_p * 64)()
    count = ctypes.c_uint32(len(handles))
    vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles)
    model = adapter.info["vendor_id"], adapter.info["device_id"]
    alike = []
    for handle in map(ctypes.c_void_p, handles[: count.value]):
        properties = _struct().view(np.uint32)
        vulkan.vkGetPhysicalDeviceProperties(handle, properties.ctypes)
        if tuple(properties[2:4]) == model:
            alike.append(handle)
    earlier = adapters()[: adapters().index(adapter)]
    return alike[sum((other.info["vendor_id"], other.info["device_id"]) == model for other in earlier)]


def _struct(*words: int) -> np.ndarray:
    return np.array([*words, *[0] * 128], np.int64)
