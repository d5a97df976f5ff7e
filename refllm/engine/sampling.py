"""The settings of the samplers, with llama.cpp's defaults. Counterpart: `common_params_sampling`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real

import numpy as np

from refllm.errors import InvalidInputError

ORDER = ("penalties", "dry", "top_n_sigma", "top_k", "tfs_z", "typ_p", "top_p", "min_p", "xtc", "temperature")
NAMES = (*ORDER, "infill", "adaptive_p")
LETTERS = "edskfypmxtia"  # the same, as --sampler-seq spells them
_ALIASES = {"nucleus": "top_p", "typical": "typ_p", "typical_p": "typ_p", "typ": "typ_p"}
_ALIASES |= {"tfs": "tfs_z", "temp": "temperature"}
MAX_BREAKERS = 64
_LARGE = 1e6  # beyond any sensible setting, and far from overflowing a logit

_RANGES = {
    "top_p": (0, math.inf),
    "min_p": (-math.inf, 1),
    "typical_p": (0, math.inf),
    "tfs_z": (0, math.inf),
    "min_keep": (0, math.inf),
    "repeat_last_n": (-1, math.inf),
    "repeat_penalty": (1 / _LARGE, _LARGE),
    "frequency_penalty": (-_LARGE, _LARGE),
    "presence_penalty": (-_LARGE, _LARGE),
    "dry_multiplier": (0, _LARGE),
    "dry_base": (0, _LARGE),
    "dry_allowed_length": (0, math.inf),
    "dry_penalty_last_n": (-1, math.inf),
    "dynatemp_exponent": (0, _LARGE),
    "adaptive_target": (-math.inf, 1),
    "adaptive_decay": (0, 0.99),
    "mirostat": (0, 2),
}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The names are llama-server's. docs/sampling.md says what each does."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    typical_p: float = 1.0
    tfs_z: float = 1.0
    top_n_sigma: float = -1.0
    min_keep: int = 0
    repeat_last_n: int = 64
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    penalize_prompt: bool = True  # whether the penalties and DRY look back into the prompt
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    adaptive_target: float = -1.0
    adaptive_decay: float = 0.9
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # -inf bans a token
    ignore_eos: bool = False  # bans every token that ends a generation
    samplers: Sequence[str] = ORDER
    seed: int | None = None  # None, -1 and 2^32 - 1 are a new random one each time

    def __post_init__(self) -> None:
        for setting in fields(self):
            if setting.type in (int, float):
                limits = _RANGES.get(setting.name, (-math.inf, math.inf))
                check_number(setting.name, getattr(self, setting.name), setting.type is int, *limits)
        if self.seed is not None:
            check_number("seed", self.seed, whole=True)
        for token, bias in self.logit_bias.items():
            check_number("a token in logit_bias", token, whole=True, low=0)
            if bias != -math.inf:
                check_number(f"the logit_bias of token {token}", bias, low=-1e30, high=1e30)
        if unknown := [name for name in self.samplers if name not in NAMES]:
            raise InvalidInputError(f"there is no sampler {unknown[0]!r}; choose from {', '.join(NAMES)}")
        breakers = self.dry_sequence_breakers
        if len(breakers) > MAX_BREAKERS or not all(isinstance(text, str) for text in breakers):
            raise InvalidInputError(f"dry_sequence_breakers must be at most {MAX_BREAKERS} strings")

    def describe(self) -> str:
        """The settings that matter, for a log: the common four, and any other that is not at its default."""
        default = Sampling()
        common = ("temperature", "top_k", "top_p", "min_p")
        return ", ".join(
            f"{name} = {value}"
            for name, value in vars(self).items()
            if name != "seed" and (name in common or value != getattr(default, name))
        )


def samplers_by_name(names: str | Iterable[str]) -> tuple[str, ...]:
    """From a list of llama.cpp's names, or from one string with semicolons."""
    items = names.split(";") if isinstance(names, str) else names
    spelled = (str(name).strip().lower().replace("-", "_") for name in items)
    return tuple(_ALIASES.get(name, name) for name in spelled if name)


def samplers_by_letter(letters: str) -> tuple[str, ...]:
    if unknown := [letter for letter in letters if letter not in LETTERS]:
        raise InvalidInputError(f"there is no sampler {unknown[0]!r}; choose from {LETTERS}")
    return tuple(NAMES[LETTERS.index(letter)] for letter in letters)


def check_number(
    name: str, value: object, whole: bool = False, low: float = -math.inf, high: float = math.inf
) -> None:
    value = value.item() if isinstance(value, np.generic) else value  # 1e300 would overflow a float32
    if not isinstance(value, Integral if whole else Real) or not abs(value) < 1e300:  # type: ignore[operator]
        expected = "an integer" if whole else "a finite number"
        raise InvalidInputError(f"{name} must be {expected}, not {value!r:.40}")
    if (number := float(value)) < low:
        raise InvalidInputError(f"{name} must be at least {low}, not {value}")
    if number > high:
        raise InvalidInputError(f"{name} must be at most {high}, not {value}")
