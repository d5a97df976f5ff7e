import argparse
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants

from refllm.cli.main import main
from refllm.cli.model_source import add_model_arguments, kv_overrides, model_path
from refllm.convert import resolve_model
from refllm.errors import DownloadError, InvalidInputError, UnsupportedError
from refllm.files import open_model
from refllm.files.listing import Listing, RemoteFile
from tests.convert.checkpoints import checkpoint_files
from tests.convert.mock_hub import DATA, serving
from tests.outside import SMOLLM2, run_python, run_refllm


def listing(names, repo="me/m"):
    return Listing(repo, "main", dict.fromkeys(names.split(), RemoteFile(1, "")))


def parse(*arguments):
    parser = argparse.ArgumentParser()
    add_model_arguments(parser)
    return parser.parse_args(arguments)


def test_an_offline_test_cannot_ask_the_hub():
    assert constants.HF_HUB_OFFLINE and os.environ["HF_HUB_OFFLINE"] == "1"


def test_neither_this_process_nor_a_child_gets_past_the_mock(hub):
    with serving() as other:
        with pytest.raises(OSError, match="only the mock"):
            socket.create_connection(other.server_address)
        assert run_refllm("download", "me/m", env={"HF_ENDPOINT": other.url}).returncode == 1
        assert other.requests == []
    assert set(hub.strays) == {other.address} and len(hub.strays) > 1
    hub.strays.clear()


@pytest.mark.parametrize(
    ("names", "quant", "chosen"),
    [
        ("m-Q8_0.gguf m-Q4_K_M.gguf m-F16.gguf", None, "m-Q4_K_M.gguf"),
        ("m-Q8_0.gguf m-F16.gguf", None, "m-Q8_0.gguf"),
        ("only.gguf mmproj-Q8_0.gguf imatrix.gguf README.md", None, "only.gguf"),
        ("m-Q1_0.gguf m-dspark-Q4_K_M.gguf m-mmproj-Q8_0.gguf mtp-m-Q8_0.gguf", None, "m-Q1_0.gguf"),
        ("m-MTP-Q8_0.gguf draft/m-Q8_0.gguf", "Q8_0", "m-MTP-Q8_0.gguf"),
        ("m-Q1_0.gguf m-mmproj-Q8_0.gguf", "Q8_0", None),
        ("m-IQ4_XS-imatrix.gguf m.imatrix.gguf m-F16.imatrix.gguf", None, "m-IQ4_XS-imatrix.gguf"),
        ("m-bf16.gguf m.f16.gguf", "F16", "m.f16.gguf"),
        ("m-Q2_0.gguf m-PQ2_0.gguf m-Q2_0_g64.gguf", "Q2_0", "m-Q2_0.gguf"),
        ("m-Q4_K_M.gguf m-Q4_K_S.gguf", "Q4_K", None),
        ("Q6_K/m-00002-of-00002.gguf Q6_K/m-00001-of-00002.gguf", "Q6_K", "Q6_K/m-00001-of-00002.gguf"),
        ("m-q4_k_m-00001-of-00002.gguf m-q4_k_m-00002-of-00002.gguf m-q4_k_m.gguf", None, "m-q4_k_m.gguf"),
        ("F16/m-fp16-00001-of-00002.gguf m-fp16.gguf", "F16", "m-fp16.gguf"),
        ("m-Q6_K.gguf m-UD-Q6_K.gguf", "Q6_K", "m-Q6_K.gguf"),
        ("m-Q6_K.gguf m-UD-Q6_K.gguf", "UD-Q6_K", "m-UD-Q6_K.gguf"),
        ("m-Q8_0.gguf m-UD-Q6_K.gguf", "Q6_K", "m-UD-Q6_K.gguf"),
        ("m.i1-Q4_K_M.gguf m.Q4_K_M.gguf", None, "m.Q4_K_M.gguf"),
        ("m.ggmlv3.q6_K.bin m.ggmlv3.q4_0.bin pytorch_model.bin", "Q6_K", "m.ggmlv3.q6_K.bin"),
    ],
)
def test_the_model_is_picked_from_among_its_companions(names, quant, chosen):
    assert listing(names).choose(quant) == chosen


