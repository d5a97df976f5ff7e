import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from refllm.backends import Batch, Span, open_backend
from refllm.backends.webgpu import WebGpuBackend
from refllm.quant import random_tensor

pytestmark = pytest.mark.slow

WIDTH = 64
RNG = np.random.default_rng(0)
MATRICES = [random_tensor("F32", (WIDTH, WIDTH), RNG, WIDTH**-0.5) for _ in range(3)]
VECTOR = RNG.uniform(0.5, 1.5, WIDTH)
BATCH = Batch([Span(0, 3, [0])], embeddings=RNG.standard_normal((3, WIDTH)))
OPS = ["product", "product", "biased", "norm", "head norm", "add", "glu", "export"]


def run(backend, steps):
    """Each step takes two earlier results, counted from the last."""
    matrices = [backend.load_matrix(tensor) for tensor in MATRICES]
    vector, half = backend.load_vector(VECTOR), backend.load_vector(VECTOR[:32])
    exported = np.zeros((len(steps), 4, WIDTH), np.float32)

    def forward(ops, batch):
        results = [ops.given(batch, WIDTH)]
        for number, (op, *ages) in enumerate(steps):
            x, y = (results[-1 - age % len(results)] for age in ages)
            if op in ("product", "biased"):
                results.append(ops.matmul(x, matrices[number % 3], vector if op == "biased" else None))
            elif op == "norm":
                results.append(ops.rms_norm(x, vector, 1e-5))
            elif op == "head norm":
                results.append(ops.rms_norm(x.reshape(-1, 2, 32), half, 1e-5).reshape(-1, WIDTH))
            elif op == "export":
                ops.export(x, exported[number])
            else:
                results.append(x + y if op == "add" else ops.glu(x, y, "sigmoid"))
        return results[-1]

    return np.concatenate([backend.record(forward, 4)(BATCH), *exported])


@settings(max_examples=100)
@given(
    st.lists(st.tuples(st.sampled_from(OPS), st.integers(0, 3), st.integers(0, 3)), min_size=2, max_size=9)
)
@example([("product", 0, 0), ("product", 1, 0), ("add", 0, 1)])  # two products for one sum
@example([("product", 0, 0), ("product", 1, 0), ("glu", 0, 1)])  # up before gate
@example([("product", 0, 0), ("product", 1, 0), ("product", 2, 0), ("glu", 1, 0), ("add", 0, 3)])
@example([("norm", 0, 0), ("product", 0, 0), ("product", 2, 0), ("glu", 1, 0)])  # only the gate is normed
@example([("norm", 0, 0), ("norm", 0, 0), ("product", 0, 0), ("add", 0, 1)])
@example([("product", 0, 0), ("add", 0, 1), ("product", 2, 0), ("add", 0, 1)])
def test_fusion_changes_no_result(steps):
    with WebGpuBackend(1, checked=False) as backend:
        found = run(backend, steps)
    np.testing.assert_allclose(found, run(open_backend("reference", 1), steps), rtol=1e-4, atol=1e-4)
