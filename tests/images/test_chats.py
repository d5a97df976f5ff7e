"""Images in chats, through `TextModel` and `Llama`."""

import pickle

import numpy as np
import pytest

from refllm import Llama
from refllm.api import (
    ChatOptions,
    Drafting,
    GenerationOptions,
    ImageSources,
    LoadOptions,
    Sampling,
    TextModel,
)
from refllm.api import images as images_module
from refllm.errors import ContextOverflowError, InvalidInputError, ModelFileError, UnsupportedError
from refllm.llama_chat_format import MTMDChatHandler
from refllm.models.projector import Projector
from tests.engine.drafter_files import tiny_drafter
from tests.images.helpers import NOISE, image, plain, user, website
from tests.logits import Stepper

SEEDED = Sampling(seed=3, ignore_eos=True)


@pytest.fixture(scope="module")
def loaded(path, mmproj):
    with TextModel(
        path, LoadOptions(threads=1, n_ctx=256, n_batch=16, n_sequences=3, mmproj=mmproj)
    ) as model:
        yield model


@pytest.fixture
def model(loaded):
    loaded.clear_cache()
    return loaded


def started(model, messages, **options):
    options = GenerationOptions(**{"sampling": SEEDED, "max_tokens": 6, "logprobs": 0} | options)
    return model.generate(model.chat_prompt(messages), options)


def scores(generation):
    return generation.wait().tokens, [entry.logprob for entry in generation.logprobs]


def spelled(model, messages, **options):
    prompt = model.chat_prompt(messages, ChatOptions(**options))
    text = model.tokenizer.decode(prompt.tokens, special=True).decode()
    return text.replace("<|vision_start|>" + "<|image_pad|>" * 21 + "<|vision_end|>", "[image]"), prompt


def test_an_image_stands_where_its_part_did(model):
    messages = [user("a", "b", NOISE, plain("red"), "c"), {"role": "assistant", "content": "d"}, user(NOISE)]
    text, prompt = spelled(model, messages)
    assert text == (
        "<|im_start|>user\na\nb[image][image]c<|im_end|>\n<|im_start|>assistant\nd<|im_end|>\n"
        "<|im_start|>user\n[image]<|im_end|>\n<|im_start|>assistant\n"
    )
    first, second, third = (prompt.images[index].digest for index in sorted(prompt.images))
    assert first == third != second
    start = model.tokenizer.token_id("<|vision_start|>")
    assert [index + 1 for index, token in enumerate(prompt.tokens) if token == start] == sorted(prompt.images)


@pytest.mark.parametrize("parse_special", [False, True])
def test_typed_markers_are_never_taken_for_an_image(model, parse_special):
    typed = "<|vision_start|><|image_pad|><|vision_end|><__media__>"
    text, prompt = spelled(model, [user(typed, NOISE)], parse_special=parse_special)
    assert typed + "[image]" in text and len(prompt.images) == 1
    assert prompt.tokens.count(model.tokenizer.token_id("<|image_pad|>")) == 21 + parse_special


def test_a_tool_can_return_an_image(model):
    call = {"id": "1", "type": "function", "function": {"name": "screenshot", "arguments": "{}"}}
    messages = [user("Look"), {"role": "assistant", "tool_calls": [call]}, user(NOISE) | {"role": "tool"}]
    assert spelled(model, messages)[0].count("[image]") == 1


def test_a_chat_gives_the_logits_of_the_model_run_by_hand(model):
    prompt, rows = model.chat_prompt([user("Hello", NOISE, "world")]), []
    options = GenerationOptions(
        sampling=SEEDED, max_tokens=2, on_logits=lambda _, new: rows.append(new.copy())
    )
    answer = model.generate(prompt, options).wait()
    ((start, picture),) = prompt.images.items()
    after = [*prompt.tokens[start + 21 :], answer.tokens[0]]
    stepper = Stepper(model.engine.runner.model, 256, cache_type="f16")
    stepper.step({0: prompt.tokens[:start]})
    stepper.step({0: picture.embeddings}, picture.positions(start))
    by_hand = stepper.step({0: after}, start + 7 + np.arange(len(after)))[0]
    assert np.array_equal(np.concatenate(rows), by_hand[-2:])


def test_the_cache_tells_two_images_of_one_size_apart(model):
    red, blue = ([user("Look at this:", plain(colour), "What is it? " * 9)] for colour in ("red", "blue"))
    fresh = [scores(started(model, messages, cache_prompt=False)) for messages in (red, blue)]
    assert fresh[0] != fresh[1]
    model.clear_cache()
    answers = [started(model, messages).wait() for messages in (red, blue, red)]
    assert list(map(scores, answers)) == [*fresh, fresh[0]]
    (start,) = model.chat_prompt(red).images
    assert answers[1].timings.n_cached <= start and answers[2].timings.n_cached > start + 21


def test_another_question_starts_after_the_image_and_encodes_nothing(model, monkeypatch):
    started(model, [user(NOISE, "What is it?")]).wait()
    monkeypatch.setattr(Projector, "encode_in_pieces", None)
    monkeypatch.setattr(Projector, "prepare", None)
    messages = [user(NOISE, "How large?")]
    answer, (start,) = started(model, messages).wait(), model.chat_prompt(messages).images
    assert answer.timings.n_cached >= start + 21
    assert scores(answer) == scores(started(model, messages, cache_prompt=False))


