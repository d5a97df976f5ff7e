"""Repositories as their authors lay them out, copies that are already here, and `list` and `remove`."""

import hashlib
import json
import os
import shutil

import pytest
from huggingface_hub import constants, file_download, hf_hub_download

from refllm import Llama
from refllm.cli.main import main
from refllm.convert import convert_model, resolve_model
from refllm.convert.resolve import resolve_source
from refllm.errors import DownloadError, InvalidInputError, ModelFileError, UnsupportedError
from refllm.files import open_model
from refllm.files.address import HubAddress, parse_address
from tests.convert.checkpoints import bpe_files, checkpoint_files, hf_weights, write_files
from tests.convert.mock_hub import DATA
from tests.outside import needs_symlinks

SITE = "https://huggingface.co/me/m"


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        (f"{SITE}/tree/main", {}),
        (f"{SITE}/?library=transformers#usage", {}),
        ("hf://me/m:fp16", {"quant": "F16"}),
        (f"{SITE}/tree/v1.0/big/Q6_K/", {"ref": "v1.0", "folder": "big/Q6_K/"}),
        (f"{SITE}/tree/refs%2Fpr%2F7:q8_0", {"ref": "refs/pr/7", "quant": "Q8_0"}),
        (f"{SITE}/resolve/main/a/b%20c.gguf?download=true", {"file": "a/b c.gguf"}),
        ("hf.co/me/m/blob/main/b.gguf", {"file": "b.gguf"}),
        (f"{SITE}/tree/main?show_file_info=a%2Fb.gguf", {"file": "a/b.gguf"}),
        (f"{SITE}/blob/main/final/model.safetensors", {"folder": "final/"}),
    ],
)
def test_addresses(text, fields):
    address = parse_address(text)
    assert address == HubAddress("me/m", **fields)
    assert parse_address(address.top) == HubAddress("me/m", ref=address.ref)


def test_an_address_chooses_a_file_a_folder_or_a_branch(hub):
    hub.repos["me/m"] |= {
        "old/m-Q8_0.gguf": b"old",
        **{f"final/{n}": d for n, d in checkpoint_files().items()},
    }
    hub.repos["me/m@dev"] = {"m-Q8_0.gguf": b"dev"}
    assert resolve_model(repo=f"{SITE}/tree/dev").read_bytes() == b"dev"
    assert resolve_model(repo=f"{SITE}/resolve/main/m-Q8_0.gguf?download=true").read_bytes() == DATA
    assert resolve_model(repo=f"{SITE}/tree/main/old").read_bytes() == b"old"
    assert open_model(resolve_model(repo=f"{SITE}/tree/main/final")).metadata["llama.block_count"] == 2
    assert resolve_model(repo=f"{SITE}/tree/dev", offline=True).read_bytes() == b"dev"
    with pytest.raises(InvalidInputError, match="not both"):
        resolve_model(repo=f"{SITE}/blob/main/m-Q8_0.gguf", file="old/m-Q8_0.gguf")


@pytest.mark.parametrize("situation", ["online", "after another commit", "offline", "hub refuses"])
def test_a_file_in_hugging_faces_cache_is_reused(hub, situation):
    hf_hub_download("me/m", "m-Q8_0.gguf")
    if situation == "after another commit":
        hub.repos["me/m"]["README.md"] = b"reworded"
    hub.token = "hf_another" if situation == "hub refuses" else None
    assert resolve_model(repo="me/m", offline=situation == "offline").read_bytes() == DATA
    assert len(hub.sent) == 1


def test_a_checkpoint_in_hugging_faces_cache_is_converted_offline(hub):
    hub.repos["me/m"] = checkpoint_files(shards=2)
    for name in hub.repos["me/m"]:
        hf_hub_download("me/m", name)
    hub.requests.clear()
    assert open_model(resolve_model(repo="Me/M", offline=True)).metadata["llama.block_count"] == 2
    assert hub.requests == []


def test_an_outdated_or_partial_cache_does_not_decide_online(hub):
    hf_hub_download("me/m", "m-Q8_0.gguf")
    resolve_model(repo="me/m", offline=True)
    hub.repos["me/m"] = {"m-Q8_0.gguf": DATA[::-1], "m-Q4_K_M.gguf": b"preferred"}
    assert resolve_model(repo="me/m").read_bytes() == b"preferred"
    assert resolve_model(repo="me/m:Q8_0").read_bytes() == DATA[::-1]


