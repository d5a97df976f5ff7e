"""A GPU on the CPU: stands in for `cupy.cuda`, with g++ for NVRTC and fibers for threads.

The backend's own host code and kernel sources run on it unchanged. It is stricter than a GPU: fresh memory is
NaN, an access past an allocation or at a wrong alignment is an error, and so is anything that CUDA forbids
during a capture. A download arrives only when its stream is waited for, and until then it is an error to
write or free the host's side of any copy. It says nothing about speed, or threads that truly run at once.
"""

from tests.cuda.emulator.machine import Machine

__all__ = ["Machine"]
