"""The two things that need wgpu's private handle on its C library. `pyproject.toml` pins its version."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import wgpu
from wgpu.backends.wgpu_native import _api


class Dispatch(NamedTuple):
    name: str
    pipeline: Any
    bind_group: Any
    workgroups: int


def unguarded_shader(device: Any, code: str) -> wgpu.GPUShaderModule:
    """Without bounds checks and loop counters, which keep compilers from unrolling. The host checks sizes."""
    source = _api.new_struct_p("WGPUShaderSourceWGSL *", code=_api.to_c_string_view(code))
    source.chain.sType = _api.lib.WGPUSType_ShaderSourceWGSL
    chained = _api.ffi.cast("WGPUChainedStruct *", source)
    descriptor = _api.new_struct_p("WGPUShaderModuleDescriptor *", nextInChain=chained)
    handle = _api.libf.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, 0)
    return _api.GPUShaderModule("", handle, device)


def encode(compute_pass: Any, dispatches: Sequence[Dispatch]) -> None:
    """WebGPU cannot replay commands, so this runs for every token. The public calls take 3 times as long."""
    set_pipeline = _api.lib.wgpuComputePassEncoderSetPipeline
    set_bind_group = _api.lib.wgpuComputePassEncoderSetBindGroup
    dispatch = _api.lib.wgpuComputePassEncoderDispatchWorkgroups
    handle = compute_pass._internal
    no_offsets = _api.ffi.NULL
    for _, pipeline, bind_group, workgroups in dispatches:
        set_pipeline(handle, pipeline._internal)
        set_bind_group(handle, 0, bind_group._internal, 0, no_offsets)
        dispatch(handle, workgroups, 1, 1)
