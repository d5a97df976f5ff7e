"""SmolVLM-256M-Instruct, on its real weights. A tile is costly, so most pictures here have one."""

import base64
import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from refllm import Llama
from refllm.api import LoadOptions, TextModel
from refllm.cli.main import main
from refllm.convert import resolve_model, resolve_projector
from refllm.convert.resolve import resolve_source
from tests.images import families
from tests.images.helpers import data_url, plain, user
from tests.logits import kl
from tests.outside import peer_path, run_python
from tests.server.serving import serving

pytestmark = pytest.mark.real

REPO = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = ("--image-max-tokens", "64")
READ, NAME = "What word is written in the image?", "What color is the circle?"
# The rows and columns of tiles, and the length of transformers' prompt for "What is this?".
SHAPES = {
    (640, 480): (3, 4, 874),
    (100, 100): (4, 4, 1139),
    (2000, 300): (1, 4, 344),
    (300, 1100): (4, 2, 611),
}


def drawn(word=None, colour=None):
    picture = Image.new("RGB", (512, 512), "white")
    if word:
        ImageDraw.Draw(picture).text((256, 256), word, "black", ImageFont.load_default(100), "mm")
    else:
        ImageDraw.Draw(picture).ellipse((96, 96, 416, 416), colour)
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture(scope="module")
def client():
    with serving(
        resolve_model(repo=REPO), "--mmproj", resolve_projector(repo=REPO), *ONE_TILE, "-c", 512
    ) as client:
        yield client


def test_the_command_line_needs_only_the_repository(tmp_path, capfd):
    (tmp_path / "photo.png").write_bytes(drawn("GARDEN"))
    flags = ["--image", str(tmp_path / "photo.png"), *ONE_TILE, "-st", "--temp", "0", "-n", "12", "-t", "1"]
    assert not main(["cli", "-hf", REPO, "-p", READ, *flags])
    assert "garden" in capfd.readouterr().out.lower()


def test_llama_names_a_colour():
    options = {
        "mmproj": resolve_projector(repo=REPO),
        "image_max_tokens": 64,
        "n_threads": 1,
        "verbose": False,
    }
    with Llama(resolve_model(repo=REPO), **options) as llm:
        reply = llm.create_chat_completion([user(drawn(colour="green"), NAME)], temperature=0, max_tokens=12)
    assert "green" in reply["choices"][0]["message"]["content"].lower()
    assert reply["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("data", "question", "answer"),
    [(drawn("PLANET"), READ, "planet"), (drawn(colour="blue"), NAME, "blue")],
    ids=["word", "colour"],
)
def test_each_of_the_servers_apis_sees(client, data, question, answer):
    reply = client.chat([user(data, question)], temperature=0, max_tokens=12, ignore_eos=False)
    text = reply["choices"][0]["message"]["content"]
    assert answer in text.lower()

    parts = [{"type": "input_image", "image_url": data_url(data)}, {"type": "input_text", "text": question}]
    reply = client.post(
        "/v1/responses", input=[{"role": "user", "content": parts}], temperature=0, max_output_tokens=12
    )
    assert reply["output"][0]["content"][0]["text"] == text

    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    parts = [{"type": "image", "source": source}, {"type": "text", "text": question}]
    reply = client.post(
        "/v1/messages", messages=[{"role": "user", "content": parts}], temperature=0, max_tokens=12
    )
    assert reply["content"][0]["text"] == text


def test_the_chat_page_sees(client):
    from playwright.sync_api import expect

    from tests.server.browsing import chromium, fresh_chat

    with chromium() as browser, fresh_chat(browser) as chat:
        chat.open(client.url)
        chat.page.locator("#files").set_input_files(
            {"name": "a.png", "mimeType": "image/png", "buffer": drawn("PLANET")}
        )
        expect(chat.button("Remove picture 1")).to_be_visible()
        chat.say(READ, temperature=0, max_tokens=12)
        expect(chat.reply).to_contain_text("planet", ignore_case=True)


