from dataclasses import replace

import numpy as np
import pytest

from refllm.errors import InvalidInputError
from refllm.quant import FORMATS, dequantize, quantize
from refllm.quant.feedback import ErrorFeedback, takes_feedback

BY_COLUMN = [name for name, format in FORMATS.items() if format.codes and format.codes.store]
BY_GROUP = [name for name in BY_COLUMN if FORMATS[name].codes.groups]
BY_BLOCK = [name for name, format in FORMATS.items() if takes_feedback(format) and name not in BY_COLUMN]


def correlated(n_tokens, seed, width=256):
    """Inputs that mostly lie in 24 directions, with columns of unequal size."""
    fixed, rng = np.random.default_rng(0), np.random.default_rng(seed)
    x = rng.standard_normal((n_tokens, 24)) @ fixed.standard_normal((24, width))
    return ((x + 2 * rng.standard_normal(x.shape)) * fixed.lognormal(0, 0.5, width)).astype(np.float32)


def hessian(x):
    return x.T @ x / len(x)


def costs_of(feedback, format):
    (strip,) = feedback.strips(format)
    return strip.costs


def without_groups(name):
    return replace(FORMATS[name], codes=replace(FORMATS[name].codes, groups=None))


WEIGHTS = np.random.default_rng(3).normal(0, 0.1, (48, 256)).astype(np.float32)


@pytest.mark.parametrize("name", BY_COLUMN)
def test_feedback_cuts_the_error_on_inputs_that_it_has_not_seen(name):
    feedback, unseen = ErrorFeedback(hessian(correlated(2048, 1)), damping=0.1), correlated(512, 2)
    plain, fed = quantize(WEIGHTS, name, feedback.importance), feedback.quantize(WEIGHTS, name)
    before, after = (np.square(unseen @ (dequantize(each) - WEIGHTS).T).mean() for each in (plain, fed))
    assert after < 0.5 * before


@pytest.mark.parametrize("name", BY_COLUMN)
def test_without_groups_the_encoders_scales_stay(name):
    feedback, format = ErrorFeedback(hessian(correlated(2048, 1)), damping=0.1), without_groups(name)
    plain, fed = quantize(WEIGHTS, format, costs_of(feedback, format)), feedback.quantize(WEIGHTS, format)
    for field in set(format.block.names) - {"qs", "qh", "ql", "hmask"}:
        assert np.array_equal(plain.blocks[field], fed.blocks[field])


@pytest.mark.parametrize("name", BY_GROUP)
def test_choosing_each_groups_scale_in_turn_beats_keeping_the_encoders(name):
    """With inputs of one size, as an FFN's nearly are. Unequal ones gain more from a free order."""
    inputs = correlated(2048, 1)
    h = hessian(inputs / inputs.std(axis=0))
    feedback = ErrorFeedback(h, damping=0.1)
    errors = (dequantize(feedback.quantize(WEIGHTS, f)) - WEIGHTS for f in (name, without_groups(name)))
    in_turn, kept = (np.vdot(each @ h, each) for each in errors)
    assert in_turn < 0.95 * kept


def test_rounding_by_groups_shrinks_the_weights_less():
    both = quantize(WEIGHTS, "Q2_K"), ErrorFeedback(np.eye(256)).quantize(WEIGHTS, "Q2_K")
    plain, fed = (1 - np.vdot(dequantize(each), WEIGHTS) / np.vdot(WEIGHTS, WEIGHTS) for each in both)
    assert 0 < fed < plain


@pytest.mark.parametrize("name", ["Q4_0", "Q3_K"])
def test_fixed_inputs_get_almost_exact_outputs(name):
    h, sink = hessian(correlated(2048, 1)), correlated(1, 5)
    both = ErrorFeedback(h), ErrorFeedback(h, fixed_inputs=10 * sink)
    errors = (dequantize(feedback.quantize(WEIGHTS, name)) - WEIGHTS for feedback in both)
    without, with_it = (np.square(each @ sink.T).mean() for each in errors)
    assert with_it < 0.05 * without
    with pytest.raises(InvalidInputError, match="fixed inputs must be finite, with 256 columns"):
        ErrorFeedback(h, fixed_inputs=sink[:, :64])


