"""The vision encoder inside the engine: in pieces, beside other requests, and under hooks."""

import numpy as np
import pytest

from refllm import Llama
from refllm.api import GenerationOptions, Sampling
from refllm.engine import scheduler
from refllm.errors import InvalidInputError
from refllm.models.vision.encoding import Encoding
from tests.images import families
from tests.images.helpers import NOISE, plain, user


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return families.converted(families.stored_checkpoint(tmp_path_factory.mktemp("vl"), "gemma3"))


@pytest.fixture
def model(paths):
    with families.opened(paths, "cpu", n_sequences=3) as model:
        yield model


@pytest.fixture
def pieces(monkeypatch):
    """The names of those that have run. Each step of the scheduler runs one."""
    names = []
    run = Encoding._run
    monkeypatch.setattr(
        Encoding, "_run", lambda self, step, *rest: names.append(step.result) or run(self, step, *rest)
    )
    monkeypatch.setattr(scheduler, "ENCODING_S", 0)
    monkeypatch.setattr(
        scheduler.Scheduler, "_last_step_s", property(lambda _: 0, lambda *_: None), raising=False
    )
    return names


def started(model, *parts, max_tokens=4, **options):
    options = GenerationOptions(sampling=Sampling(seed=3, ignore_eos=True), max_tokens=max_tokens, **options)
    return model.generate(model.chat_prompt([user(*parts)]), options)


def test_another_stream_gets_a_token_between_any_two_pieces(model, pieces):
    seen = []
    stream = started(model, "Hi", max_tokens=40, on_logits=lambda *_: seen.append(len(pieces)))
    looking = started(model, NOISE)
    results = [looking.wait().tokens, stream.wait().tokens]
    assert len(pieces) > 10 and set(seen) >= set(range(1, len(pieces) + 1))
    model.clear_cache()
    assert results == [started(model, NOISE).wait().tokens, started(model, "Hi", max_tokens=40).wait().tokens]


def test_a_cancelled_image_is_left_unfinished_and_does_no_harm(model, pieces):
    looking = started(model, NOISE)
    model.engine.run_until(lambda: len(pieces) == 5)
    looking.cancel()
    assert looking.wait().finish_reason == "cancelled" and len(pieces) == 5
    (tile,) = model.images.read(NOISE).tiles
    started(model, NOISE).wait()
    assert np.array_equal(tile.embeddings, model.images.projector.encode(tile.pixels))


def test_an_image_is_encoded_once_wherever_it_comes_again(model, pieces):
    for generation in [started(model, "One", NOISE), started(model, "Two", NOISE, "and", NOISE)]:
        generation.wait()
    started(model, "Three", NOISE, cache_prompt=False).wait()
    assert pieces.count("mm.out") == 1
    started(model, "Three", plain("red")).wait()
    assert pieces.count("mm.out") == 2


def test_images_whose_tokens_see_each_other_do_not_see_another_requests(model):
    chats = [(NOISE, "one"), ("two", plain("red")), ("three",)]
    together = [started(model, *parts, cache_prompt=False, logprobs=0) for parts in chats]
    scores = [[each.logprob for each in generation.wait().logprobs] for generation in together]
    for parts, expected in zip(chats, scores, strict=True):
        alone = started(model, *parts, cache_prompt=False, logprobs=0).wait()
        assert [each.logprob for each in alone.logprobs] == expected


def test_hooks_read_and_replace_inside_the_encoder(paths):
    def ask(image=NOISE):
        reply = llm.create_chat_completion([user(image)], max_tokens=2, seed=1, logprobs=True)
        return reply["choices"][0]["logprobs"]

    seen = {}
    with Llama(paths[0], mmproj=paths[1], n_threads=1, verbose=False) as llm:
        plainly = ask()
        with (
            llm.hook("v.*", lambda t: seen.update({t.name: t})),
            llm.hook("mm.*", lambda t: seen.update({t.name: t})),
        ):
            assert ask() == plainly
        assert {"v.patch_embd", "v.inputs", "v.blk.1.attn_q", "v.blk.1.mid", "v.out", "mm.out"} <= seen.keys()
        assert (seen["v.blk.1.out"].layer, seen["v.blk.1.out"].values.shape) == (1, (324, 48))
        with pytest.raises(InvalidInputError, match="vision encoder"):
            seen["mm.out"].logits()

        with llm.hook("v.blk.0.attend.weights", lambda t: seen.update(weights=t.values)):
            ask()
        assert seen["weights"].shape == (324, 2, 324) and seen["weights"][0, :, -1].all()

        with llm.hook("v.blk.0.out", lambda t: seen["v.blk.0.out"].values):
            assert ask(plain("blue")) == plainly
        assert ask(plain("blue")) != plainly  # what a hook made is not remembered
