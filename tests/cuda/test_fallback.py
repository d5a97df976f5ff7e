"""A fast kernel gives way to the plain one if it fails the self-check, or is switched off."""

import numpy as np
import pytest

from refllm.api.loading import LoadOptions, load_runner
from refllm.backends import CacheSpec, conformance
from refllm.backends.cuda import CudaBackend, SelfCheckFailed, self_check
from refllm.backends.cuda.fast_kernels import FAST_KERNELS, SWITCH
from refllm.errors import BackendError, InvalidInputError
from refllm.files import open_model
from tests.logits import our_logits

pytestmark = pytest.mark.slow

TOKENS = list(range(40))
PRODUCTS, ATTENTION = ("products", "Q4_0"), ("attention", 1, CacheSpec(1, 32))
FAULTS = {  # the kernel, its family, a conformance case that runs it, and the change to its source
    "wrong-chunk": (
        "matvec_ahead",
        PRODUCTS,
        "matmul/Q4_0/long-rows",
        "packed[i].unpack",
        "packed[0].unpack",
    ),
    "no-compile": ("few_tokens", PRODUCTS, "matmul/Q4_0/token-counts", "shared.w[warp]", "shared.missing"),
    "crash": ("many_tokens", PRODUCTS, "matmul/Q4_0/bias", "(inputs[i] + run)", "(inputs[i] + run + 4096)"),
    "wrong-mask": ("prompt_attention", ATTENTION, "attend/f16/long-prompt", "key >= range.stop", "false"),
}


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name == self_check.__name__]


def kernels_of_a_prompt(machine, path):
    """Those that 40, 3 and 1 tokens launch."""
    with load_runner(open_model(path), LoadOptions(n_ctx=64)) as runner:
        names = set()
        for count in (40, 3, 1):
            calls = machine.listen()
            runner.logits(TOKENS[:count])
            (graph,) = (arguments[0] for name, arguments, _ in calls if name == "graphLaunch")
            names.update(name for name, *_ in machine.objects[graph])
        return names


@pytest.mark.parametrize(("kernel", "family", "case", "old", "new"), FAULTS.values(), ids=FAULTS)
def test_only_the_faulty_kernel_gives_way_and_conformance_still_shows_it(
    emulate, sabotage, caplog, kernel, family, case, old, new
):
    sabotage(old, new)
    emulate()
    (case,) = conformance.cases(match=case)
    with CudaBackend() as backend:
        for _ in range(2):
            assert backend.verify(*family) == set(self_check.FAST_IN_FAMILY[family[0]]) - {kernel}
        (warning,) = warnings_in(caplog)
        assert f"{kernel} failed the self-check, so a slower kernel stands in" in warning
        case.run(backend)
    as_in_gpu_report = CudaBackend.open_device(0, checked=False)
    with as_in_gpu_report as backend, pytest.raises((conformance.Nonconforming, BackendError)):
        case.run(backend)


def test_a_model_is_right_though_every_tensor_core_is_wrong(emulate, sabotage, tiny, caplog):
    sabotage("a.words[1], a.words[2], a", "a.words[2], a.words[1], a")
    machine, path = emulate(), tiny("F16")
    found, expected = (our_logits(path, TOKENS, name, threads=1) for name in ("cuda", "reference"))
    assert np.abs(found - expected).max() < 0.01 * expected.std()
    assert len(warnings_in(caplog)) == 3
    assert not kernels_of_a_prompt(machine, path).intersection(FAST_KERNELS)


def test_a_fault_that_comes_and_goes_rules_out_every_suspect(emulate, monkeypatch, caplog):
    emulate()
    faults = ["a race"]

    def flaky(t):
        if faults:
            t.fail(faults.pop())

    monkeypatch.setitem(
        self_check.FAMILIES, "products", lambda format: [conformance.Case("matmul/race", flaky)]
    )
    with CudaBackend() as backend:
        assert not backend.verify(*PRODUCTS)
    assert len(warnings_in(caplog)) == 3


def test_a_crash_that_lasts_names_the_switch(emulate, monkeypatch):
    def crash(t):
        raise BackendError("GPU 0 failed: illegal address")

    emulate()
    monkeypatch.setitem(
        self_check.FAMILIES, "products", lambda format: [conformance.Case("matmul/crash", crash)]
    )
    with CudaBackend() as backend, pytest.raises(SelfCheckFailed, match=f"{SWITCH}=all.*illegal address"):
        backend.verify(*PRODUCTS)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(
    ("arch", "switch", "expected"),
    [
        (75, "", {"few_tokens", "many_tokens", "prompt_attention"}),
        (90, "many_tokens,prompt_attention", {"few_tokens"}),
        (90, "all", set()),
        (61, "", set()),
    ],
)
def test_the_card_and_the_switch_choose_the_kernels(emulate, tiny, monkeypatch, arch, switch, expected):
    monkeypatch.setenv(SWITCH, switch)
    assert kernels_of_a_prompt(emulate(archs=(arch,)), tiny("Q4_0")).intersection(FAST_KERNELS) == expected
    with CudaBackend() as backend:
        assert ("without" in backend.describe()) == bool(switch)


def test_an_unknown_name_in_the_switch_is_refused(emulate, monkeypatch):
    monkeypatch.setenv(SWITCH, "1")
    machine = emulate()
    with pytest.raises(InvalidInputError, match=f"{SWITCH} takes all or some of .*, not '1'"):
        CudaBackend()
    assert not machine.objects