@pytest.mark.parametrize("bare_listing", [False, True])
def test_a_new_tokenizer_costs_no_second_download_of_the_weights(hub, bare_listing):
    hub.repos["me/m"] = checkpoint_files()
    hub.bare_listing = bare_listing
    resolve_model(repo="me/m")
    hub.repos["me/m"]["generation_config.json"] = b'{"top_k": 7}'
    hub.sent.clear()
    assert open_model(resolve_model(repo="me/m", refresh=True)).metadata["general.sampling.top_k"] == 7
    assert hub.sent == [("generation_config.json", 0)]


def test_a_file_too_large_for_http_comes_by_xet(hub, monkeypatch):
    monkeypatch.setattr(constants, "MAX_HTTP_DOWNLOAD_SIZE", len(DATA) - 1)
    monkeypatch.setattr(file_download, "is_xet_available", lambda: True)
    monkeypatch.setattr(
        file_download, "xet_get", lambda incomplete_path, **_: incomplete_path.write_bytes(DATA)
    )
    hub.xet = True
    path = resolve_model(repo="me/m")
    assert path.read_bytes() == DATA and hub.sent == []
    assert not [other for other in path.parent.iterdir() if other.is_dir()]


def strange_tokenizer():
    files = bpe_files()
    files["tokenizer.json"]["pre_tokenizer"] = {"type": "Whitespace"}
    return checkpoint_files(tokenizer=files)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (strange_tokenizer, "splits text by a rule"),
        (lambda: checkpoint_files(tokenizer={}), "neither tokenizer.json"),
        (lambda: checkpoint_files() | {"modules.json": b'[{"type": "models.Dense"}]'}, "Dense"),
        (
            lambda: checkpoint_files(
                hf_weights() | {"score.weight": hf_weights()["lm_head.weight"]}, shards=2
            ),
            "score",
        ),
    ],
)
def test_what_cannot_be_converted_is_refused_from_its_small_files(hub, files, message):
    hub.repos["me/m"] = files()
    with pytest.raises((UnsupportedError, ModelFileError), match=message):
        resolve_model(repo="me/m")
    assert not [name for name, _ in hub.sent if name.endswith(".safetensors")]


def test_pytorch_weights_are_not_fetched_without_torch(hub, monkeypatch):
    monkeypatch.setattr("refllm.files.pytorch.OLDEST_TORCH", (99, 0))
    hub.repos["me/m"] = files = checkpoint_files()
    files["pytorch_model.bin"] = files.pop("model.safetensors")
    with pytest.raises(UnsupportedError, match="needs torch 99"):
        resolve_model(repo="me/m")
    assert ("pytorch_model.bin", 0) not in hub.sent


def test_only_the_indexed_shards_are_fetched(hub):
    hub.repos["me/m"] = checkpoint_files(shards=2) | {"model.safetensors": b"old", "pytorch_model.bin": b"x"}
    resolve_model(repo="me/m")
    assert not {"model.safetensors", "pytorch_model.bin"} & {name for name, _ in hub.sent}


def test_the_cache_of_the_first_release_stays_in_use(hub, tmp_path, capsys):
    def digest(text):
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    files = checkpoint_files()
    listed = {name: [len(data), name] for name, data in (files | {"generation_config.json": b"{}"}).items()}
    record = json.dumps({"version": 1, "revision": "0" * 40, "files": listed})
    top = write_files(tmp_path / "cache/models/me--m", {f"listing-{digest(record)}.json": record.encode()})
    folder = write_files(top / digest(json.dumps([(name, name) for name in sorted(files)])), files)
    (folder / "gguf-1").mkdir()
    old = convert_model(folder, folder / "gguf-1/m-Q8_0.gguf", "Q8_0")
    assert (resolve_model(repo="me/m"), resolve_source("me/m")) == (old, folder)
    assert open_model(resolve_model(repo="me/m:F16")).tensors["output.weight"].format.name == "F16"
    assert hub.requests == []
    assert main(["remove", "me/m"]) == 0 and not top.exists()


def test_a_folder_is_converted_once_and_again_when_it_changes(hub, tmp_path):
    folder = write_files(tmp_path / "my run", checkpoint_files())
    first = resolve_model(folder)
    written = first.stat().st_mtime_ns
    (folder / "notes.txt").write_text("no part of the model")
    with Llama(str(folder), backend="reference", verbose=False) as llm:
        assert llm.tensor("output").format.name == "Q8_0"
    assert resolve_model(folder).stat().st_mtime_ns == written
    write_files(folder, checkpoint_files(rope_theta=77777))
    assert open_model(resolve_model(folder)).metadata["llama.rope.freq_base"] == 77777
    assert not first.exists()
    with pytest.raises(ModelFileError, match=r"no config\.json.*did you mean .*my run"):
        resolve_model(tmp_path)


