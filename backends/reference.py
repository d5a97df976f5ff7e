"""The `reference` backend: every op exactly as `ops.py` defines it, in float NumPy. Slow, and clear."""

from refllm.backends.interface import Backend


class ReferenceBackend(Backend):
    name = "reference"
    window_pages = True
