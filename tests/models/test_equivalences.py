"""On `cpu`, how the tokens are batched and where the layers run changes no bit of the result."""

import numpy as np
import pytest

from refllm.backends import Batch, Span, open_backend
from refllm.errors import InvalidInputError
from refllm.files import open_model
from refllm.models import load_model
from tests.logits import Stepper, our_logits
from tests.tiny_models import ALL_SHAPES, tiny_model
from tests.tiny_vocab import N_VOCAB

TOKENS, OTHERS = np.random.default_rng(0).integers(N_VOCAB, size=(2, 140))  # past a window and two pages


@pytest.fixture(scope="module")
def cpu():
    with open_backend("cpu", 1) as backend:
        yield backend


@pytest.fixture(scope="module", params=ALL_SHAPES)
def path(request, tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model") / "m.gguf", "Q4_0", like=request.param)


@pytest.fixture(scope="module")
def model(path, cpu):
    return load_model(open_model(path), cpu, n_ctx=140)


@pytest.fixture(scope="module")
def whole(model):
    return Stepper(model, 140).feed(TOKENS)


def test_cached_chunked_and_threaded_equal_whole(path, model, whole):
    assert np.isfinite(whole).all()
    for n_batch in (1, 7, 65) if model.config.causal else ():
        assert np.array_equal(Stepper(model, 140, n_batch).feed(TOKENS), whole), n_batch
    assert np.array_equal(our_logits(path, TOKENS, threads=2), whole)


def test_batched_equals_alone(model, whole):
    stepper = Stepper(model, 140, n_sequences=3)
    if model.config.causal:
        first = stepper.step({0: OTHERS[:9], 1: TOKENS[:70]})[1]
        second = stepper.step({1: TOKENS[70:71], 2: OTHERS[:80], 0: OTHERS[9:10]})[0]
        together = np.concatenate([first, second, stepper.step({2: OTHERS[80:], 1: TOKENS[71:]})[1]])
    else:
        together = stepper.step({0: OTHERS[:9], 1: TOKENS, 2: OTHERS})[1]
    assert np.array_equal(together, whole)


def test_ranges_of_layers_chain_to_the_whole_and_taps_see_their_inputs(path, cpu, model, whole):
    n_layers, taps = model.config.n_layers, {index: np.zeros((512, 256), np.float32) for index in (0, 1)}
    assert np.array_equal(Stepper(model, 140, taps=taps).feed(TOKENS), whole)
    x = TOKENS
    for layers in (range(1), range(1, n_layers)):
        x = Stepper(load_model(open_model(path), cpu, layers, n_ctx=140), 140).feed(x)
        assert layers.start or np.array_equal(taps[1][:140], x[:, :256])  # Gemma 4 passes more on
    assert np.array_equal(x, whole) and taps[0].any()


@pytest.mark.slow
def test_command_r_plus_has_its_norm_for_each_head_on_cpu_too(tmp_path):
    """It has no tiny shape, because llama.cpp would need 64 layers."""
    path = tiny_model(tmp_path / "m.gguf", like="command-r", optional=("attn_q_norm.weight",))
    whole = our_logits(path, TOKENS, threads=1)
    assert np.array_equal(our_logits(path, TOKENS, threads=1, n_batch=7), whole)
    np.testing.assert_allclose(whole, our_logits(path, TOKENS, "reference", threads=1), atol=0.01)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_sequence_resumes_from_a_state_that_was_kept_in_the_middle_of_a_span(backend, tmp_path):
    with open_backend(backend, 1) as opened:
        model = load_model(open_model(tiny_model(tmp_path / "m.gguf", like="qwen35")), opened)
        run = Stepper(model, 64, n_sequences=2, cache_type="f32").program
        whole = run(Batch([Span(0, 20, [0])], TOKENS[:20], state_out=[-1] * 11 + [1] + [-1] * 7 + [0]))
        run(Batch([Span(12, 5, [0])], OTHERS[:5], state_in=[1]))  # a rejected draft leaves slot 1 as it was
        again = run(Batch([Span(12, 8, [0])], TOKENS[12:20], state_in=[1]))
        np.testing.assert_allclose(again, whole[12:], rtol=0, atol=0 if backend == "cpu" else 1e-3)
        for state_in, message in (([-1], "must name the state"), ([2], "outside a store of 2")):
            with pytest.raises(InvalidInputError, match=message):
                run(Batch([Span(12, 1, [0])], [1], state_in=state_in))


@pytest.mark.parametrize(
    ("state_in", "state_out"), [([0, 1], [1, -1]), ([0, 1], [2, 2]), ([0], [0, 1]), ([0, -2], [0, 1])]
)
def test_a_batch_refuses_state_slots_that_clash_or_do_not_fit(state_in, state_out):
    with pytest.raises(InvalidInputError, match="state"):
        Batch([Span(1, 1, [0]), Span(1, 1, [1])], [1, 2], state_in=state_in, state_out=state_out)
