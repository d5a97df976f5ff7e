"""What choosing one token costs at a vocabulary of 128k: `python benchmarks/sampling.py`."""

import time

import numpy as np

from refllm.engine.sampler import Sampler
from refllm.engine.sampling import Sampling
from refllm.engine.vocabulary import TokenBytes

N_VOCAB = 128256
N_TOKENS = 500
SETTINGS = {
    "default": Sampling(),
    "greedy": Sampling(temperature=0),
    "repeat penalty": Sampling(repeat_penalty=1.1),
    "DRY": Sampling(dry_multiplier=0.8),
    "top-k off": Sampling(top_k=0),
    "mirostat 2": Sampling(mirostat=2),
}


def main() -> None:
    random = np.random.default_rng(0)
    rows = random.normal(0, 3, (64, N_VOCAB)).astype(np.float32)  # more than a core's cache holds
    history = random.integers(N_VOCAB, size=2048).tolist()
    vocabulary = TokenBytes(N_VOCAB, lambda token: b"%d" % token, list)
    print("| settings | mean ms a token |\n|---|---|")
    for name, settings in SETTINGS.items():
        sampler = Sampler(settings, vocabulary)
        started = time.perf_counter()
        for index in range(N_TOKENS):
            history.append(sampler.sample(rows[index % len(rows)], history))
        print(f"| {name} | {(time.perf_counter() - started) / N_TOKENS * 1e3:.3f} |")


if __name__ == "__main__":
    main()
