"""What needs wgpu's private handle on its C library. `pyproject.toml` pins its version."""

import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import wgpu
from wgpu.backends.wgpu_native import _api

# On Metal, wgpu's own wait sleeps a millisecond at a time, and never ends if the commands were killed.
WAITS = sys.platform != "darwin"
POLL_SECONDS = 1e-4


class Dispatch(NamedTuple):
    name: str
    pipeline: Any
    bind_group: Any
    workgroups: int
    launch: Any  # that it is part of, for profiles


def unguarded_shader(device: Any, code: str) -> wgpu.GPUShaderModule:
    """Without bounds checks and loop counters, which keep compilers from unrolling. The host checks sizes."""
    source = _api.new_struct_p("WGPUShaderSourceWGSL *", code=_api.to_c_string_view(code))
    source.chain.sType = _api.lib.WGPUSType_ShaderSourceWGSL
    chained = _api.ffi.cast("WGPUChainedStruct *", source)
    descriptor = _api.new_struct_p("WGPUShaderModuleDescriptor *", nextInChain=chained)
    handle = _api.libf.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, 0)
    return _api.GPUShaderModule("", handle, device)


def encode(compute_pass: Any, dispatches: Sequence[Dispatch]) -> None:
    """Fill a pass and end it. This runs for every token, and the public calls take 3 times as long."""
    set_pipeline = _api.lib.wgpuComputePassEncoderSetPipeline
    set_bind_group = _api.lib.wgpuComputePassEncoderSetBindGroup
    dispatch = _api.lib.wgpuComputePassEncoderDispatchWorkgroups
    handle = compute_pass._internal
    no_offsets = _api.ffi.NULL
    current = None
    for _, pipeline, bind_group, workgroups, _ in dispatches:
        if pipeline is not current:
            set_pipeline(handle, pipeline._internal)
            current = pipeline
        set_bind_group(handle, 0, bind_group._internal, 0, no_offsets)
        dispatch(handle, workgroups, 1, 1)
    compute_pass.end()


def timestamp_period(device: Any) -> float:
    """Nanoseconds for each tick of a timestamp query."""
    return _api.libf.wgpuQueueGetTimestampPeriod(device.queue._internal)


@_api.ffi.callback("void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)")
def _on_mapped(status: int, _message: Any, result: Any, _unused: Any) -> None:
    _api.ffi.cast("int *", result)[0] = status


def read_back(device: Any, buffer: Any, into: np.ndarray) -> np.ndarray:
    """Wait for the GPU, and copy a buffer. The public call waits in a thread that `loss.py` cannot guard."""
    status = buffer.status = _api.ffi.new("int *")  # the callback may come as late as the buffer's end
    mode = _api.lib.WGPUCallbackMode_AllowProcessEvents
    callback = {"mode": mode, "callback": _on_mapped, "userdata1": status}
    _api.libf.wgpuBufferMapAsync(buffer._internal, _api.lib.WGPUMapMode_Read, 0, into.nbytes, callback)
    _api.libf.wgpuDevicePoll(device._internal, WAITS, _api.ffi.NULL)
    while not status[0]:
        time.sleep(POLL_SECONDS)
        _api.libf.wgpuDevicePoll(device._internal, WAITS, _api.ffi.NULL)
    if status[0] != _api.lib.WGPUMapAsyncStatus_Success:
        raise wgpu.GPUError("a result cannot be read")
    mapped = _api.libf.wgpuBufferGetConstMappedRange(buffer._internal, 0, into.nbytes)
    _api.ffi.memmove(into, mapped, into.nbytes)
    return into