def test_a_matrix_without_rows_stays_empty():
    assert ErrorFeedback(np.eye(256)).quantize(WEIGHTS[:0], "Q4_K").shape == (0, 256)


@pytest.mark.parametrize(("bad", "message"), [(np.nan, "NaN"), (1e12, "overflow Q3_K")])
def test_rounding_by_groups_refuses_what_the_encoder_does(bad, message):
    weights = WEIGHTS.copy()
    weights[3, 7] = bad
    with pytest.raises(InvalidInputError, match=message):
        ErrorFeedback(np.eye(256)).quantize(weights, "Q3_K")


@pytest.mark.parametrize("name", BY_COLUMN)
def test_with_independent_inputs_it_is_plain_rounding(name):
    feedback = ErrorFeedback(np.diag(np.linspace(1, 5, 256)))
    format = without_groups(name)
    plain, fed = quantize(WEIGHTS, format, costs_of(feedback, format)), feedback.quantize(WEIGHTS, format)
    assert np.abs(dequantize(fed) - WEIGHTS) == pytest.approx(np.abs(dequantize(plain) - WEIGHTS), abs=1e-6)


@pytest.mark.parametrize("name", BY_BLOCK)
def test_codebook_formats_get_feedback_from_block_to_block(name):
    weights = WEIGHTS.reshape(-1, 1024)
    feedback, unseen = ErrorFeedback(hessian(correlated(2048, 1, 1024))), correlated(256, 2, 1024)
    plain, fed = quantize(weights, name, feedback.importance), feedback.quantize(weights, name)
    before, after = (np.square(unseen @ (dequantize(each) - weights).T).mean() for each in (plain, fed))
    assert after < 0.7 * before


def test_it_equals_the_textbook_form_that_inverts_the_hessian():
    """In three strips, one of them short, with the scales that it chose."""
    h = hessian(correlated(2048, 1, 608)).astype(np.float64)
    feedback, weights = ErrorFeedback(h, damping=0.2), np.random.default_rng(3).normal(0, 0.1, (24, 608))
    packed = feedback.quantize(weights, "Q4_0")
    scales = packed.blocks["d"].astype(float).repeat(32, axis=1)
    inverse = np.linalg.inv(h + np.diag(0.2 * h.diagonal() + 0.01 * h.diagonal().mean()))
    for i in np.concatenate([strip.columns.start + strip.order for strip in feedback.strips(packed.format)]):
        rounded = np.rint(weights[:, i] / scales[:, i]).clip(-8, 7) * scales[:, i]
        weights -= np.outer(weights[:, i] - rounded, inverse[i] / inverse[i, i])
        inverse -= np.outer(inverse[i], inverse[i] / inverse[i, i])
    rows_alike = np.isclose(dequantize(packed), weights, atol=1e-5).all(axis=1)
    assert rows_alike.mean() > 0.9  # one near tie changes the rest of its row


@pytest.mark.parametrize("name", ["Q4_1", "Q4_K", "Q6_K"])
def test_zero_blocks_and_inputs_that_were_never_active_do_no_harm(name):
    weights = WEIGHTS.copy()
    zero_block = np.s_[:8, : max(64, FORMATS[name].block_size)]
    weights[zero_block] = 0
    for h in (np.zeros((256, 256)), hessian(correlated(3, 1) * (np.arange(256) % 2))):
        decoded = dequantize(ErrorFeedback(h).quantize(weights, name))
        assert not decoded[zero_block].any()
        assert (decoded - weights).std() < 0.02
    with pytest.raises(InvalidInputError, match="square and finite"):
        ErrorFeedback(np.full((2, 2), np.nan))
    with pytest.raises(InvalidInputError, match="with 64 columns"):
        ErrorFeedback(np.eye(64)).quantize(WEIGHTS, "Q4_0")
