"""A GPU backend whose experts stay in RAM, where another backend runs them. Counterpart: `--n-cpu-moe`.

Experts are most of a large MoE model's bytes, but a token reads few of them. So a small card can hold the
rest, which every token reads, and the KV cache.
"""

import logging
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from refllm.backends.interface import Backend, Forward, Program
from refllm.backends.kernel_backend import KernelBackend
from refllm.backends.ops import Ops, Tensor
from refllm.backends.partition import OnHost, record_by_turns
from refllm.backends.tape import NotRecordable
from refllm.quant import PackedTensor

log = logging.getLogger(__name__)

EVERY_LAYER = 9999
_EXPERTS = re.compile(r"blk\.(\d+)\.ffn_(?:up|down|gate|gate_up)(?:_exps|\.\d+)\.")  # old files: one for each
_ON_THE_GPU = (
    *(name for name in vars(Ops) if not name.startswith("_")),
    *("name", "rounds_activations", "window_pages", "attention_variants", "room_for_embeddings"),
    *("load_matrix", "load_experts", "load_vector", "new_cache", "new_state", "free_bytes", "profile"),
)


def stays_in_ram(tensor_name: str, n_layers: int) -> bool:
    """Whether it belongs to a routed expert of the first so many layers. Shared experts go to the GPU."""
    match = _EXPERTS.match(tensor_name)
    return match is not None and int(match[1]) < n_layers


class HostExperts(Backend):
    """It is `gpu` in all but the experts of the model's first `n_layers`. It closes both backends."""

    is_gpu = True

    def __init__(self, gpu: Backend, host: Backend, n_layers: int) -> None:
        super().__init__(host.threads)
        self.gpu = gpu
        self.host = host
        self._n_layers = n_layers
        vars(self).update({name: getattr(gpu, name) for name in _ON_THE_GPU if hasattr(gpu, name)})
        for op in ("matmul_experts", "scale_experts"):
            setattr(self, op, partial(_where_the_weight_is, gpu, host, op))

    def describe(self) -> str:
        which = "experts" if self._n_layers == EVERY_LAYER else f"the experts before layer {self._n_layers}"
        return f"{self.gpu.describe()}, with {which} on {self.host.describe()}"

    def expect_weights(self, nbytes: int) -> None:
        self.gpu.expect_weights(nbytes)

    def loader_for_experts(self, name: str) -> Backend:
        return _HostLoader(self.host) if stays_in_ram(name, self._n_layers) else self.gpu

    def record(self, forward: Forward, max_tokens: int) -> Program:
        if isinstance(self.gpu, KernelBackend) and isinstance(self.host, KernelBackend):
            try:
                return record_by_turns(self.gpu, self.host, forward, max_tokens)
            except NotRecordable:
                log.info("this forward pass cannot be recorded, so it runs op by op, more slowly")
        return super().record(forward, max_tokens)

    def cancel(self) -> None:
        self.gpu.cancel()
        self.host.cancel()

    def close(self) -> None:
        self.gpu.close()
        self.host.close()


class _HostLoader(Backend):
    def __init__(self, host: Backend) -> None:
        super().__init__(host.threads)
        self._host = host

    def load_experts(self, tensor: PackedTensor) -> OnHost:
        return OnHost(self._host.load_experts(tensor), tensor.shape)

    def load_vector(self, values: np.ndarray) -> OnHost:
        return OnHost(self._host.load_vector(values), values.shape)


def _where_the_weight_is(gpu: Backend, host: Backend, op: str, *arguments: Any, **options: Any) -> Tensor:
    """Op by op, as for hooks, every result goes back to the GPU."""
    if not any(isinstance(x, OnHost) for x in (*arguments, *options.values())):
        return getattr(gpu, op)(*arguments, **options)

    def moved(x: Any) -> Any:
        if isinstance(x, OnHost):
            return x.weight
        return host.from_numpy(gpu.to_numpy(x)) if isinstance(x, gpu.tensor_type) else x

    run: Callable[..., Tensor] = getattr(host, op)
    result = run(*map(moved, arguments), **{name: moved(x) for name, x in options.items()})
    return gpu.from_numpy(host.to_numpy(result))
