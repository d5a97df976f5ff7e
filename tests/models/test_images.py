"""From an image file to the logits of the text after it."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from refllm.backends import open_backend
from refllm.cli.main import main
from refllm.convert import convert_model
from refllm.errors import InvalidInputError, ModelFileError, UnsupportedError
from refllm.files import open_model
from refllm.models import architecture_of, load_model
from refllm.models.pictures import MAX_BYTES, decode_picture, fit_grid
from refllm.models.projector import IMAGE_END, IMAGE_START, Projector
from refllm.text import Tokenizer
from refllm.tools.synthetic import write_random_projector
from tests.files.raw_files import mutations
from tests.logits import Stepper, kl, peer_logits
from tests.models import hf_models
from tests.models.agreement import estimated_kl
from tests.models.hf_models import BEFORE_IMAGE, TOKENS, noise_png
from tests.outside import run_python
from tests.tiny_models import tiny_model


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = hf_models.write_checkpoint(
        tmp_path_factory.mktemp("m"), hf_models.stored_layout("qwen35-vision")
    )
    assert not main(["convert", str(folder), "--mmproj", "-o", str(folder / "mmproj.gguf")])
    return convert_model(folder, folder / "model.gguf"), folder / "mmproj.gguf"


@pytest.fixture(scope="module")
def synthetic(tmp_path_factory):
    folder = tmp_path_factory.mktemp("synthetic")
    write_random_projector(folder / "mmproj.gguf", "tiny", "Q8_0")
    return tiny_model(folder / "model.gguf", "Q8_0", like="qwen35"), folder / "mmproj.gguf"


def logits_after_image(paths, data, backend="reference", cache_type="f32", threads=1):
    file = open_model(paths[0])
    start, end = map(Tokenizer(file).token_id, (IMAGE_START, IMAGE_END))
    with open_backend(backend, threads) as opened:
        model = load_model(file, opened)
        projector = Projector(open_model(paths[1]), opened, model.config, cache_type=cache_type)
        (image,) = projector.prepare(data).tiles
        stepper, position = Stepper(model, 512, cache_type=cache_type), len(BEFORE_IMAGE) + 1
        stepper.step({0: [*BEFORE_IMAGE, start]})
        stepper.step({0: image.embeddings}, image.positions(position))
        positions = position + image.n_positions + np.arange(1 + len(TOKENS))
        return stepper.step({0: [end, *TOKENS]}, positions)[0][1:]


def projector_of(paths, overrides=None, **options):
    file = open_model(paths[0])
    config = architecture_of(file).read_config(file)
    return Projector(open_model(paths[1], overrides), open_backend("reference", 1), config, **options)


def saved(picture, kind, **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pixels_of(data):
    return np.asarray(decode_picture(data)).astype(int)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_logits_after_an_image_agree_with_stored_results_of_transformers(converted, backend):
    sample = hf_models.stored_sample("qwen35-vision", "image")
    assert estimated_kl(*sample, logits_after_image(converted, noise_png(230, 100), backend)) < 1e-9
    assert estimated_kl(*sample, logits_after_image(converted, noise_png(231, 100), backend)) > 1e-3


@pytest.mark.peer
@pytest.mark.parametrize("size", [(230, 100), (96, 160), (20, 33), (80, 400)])
def test_logits_after_an_image_agree_with_transformers_and_llama_cpp(converted, size, tmp_path):
    (path := tmp_path / "image.png").write_bytes(noise_png(*size))
    model, _ = hf_models.transformers_model("qwen35-vision", tmp_path)
    ours = logits_after_image(converted, path.read_bytes())
    assert kl(hf_models.transformers_logits_after_image(model, path.read_bytes()), ours).mean() < 1e-9
    theirs = peer_logits(converted[0], TOKENS, "exact", (converted[1], path, "Q:<__media__>"))
    assert kl(theirs, ours).mean() < 1e-5  # llama.cpp's GELU is a table


@pytest.mark.peer
def test_a_quantized_projector_strays_no_further_than_in_llama_cpp(synthetic, tmp_path):
    (path := tmp_path / "image.png").write_bytes(data := noise_png(230, 100))
    exact, fast = logits_after_image(synthetic, data), logits_after_image(synthetic, data, "cpu", "f16")
    theirs = peer_logits(synthetic[0], TOKENS, "default", (synthetic[1], path, "Q:<__media__>"))
    assert np.median(kl(exact, fast)) <= 1.25 * np.median(kl(exact, theirs)) < 0.05


def test_an_image_gives_the_same_bits_on_any_number_of_threads(synthetic):
    one, two = (logits_after_image(synthetic, noise_png(230, 100), "cpu", "f16", n) for n in (1, 2))
    assert np.array_equal(one, two)
    assert kl(logits_after_image(synthetic, noise_png(230, 100)), one).mean() < 0.05


def test_no_weight_is_loaded_until_embeddings_are_wanted(synthetic, monkeypatch):
    projector, loaded = projector_of(synthetic), []
    monkeypatch.setattr(projector.backend, "load_matrix", lambda tensor: loaded.append(tensor) or tensor)
    (image,) = projector.prepare(noise_png(230, 100)).tiles
    assert (image.rows, image.columns, image.n_positions, loaded) == (3, 7, 7, [])
    assert image.embeddings.shape == (21, 256)
    count = len(loaded)
    assert len(projector.prepare(noise_png(64, 128)).tiles[0].embeddings) == 8
    assert len(loaded) == count > 0


@pytest.mark.slow
def test_a_full_size_projector_that_is_not_used_takes_under_10_mb(tmp_path):
    write_random_projector(tmp_path / "mmproj.gguf", "bonsai-27b", "Q8_0")
    tiny_model(tmp_path / "model.gguf", "Q8_0", like="qwen35", width=5120, n_layers=1)
    script = """
