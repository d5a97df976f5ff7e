"""Cases for mixtures of experts (MoE): the routers, `matmul_experts`, `scale_experts` and `mix`."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from refllm.backends.conformance.case import Case, Trial
from refllm.backends.conformance.products import exact_activations
from refllm.backends.interface import Backend
from refllm.backends.ops import Tensor
from refllm.backends.router import Router
from refllm.quant import FORMATS, Format, random_tensor

N_EXPERTS = 7
N_USED = 3
ROUTERS = {
    "softmax": Router(normalize=False),
    "sigmoid": Router(sigmoid=True, scale=2.5),
    "groups": Router(sigmoid=True, n_groups=4, n_groups_used=2),
    "softmax-groups": Router(normalize=False, scale=16.0, n_groups=2),
}


def cases() -> Iterator[Case]:
    yield Case("route/sizes", route)
    yield Case("route/ties", ties)
    yield Case("route/nan", nan_scores)
    for name, router in ROUTERS.items():
        yield Case(f"route_by/{name}", partial(route_by, router=router))
        yield Case(f"route_by/{name}-nan", partial(nan_scores, router=router))
    yield Case("route_by/extremes", extreme_scores)
    yield Case("scale_experts/sizes", scale_experts)
    yield Case("mix/sizes", mix)
    for name in ("F16", "Q8_0"):
        yield Case(f"matmul_heads/{name}/token-counts", partial(head_products, format=FORMATS[name]), (name,))
    for format in FORMATS.values():
        for name, check in (("token-counts", products), ("batch-invariant", batch_invariant)):
            yield Case(f"matmul_experts/{format.name}/{name}", partial(check, format=format), (format.name,))


def route(t: Trial) -> None:
    for n_tokens, n_experts, k in ((1, 8, 2), (5, 128, 8), (70, 33, 4), (3, 5, 5), (2, 3, 1), (2, 512, 10)):
        t.op_agrees("route", [3 * t.normal(n_tokens, n_experts)], k)
    t.op_agrees("route", [200 + t.normal(4, 9)], 2)  # exp would overflow


def ties(t: Trial) -> None:
    t.op_agrees("route", [t.rng.integers(3, size=(9, 40)).astype(np.float32)], 4)


def route_by(t: Trial, router: Router) -> None:
    for n_tokens, n_experts, k in ((1, 8, 2), (9, 36, 5), (3, 8, 4), (2, 384, 8)):
        scores = 2 * t.normal(n_tokens, n_experts)
        t.op_agrees("route_by", [scores], k, router)
        t.op_agrees("route_by", [scores], k, router, 0.3 * t.normal(n_experts) - 1)  # none need be above zero
    t.op_agrees("route_by", [t.rng.integers(3, size=(9, 40)).astype(np.float32)], 4, router)  # ties


def extreme_scores(t: Trial) -> None:
    scores = t.normal(4, 9)
    t.op_agrees("route_by", [scores + 200], 2, Router())  # exp would overflow
    t.op_agrees("route_by", [scores + 30], 2, Router(sigmoid=True))  # every probability is 1
    t.op_agrees("route_by", [scores - 20], 2, Router(sigmoid=True))  # their sum is too small to divide by


def nan_scores(t: Trial, router: Router | None = None) -> None:
    """The numbers index memory, so they must stay valid, while the weights pass the NaN on."""
    scores = t.normal(3, 8)
    scores[0] = np.nan
    scores[1, 2] = np.nan
    ops = t.backend
    x = ops.from_numpy(scores)
    routing = ops.to_numpy(ops.route_by(x, 2, router) if router else ops.route(x, 2))
    if not np.isin(routing[:, 0], range(8)).all():
        t.fail(f"chose the experts {routing[:, 0].tolist()} of 8")
    if np.isfinite(routing[:, 1]).all(axis=1).tolist() != [False, False, True]:
        t.fail("exactly the tokens with a NaN score must get NaN weights")


def scale_experts(t: Trial) -> None:
    for n_tokens, width in ((1, 64), (9, 37)):
        t.op_agrees(
            "scale_experts", [t.normal(n_tokens, N_USED, width), _routing(t, n_tokens)], t.normal(N_EXPERTS)
        )


def mix(t: Trial) -> None:
    for n_tokens, width in ((1, 64), (5, 37), (40, 300)):
        routing = _routing(t, n_tokens)
        t.op_agrees("mix", [t.normal(n_tokens, N_USED, width), routing])


def head_products(t: Trial, format: Format) -> None:
    weights = random_tensor(format, (5, 37, 96), t.rng)
    for n_tokens in (1, 3, 40):
        x = exact_activations(t, 5 * n_tokens, 96).reshape(n_tokens, 5, 96)
        t.agree("matmul", lambda ops, x: ops.matmul_heads(x, ops.load_experts(weights)), x)


def products(t: Trial, format: Format) -> None:
    weights = random_tensor(format, (N_EXPERTS, 37, 256), t.rng)
    bias = t.normal(N_EXPERTS, 37)

    def run(ops: Backend, x: Tensor, routing: Tensor, biased: bool) -> Tensor:
        return ops.matmul_experts(
            x, ops.load_experts(weights), routing, ops.load_vector(bias) if biased else None
        )

    for n_tokens in (1, 2, 9, 70):
        routing = _routing(t, n_tokens)
        shared = exact_activations(t, n_tokens, 256)
        own = exact_activations(t, n_tokens * N_USED, 256).reshape(n_tokens, N_USED, 256)
        t.agree("matmul", partial(run, biased=False), shared, routing)
        t.agree("matmul", partial(run, biased=True), own, routing)
    routing[:] = routing[0]  # every token wants the same experts
    t.agree("matmul", partial(run, biased=True), shared, routing)


def batch_invariant(t: Trial, format: Format) -> None:
    ops = t.backend
    x = t.normal(60, 256)
    routing = _routing(t, 60)
    weights = ops.load_experts(random_tensor(format, (N_EXPERTS, 37, 256), t.rng))

    def run(rows: slice) -> np.ndarray:
        return ops.to_numpy(
            ops.matmul_experts(ops.from_numpy(x[rows]), weights, ops.from_numpy(routing[rows]))
        )

    if ops.batch_invariant:
        whole = run(slice(None)).copy()
        for rows in (slice(5, 6), slice(1, 3), slice(7, 18)):
            t.close(run(rows), whole[rows], 0.0, f"in a batch of {rows.stop - rows.start}")


def _routing(t: Trial, n_tokens: int) -> np.ndarray:
    return t.reference.route(t.normal(n_tokens, N_EXPERTS), N_USED)