def opened(outtype="Q8_0", **options):
    repo = f"{REPO}:{outtype}"
    return TextModel(
        resolve_model(repo=repo), LoadOptions(mmproj=resolve_projector(repo=repo), threads=1, **options)
    )


def test_prompts_have_transformers_ids():
    with opened(backend="reference") as model:
        for size, (rows, columns, length) in SHAPES.items():
            tile = [49190] * 64
            expected = [1, 11126, 42]
            for row in range(rows):
                for column in range(columns):
                    expected += [49189, 49153 + 6 * row + column, *tile]
                expected.append(198 if row < rows - 1 else 1116)
            expected += [49189, 49152, *tile, 49189, 1780, 314, 451, 47, 49279, 198, 9519, 9531, 42]
            assert model.chat_prompt([user(plain("red", size=size), "What is this?")]).tokens == expected
            assert len(expected) == length


def _processed(parts, **options):
    import transformers

    folder = resolve_source(REPO)
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
        64,
    )
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts
    ]
    text = processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
    )
    images = [Image.open(io.BytesIO(part)) for part in parts if isinstance(part, bytes)]
    return processor(text=text, images=images, return_tensors="pt", **options)


@pytest.mark.peer
def test_ids_and_pixels_equal_those_of_transformers():
    noise = [families.noise_png(*size) for size in SHAPES]
    with opened(backend="reference") as model:
        for parts in [*((data, "What is this?") for data in noise), ("Compare", noise[2], "with", noise[3])]:
            prompt, theirs = model.chat_prompt([user(*parts)]), _processed(parts)
            assert prompt.tokens == theirs.input_ids[0].tolist()
            pixels = np.stack([tile.pixels for tile in prompt.images.values()]).transpose(0, 3, 1, 2)
            assert np.array_equal(pixels, np.rint((theirs.pixel_values[0].numpy() + 1) * 127.5))


@pytest.mark.peer
def test_logits_agree_with_transformers():
    import torch
    import transformers

    inputs = _processed([data := drawn("GARDEN")], do_image_splitting=False)
    ids = torch.cat([inputs.input_ids, torch.tensor([families.TOKENS])], dim=1)
    model = transformers.Idefics3ForConditionalGeneration.from_pretrained(
        resolve_source(REPO), dtype=torch.float32
    )
    with torch.no_grad():
        theirs = (
            model(input_ids=ids, pixel_values=inputs.pixel_values).logits[0, -len(families.TOKENS) :].numpy()
        )
    for outtype, cache, limit in (("BF16", "f32", 1e-8), ("F16", "f16", 1e-4), ("Q8_0", "f16", 0.05)):
        with opened(outtype, image_max_tokens=64, type_k=cache, type_v=cache) as ours:
            print(outtype, divergence := kl(theirs, families.our_logits(ours, data)).mean())
            assert divergence < limit


@pytest.mark.peer
def test_llama_cpps_own_conversions_run(tmp_path, capfd):
    converter = peer_path("source/convert_hf_to_gguf.py")
    for name, flags in (("model.gguf", []), ("mmproj.gguf", ["--mmproj"])):
        run_python(
            converter,
            resolve_source(REPO),
            "--outtype",
            "f16",
            "--outfile",
            tmp_path / name,
            *flags,
            check=True,
        )
    (tmp_path / "photo.png").write_bytes(drawn("GARDEN"))
    files = [
        "-m",
        tmp_path / "model.gguf",
        "--mmproj",
        tmp_path / "mmproj.gguf",
        "--image",
        tmp_path / "photo.png",
    ]
    assert not main(
        ["cli", *map(str, files), *ONE_TILE, "-p", READ, "-st", "--temp", "0", "-n", "12", "-t", "1"]
    )
    assert "garden" in capfd.readouterr().out.lower()
