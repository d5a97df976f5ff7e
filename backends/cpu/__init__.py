"""The `cpu` backend: Numba kernels on packed weights, recorded once and replayed by threads.

`ops` turns each op into launches of `kernels`, which are written on `simd` and unpack weights with
`formats`. `executable` fuses the launches of a whole forward pass, and `pool` and `replay` run them.
"""

from refllm.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
