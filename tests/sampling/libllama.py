"""llama.cpp's samplers, called through ctypes. `python -m tests.sampling.libllama` records their answers."""

import ctypes as c
import json
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np

from refllm.engine.sampling import Sampling
from tests.outside import peer_path
from tests.tiny_models import tiny_model
from tests.tiny_vocab import N_VOCAB

RECORDED = Path(__file__).with_name("libllama_answers.json")
RECORDED_SEEDS = range(4)


def only(name, **settings):
    return Sampling(samplers=(name,), **settings)


CASES = {
    "default": Sampling(),
    "greedy": Sampling(temperature=0),
    "everything": Sampling(
        repeat_penalty=1.2, dry_multiplier=0.6, top_n_sigma=3, typical_p=0.9, min_p=0.01, logit_bias={7: 4.0}
    ),
    "reordered": Sampling(samplers=("temperature", "min_p", "top_k"), temperature=2.5, top_k=12),
    "bias": Sampling(samplers=(), logit_bias={3: 5.0, 100: -np.inf, 383: -2.5}),
    "repeat": only("penalties", repeat_penalty=1.5),
    "presence and frequency": only(
        "penalties", presence_penalty=0.7, frequency_penalty=-0.3, repeat_last_n=9
    ),
    "dry": only("dry", dry_multiplier=0.8),
    "dry, long breakers": only(
        "dry", dry_multiplier=2, dry_allowed_length=1, dry_sequence_breakers=["e c", "b"]
    ),
    "dry, short memory": only("dry", dry_multiplier=1, dry_base=1.1, dry_penalty_last_n=20),
    "top-n-sigma": only("top_n_sigma", top_n_sigma=1.5),
    "top-k 5": only("top_k", top_k=5),
    "top-k 200": only("top_k", top_k=200),
    "top-k beyond": only("top_k", top_k=1000),
    "typical": only("typ_p", typical_p=0.6),
    "typical, min-keep": only("typ_p", typical_p=0.05, min_keep=6),
    "top-p": only("top_p", top_p=0.8),
    "top-p 0": only("top_p", top_p=0),
    "top-p, min-keep": only("top_p", top_p=0.1, min_keep=4),
    "min-p": only("min_p", min_p=0.02),
    "min-p, min-keep": only("min_p", min_p=0.9, min_keep=3),
    "xtc": only("xtc", xtc_probability=1, xtc_threshold=0.03),
    "xtc, high threshold": only("xtc", xtc_probability=1, xtc_threshold=0.6),
    "temperature": only("temperature", temperature=1.7),
    "dynamic temperature": only("temperature", dynatemp_range=0.5, dynatemp_exponent=1.5),
    "mirostat 1": Sampling(mirostat=1, mirostat_tau=3),
    "mirostat 2": Sampling(mirostat=2, mirostat_tau=4),
    "infill": Sampling(samplers=("top_k", "infill"), top_k=6),
}


def random_input(seed):
    """Logits, and a history that repeats itself. RandomState is the generator that NumPy never changes."""
    random = np.random.RandomState(seed)
    logits = (random.randn(N_VOCAB) * random.uniform(1, 4)).astype(np.float32)
    alphabet = [3 + byte for byte in b"abce :\n"] + random.randint(259, 380, 12).tolist()
    phrases = [random.choice(alphabet, random.randint(2, 7)).tolist() for _ in range(4)]
    history = [token for index in random.randint(0, 4, 25) for token in phrases[index]]
    logits[alphabet] += 2
    return logits, history[:-1]


def distribution(ids, logits):
    """[V]: each token's probability, and -1 for one that is out."""
    ids, logits = ids[logits > -np.inf], logits[logits > -np.inf].astype(np.float64)
    weights, result = np.exp(logits - logits.max()), np.full(N_VOCAB, -1.0)
    result[ids] = weights / weights.sum()
    return result


def digest(probabilities):
    """Small enough to store: which tokens are kept, and two sums that every log-probability moves."""
    kept = np.flatnonzero(probabilities >= 0)
    weights = np.random.RandomState(0).uniform(1, 2, N_VOCAB)[kept]
    sums = [weights @ probabilities[kept], weights @ np.log(probabilities[kept] + 1e-300) / len(kept)]
    return [len(kept), zlib.crc32(kept.astype("<i4").tobytes()), *(round(float(x), 7) for x in sums)]


class _Candidates(c.Structure):
    _fields_ = [("data", c.c_void_p), ("size", c.c_size_t), ("selected", c.c_int64), ("sorted", c.c_bool)]


