"""Cases for `matmul` and `embed`, in every weight format.

Most give activations that int8 holds exactly. Rounding them then costs nothing, so a product must equal
decode-then-multiply to float precision, and one misplaced bit of one weight shows.
"""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from refllm.backends.batch import Batch
from refllm.backends.conformance.case import TOLERANCES, Case, Trial
from refllm.backends.interface import Backend
from refllm.backends.ops import Tensor
from refllm.quant import FORMATS, Format, PackedTensor, dequantize, random_tensor

TOKEN_COUNTS = (1, 2, 4, 5, 9, 16, 70)
GROUP = 32  # activations that share a scale, at the least
WIDE_GROUP = 256  # and at the most


def cases() -> Iterator[Case]:
    checks = {
        "matmul/{}/token-counts": token_counts,
        "matmul/{}/shapes": shapes,
        "matmul/{}/long-rows": long_rows,
        "matmul/{}/bias": bias,
        "matmul/{}/any-activations": any_activations,
        "matmul/{}/extremes": extremes,
        "matmul/{}/zero-huge-and-nan": special_rows,
        "matmul/{}/batch-invariant": batch_invariant,
        "embed/{}/tokens": embed,
        "look_up/{}/rows": look_up,
    }
    for format in FORMATS.values():
        for name, check in checks.items():
            yield Case(name.format(format.name), partial(check, format=format), (format.name,))
    yield Case("embed/F32/given-embeddings", given_embeddings, ("F32",))


def exact_activations(t: Trial, n_tokens: int, width: int) -> np.ndarray:
    """Whole numbers up to 127, which each group reaches, times a power of two for each wide group."""
    codes = t.rng.integers(-127, 128, (n_tokens, width))
    codes[:, t.rng.integers(min(width, GROUP)) :: GROUP] = 127 * t.rng.choice([-1, 1], (n_tokens, 1))
    scales = 2.0 ** t.rng.integers(-8, -5, (n_tokens, math.ceil(width / WIDE_GROUP)))
    return (codes * scales.repeat(WIDE_GROUP, axis=1)[:, :width]).astype(np.float32)


def multiply(
    t: Trial, weight: PackedTensor, x: np.ndarray, bias: np.ndarray | None = None, tolerance: str = "matmul"
) -> None:
    def run(ops: Backend, x: Tensor) -> Tensor:
        return ops.matmul(x, ops.load_matrix(weight), None if bias is None else ops.load_vector(bias))

    t.agree(tolerance, run, x)


def token_counts(t: Trial, format: Format) -> None:
    weight = random_tensor(format, (83, 768), t.rng)
    for n_tokens in (*TOKEN_COUNTS, 0):
        multiply(t, weight, exact_activations(t, n_tokens, 768))


