"""How the `cpu` backend unpacks each weight format. The modules mirror those of `refllm.quant`."""

from refllm.backends.cpu.formats import codebooks, floats, k_quants, linear, nonlinear, ternary  # noqa: F401
from refllm.backends.cpu.formats.layout import layout_for

__all__ = ["layout_for"]