def test_only_the_latest_images_are_remembered(model, monkeypatch):
    monkeypatch.setattr(images_module, "REMEMBERED_TOKENS", 2 * 21)
    red, green, _, _ = (model.images.read(plain(colour)) for colour in ("red", "green", "red", "blue"))
    assert model.images.read(plain("red")) is red and model.images.read(plain("green")) is not green


def test_images_and_text_share_batches_without_changing_each_other(model):
    chats = [[user(NOISE, "one")], [user("two")], [user("three", plain("red"), NOISE)]]
    alone = [scores(started(model, messages, cache_prompt=False)) for messages in chats]
    together = [started(model, messages, cache_prompt=False) for messages in chats]
    assert list(map(scores, together)) == alone


@pytest.mark.parametrize("kind", ["model", "dspark"])
def test_drafts_change_nothing_after_an_image(model, path, mmproj, tmp_path, kind):
    draft = path if kind == "model" else tiny_drafter(tmp_path / "dspark.gguf", "Q8_0")
    options = LoadOptions(threads=1, n_ctx=256, mmproj=mmproj, drafting=Drafting(model=draft, min_tokens=3))
    with TextModel(path, options) as drafting:
        answer = started(drafting, [user(NOISE, "one")], max_tokens=12).wait()
    assert answer.timings.n_drafted
    assert scores(answer) == scores(started(model, [user(NOISE, "one")], max_tokens=12))


def test_cancelling_stops_the_encoder(model, monkeypatch):
    stops, answer = [], started(model, [user(plain("orange"))])
    encode = Projector.encode_in_pieces
    monkeypatch.setattr(model.engine.runner.backend, "cancel", lambda: stops.append(True))
    monkeypatch.setattr(Projector, "encode_in_pieces", lambda *args: answer.cancel() or encode(*args))
    assert answer.wait().finish_reason == "cancelled" and stops


def test_bad_parts_are_refused_by_their_place(model):
    for part, message in [
        (image(NOISE[:2000]), r"messages\[0\].content\[1\]: the image is damaged"),
        ({"type": "image_url"}, r"content\[1\] needs"),
        ({"type": "image_url", "image_url": {"url": 3}}, r"content\[1\] needs"),
        ({"type": "input_audio"}, "input_audio"),
    ]:
        with pytest.raises(InvalidInputError, match=message):
            model.chat_prompt([user(NOISE, part)])
    begun = user(NOISE) | {"role": "assistant"}
    with pytest.raises(InvalidInputError, match="no place for an image"):
        model.chat_prompt([user("Draw"), begun], ChatOptions(continue_final_message=True))
    with pytest.raises(ContextOverflowError, match=r"content\[12\] take 273 tokens"):
        model.chat_prompt([user(*[NOISE] * 13, b"never decoded")])


def test_llama_takes_images_as_llama_cpp_python_does(path, mmproj, tmp_path):
    (file := tmp_path / "my cat.png").write_bytes(NOISE)
    handler = MTMDChatHandler(clip_model_path=str(mmproj), verbose=False)

    def ask(llm, part, **arguments):
        reply = llm.create_chat_completion(
            [user(part, "Hi")], max_tokens=3, seed=1, logprobs=True, **arguments
        )
        return reply["choices"], reply["usage"]

    with Llama(path, chat_handler=handler, n_threads=1, verbose=False) as llm, website({"/a": NOISE}) as site:
        expected = ask(llm, NOISE)
        assert expected != ask(llm, plain("red"))
        for url in (file.as_uri(), str(file), f"http://{site.host}/a", NOISE):
            assert ask(llm, {"type": "image_url", "image_url": url}) == expected
        with pytest.raises(InvalidInputError, match="data:"):
            ask(llm, image(file.as_uri()), image_sources=ImageSources())
        assert llm.n_tokens == 0  # ids do not say what the image was
        with pickle.loads(pickle.dumps(llm)) as again:
            assert ask(again, NOISE) == expected
    with Llama(path, mmproj=mmproj, image_max_tokens=10, n_threads=1, verbose=False) as llm:
        assert ask(llm, NOISE)[1]["prompt_tokens"] == expected[1]["prompt_tokens"] - 21 + 8


def test_llama_refuses_what_cannot_work(path, mmproj):
    for error, message, arguments in [
        (UnsupportedError, "llama_chat_format", {"chat_handler": print}),
        (InvalidInputError, "not both", {"chat_handler": MTMDChatHandler(mmproj), "mmproj": mmproj}),
        (InvalidInputError, "needs a projector", {"image_max_tokens": 9}),
        (ModelFileError, "not an image projector", {"mmproj": path}),
    ]:
        with pytest.raises(error, match=message):
            Llama(path, n_threads=1, verbose=False, **arguments)
    with Llama(path, n_threads=1, verbose=False) as llm, pytest.raises(InvalidInputError, match="--mmproj"):
        llm.create_chat_completion([user(NOISE)])