def printed(capsys, *arguments, status=0):
    capsys.readouterr()
    assert main(list(map(str, arguments))) == status
    return "".join(capsys.readouterr())


def test_list_shows_sizes_and_remove_frees_them(hub, tmp_path, capsys):
    assert "nothing has been" in printed(capsys, "list")
    shards = {f"m-Q6_K-0000{number}-of-00002.gguf": bytes([number]) * 500_000 for number in (1, 2)}
    hub.repos["me/m"] |= shards | {"mmproj-Q8_0.gguf": b"p"}
    paths = [resolve_model(repo="me/m:Q6_K"), resolve_model(repo="me/m:Q8_0")]
    projector = resolve_model(repo="me/m", file="mmproj-Q8_0.gguf")
    folder = write_files(tmp_path / "run", checkpoint_files())
    converted = resolve_model(folder)
    listed = printed(capsys, "list")
    assert (
        "1.3 MB  me/m\n" in listed
        and f"1.0 MB    {paths[0].parent.name}/m-Q6_K-00001" in listed
        and f"MB  {folder}\n" in listed
    )
    assert set(printed(capsys, "list", "--paths").splitlines()) == {*map(str, [*paths, projector, converted])}

    assert "freed 0.3 MB" in printed(capsys, "remove", "Me/M:q8_0")
    assert [path.exists() for path in (*paths, projector)] == [True, False, True]
    assert "no Q8_0 file" in printed(capsys, "remove", "me/m:Q8_0", status=1)
    assert "freed 1.0 MB" in printed(capsys, "remove", "me/m", folder)
    assert not [*(tmp_path / "cache").glob("*/*")] and (folder / "model.safetensors").exists()
    with pytest.raises(DownloadError, match="offline"):
        resolve_model(repo="me/m", offline=True)


def test_an_outdated_file_can_be_removed_as_it_is_listed(hub, capsys):
    old = resolve_model(repo="me/m")
    hub.repos["me/m"] = {f"m-Q8_0-0000{number}-of-00002.gguf": bytes([number]) * 500_000 for number in (1, 2)}
    new = resolve_model(repo="me/m", refresh=True)
    (listed,) = (line.split()[-1] for line in printed(capsys, "list").splitlines() if old.name in line)
    assert "freed 0.3 MB" in printed(capsys, "remove", listed)
    assert not old.exists() and resolve_model(repo="me/m", offline=True) == new
    assert "freed 1.0 MB" in printed(capsys, "remove", new)


def test_what_is_given_to_m_by_mistake_gets_advice(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path, {"repo/b.gguf": b"", "repo/a.gguf": b""})
    for given, advice in [("Qwen/Qwen3-0.6B:Q8_0", "-hf Qwen/Qwen3-0.6B:Q8_0"), ("repo", "a.gguf?")]:
        assert advice in printed(capsys, "tokenize", "-m", given, "-p", "hi", status=1)
    for given in ("models/absent.gguf", "repo/absent", "absent"):
        assert printed(capsys, "tokenize", "-m", given, "-p", "hi", status=1).endswith("does not exist\n")


@needs_symlinks
def test_remove_touches_nothing_that_is_not_ours(hub, tmp_path, capsys):
    theirs = hf_hub_download("me/m", "m-Q8_0.gguf")
    path = resolve_model(repo="me/m")
    models = tmp_path / "cache/models"
    elsewhere = shutil.copytree(models / "me--m", tmp_path / "elsewhere")
    (models / "me--link").symlink_to(elsewhere)
    (models / "me--m/0123456789ab").symlink_to(elsewhere / path.parent.name)
    write_files(path.parent, {"mine-Q8_0.gguf": b"mine"})
    write_files(models, {"me--own/m.gguf": b"mine", "me--m/notes.json": b"{}"})
    before = set(tmp_path.rglob("*"))
    for name in (
        "me/own",
        "me/link",
        "..",
        path.with_name("mine-Q8_0.gguf"),
        models,
        tmp_path,
        "",
        f"{SITE}/blob/main/m-Q8_0.gguf",
    ):
        assert "stored nothing named" in printed(capsys, "remove", name, status=1)
    assert "freed 0.0 MB" in printed(capsys, "remove", "me/m")  # Hugging Face's cache still has the bytes
    gone = {lost.name.split("-")[0] for lost in before - set(tmp_path.rglob("*"))}
    assert gone == {"m", "listing"} and not path.exists()
    assert os.path.getsize(theirs) == (elsewhere / path.parent.name / path.name).stat().st_size == len(DATA)  # noqa: PTH202
