"""The host's time for a token on `cuda`, with no GPU: `python benchmarks/host_time.py [OTHER_CHECKOUT]`.

The driver does nothing, except that a download gets random logits. "Exposed" is the CPU time from the end of
one graph to the launch of the next, for which a GPU would stand idle. "All" adds what it would hide.
The driver's own time, and that of copies, are left out. With another checkout, the two take turns.
"""

import ctypes
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median
from time import thread_time

import numpy as np

MODELS = {"llama-2-7b": "Q4_0", "bonsai-27b": "Q1_0"}
N_LAYERS = 4  # the host launches one graph, however many there are
N_PROMPT = 512
N_TOKENS = 256
N_ROWS = 16  # of random logits
ROUNDS = 5


class TimingDriver:
    """Stands in for `cupy.cuda`. A call that is not defined here returns a made-up handle."""

    CUDARuntimeError = CUDADriverError = NVRTCError = OSError
    memcpyHostToDevice, memcpyDeviceToHost, memcpyDeviceToDevice = 1, 2, 3

    def __init__(self, n_vocab: int) -> None:
        self.runtime = self.driver = self.nvrtc = self
        self.steps: list[tuple[float, float]] = []  # exposed and all seconds so far, at each graph's end
        self._exposed = self._all = self._clock = 0.0
        self._running = False
        self._pinned: list[np.ndarray] = []
        self._rows = np.random.default_rng(0).normal(0, 3, (N_ROWS, n_vocab)).astype(np.float32)
        self._downloads = {self._rows[0].nbytes: list(self._rows)}

    def __getattr__(self, name: str) -> object:
        setattr(self, name, lambda *arguments: 1 << 20)
        return getattr(self, name)

    def getVersion(self) -> tuple[int, str]:
        return 13, "that compiles nothing"

    def getSupportedArchs(self) -> list[int]:
        return [90]

    def getCUBIN(self, program: int) -> bytes:
        return b""

    def getDeviceProperties(self, device: int) -> dict[str, object]:
        return {"name": b"no GPU", "multiProcessorCount": 132}

    def memGetInfo(self) -> tuple[int, int]:
        return 80 << 30, 80 << 30

    def hostAlloc(self, size: int, flags: int) -> int:
        self._pinned.append(np.zeros(size, np.uint8))
        return self._pinned[-1].ctypes.data

    def graphLaunch(self, graph: int, stream: int) -> None:
        self.lap()
        self._running = True

    def memcpyAsync(self, target: int, source: int, size: int, kind: int, stream: int) -> None:
        if kind == self.memcpyDeviceToHost:
            self.lap()
            if size not in self._downloads:
                self._downloads[size] = [candidates(row, size // 8) for row in self._rows]
            ctypes.memmove(target, self._downloads[size][len(self.steps) % N_ROWS].ctypes.data, size)
            self._clock = thread_time()

    def streamSynchronize(self, stream: int) -> None:
        if self._running:
            self.steps.append(self.lap())
            self._running = False

    def lap(self) -> tuple[float, float]:
        seconds = thread_time() - self._clock
        self._all += seconds
        self._exposed += 0 if self._running else seconds
        self._clock = thread_time()
        return self._exposed, self._all


def candidates(row: np.ndarray, n: int) -> np.ndarray:
    """What `top_k.cu` would make of a row: the ids of its n best logits, and then those logits."""
    ids = np.sort(np.argpartition(row, -n)[-n:]).astype(np.int32)
    return np.concatenate([ids, row[ids].view(np.int32)])


def measure(path: str, n_vocab: int) -> dict[str, list[float]]:
    """Exposed and all seconds for each test, with whichever refllm this process imports."""
    from refllm import Llama, machine
    from refllm.api import GenerationOptions, Sampling
    from refllm.backends.cuda import installation, self_check

    driver = TimingDriver(n_vocab)
    machine.probe_gpus = lambda: (13000, [90])
    installation.import_cupy = lambda: driver
    self_check.verify = lambda device, open_unchecked, fast, *family: fast
    llama = Llama(path, n_ctx=1024, n_gpu_layers=-1, backend="cuda", verbose=False)
    model = llama._model
    random = np.random.default_rng(0)

    def prompt() -> list[int]:
        return random.integers(n_vocab, size=N_PROMPT).tolist()

    def stream(n_tokens: int, **settings: float) -> None:
        options = GenerationOptions(max_tokens=n_tokens, sampling=Sampling(seed=0, **settings))
        for _ in model.generate(prompt(), options):
            pass

    decodes = {
        "a token, default sampling": lambda: stream(N_TOKENS),
        "a token, greedy": lambda: stream(N_TOKENS, temperature=0),
        "a token, repeat penalty": lambda: stream(N_TOKENS, repeat_penalty=1.1),
        "a token, through `Llama`": lambda: llama(prompt(), max_tokens=N_TOKENS, seed=0),
    }
    results = {}
    stream(4)
    for name, decode in decodes.items():
        driver.steps.clear()
        decode()
        steps = np.array(driver.steps[2:])  # after those of the prompt
        results[name] = (steps[-1] - steps[0]) / (len(steps) - 1)
    before = driver.lap()
    for _ in range(8):
        stream(1)
    results[f"a prompt of {N_PROMPT}"] = np.subtract(driver.lap(), before) / 8
    return {name: seconds.tolist() for name, seconds in results.items()}


def random_model(name: str) -> tuple[Path, int]:
    from refllm.machine import cache_dir
    from refllm.tools.synthetic import SHAPES, write_random_model
    from refllm.tools.tiny_vocabulary import vocabulary_for

    shape = replace(SHAPES[name], n_layers=N_LAYERS)
    path = cache_dir("bench") / f"{name}-{N_LAYERS}-layers.gguf"
    if not path.exists():
        vocabulary = vocabulary_for(shape.architecture, shape.n_vocab)
        write_random_model(path, shape, MODELS[name], metadata=vocabulary)
    return path, shape.n_vocab


def in_checkout(checkout: Path, path: Path, n_vocab: int) -> dict[str, list[float]]:
    command = [sys.executable, __file__, "--measure", str(path), str(n_vocab)]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    return json.loads(subprocess.check_output(command, env=environment))


def main() -> None:
    checkouts = [Path(__file__).resolve().parents[1], *map(Path, sys.argv[1:2])]
    others = " other: exposed | other: all | ratio: exposed | ratio: all |" * (len(checkouts) - 1)
    header = f"| shape | ms for | exposed | all |{others}"
    print(f"{header}\n{'|---' * (header.count('|') - 1)}|")
    for name in MODELS:
        model = random_model(name)
        rounds = [[in_checkout(checkout, *model) for checkout in checkouts] for _ in range(ROUNDS)]
        for test in rounds[0][0]:
            times = np.array([[result[test] for result in results] for results in rounds])
            cells = [f"{1e3 * seconds:.3f}" for seconds in np.median(times, axis=0).ravel()]
            if len(checkouts) > 1:
                cells += [f"{median(ratios):.2f}" for ratios in (times[:, 0] / times[:, 1]).T]
            print(f"| {name} | {test} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(sys.argv[2], int(sys.argv[3]))))
    else:
        main()
