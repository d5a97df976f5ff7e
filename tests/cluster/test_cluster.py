"""What needs no cluster, and the one test that runs `on_three_nodes.py` in the sandbox."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from refllm.api import LoadOptions
from refllm.cli.main import main
from refllm.cluster import source
from refllm.cluster.source import FileReference
from refllm.engine.placement import split_layers
from refllm.errors import InvalidInputError, ModelFileError
from refllm.files import open_model
from refllm.models.loading import tensors_of
from tests.cluster import sandbox
from tests.outside import ROOT, run_python
from tests.tiny_models import tiny_model


@pytest.fixture
def path(tmp_path):
    return tiny_model(tmp_path / "model.gguf")


@pytest.mark.slow
@pytest.mark.parametrize("marks", ["not peer", pytest.param("peer", marks=pytest.mark.peer)])
def test_on_a_cluster_of_three_nodes(marks):
    tests = [sys.executable, "-m", "pytest", "-q", "-m", marks, Path(__file__).with_name("on_three_nodes.py")]
    result = run_python("-m", "tests.cluster.sandbox", *tests, cwd=ROOT, timeout=1800)
    assert result.returncode == 0, result.stdout + result.stderr


def test_no_node_starts_outside_the_sandbox(monkeypatch):
    monkeypatch.setattr(sandbox, "subprocess", None)
    monkeypatch.delenv("RAY_USAGE_STATS_ENABLED", raising=False)
    with pytest.raises(RuntimeError, match="may only be started under"):
        sandbox.start_node(0)


def test_nothing_imports_ray_unless_it_is_asked_for(path):
    script = (
        "import sys, refllm.cli.serve, refllm.server.running, refllm.tools.bench.measure;"
        "from refllm.cli.main import main;"
        "assert main(['completion', '-m', sys.argv[1], '--backend', 'reference', '-n', '2', '-p', 'a']) == 0;"
        "assert 'ray' not in sys.modules"
    )
    result = run_python("-c", script, path, errors="replace")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("command", ["completion", "cli", "serve --port 0", "bench"])
def test_without_ray_the_flag_prints_the_install_command(command, path, monkeypatch, capsys):
    assert sys.modules["ray"] is None
    monkeypatch.setattr(sys, "stdin", path.open())
    with sys.stdin:
        assert main([*command.split(), "-m", str(path), "--ray", "local"]) == 1
    assert capsys.readouterr().err.endswith("needs Ray; run: pip install 'refllm[ray]'\n")


@pytest.mark.parametrize("address", ["", "head", "ray://head:10001", "head:99999", True])
def test_a_malformed_address_is_refused(address, monkeypatch):
    monkeypatch.setattr("refllm.cluster.find_spec", str)  # as if Ray were installed
    with pytest.raises(InvalidInputError, match="HOST:PORT, auto or local"):
        LoadOptions(ray=address)


def test_a_large_tied_head_does_not_overload_either_of_two_workers(tmp_path):
    """The proportions of Llama-3.2-1B: 16 layers, and a table as large as four of them."""
    path = tiny_model(tmp_path / "tied.gguf", "Q8_0", n_layers=16, n_vocab=9400, optional=(), metadata={})
    file = open_model(path)
    first, second = split_layers(file, [1, 1])
    assert (first, second) == (range(9), range(9, 16))
    held = [tensors_of(file, layers) for layers in (first, second, None)]
    del held[0]["token_embd.weight"]  # the first only looks rows up, so the table stays in the file
    *parts, whole = (sum(tensor.data.nbytes for tensor in tensors.values()) for tensors in held)
    assert max(parts) < 0.6 * whole


@pytest.mark.parametrize(("where", "what"), [("header", "its header"), ("weights", "blk.1.ffn_up.weight")])
def test_one_changed_byte_makes_a_copy_another_file(path, where, what):
    file = open_model(path)
    original, data = FileReference.of(file), bytearray(path.read_bytes())
    original.check(original.open(), file.tensors)
    data[data.index(b"im_start") if where == "header" else file.directory[what].offset + 12345] ^= 1
    (copy := path.with_name("copy.gguf")).write_bytes(data)
    with pytest.raises(ModelFileError, match=f"not the same file as the driver's: {what} differs"):
        original.check(replace(original, path=copy).open(), file.tensors)


def test_a_large_files_checksums_are_kept_until_it_changes(path, tmp_path, monkeypatch):
    monkeypatch.setenv("REFLLM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(source, "SLOW_BYTES", 0)
    first = FileReference.of(open_model(path)).checksums
    with monkeypatch.context() as patch:
        patch.setattr(source, "_checksum", None)
        assert FileReference.of(open_model(path)).checksums == first
    shutil.move(tiny_model(tmp_path / "other.gguf", seed=1), path)
    assert FileReference.of(open_model(path)).checksums != first