class _ModelParams(c.Structure):
    _fields_ = [("opaque", c.c_char * 512)]


class Libllama:
    def __init__(self, model_path):
        self.lib = c.CDLL(
            str(peer_path(f"build/bin/libllama.{'dylib' if sys.platform == 'darwin' else 'so'}"))
        )
        self.lib.llama_model_default_params.restype = _ModelParams
        model = self.new("model_load_from_file", bytes(model_path), self.lib.llama_model_default_params())
        self.vocab = self.new("model_get_vocab", model)

    def new(self, name, *args):
        function = getattr(self.lib, f"llama_{name}")
        function.restype = c.c_void_p
        return c.c_void_p(function(*args))

    def run(self, settings, logits, history):
        data = np.zeros(N_VOCAB, [("id", "i4"), ("logit", "f4"), ("p", "f4")])
        data["id"], data["logit"] = np.arange(N_VOCAB), logits
        for name, *args in self._chain(settings):
            candidates = _Candidates(data.ctypes.data, len(data), -1, False)
            sampler = self.new(f"sampler_init_{name}", *args)
            for token in history:
                self.lib.llama_sampler_accept(sampler, token)
            self.lib.llama_sampler_apply(sampler, c.byref(candidates))
            self.lib.llama_sampler_free(sampler)
            data = np.frombuffer(c.string_at(candidates.data, candidates.size * data.itemsize), data.dtype)
            data = data[data["logit"] > -np.inf]  # left in, these make its typical sampler's entropy NaN
        return distribution(data["id"], data["logit"])

    def adaptive_p(self, target, decay, inputs):
        """For each row of logits, the token that it chose and the distribution that it drew from."""
        sampler = self.new("sampler_init_adaptive_p", c.c_float(target), c.c_float(decay), 0)
        for logits in inputs:
            data = np.zeros(N_VOCAB, [("id", "i4"), ("logit", "f4"), ("p", "f4")])
            data["id"], data["logit"] = np.arange(N_VOCAB), logits
            candidates = _Candidates(data.ctypes.data, len(data), -1, False)
            self.lib.llama_sampler_apply(sampler, c.byref(candidates))
            token = int(data["id"][candidates.selected])
            self.lib.llama_sampler_accept(sampler, token)
            yield token, distribution(data["id"], data["logit"])
        self.lib.llama_sampler_free(sampler)

    def _chain(self, s):
        f, keep = c.c_float, c.c_size_t(s.min_keep)
        breakers = (c.c_char_p * len(s.dry_sequence_breakers))(*map(str.encode, s.dry_sequence_breakers))
        dry = (f(s.dry_multiplier), f(s.dry_base), s.dry_allowed_length, s.dry_penalty_last_n)
        penalties = (f(s.repeat_penalty), f(s.frequency_penalty), f(s.presence_penalty))
        stages = {
            "penalties": ("penalties", N_VOCAB, s.repeat_last_n, *penalties),
            "dry": ("dry", self.vocab, *dry, breakers, c.c_size_t(len(breakers))),
            "top_n_sigma": ("top_n_sigma", f(s.top_n_sigma)),
            "top_k": ("top_k", s.top_k),
            "typ_p": ("typical", f(s.typical_p), keep),
            "top_p": ("top_p", f(s.top_p), keep),
            "min_p": ("min_p", f(s.min_p), keep),
            "xtc": ("xtc", f(s.xtc_probability), f(s.xtc_threshold), keep, 0),
            "temperature": ("temp_ext", f(s.temperature), f(s.dynatemp_range), f(s.dynatemp_exponent)),
            "infill": ("infill", self.vocab),
        }
        yield (
            "logit_bias",
            N_VOCAB,
            len(s.logit_bias),
            np.array(list(s.logit_bias.items()), "i4,f4").tobytes(),
        )
        if s.mirostat:
            target = (0, f(s.mirostat_tau), f(s.mirostat_eta))
            yield stages["temperature"]
            yield ("mirostat", N_VOCAB, *target, 100) if s.mirostat == 1 else ("mirostat_v2", *target)
        else:
            yield from (stages[name] for name in s.samplers if name != "tfs_z")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        peer = Libllama(tiny_model(Path(folder) / "tiny.gguf"))
        answers = {
            name: [digest(peer.run(settings, *random_input(seed))) for seed in RECORDED_SEEDS]
            for name, settings in CASES.items()
        }
    lines = (f"{json.dumps(name)}: {json.dumps(rows)}" for name, rows in answers.items())
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
