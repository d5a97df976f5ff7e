"""A recorded pass chooses its output rows after the last op that mixes tokens, and no result shows that."""

import numpy as np
import pytest

from refllm.backends import Batch, CacheSpec, Span, open_backend
from refllm.backends.cpu.kernels import matmul
from refllm.backends.tape import Tape
from refllm.errors import InvalidInputError
from refllm.quant import random_tensor

RNG = np.random.default_rng(0)
WIDTH, TOKENS = 64, 12
EMBEDDINGS = RNG.standard_normal((TOKENS, WIDTH))


@pytest.fixture(scope="module")
def backend():
    with open_backend("cpu", 2) as backend:
        yield backend


def batch_for(outputs):
    return Batch([Span(0, TOKENS, [0])], embeddings=EMBEDDINGS, outputs=np.array(outputs, int))


def layer(backend):
    """A product, attention, and two more products. It returns those two, with the residual added."""
    first, up, down = (backend.load_matrix(random_tensor("Q8_0", (WIDTH, WIDTH), RNG)) for _ in range(3))
    cache = backend.new_cache(CacheSpec(1, WIDTH), 1)

    def forward(ops, batch):
        x = ops.given(batch, WIDTH)
        heads = ops.matmul(x, first).reshape(-1, 1, WIDTH)
        ops.store(cache, heads, heads, batch)
        hidden = ops.matmul(ops.attend(heads, cache, batch, 0.01).reshape(-1, WIDTH), up)
        return hidden, x + ops.matmul(hidden, down)

    return forward


def rows_of_products(backend, forward, batch):
    launches = Tape(backend, forward, TOKENS, TOKENS).launches
    return [each.arguments[-1].shape[0].of(batch) for each in launches if each.kernel is matmul.multiply]


@pytest.mark.parametrize("outputs", [[], [11], [7, 2, 2], list(range(TOKENS))], ids=str)
def test_products_after_the_last_attention_take_only_the_wanted_rows(backend, outputs):
    run_layer = layer(backend)
    batch = batch_for(outputs)

    def forward(ops, batch):
        return ops.select(run_layer(ops, batch)[1], batch)

    assert rows_of_products(backend, forward, batch) == [TOKENS, len(outputs), len(outputs)]
    assert np.array_equal(backend.record(forward, TOKENS)(batch), backend.to_numpy(forward(backend, batch)))


@pytest.mark.parametrize(("export_first", "rows"), [(True, [12, 12, 1]), (False, [12, 12, 1, 1])])
def test_an_export_still_gets_every_row(backend, export_first, rows):
    run_layer = layer(backend)
    batch = batch_for([11])
    exported = np.zeros((TOKENS, WIDTH), np.float32)

    def forward(ops, batch):
        hidden, x = run_layer(ops, batch)
        if export_first:
            ops.export(hidden, exported)
        result = ops.select(x, batch)
        if not export_first:
            ops.export(hidden, exported)
        return result

    hidden, x = map(backend.to_numpy, run_layer(backend, batch))
    assert np.array_equal(backend.record(forward, TOKENS)(batch), x[11:])
    assert np.array_equal(exported, hidden)
    assert rows_of_products(backend, forward, batch) == rows


def test_rows_cannot_be_selected_twice(backend):
    def forward(ops, batch):
        return ops.select(ops.scale(ops.select(ops.given(batch, WIDTH), batch), 2), batch)

    with pytest.raises(InvalidInputError, match="select needs a tensor of shape"):
        backend.record(forward, TOKENS)
