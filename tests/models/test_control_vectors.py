import numpy as np
import pytest

from refllm.api import LoadOptions, TextModel
from refllm.engine.hooks import Hook
from refllm.errors import InvalidInputError, ModelFileError
from refllm.files import write_gguf
from refllm.quant import quantize
from tests.server.serving import llama_server, serving
from tests.tiny_models import tiny_model

N_LAYERS, WIDTH = 4, 256
TOKENS = list(range(20, 32))
DIRECTIONS = np.random.default_rng(0).normal(size=(2, N_LAYERS, WIDTH)).astype(np.float32)


def write_vector(path, directions):
    metadata = {"general.architecture": "controlvector", "controlvector.model_hint": "llama"}
    write_gguf(path, metadata, [quantize(row, "F32", name=f"direction.{i}") for i, row in directions.items()])
    return path


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steering")
    vectors = [
        write_vector(folder / f"{n}.gguf", {i: DIRECTIONS[n, i] for i in range(1, N_LAYERS)})
        for n in range(2)
    ]
    return tiny_model(folder / "model.gguf", n_layers=N_LAYERS), *vectors


def load(path, backend="reference", **options):
    return TextModel(path, LoadOptions(backend=backend, threads=1, n_ctx=64, **options))


def logits(model):
    rows = []
    model.clear_cache()
    model.evaluate(TOKENS, 0, lambda index, batch: rows.append(batch.copy()))
    return np.concatenate(rows)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("layers", [None, (2, 2)])
def test_scaled_directions_are_added_after_their_layers(paths, backend, layers):
    path, first, second = paths

    def steer(seen):
        layer = int(seen.name.split(".")[1])
        if layer == 2 or (layer and layers is None):
            return seen.values + (0.5 * DIRECTIONS[0, layer] - 2 * DIRECTIONS[1, layer])
        return None

    with load(path, backend) as model:
        plain = logits(model)
        with model.engine.hooked(Hook("blk.*.out", steer)):
            expected = logits(model)
        saved = model.snapshot(TOKENS)
    assert np.abs(expected - plain).max() > 0.1
    with load(
        path, backend, control_vectors=[(first, 0.5), (second, -2)], control_vector_layers=layers
    ) as model:
        np.testing.assert_allclose(logits(model), expected, atol=1e-4)
        with model.engine.hooked(Hook("*", lambda seen: None)):
            np.testing.assert_allclose(logits(model), expected, atol=1e-4)
        with pytest.raises(ValueError, match="another model"):
            model.restore(saved)


def test_a_file_that_does_not_fit_is_refused(paths, tmp_path):
    path, vector, _ = paths
    for name, directions, cause in [
        ("narrow", {1: np.ones(32)}, "for another model"),
        ("deep", {N_LAYERS + 1: np.ones(WIDTH)}, "for another model"),
        ("zero", {0: np.ones(WIDTH)}, "not a control vector"),
    ]:
        with pytest.raises(ModelFileError, match=cause):
            load(path, control_vectors=[(write_vector(tmp_path / name, directions), 1)])
    with pytest.raises(ModelFileError, match="not a control vector"):
        load(path, control_vectors=[(path, 1)])
    with pytest.raises(ModelFileError, match="not a LoRA"):
        load(path, lora=[(vector, 1)])
    with pytest.raises(ModelFileError, match="--control-vector"):
        load(vector)
    with pytest.raises(InvalidInputError, match="must not be empty"):
        load(path, control_vectors=[(vector, 1)], control_vector_layers=(3, 2))


@pytest.mark.peer
def test_llama_server_is_steered_alike(paths, tmp_path):
    def top(client):
        (entry,) = client.complete(TOKENS, n_predict=1, n_probs=10)["completion_probabilities"]
        return {other["id"]: other["logprob"] for other in entry["top_logprobs"]}

    path, first, second = paths
    flags = ["--control-vector", first, "--control-vector-scaled", f"{second}:-0.5"]
    flags += ["--control-vector-layer-range", 1, 2, "-c", 256, "-ctk", "f32", "-ctv", "f32", "-t", 1]
    with serving(path) as plain, serving(path, *flags, "--backend", "reference") as ours:
        with llama_server(tmp_path / "log", "-m", path, *flags) as peer:
            assert top(ours) == pytest.approx(top(peer), abs=2e-3)
        assert top(ours).keys() != top(plain).keys()
