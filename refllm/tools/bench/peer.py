"""llama.cpp's benchmark programs, run one repetition at a time so that they can alternate with ours."""

import json
import logging
import os
import re
import shutil
import subprocess
import sys
from functools import cached_property
from pathlib import Path

from refllm.api import LoadOptions
from refllm.api.loading import hardware_of
from refllm.errors import InvalidInputError
from refllm.files import ModelFile
from refllm.machine import usable_cores
from refllm.tools.bench.workload import WARM_UP_PROMPT, Workload

log = logging.getLogger(__name__)

# Vector instructions as LLVM names them, and as llama.cpp reports that it was built with them.
FEATURES = {
    "avx2": "AVX2",
    "avx512f": "AVX512",
    "avx512vnni": "AVX512_VNNI",
    "avxvnni": "AVX_VNNI",
    "dotprod": "DOTPROD",
    "i8mm": "MATMUL_INT8",
}
ATTEMPTS = 4
MAX_CPU_MOE = 512  # it makes a pattern for each layer, and no model has more
_SYSTEM_INFO = """
import ctypes, sys
library = ctypes.CDLL(sys.argv[1])
library.llama_backend_init()
library.llama_print_system_info.restype = ctypes.c_char_p
print(library.llama_print_system_info().decode())
"""


class Peer:
    """Each figure is the better of llama.cpp's two ways to hold weights: repacked, and as in the file."""

    name = "llama.cpp"
    prefix = "peer"  # of its fields in a record

    def __init__(self, path: str | os.PathLike[str], program: str) -> None:
        found = shutil.which(program, path=path) if Path(path).is_dir() else shutil.which(path)
        if not found:
            raise InvalidInputError(f"--peer must be {program} or its folder, which {path} is not")
        self.program = Path(found)
        self.is_batched = program == "llama-batched-bench"
        self._repacked = False

    def warn_if_handicapped(self, ours: tuple[str, ...]) -> None:
        """A build without this machine's vector instructions can be ten times slower than a native one."""
        theirs = self._features()
        if theirs is None:
            log.warning("cannot tell whether %s was built for this processor", self.name)
        elif missing := [name for key, name in FEATURES.items() if key in ours and name not in theirs]:
            log.warning(
                "%s was built without %s, so the ratios flatter refllm", self.name, ", ".join(missing)
            )

    def require_formats(self, file: ModelFile) -> None:
        """llama.cpp names one that it lacks when it loads the file."""

    def can_time(self, workload: Workload) -> bool:
        return True

    def require_gpu(self, backend: str) -> None:
        """Given -ngl, a build without a GPU backend runs on the CPU and only warns."""
        if not any(backend != "cuda" or name.startswith("CUDA") for name in self._gpus):
            wanted = "CUDA" if backend == "cuda" else "GPU"
            raise InvalidInputError(
                f"{self.program} is not a {wanted} build, or finds no device: --list-devices shows "
                f"{', '.join(self._gpus) or 'none'}. A ratio to it would flatter refllm"
            )

    def bench(self, model: Path, options: LoadOptions, workload: Workload, warm_up: bool) -> float:
        """Tokens per second, from llama-bench. `options.n_gpu_layers` is a number, as llama.cpp counts."""
        on_gpu = bool(options.n_gpu_layers)
        sizes = ["-p", workload.n_prompt, "-n", workload.n_gen, "-d", workload.n_depth]
        if workload.n_prompt and workload.n_gen:
            sizes = ["-p", 0, "-n", 0, "-pg", f"{workload.n_prompt},{workload.n_gen}", *sizes[4:]]
        elif warm_up and not on_gpu and workload.n_prompt > WARM_UP_PROMPT and not workload.n_depth:
            # Its own warm-up would read the whole prompt twice. A short one first does as well.
            sizes[1] = f"{WARM_UP_PROMPT},{workload.n_prompt}"
            warm_up = False
        repetitions = 2 if warm_up and on_gpu else 1  # a whole test that does not count, as we have
        arguments = [*sizes, "-r", repetitions, "-o", "jsonl", "-v"]
        arguments += [] if warm_up and not on_gpu else ["--no-warmup"]
        runs = self._both_ways(model, options, arguments, ["--repack", 0])
        return max(float(run["samples_ts"][-1] if on_gpu else run["avg_ts"]) for run in runs)

    def batched_bench(
        self, model: Path, options: LoadOptions, workload: Workload, warm_up: bool
    ) -> tuple[float, float]:
        """Tokens per second for the prompts and for generation, from llama-batched-bench."""
        n = workload.n_sequences
        twice = warm_up and options.n_gpu_layers  # only the last line counts
        sizes = ["-npp", workload.n_prompt, "-ntg", workload.n_gen, "-npl", f"{n},{n}" if twice else n]
        arguments = [*sizes, "-c", workload.n_ctx * workload.n_sequences, "--output-format", "jsonl", "-v"]
        runs = self._both_ways(model, options, arguments, ["--no-repack"], 2 if twice else 1)
        return max(float(run["speed_pp"]) for run in runs), max(float(run["speed_tg"]) for run in runs)

    def common_flags(self, model: Path, options: LoadOptions) -> list:
        flags = ["-m", model, "-t", options.threads or usable_cores()]
        flags += ["-ub", options.n_batch, "-b", max(options.n_batch, 2048)]
        return [*flags, "-ctk", options.type_k, "-ctv", options.type_v]

    def run(self, arguments: list) -> "subprocess.CompletedProcess[str]":
        command = [str(self.program), *map(str, arguments)]
        return subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")

    def failure(self, result: "subprocess.CompletedProcess[str]") -> InvalidInputError:
        lines = result.stderr.strip().splitlines() or ["it printed no result"]
        reason = next((line for line in lines if "error" in line.lower()), lines[-1])
        return InvalidInputError(f"{self.name}'s {self.program.name} failed: {reason}")

    def _both_ways(
        self, model: Path, options: LoadOptions, arguments: list, no_repack: list, n_lines: int = 1
    ) -> list[dict]:
        common = [*self.common_flags(model, options), *self._placement(options), *arguments]
        first = self._last_result(common, n_lines)
        return [first, self._last_result(common + no_repack, n_lines)] if self._repacked else [first]

    def _placement(self, options: LoadOptions) -> list:
        if not options.n_gpu_layers:  # with a GPU in sight, it would still send long prompts there
            return ["-ngl", 0, *(["-dev", "none"] if self._gpus else [])]
        flags = ["-ngl", options.n_gpu_layers]
        separator = "," if self.is_batched else "/"
        devices = [name.upper() for name in hardware_of(options).devices or ()]
        if devices and set(devices) <= set(self._gpus):
            flags += ["-dev", separator.join(devices)]
        if options.tensor_split:
            flags += ["-ts", separator.join(map(str, options.tensor_split))]
        if n_cpu_moe := hardware_of(options).n_cpu_moe:
            flags += ["-ncmoe", min(n_cpu_moe, MAX_CPU_MOE)]
        return flags

    @cached_property
    def _gpus(self) -> list[str]:
        """Their names, as CUDA0 or MTL0."""
        listing = self.run(["--list-devices"]).stdout
        return [name for name in re.findall(r"^ +(\w+): ", listing, re.MULTILINE) if name != "BLAS"]

    def _last_result(self, arguments: list, n_lines: int) -> dict:
        """The last of so many results. llama-batched-bench may end before its log has printed them all."""
        for _ in range(ATTEMPTS):
            result = self.run(arguments)
            figures = re.findall(r'^\{.*"(?:avg_ts|speed_tg)".*\}$', result.stdout, re.MULTILINE)
            if result.returncode or len(figures) >= n_lines:
                break
        if result.returncode or len(figures) < n_lines:
            raise self.failure(result)
        self._repacked = bool(re.search(r"(REPACK|AMX|KLEIDIAI) model buffer", result.stderr))
        return dict(json.loads(figures[-1]))

    def _features(self) -> set[str] | None:
        """The benchmarks do not print them, so ask the library that lies beside them."""
        folder = self.program.resolve().parent
        places = folder, folder.parent / "lib", folder.parent / "src"
        libraries = [path for place in places for path in sorted(place.glob("*llama.*"))]
        for library in libraries:  # in another process, since it may not even load on this processor
            result = subprocess.run(
                [sys.executable, "-c", _SYSTEM_INFO, library], capture_output=True, text=True
            )
            if "CPU :" in result.stdout or "AVX2 = " in result.stdout:
                return set(re.findall(r"(\w+) = 1", result.stdout))
        return None
