"""Check the kernels in a process of their own, since a process has one tier.

python -m tests.cpu.on_tier TIER [FORMAT...] [--model] [--cache]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from refllm.backends import conformance, open_backend
from refllm.backends.cpu.simd import TIER
from tests.logits import kl, our_logits
from tests.tiny_models import tiny_model


def check_model(type_name):
    with tempfile.TemporaryDirectory() as folder:
        path, tokens = tiny_model(Path(folder) / "tiny.gguf", type_name), np.arange(3, 83)
        logits = our_logits(path, tokens, threads=2)
        assert kl(our_logits(path, tokens, "reference"), logits).mean() < 5e-3
        for n_batch in (1, 7):
            assert np.array_equal(our_logits(path, tokens, n_batch=n_batch, threads=1), logits)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("tier")
    parser.add_argument("formats", nargs="*")
    parser.add_argument("--model", action="store_true", help="also run a tiny model in the first format")
    parser.add_argument("--cache", action="store_true", help="also attend over quantized caches")
    args = parser.parse_args()
    assert TIER.name == args.tier, TIER.name
    with open_backend("cpu", 2) as backend:
        patterns = [f"matmul/{name}/*" for name in args.formats]
        if args.cache:
            patterns += ["attend/q8_0/page-edges", "attend/q4_0/several-sequences"]
        for pattern in patterns:
            cases = conformance.cases(match=pattern)
            assert cases
            for case in cases:
                case.run(backend)
    if args.model:
        check_model(args.formats[0])