def shapes(t: Trial, format: Format) -> None:
    block = format.block_size
    widths = (3, 37, 4304) if block == 1 else (block, 3 * block, (4096 // block + 1) * block)
    for n_out, n_in in zip((7, 257, 33), widths, strict=True):
        weight = random_tensor(format, (n_out, n_in), t.rng)
        for n_tokens in (1, 19, 37):
            multiply(t, weight, exact_activations(t, n_tokens, n_in))
    one_row = random_tensor(format, (1, 256), t.rng)
    x = exact_activations(t, 11, 256)
    found = _product(t.backend, one_row, x)  # judged as one row, since a lone value may be near zero
    t.close(found.T, _product(t.reference, one_row, x).T, TOLERANCES["matmul"], "for a matrix of one row")


def long_rows(t: Trial, format: Format) -> None:
    """Kernels for a few tokens divide a row between threads, and these rows give each several turns."""
    weight = random_tensor(format, (17, 8448), t.rng)
    for n_tokens in (1, 3, 11):
        multiply(t, weight, exact_activations(t, n_tokens, 8448))


def bias(t: Trial, format: Format) -> None:
    weight = random_tensor(format, (45, 256), t.rng)
    for n_tokens in (1, 21, 37):
        multiply(t, weight, exact_activations(t, n_tokens, 256), t.normal(45))


def any_activations(t: Trial, format: Format) -> None:
    rounded = t.backend.rounds_activations and format.name not in ("F32", "F16", "BF16")
    weight = random_tensor(format, (50, 512), t.rng)
    for n_tokens in (1, 21):
        multiply(t, weight, t.normal(n_tokens, 512), tolerance="matmul, rounded" if rounded else "matmul")


def extremes(t: Trial, format: Format) -> None:
    """The largest codes against the largest activations, all of one sign: 16-bit sums of u8 x s8 saturate."""
    fills = (0x00, 0xFF, 0x7F, 0x80, 0x81, 0x77, 0x88, 0x55, 0xAA)
    weight = random_tensor(format, (2 * len(fills), 256), t.rng)
    blocks = weight.blocks
    for name in format.block.names or ():
        codes = blocks[name]
        if codes.dtype.kind in "iu":
            for row, fill in enumerate(fills):
                before = codes[row].copy()
                codes[row] = np.full(codes.itemsize, fill, np.uint8).view(codes.dtype)[0]
                if not np.abs(dequantize(weight)[row]).max() < 10:  # those bytes were a scale
                    codes[row] = before
    signs = np.where(dequantize(weight) < 0, -1, 1)
    x = np.concatenate([np.ones((1, 256)), -np.ones((1, 256)), signs[len(fills) :]]).astype(np.float32) * 127
    for rows in (x[:1], x[1:2], x, np.tile(x, (4, 1))):
        multiply(t, weight, rows)


def special_rows(t: Trial, format: Format) -> None:
    """NaN must reach the output, where it is reported, and no other token's."""
    weight = random_tensor(format, (40, 512), t.rng)
    x = exact_activations(t, 20, 512)
    x[0] = 0
    x[1, :WIDE_GROUP] = 0
    x[2, 300] = np.nan
    x[3] *= 2.0**20
    x[4] *= 2.0**-30
    for rows in (x, *np.split(x[:5], 5)):
        multiply(t, weight, rows)


def batch_invariant(t: Trial, format: Format) -> None:
    """Holds trivially for a backend that does not claim it."""
    weight = random_tensor(format, (83, 768), t.rng)
    x = t.normal(max(TOKEN_COUNTS) + 3, 768)
    if t.backend.batch_invariant:
        whole = _product(t.backend, weight, x)
        for count in TOKEN_COUNTS:
            rows = slice(3, 3 + count)
            t.close(_product(t.backend, weight, x[rows]), whole[rows], 0.0, f"in a batch of {count}")


def embed(t: Trial, format: Format) -> None:
    table = random_tensor(format, (101, 3 * max(format.block_size, 11)), t.rng)

    def check(batch: Batch) -> None:
        t.agree("embed", lambda ops: ops.embed(ops.load_matrix(table), batch))

    check(Batch(t.batch((0, 4)).spans, [100, 0, 7, 7]))
    check(t.batch((5, 1), (0, 130), n_vocab=101))


def look_up(t: Trial, format: Format) -> None:
    table = random_tensor(format, (90, 3 * max(format.block_size, 11)), t.rng)
    batch = t.batch((0, 5), (87, 3))
    t.agree("look_up", lambda ops: ops.look_up(ops.load_matrix(table), batch, lambda batch: batch.indices))


def given_embeddings(t: Trial) -> None:
    table = random_tensor("F32", (5, 48), t.rng)
    batch = Batch(t.batch((0, 3)).spans, embeddings=t.normal(3, 48))
    t.agree("embed", lambda ops: ops.embed(ops.load_matrix(table), batch))


def _product(backend: Backend, weight: PackedTensor, x: np.ndarray) -> np.ndarray:
    return backend.to_numpy(backend.matmul(backend.from_numpy(x), backend.load_matrix(weight))).copy()
