"""Find where NaN came from. Checking every op would slow every token, so run the tokens again and watch."""

from collections.abc import Sequence

import numpy as np

from refllm.engine.hooks import Hook, Intermediate
from refllm.engine.job import Job, NonFiniteOutput
from refllm.engine.prefix_cache import PrefixCache
from refllm.engine.runner import Runner
from refllm.errors import NumericalError, RefllmError
from refllm.quant import PackedTensor, dequantize

SYMPTOM = "the model gave non-finite logits"
ROWS_AT_A_TIME = 1024


def explain_non_finite(runner: Runner, tokens: Sequence[int]) -> str:
    """A message that names the first op whose result, for these tokens, is NaN or infinite."""
    hook = Hook("*", _stop_if_not_finite)
    try:
        runner.hooks.append(hook)
        runner.logits(tokens, 1)
    except NumericalError as error:
        return f"{SYMPTOM}: {error}"
    except RefllmError as error:
        return f"{SYMPTOM}, and the search for the cause failed: {error}"
    finally:
        runner.hooks.remove(hook)
    return f"{SYMPTOM}, though not when the tokens run again op by op; `refllm doctor` checks the backend"


def with_cause(error: Exception, job: Job, cache: PrefixCache) -> Exception:
    """The same error, or for NaN logits one that says where they came from."""
    if not isinstance(error, NonFiniteOutput) or job.request.images:  # ids alone would not give an image
        return error
    cache.clear()  # makes room, and what is kept may hold NaN too
    cache.rewind(job.sequence, 0)
    return NonFiniteOutput(explain_non_finite(cache.runner, job.tokens))


def _stop_if_not_finite(tensor: Intermediate) -> None:
    bad = np.argwhere(~np.isfinite(tensor.values))
    if not len(bad):
        return
    value = "NaN" if np.isnan(tensor.values[tuple(bad[0])]) else "infinity"
    place = "" if tensor.layer is None else f" in layer {tensor.layer}"
    position = tensor.positions[bad[0, 0]]
    message = f"{value} first comes out of {tensor.op}{place} ({tensor.name}), at position {position}"
    stem = (tensor.weight or "").rpartition(".")[0]
    for name in (f"{stem}.weight", f"{stem}.bias"):
        weight = tensor._model.weights.tensors.get(name)
        if weight is not None and not _is_finite(weight):
            raise NumericalError(f"{message}; {name} itself is not finite, so the model file is damaged")
    raise NumericalError(message)


def _is_finite(tensor: PackedTensor) -> bool:
    starts = range(0, len(tensor.blocks), ROWS_AT_A_TIME)
    return all(np.isfinite(dequantize(tensor.take_rows(slice(i, i + ROWS_AT_A_TIME)))).all() for i in starts)
