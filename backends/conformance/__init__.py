"""The checks for any backend: each op against its NumPy definition. Counterpart: `test-backend-ops`.

    @pytest.mark.parametrize("case", conformance.cases(), ids=str)
    def test_conforms(case):
        case.run("mine")

A failed case raises `Nonconforming`, which is an `AssertionError`. Nothing here needs pytest.
"""

from collections.abc import Collection
from fnmatch import fnmatchcase

from refllm.backends.cache import CACHE_TYPES
from refllm.backends.conformance import attention, experts, products, programs, recurrent, refusals, rows
from refllm.backends.conformance.case import TOLERANCES, Case, Nonconforming
from refllm.errors import InvalidInputError
from refllm.quant import get_format

__all__ = ["TOLERANCES", "Case", "Nonconforming", "cases"]

Names = str | Collection[str] | None


def cases(
    *, ops: Names = None, formats: Names = None, cache_types: Names = None, match: str = "*"
) -> list[Case]:
    """All cases, less those that need an op, weight format or cache type other than the ones given.

    `match` is a pattern for the name, such as "matmul/Q4_K/*". Formats that you registered are included.
    """
    parts = rows, products, attention, experts, recurrent, programs, refusals
    found = [case for part in parts for case in part.cases()]
    wanted_ops = _chosen("op", ops, {case.op for case in found})
    wanted_types = _chosen("cache type", cache_types, CACHE_TYPES)
    wanted_formats = None if formats is None else {get_format(name).name for name in _listed(formats)}
    return [
        case
        for case in found
        if case.op in wanted_ops
        and wanted_types.issuperset(case.cache_types)
        and (wanted_formats is None or wanted_formats.issuperset(case.formats))
        and fnmatchcase(case.name.lower(), match.lower())
    ]


def _listed(names: str | Collection[str]) -> Collection[str]:
    return [names] if isinstance(names, str) else names


def _chosen(kind: str, names: Names, known: Collection[str]) -> set[str]:
    chosen = set(known) if names is None else {name.lower() for name in _listed(names)}
    if unknown := chosen.difference(known):
        raise InvalidInputError(
            f"there is no {kind} {min(unknown)!r}; choose from {', '.join(sorted(known))}"
        )
    return chosen
