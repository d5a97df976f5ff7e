"""How fast a GPU can read its memory. Decoding reads every weight for each token, so it cannot be faster."""

import time

from refllm.backends.cuda.compiler import Kernel, KernelSource
from refllm.backends.cuda.device import Device
from refllm.backends.cuda.launch import DeviceBuffer, Launch, as_call, memory_of

SWEEP = Kernel(KernelSource.of("kernels/bandwidth.cu"), "sweep")
THREADS = 256
LOADS = 16
BLOCK_BYTES = 16 * THREADS * LOADS
SWEEPS = 16  # between two readings of the clock, as one takes less than a millisecond


def read_bandwidth(device: Device) -> float:
    """Bytes per second, over a gigabyte or half of the memory that is free."""
    blocks = max(1, min(1 << 30, device.free_bytes() // 2) // BLOCK_BYTES)
    nbytes = blocks * BLOCK_BYTES
    data = DeviceBuffer(nbytes, memory=device.allocate(nbytes, "measuring the bandwidth"))
    device.zero(memory_of(data), nbytes)
    call = as_call([Launch(SWEEP, blocks, THREADS, data=data, out=data, loads=LOADS)])
    device.run([call])  # loads the kernel
    device.wait()
    started = time.perf_counter()
    device.run([call] * SWEEPS)
    device.wait()
    return SWEEPS * nbytes / (time.perf_counter() - started)
