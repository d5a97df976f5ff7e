"""Logits from refllm and from llama.cpp, and the distance between them."""

import subprocess
import tempfile
import zlib
from functools import cache, partial
from pathlib import Path

import numpy as np

from refllm.backends import PAGE_SIZE, Batch, Span, open_backend
from refllm.backends.batch import pages_for
from refllm.backends.cache_interface import CacheGroup, CacheOf
from refllm.files import open_model, write_gguf
from refllm.models import load_model
from refllm.quant import dequantize, quantize
from refllm.tools import divergence
from tests.outside import peer_path, run_peer

kl, log_softmax = divergence.kl_divergence, divergence.log_softmax
PROSE = Path(__file__).parent / "data" / "prose.txt"  # about 1,150 tokens


def prose_tokens(path, count=1024):
    from refllm.text import Tokenizer

    tokens = Tokenizer(open_model(path)).encode(PROSE.read_text(encoding="utf-8"))
    assert len(tokens) >= count
    return tokens[:count]


class Stepper:
    """A model and its cache with no engine around them. Sequence n has its own pages and state slot n."""

    def __init__(self, model, n_ctx, n_batch=512, n_sequences=1, cache_type="f16", **forward_options):
        backend, self.config, self.n_batch = model.weights.backend, model.config, n_batch
        self.pages = np.arange(pages_for(n_ctx) * n_sequences).reshape(-1, n_sequences).T
        self.lengths = [0] * n_sequences
        self.cache = []
        for spec in model.cache_specs(model.config, cache_type, cache_type):
            if spec is None:
                self.cache.append(None)
            elif isinstance(spec, CacheOf):
                self.cache.append(self.cache[spec.layer])
            else:
                n_slots = n_sequences if spec.group is CacheGroup.STATE else self.pages.size * PAGE_SIZE
                self.cache.append(spec.create(backend, n_slots))
        options = {"hidden": not model.config.causal, **forward_options}
        self.program = backend.record(partial(model.forward, cache=self.cache, **options), n_batch)

    def step(self, parts, positions=None):
        """Add token ids or embeddings to each sequence that `parts` names. Returns each one's result."""
        spans = [Span(self.lengths[n], len(part), self.pages[n]) for n, part in parts.items()]
        stops, inputs = np.cumsum([span.length for span in spans]), np.concatenate(list(parts.values()))
        state_out = np.full(len(inputs), -1)
        state_out[stops - 1] = list(parts)
        batch = Batch(
            spans,
            **{"tokens" if inputs.ndim == 1 else "embeddings": inputs},
            positions=positions,
            causal=self.config.causal,
            state_in=[n if self.lengths[n] else -1 for n in parts],
            state_out=state_out,
        )
        for n, part in parts.items():
            self.lengths[n] += len(part)
        return np.split(self.program(batch), stops[:-1])

    def feed(self, inputs):
        starts = range(0, len(inputs), self.n_batch)
        return np.concatenate([self.step({0: inputs[start : start + self.n_batch]})[0] for start in starts])


def our_logits(path, tokens, backend="cpu", n_batch=512, threads=None, cache_type="f16"):
    """A model that has no logits gives its hidden states, here and in `peer_logits`."""
    with open_backend(backend, threads) as opened:
        model = load_model(open_model(path), opened, n_ctx=len(tokens))
        return Stepper(model, len(tokens), n_batch, cache_type=cache_type).feed(tokens)


def peer_logits(path, tokens, mode="default", image=()):
    """`image` is a projector's path, an image's path, and a prompt that goes before the tokens."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "logits"
        run_peer(peer_program(), path, mode, output, *image, input=np.array(tokens, np.int32).tobytes())
        return np.fromfile(output, np.float32).reshape(len(tokens), -1)


def exact_logits(path, tokens):
    """llama.cpp on the file expanded to F32, with an F32 cache: its result with no rounding shortcuts."""
    file = open_model(path)
    tensors = {name: quantize(dequantize(tensor), "F32", name=name) for name, tensor in file.tensors.items()}
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(Path(folder) / "f32.gguf", file.metadata, tensors, file.metadata_types)
        return peer_logits(Path(folder) / "f32.gguf", tokens, "exact")


@cache
def peer_program(name="peer_logits.c"):
    """Compile a C program beside this file against llama.cpp. Returns its name for `run_peer`."""
    source, libraries, code = (
        peer_path("source"),
        peer_path("build/bin"),
        Path(__file__).with_name(name),
    )
    with tempfile.TemporaryDirectory(dir=libraries) as folder:
        built = Path(folder) / f"{code.stem}-{zlib.crc32(code.read_bytes()):x}"
        includes = [f"-I{source / part}" for part in ("include", "ggml/include", "tools/mtmd")]
        linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama", "-lmtmd"]
        subprocess.run(["cc", "-O1", "-w", code, *includes, *linking, "-o", built], check=True)
        return built.replace(libraries / built.name).name
