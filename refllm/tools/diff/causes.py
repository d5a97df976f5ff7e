"""Find out why a tensor is wrong: make each of the usual mistakes on purpose, and see if it then passes.

`mistakes` lists them, and `trials` runs them: in the op that failed, and in the ops before it that the trace
leaves out. Where the mistake is a wrong number, such as the RoPE base, that number is fitted.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from refllm.engine.hooks import Intermediate
from refllm.files import ModelFile
from refllm.tools.diff.criteria import Criterion
from refllm.tools.diff.mistakes import Evidence, Mistake, WrongNumber, mistakes_for
from refllm.tools.diff.report import Check
from refllm.tools.diff.rounding import rms
from refllm.tools.diff.trace import Trace
from refllm.tools.diff.trials import Trials

MAX_CAUSES = 3
AS_GOOD = 1.25  # a cause is listed if it leaves at most this many times the error that the best one leaves
IMPROVEMENT = 0.7  # and at most this much of the fault's error, since any change may tip a close call
FIT_STEPS = 6
FIT_DIGITS = (1, 2, 3, 5)  # significant ones; the fewest that do as well are reported
WORTHWHILE = 0.98  # a step of a fit, or another digit, must leave at most this much of the error


@dataclass(frozen=True)
class _Fit:
    """A mistake that makes the check pass."""

    text: str
    family: str
    error: float  # the RMS that it leaves
    last_resort: bool = False


def find_causes(
    file: ModelFile, trace: Trace, fault: Check, criterion: Criterion, threads: int | None
) -> tuple[str, ...] | None:
    """The mistakes that make `fault` pass, best first. None if too much of the model is unseen to try."""
    trials = Trials(file, trace, fault, threads)
    if not trials.affordable:
        return None
    spans_layers = any(name.endswith(".out") for name in fault.covers)
    # A mistake with the same description is made in all the suspects that allow it, such as Q and K.
    mistakes: dict[str, dict[str, Mistake]] = defaultdict(dict)
    numbers: dict[str, dict[str, WrongNumber]] = defaultdict(dict)

    def collect(tensor: Intermediate) -> None:
        theirs = trace.like(tensor.name, tensor.values) if tensor.name == fault.name else None
        for mistake in mistakes_for(tensor, Evidence(trace, fault.position, theirs, spans_layers)):
            if isinstance(mistake, WrongNumber):
                numbers[mistake.text][tensor.name] = mistake
            else:
                mistakes[mistake.text][tensor.name] = mistake

    right = trials.visit(collect)
    limit = IMPROVEMENT * _overall(criterion(right))

    def error_of(values: np.ndarray) -> float:
        """Infinite if these values are no cause."""
        errors = criterion(values)
        return error if errors.max() <= 1 and (error := _overall(errors)) <= limit else math.inf

    fits = []
    for text, by_name in mistakes.items():
        mistake = next(iter(by_name.values()))
        error = error_of(trials.result({name: each.make for name, each in by_name.items()}))
        fits.append(_Fit(text, mistake.family or text, error, mistake.last_resort))
    theirs = trace.like(fault.name, right)
    rows = trace.rows_of(fault.name)
    sizes = np.maximum(rms(right[rows]), 1e-30)[:, None]  # or one token's huge values would decide a fit

    def residual_of(values: np.ndarray) -> np.ndarray:
        return ((theirs - values[rows]).reshape(len(rows), -1) / sizes).ravel()

    fits += [_best_number(trials, each, right, error_of, residual_of) for each in numbers.values()]
    return _best([fit for fit in fits if fit.error < math.inf])


def _best(fits: list[_Fit]) -> tuple[str, ...]:
    fits = sorted([fit for fit in fits if not fit.last_resort] or fits, key=lambda fit: fit.error)
    by_family: dict[str, str] = {}
    for fit in fits:
        if fit.error <= AS_GOOD * fits[0].error + 1e-3:
            by_family.setdefault(fit.family, fit.text)
    return tuple(by_family.values())[:MAX_CAUSES]


def _best_number(
    trials: Trials,
    by_name: dict[str, WrongNumber],
    right: np.ndarray,
    error_of: Callable[[np.ndarray], float],
    residual_of: Callable[[np.ndarray], np.ndarray],
) -> _Fit:
    """The best of the guesses, or a number fitted from there if that does clearly better."""
    wrong = next(iter(by_name.values()))
    guesses = {guess for each in by_name.values() for guess in each.guesses}

    def result(number: float) -> np.ndarray:
        return trials.result({name: each.make(number) for name, each in by_name.items()})

    errors = {wrong.right: math.inf}
    misfits = {wrong.right: _overall(residual_of(right))}

    def measure(number: float) -> None:
        values = result(number)
        errors[number] = error_of(values)
        misfits[number] = _overall(residual_of(values))

    for guess in sorted(guesses):
        measure(guess)
    best = min(errors, key=lambda number: (errors[number], misfits[number]))
    guessed = best
    for rounded in _fitted(best, lambda number: residual_of(result(number))):
        measure(rounded)
        is_closer = misfits[rounded] < WORTHWHILE * misfits[best]
        if errors[rounded] < math.inf and (is_closer or errors[best] == math.inf):
            best = rounded
    family = wrong.family or wrong.text
    if best == guessed:
        return _Fit(wrong.text.format(best), family, errors[best])
    # A mistake that has a name, such as a scale of 1/Dh, goes before a number that does no better.
    return _Fit(f"{wrong.text.format(best)} (a fitted number)", family, errors[best] / WORTHWHILE**2)


def _fitted(start: float, residual_at: Callable[[float], np.ndarray]) -> Iterator[float]:
    """Least squares by Gauss-Newton steps on the number's logarithm. Yields it with more and more digits."""
    if not start > 0:
        return
    number = start
    residual = residual_at(number)
    step = 0.05  # only to measure the first slope
    for index in range(FIT_STEPS):
        number *= math.exp(step)
        previous, residual = residual, residual_at(number)
        slope = (residual - previous) / step
        step = float(np.clip(-(slope @ residual) / (slope @ slope), -2, 2))
        before = previous if index == 0 else residual
        if not _overall(residual + step * slope) < WORTHWHILE * _overall(before):
            if index == 0:
                return
            break
    if math.isfinite(step):
        yield from dict.fromkeys(float(f"{number * math.exp(step):.{digits}g}") for digits in FIT_DIGITS)


def _overall(errors: np.ndarray) -> float:
    error = float(np.sqrt(np.mean(np.square(errors, dtype=np.float64))))
    return math.inf if math.isnan(error) else error
