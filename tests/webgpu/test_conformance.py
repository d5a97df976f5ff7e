"""The conformance suite, on the machine's first adapter: in CI, Mesa's lavapipe."""

import pytest

from refllm.backends import conformance
from refllm.backends.conformance.products import exact_activations, multiply
from refllm.quant import FORMATS, random_tensor
from tests.outside import run_python

# Each format takes seconds to compile, so CI tries the loops in two, and each of the others in one loop.
SAMPLED_FORMATS = {"F32", "Q4_0"}


def is_sampled(case):
    if case.op == "attend":
        return case.cache_types == ("f16", "f16") or case.name.endswith(("mixed", "latent"))
    return SAMPLED_FORMATS.issuperset(case.formats) or case.op in ("embed", "look_up")


@pytest.mark.slow
@pytest.mark.parametrize("case", list(filter(is_sampled, conformance.cases())), ids=str)
def test_a_sample_conforms(case, backend):
    case.run(backend)


@pytest.mark.slow
@pytest.mark.parametrize("format", [name for name in FORMATS if name not in SAMPLED_FORMATS])
def test_every_format_is_unpacked_rightly(format, backend):
    def check(t):
        multiply(t, random_tensor(format, (83, 768), t.rng), exact_activations(t, 1, 768))

    conformance.Case(f"matmul/{format}/one-token", check).run(backend)


WHOLE_SUITE = """
from refllm.backends import conformance
from refllm.backends.webgpu import WebGpuBackend

with WebGpuBackend(checked=False) as backend:
    for case in conformance.cases():
        case.run(backend)
    with backend.device.use() as gpu:
        print(backend.describe(), sorted(gpu.features))
"""


@pytest.mark.peer
@pytest.mark.parametrize("subgroup_size", [4, 8, 16])
def test_the_whole_suite_conforms_on_lavapipe(subgroup_size):
    """Its subgroups are as wide as its vectors. The device has neither them nor f16 switched on."""
    result = run_python("-c", WHOLE_SUITE, env={"LP_NATIVE_VECTOR_WIDTH": 32 * subgroup_size}, timeout=3600)
    assert result.returncode == 0, result.stderr[-2000:]
    assert f"{32 * subgroup_size} bits" in result.stdout
    assert "f16" not in result.stdout and "subgroup" not in result.stdout
