"""Before a model's kernels first run on a GPU, they must agree with `reference` on small inputs.

A compiler, a driver or a card that was never tested then gives an error, and not garbage text.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import partial

import numpy as np

from refllm.backends import conformance
from refllm.backends.batch import Batch, Span, pages_for
from refllm.backends.cache import CacheSpec
from refllm.backends.conformance import Case, programs, recurrent
from refllm.backends.conformance.case import TOLERANCES, Trial
from refllm.backends.gpu import SelfCheckFailed
from refllm.backends.interface import Backend
from refllm.backends.ops import Ops, Rope, Tensor
from refllm.backends.state import ScanStateSpec, StateSpec
from refllm.quant import random_tensor

Cases = Iterator[Case]

PROMPT_TOKENS = 128  # enough for every backend to use its kernels for prompts

_passed: set[Hashable] = set()


def run_once(
    key: Hashable, gpu: str, open_unchecked: Callable[[], Backend], cases: Callable[[], Cases]
) -> None:
    """Run the cases on a GPU, unless those with this key have passed in this process."""
    if key in _passed:
        return
    with open_unchecked() as backend:
        try:
            for case in cases():
                case.run(backend, finite_only=True)  # fast maths may lose a NaN, and spoil no answer
        except conformance.Nonconforming as error:
            raise SelfCheckFailed(
                f"{gpu} failed the self-check, so its answers cannot be trusted; -ngl 0 runs on the "
                f"CPU. {error}"
            ) from error
    _passed.add(key)


def _named(*patterns: str) -> Cases:
    for pattern in patterns:
        found = conformance.cases(match=pattern)
        assert found, pattern
        yield from found


def _rows() -> Cases:
    yield Case("record/start-up", _graph)
    yield Case("record/candidates", partial(programs.candidates, widths=(8200,)))
    yield from _named("layer_norm/sizes", "glu/*", "activate/*", "rope/neox", "columns/sizes", "concat/*")
    yield from _named("clamp/sizes")


def _graph(t: Trial) -> None:
    """A replay must read each batch anew."""

    def program_of(backend: Backend, weight: np.ndarray) -> Callable[[Batch], np.ndarray]:
        norm = backend.load_vector(weight)
        return backend.record(lambda ops, b: ops.rms_norm(ops.select(ops.given(b, 600), b), norm, 1e-5), 4)

    ours, theirs = map(partial(program_of, weight=t.normal(600)), (t.backend, t.reference))
    for outputs in ([0], [2], [1, 0, 2]):
        batch = Batch(t.batch((0, 3)).spans, embeddings=t.normal(3, 600), outputs=outputs)
        t.close(ours(batch), theirs(batch), TOLERANCES["rms_norm"], "a replayed graph")


def _products(format: str) -> Cases:
    yield from _named(f"matmul/{format}/token-counts", f"matmul/{format}/long-rows")
    yield Case(f"record/{format}/epilogues", partial(_epilogues, format=format))


def _epilogues(t: Trial, format: str) -> None:
    """One token's products with a fused norm and GLU must give what the separate kernels give, every time."""
    backend = t.backend
    gate, up = (backend.load_matrix(random_tensor(format, (256, 256), t.rng, 1 / 16)) for _ in range(2))
    norm = backend.load_vector(t.normal(256))

    def forward(ops: Ops, batch: Batch) -> Tensor:
        x = ops.rms_norm(ops.matmul(ops.given(batch, 256), up), norm, 1e-5)
        return ops.matmul(ops.swiglu(ops.matmul(x, gate), ops.matmul(x, up)), gate)

    program = backend.record(forward, 1)
    for _ in range(2):
        batch = Batch(t.batch((0, 1)).spans, embeddings=t.normal(1, 256))
        unfused = backend.to_numpy(forward(backend, batch))
        t.close(program(batch), unfused, TOLERANCES["matmul, rounded"], "with fused kernels")


def _pairs(first: str, second: str) -> Cases:
    yield Case(f"record/{first}+{second}/pairs", partial(_pair, formats=(first, second)))