def test_a_drafter_is_the_model_only_in_a_repository_of_its_own():
    assert listing("m-draft-Q8_0.gguf").choose(None) is None
    assert listing("m-draft-Q8_0.gguf", "me/m-DRAFT").choose(None) == "m-draft-Q8_0.gguf"


def test_an_ambiguous_repository_lists_its_choices_and_downloads_nothing(hub):
    hub.repos["me/m"] = {"a-Q2_K.gguf": b"a", "b Q6_K.gguf": b"b", "mmproj.gguf": b"p"}
    for repo, message in [("me/m", "several models"), ("me/m:q5_0", "no Q5_0 file")]:
        with pytest.raises(DownloadError, match=f"{message}.*: a-Q2_K.gguf, b Q6_K.gguf$"):
            resolve_model(repo=repo)
    assert hub.sent == []
    assert model_path(parse("-hf", "me/m", "--hf-file", "b Q6_K.gguf")).read_bytes() == b"b"


def test_a_downloaded_model_needs_neither_the_network_nor_the_client(hub):
    path = run_refllm("download", "me/m").stdout.strip()
    hub.requests.clear()
    code = (
        "import sys; from refllm.convert import resolve_model\n"
        "print(resolve_model(repo='Me/M:q8_0'), 'huggingface_hub' in sys.modules)"
    )
    assert run_python("-c", code).stdout.strip() == f"{path} False"
    assert resolve_model(repo="https://huggingface.co/me/m", offline=True).read_bytes() == DATA
    assert hub.requests == []


def test_offline_asks_nothing(hub, monkeypatch):
    with pytest.raises(DownloadError, match="offline"):
        model_path(parse("-hf", "me/m", "--offline"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(DownloadError, match="offline"):
        resolve_model(repo="me/m")
    assert hub.requests == []


@pytest.mark.parametrize(("ignore_ranges", "bare_listing"), [(False, False), (True, False), (False, True)])
def test_an_interrupted_download_resumes(hub, tmp_path, ignore_ranges, bare_listing):
    hub.cut_at, hub.ignore_ranges, hub.bare_listing = 2 << 16, ignore_ranges, bare_listing
    with pytest.raises(DownloadError, match="again to resume"):
        resolve_model(repo="me/m")
    assert not list(tmp_path.rglob("*.gguf"))
    hub.cut_at, hub.sent = None, []
    assert resolve_model(repo="me/m").read_bytes() == DATA
    assert hub.sent == [("m-Q8_0.gguf", 0 if ignore_ranges else 2 << 16)]


@pytest.mark.parametrize("bare_listing", [False, True])
def test_a_damaged_download_is_thrown_away(hub, bare_listing):
    hub.corrupt, hub.bare_listing = True, bare_listing
    with pytest.raises(DownloadError, match="SHA-256"):
        resolve_model(repo="me/m")
    hub.corrupt = False
    assert resolve_model(repo="me/m").read_bytes() == DATA


def test_two_downloads_at_once_fetch_the_file_once(hub):
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: resolve_model(repo="me/m").read_bytes(), range(2))) == [DATA] * 2
    assert len(hub.sent) == 1


def test_download_updates_a_model_only_when_it_changed(hub, capsys):
    first = resolve_model(repo="me/m")
    hub.repos["me/m"]["README.md"] = b"reworded"
    assert main(["download", "-hf", "me/m"]) == 0
    assert (capsys.readouterr().out.strip(), len(hub.sent)) == (str(first), 1)

    hub.repos["me/m"]["m-Q8_0.gguf"], hub.cut_at = b"fixed weights", 3
    assert main(["download", "me/m"]) == 1
    assert resolve_model(repo="me/m") == first
    hub.cut_at = None
    assert main(["download", "me/m"]) == 0
    assert resolve_model(repo="me/m").read_bytes() == b"fixed weights"


