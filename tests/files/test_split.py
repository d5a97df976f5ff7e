import numpy as np
import pytest

from refllm.errors import ModelFileError
from refllm.files import open_model, write_gguf
from tests.logits import our_logits
from tests.outside import run_peer
from tests.tiny_models import tiny_model

TOKENS = [5, 99, 270, 3]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("split") / "whole.gguf", "Q8_0")


@pytest.fixture
def shards(whole, tmp_path):
    model, paths = open_model(whole), [tmp_path / f"m-0000{number}-of-00002.gguf" for number in (1, 2)]
    tensors = list(model.tensors.values())
    for index, part in enumerate((tensors[:7], tensors[7:])):
        keys = {
            "split.no": np.uint16(index),
            "split.count": np.uint16(2),
            "split.tensors.count": len(tensors),
        }
        write_gguf(paths[index], keys if index else model.metadata | keys, part, model.metadata_types)
    return paths


def test_either_shard_gives_the_logits_of_the_whole_file(whole, shards):
    expected = our_logits(whole, TOKENS, "reference")
    for shard in shards:
        model = open_model(shard)
        assert (model.path, list(model.metadata)) == (shards[0], list(open_model(whole).metadata))
        np.testing.assert_array_equal(our_logits(shard, TOKENS, "reference"), expected)


@pytest.mark.parametrize("missing", [0, 1])
def test_a_missing_shard_is_named(shards, missing):
    shards[missing].unlink()
    with pytest.raises(ModelFileError, match=f"{shards[missing].name} is missing"):
        open_model(shards[1 - missing])


def test_a_renamed_or_misplaced_shard_is_refused(shards, tmp_path):
    with pytest.raises(ModelFileError, match=r"is shard 2 of 2.*NAME-00001-of-00002"):
        open_model(shards[1].rename(tmp_path / "renamed.gguf"))
    shards[1].write_bytes(shards[0].read_bytes())
    with pytest.raises(ModelFileError, match="says it is shard 1 of 2, not 2 of 2"):
        open_model(shards[0])


def test_shards_must_hold_the_stated_number_of_tensors(shards):
    write_gguf(shards[1], {"split.no": 1, "split.count": 2}, {})
    with pytest.raises(ModelFileError, match="should hold 21 tensors, not 7"):
        open_model(shards[0])


@pytest.mark.peer
@pytest.mark.parametrize("options", [[], ["--no-tensor-first-split"]])
def test_llama_cpps_shards_join_to_the_original_bytes(whole, tmp_path, options):
    run_peer("llama-gguf-split", "--split-max-tensors", 8, *options, whole, tmp_path / "m")
    model = open_model(max(tmp_path.iterdir()))
    assert len(model.paths) == 3 + len(options)
    write_gguf(tmp_path / "joined", model.metadata, model.tensors, model.metadata_types)
    assert (tmp_path / "joined").read_bytes() == whole.read_bytes()
