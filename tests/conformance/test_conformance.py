import pytest

from refllm.backends import conformance, open_backend
from refllm.errors import RefllmError
from refllm.quant import FORMATS

LIGHT = conformance.cases(formats=["F32", "F16", "Q8_0", "Q4_0"], cache_types=["f32", "f16"])
HEAVY = [case for case in conformance.cases() if case.name not in map(str, LIGHT)]


@pytest.fixture(scope="module")
def cpu():
    with open_backend("cpu", 2) as backend:
        yield backend


@pytest.mark.parametrize("case", LIGHT, ids=str)
def test_cpu_conforms(case, cpu):
    case.run(cpu)


@pytest.mark.slow
@pytest.mark.parametrize("case", HEAVY, ids=str)
def test_cpu_conforms_in_the_other_formats(case, cpu):
    case.run(cpu)


@pytest.mark.slow
def test_every_case_can_be_passed():
    for case in conformance.cases():
        case.run("reference")


def test_cases_have_unique_names_and_cover_every_format():
    names = [case.name for case in conformance.cases()]
    assert len(set(names)) == len(names)
    assert {name for case in conformance.cases(ops="matmul") for name in case.formats} == set(FORMATS)


def test_filters_drop_only_what_needs_something_else():
    chosen = conformance.cases(formats="q4_k", cache_types="F32")
    assert {name for case in chosen for name in case.formats} == {"Q4_K"}
    assert {name for case in chosen for name in case.cache_types} == {"f32"}
    assert "rope/neox" in map(str, chosen)
    assert [str(case) for case in conformance.cases(match="matmul/q4_0/ext*")] == ["matmul/Q4_0/extremes"]


@pytest.mark.parametrize("choice", [{"ops": "matmull"}, {"formats": ["Q9"]}, {"cache_types": "f8"}])
def test_a_misspelt_filter_is_refused_rather_than_matching_nothing(choice):
    with pytest.raises(RefllmError, match="there is no"):
        conformance.cases(**choice)
