"""`--image` and `/image`."""

import pytest

from refllm.files.stored_models import stored_models
from refllm.llama_chat_format import MTMDChatHandler
from tests.commands.conftest import run  # noqa: F401 (a fixture, which finds this folder's `path`)
from tests.commands.helpers import LETTERS, prompts
from tests.images import families
from tests.images.helpers import NOISE, plain


@pytest.fixture
def cli(run, mmproj, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    files = {"noise.png": NOISE, "my, red.jpg": plain("red", "JPEG"), "blue.webp": plain("blue", "WEBP")}
    for name, data in (files | {"broken.png": NOISE[:2000]}).items():
        (tmp_path / name).write_bytes(data)

    def cli(*args, command="cli", **options):
        return run(command, "--mmproj", mmproj, "-n", 12, "--verbose-prompt", *LETTERS, *args, **options)

    return cli


def n_images(result):
    return [prompt.count("<|vision_start|>") for prompt in prompts(result.err)]


def test_the_flag_and_the_command_give_the_same_reply(cli):
    flag = cli("--image", "my, red.jpg", "-p", "Hi", "-st")
    assert flag.out != cli("--image", "noise.png", "-p", "Hi", "-st").out
    assert "<|vision_end|>Hi" in prompts(flag.err)[0]
    for typed in (b"my, red.jpg", b"'my, red.jpg' ", rb"my,\ red.jpg"):
        assert cli(stdin=b"/image " + typed + b"\nHi\n").out == flag.out


def test_an_image_goes_with_one_message_and_stays_in_the_chat(cli):
    turns = b"a\nb\n/image blue.webp\n/regen\nc\n/image blue.webp\n/clear\nd\n/image noise.png\n"
    result = cli("--image", "noise.png,blue.webp", "--image", "noise.png", stdin=turns)
    assert n_images(result) == [3, 3, 3, 4, 0]
    assert "ended before a message" in result.err


def test_a_bad_image_is_named_and_the_chat_goes_on(cli):
    result = cli(stdin=b"/image\n/image none.png\n/image broken.png\nHi\n", status=1)
    for message in ("needs the name", "cannot read none.png", "broken.png: the image is damaged"):
        assert message in result.err
    assert n_images(result) == [0]
    assert "start with --mmproj" in cli("--no-mmproj", stdin=b"/image noise.png\n", status=1).err


def test_a_projector_is_fetched_from_its_models_repository(cli, hub, path, mmproj):
    hub.repos["me/seeing"] = {"m-Q8_0.gguf": path.read_bytes(), "mmproj-m.gguf": mmproj.read_bytes()}
    question = ("--image", "noise.png", "-p", "Hi", "-st", "-t", 1)
    fetched = cli("-hf", "me/seeing:Q8_0", "--mmproj", "mmproj-m.gguf", *question, model=None)
    assert fetched.out == cli(*question).out
    handler = MTMDChatHandler.from_pretrained("me/seeing", "*mmproj*")
    assert handler.clip_model_path.read_bytes() == mmproj.read_bytes()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--image none.png", "cannot read none.png"),
        ("--image broken.png", "damaged"),
        ("--image noise.png --no-mmproj", "--mmproj"),
        ("--image noise.png -no-cnv", "needs a chat"),
        ("--image noise.png -c 16", "--image-max-tokens"),
        ("--image-min-tokens 9 --image-max-tokens 4", "9 to 4"),
        ("--mmproj none.gguf", "none.gguf"),
        ("--prompt-cache cache.bin", "cannot hold images"),
    ],
)
def test_flags_that_cannot_work_are_refused(cli, flags, message):
    assert message in cli("-p", "Hi", "-st", *flags.split(), status=1).err.splitlines()[-1]


def test_a_repositorys_projector_is_fetched_only_if_it_is_wanted(run, hub, path, mmproj, tmp_path):  # noqa: F811
    files = {
        "m-Q8_0.gguf": path.read_bytes(),
        "mmproj-F32.gguf": b"",
        "mmproj-Q8_0.gguf": mmproj.read_bytes(),
    }
    hub.repos["me/seeing"] = files
    (tmp_path / "a.png").write_bytes(NOISE)
    question = ("cli", "-hf", "me/seeing", "-p", "Hi", "-st", "-n", 1, "-t", 1)
    assert "mmproj" not in run(*question, model=None).err
    assert "mmproj-Q8_0.gguf" in run(*question, "--mmproj-auto", model=None).err
    assert "as 21 tokens" in run(*question, "--image", tmp_path / "a.png", model=None).err
    hub.repos["me/blind"] = {"m-Q8_0.gguf": path.read_bytes()}
    assert (
        "has no image projector" in run("cli", "-hf", "me/blind", "--mmproj-auto", model=None, status=1).err
    )


def test_a_checkpoints_encoder_comes_with_it(run, hub, tmp_path):  # noqa: F811
    folder = families.stored_checkpoint(tmp_path / "tiny", "idefics3")
    hub.repos["me/tiny"] = {file.name: file.read_bytes() for file in folder.iterdir()}
    for source in (("-m", folder), ("-hf", "me/tiny")):
        question = ("cli", *source, "-p", "Hi", "-st", "-n", 1, "--backend", "reference")
        assert "mmproj-tiny-Q8_0.gguf" in run(*question, model=None).err
        assert "mmproj" not in run(*question, "--no-mmproj", model=None).err
    assert all(any("mmproj" in file.name for file in model.files) for model in stored_models())
