"""The kernels that have a plain one behind them, which needs no tensor core and no asynchronous copy."""

import os

from refllm.errors import InvalidInputError

SWITCH = "REFLLM_CUDA_PLAIN"
# Each with the oldest architecture that can run it.
FAST_KERNELS = {"matvec_ahead": 61, "few_tokens": 75, "many_tokens": 75, "prompt_attention": 75}


def fast_kernels_for(arch: int) -> frozenset[str]:
    return frozenset(name for name, oldest in FAST_KERNELS.items() if arch >= oldest) - switched_off()


def switched_off() -> frozenset[str]:
    names = frozenset(os.environ.get(SWITCH, "").replace(",", " ").split())
    if unknown := names.difference(FAST_KERNELS, ["all"]):
        raise InvalidInputError(
            f"{SWITCH} takes all or some of {', '.join(FAST_KERNELS)}, not {min(unknown)!r}"
        )
    return frozenset(FAST_KERNELS) if "all" in names else names