def test_every_shard_is_fetched(hub):
    shards = {f"big/m-Q6_K-0000{number}-of-00002.gguf": bytes([number]) for number in (1, 2)}
    hub.repos["me/m"] |= shards
    first = resolve_model(repo="me/m", file="big/m-Q6_K-00002-of-00002.gguf")
    assert first == resolve_model(repo="me/m:Q6_K")
    assert [path.read_bytes() for path in (first, first.with_name("m-Q6_K-00002-of-00002.gguf"))] == [
        b"\1",
        b"\2",
    ]


def test_a_checkpoint_is_converted_once_and_is_the_default(hub, caplog, tmp_path):
    caplog.set_level("INFO", "refllm")
    files = checkpoint_files(shards=2)
    hub.repos[SMOLLM2] = files | {"consolidated.safetensors": b"the same again", "onnx/model.onnx": b"x"}
    path = model_path(parse())
    assert f"using {SMOLLM2} at Q8_0" in caplog.text
    assert open_model(path).tensors["output.weight"].format.name == "Q8_0"
    assert sorted(name for name, _ in hub.sent) == sorted(files)

    hub.requests.clear()
    assert (resolve_model(repo=SMOLLM2), caplog.text.count("converting")) == (path, 1)
    assert main(["convert", SMOLLM2, "--outtype", "f16", "-o", str(tmp_path / "f16.gguf")]) == 0
    assert resolve_model(repo=f"{SMOLLM2}:f16").read_bytes() == (tmp_path / "f16.gguf").read_bytes()
    assert hub.requests == []


def test_an_unknown_architecture_is_refused_before_its_weights_are_fetched(hub):
    hub.repos["me/m"] = checkpoint_files(architectures=["FooForCausalLM"])
    with pytest.raises(UnsupportedError, match="FooForCausalLM"):
        resolve_model(repo="me/m")
    assert hub.sent == [("config.json", 0)]


def test_unknown_and_gated_repositories_say_what_to_do(hub):
    with pytest.raises(DownloadError, match=r"me/typo \(HTTP 404\): check the name"):
        resolve_model(repo="me/typo")
    hub.token = "hf_another"
    with pytest.raises(DownloadError, match=r"HTTP 401.*HF_TOKEN"):
        resolve_model(repo="me/m")
    hub.token = "hf_test"
    assert resolve_model(repo="me/m").read_bytes() == DATA


def test_a_file_name_cannot_leave_the_cache(hub):
    hub.repos["me/m"] = {"../../up.gguf": b"x", "/root.gguf": b"x", "a\\..\\b.gguf": b"x"}
    with pytest.raises(DownloadError, match="has no model"):
        resolve_model(repo="me/m")


@pytest.mark.parametrize(
    "arguments",
    [
        ["-m", "a", "-hf", "me/m"],
        ["-hff", "a"],
        ["-hf", "me/m:Q8_0", "-hff", "a"],
        ["-hf", "../x"],
        ["-hf", ""],
    ],
)
def test_contradictory_or_malformed_sources_are_refused(hub, arguments):
    with pytest.raises(InvalidInputError):
        model_path(parse(*arguments))
    assert hub.requests == []


def test_overrides_use_llama_cpps_syntax():
    args = parse("--override-kv", "a=int:-3,b=str:x, y=1:2,c=bool:False", "--override-kv", "d=float:1e-5")
    assert kv_overrides(args) == {"a": -3, "b": "x, y=1:2", "c": False, "d": 1e-5}
    for text in ("a", "a=3", "a=int:1.5", "a=bool:yes", "a=float:nan", "=int:1", "a=int:1,"):
        with pytest.raises(InvalidInputError, match="--override-kv"):
            kv_overrides(parse("--override-kv", text))