def _pair(t: Trial, formats: tuple[str, str]) -> None:
    """Two products of one input, which a backend may fuse into one, with a GLU and without."""
    tensors = [random_tensor(format, (40, 256), t.rng, 1 / 16) for format in formats * 2]
    weight = t.normal(256)

    def program_of(backend: Backend) -> Callable[[Batch], np.ndarray]:
        matrices = [backend.load_matrix(tensor) for tensor in tensors]
        norm = backend.load_vector(weight)

        def forward(ops: Ops, batch: Batch) -> Tensor:
            x = ops.rms_norm(ops.given(batch, 256), norm, 1e-5)
            gate, up, k, v = (ops.matmul(x, matrix) for matrix in matrices)
            return ops.concat(ops.swiglu(gate, up), ops.concat(k, v))

        return backend.record(forward, 20)

    ours, theirs = program_of(t.backend), program_of(t.reference)
    for n_tokens in (1, 3, 20):
        batch = Batch(t.batch((0, n_tokens)).spans, embeddings=3 * t.normal(n_tokens, 256))
        t.close(ours(batch), theirs(batch), TOLERANCES["record"], f"{n_tokens} tokens")


def _attention(group: int, spec: CacheSpec) -> Cases:
    head_dim, type_k, type_v = spec.head_dim, spec.type_k, spec.type_v
    keys_end = (group + 1) * head_dim  # a row of the input is the queries, the key and the value
    width = keys_end + spec.values.width
    pages = range(pages_for(PROMPT_TOKENS + 1))[::-1]
    rope = Rope(1e4 ** -np.linspace(0, 1, head_dim // 2), neox=True)
    # Rounding to the cache's type can go the other way where a last bit differs.
    tolerance = 0.5 if "q4_0" in (type_k, type_v) else 0.05

    def check(t: Trial) -> None:
        def program_of(backend: Backend) -> Callable[[Batch], np.ndarray]:
            cache = backend.new_cache(spec, len(pages))

            def forward(ops: Ops, batch: Batch) -> Tensor:
                x = ops.given(batch, width).reshape(-1, 1, width)
                q = ops.columns(x, 0, group * head_dim).reshape(-1, group, head_dim)
                k = ops.columns(x, group * head_dim, keys_end)
                v = None if spec.latent else ops.columns(x, keys_end, width)
                ops.store(cache, ops.rope(k, batch, rope), v, batch)
                return ops.attend(ops.rope(q, batch, rope), cache, batch, head_dim**-0.5)

            return backend.record(forward, PROMPT_TOKENS)

        ours, theirs = program_of(t.backend), program_of(t.reference)
        for span in (Span(0, PROMPT_TOKENS, pages), Span(PROMPT_TOKENS, 1, pages)):
            batch = Batch([span], embeddings=t.normal(span.length, width))
            t.close(ours(batch), theirs(batch), tolerance, f"{span.length} tokens")

    yield Case(f"attend/{type_k}+{type_v}/heads-of-{head_dim}", check)


def _recurrence(head_dim: int, taps: int) -> Cases:
    spec = StateSpec(2, head_dim, 64, taps)
    for op in ("causal_conv", "delta_rule"):
        yield Case(f"{op}/heads-of-{head_dim}", partial(recurrent.slots, op=op, spec=spec))


def _scan(state_size: int, head_dim: int) -> Cases:
    spec = ScanStateSpec(4, head_dim, 64, 4, state_size)
    yield Case(
        f"selective_scan/heads-of-{head_dim}", partial(recurrent.slots, op="selective_scan", spec=spec)
    )
    yield from _named("affine/sizes")


# The cases for each family of kernels. Their arguments name a variant, such as a weight format.
FAMILIES: dict[str, Callable[..., Cases]] = {
    "rows": _rows,
    "embeddings": lambda format: _named(f"embed/{format}/*"),
    "products": _products,
    "pairs": _pairs,
    "rotations": lambda: _named("hadamard/sizes"),
    "experts": lambda format: _named(
        "route/ties",
        "route_by/groups",
        "scale_experts/sizes",
        "mix/sizes",
        f"matmul_experts/{format}/token-counts",
    ),
    "attention": _attention,
    "recurrence": _recurrence,
    "scan": _scan,
}