import re, sys
from refllm.cli.main import main
assert not main("cli -m model.gguf --backend reference -t 1 -p Hi -st -n 2 -s 1".split() + sys.argv[1:])
print("", re.search(r"VmHWM:\\s*(\\d+) kB", open("/proc/self/status").read())[1], "PIL" in sys.modules)
"""
    (without, _), (peak, has_pillow) = (
        run_python("-c", script, *flags, cwd=tmp_path, check=True).stdout.split()[-2:]
        for flags in ([], ["--mmproj", "mmproj.gguf"])
    )
    (tmp_path / "mmproj.gguf").unlink()
    print(without, peak)
    assert 1024 * (int(peak) - int(without)) < 10e6 and has_pillow == "False"


def test_the_digest_follows_the_pixels_and_not_the_file(synthetic):
    picture, projector = Image.open(io.BytesIO(noise_png(64, 128))), projector_of(synthetic)

    def prepare(data):
        return projector.prepare(data).tiles[0]

    digest = prepare(saved(picture, "PNG")).digest
    assert prepare(saved(picture, "WEBP", lossless=True)).digest == digest
    picture.putpixel((5, 5), (1, 2, 3))
    assert prepare(saved(picture, "PNG")).digest != digest
    assert len({prepare(saved(Image.new("L", size), "PNG")).digest for size in ((64, 128), (128, 64))}) == 2


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "expected"),
    [
        ("RGB", (200, 30, 90), "JPEG", (200, 30, 90)),
        ("RGB", (200, 30, 90), "WEBP", (200, 30, 90)),
        ("L", 70, "JPEG", (70, 70, 70)),
        ("I;16", 70 * 257, "PNG", (70, 70, 70)),
        ("1", 1, "PNG", (255, 255, 255)),
        ("P", (200, 30, 90), "GIF", (200, 30, 90)),
        ("CMYK", (255, 0, 0, 0), "JPEG", (0, 255, 255)),
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)),
        ("RGBA", (0, 0, 255, 128), "WEBP", (127, 127, 255)),
        ("LA", (0, 128), "PNG", (127, 127, 127)),
    ],
)
def test_every_kind_of_colour_becomes_rgb(mode, colour, kind, expected):
    assert np.abs(pixels_of(saved(Image.new(mode, (64, 32), colour), kind)) - expected).max() <= 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright(kind):
    picture, exif = Image.new("RGB", (64, 32)), Image.Exif()
    picture.paste("white", (0, 0, 32, 32))
    exif[0x0112] = 6  # the left edge belongs at the top
    pixels = pixels_of(saved(picture, kind, exif=exif))
    assert pixels.shape == (64, 32, 3) and pixels[:28].min() > 240 and pixels[36:].max() < 15


@pytest.mark.parametrize(
    ("size", "limits", "grid"),
    [
        ((480, 640), (8, 4096), (15, 20)),
        ((80, 112), (8, 4096), (2, 4)),  # halves round to even
        ((1, 1), (8, 4096), (3, 3)),
        ((3000, 4000), (8, 4096), (55, 73)),
        ((32, 6400), (1, 16), (1, 16)),
        ((10, 10), (8, 8), (2, 2)),  # the upper limit wins
    ],
)
def test_an_image_is_scaled_to_fit_its_token_limits(size, limits, grid):
    assert fit_grid(*size, 32, *limits) == grid


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize(
    ("size", "message"),
    [
        ((9000, 9000), "too many"),
        ((11000, 11000), "too many"),
        ((10**6, 10**6), "too many"),
        ((9000, 9), "narrow"),
    ],
)
def test_a_size_out_of_bounds_is_refused_from_the_header_alone(size, message):
    data = noise_png(4, 4)
    header = b"IHDR" + struct.pack(">II", *size) + data[24:29]
    with pytest.raises(InvalidInputError, match=message):
        pixels_of(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


def test_what_is_not_a_whole_image_is_refused():
    tiff = saved(Image.new("RGB", (8, 8)), "TIFF")
    for data in (b"", b"<svg/>", tiff, noise_png(64, 64)[:3000], bytes(MAX_BYTES + 1)):
        with pytest.raises(InvalidInputError, match="image"):
            pixels_of(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_a_damaged_image_gives_pixels_or_our_error(kind):
    refused = 0
    for data in mutations(saved(Image.open(io.BytesIO(noise_png(40, 40))), kind), 40, 200):
        try:
            assert pixels_of(data).shape[2] == 3
        except InvalidInputError:
            refused += 1
    assert refused


def test_a_projector_that_does_not_fit_is_refused_when_opened(synthetic, converted, tmp_path):
    with pytest.raises(ModelFileError, match="width 96"):
        projector_of((synthetic[0], converted[1]))
    with pytest.raises(ModelFileError, match="or qwen35 model"):
        projector_of((tiny_model(tmp_path / "llama.gguf"), synthetic[1]))
    with pytest.raises(ModelFileError, match="not an image projector"):
        projector_of((synthetic[0], synthetic[0]))
    with pytest.raises(ModelFileError, match="--mmproj"):
        projector_of((synthetic[1], synthetic[1]))
    with pytest.raises(UnsupportedError, match="'ldp'"):
        projector_of(synthetic, {"clip.projector_type": "ldp"})
    with pytest.raises(UnsupportedError, match=r"v\.blk\.1"):
        projector_of(synthetic, {"clip.vision.block_count": 1})
    with pytest.raises(InvalidInputError, match="9 to 4"):
        projector_of(synthetic, min_tokens=9, max_tokens=4)
