"""The llama-bench of ik_llama.cpp, a fork with faster CPU kernels. Its flags and its output are its own."""

import itertools
import json
import logging
import os
from pathlib import Path

from refllm.api import LoadOptions
from refllm.errors import InvalidInputError, UnsupportedError
from refllm.files import ModelFile
from refllm.tools.bench.peer import Peer
from refllm.tools.bench.workload import WARM_UP_PROMPT, Workload

log = logging.getLogger(__name__)

MISSING_FORMATS = {"F8_E4M3", "NVFP4", "PQ2_0", "Q2_0", "Q2_0_G128", "TQ1_0", "TQ2_0"}
CONTENDER_SHARE = 0.75  # of the best speed; settings that fall below it are not tried in later repetitions

Settings = tuple[int, int]  # of -rtr, which repacks the weights, and -fa, for flash attention


def open_peer(path: str | os.PathLike[str], program: str) -> Peer:
    """Both projects give their programs the same names, so this goes by the help."""
    peer = Peer(path, program)
    return IkPeer(path, program) if "--run-time-repack" in peer.run(["--help"]).stdout else peer


class IkPeer(Peer):
    """Each figure is the best of four: with and without repacked weights, and flash attention."""

    name = "ik_llama.cpp"
    prefix = "ik"

    def __init__(self, path: str | os.PathLike[str], program: str) -> None:
        super().__init__(path, program)
        if self.is_batched:
            raise UnsupportedError(f"{self.name} can be the peer of `refllm bench` only")
        self._contenders: dict[str, list[Settings]] = {}

    def require_formats(self, file: ModelFile) -> None:
        if missing := MISSING_FORMATS & {tensor.format.name for tensor in file.tensors.values()}:
            raise UnsupportedError(
                f"{self.name} has no {' or '.join(sorted(missing))}, which {file.path} uses"
            )

    def require_gpu(self, backend: str) -> None:
        raise UnsupportedError(f"{self.name} is a peer on the CPU only; add -ngl 0")

    def can_time(self, workload: Workload) -> bool:
        """It has no -d. Its -gp times generation after a prompt, and nothing times a prompt after one."""
        return not (workload.n_depth and workload.n_prompt)

    def bench(self, model: Path, options: LoadOptions, workload: Workload, warm_up: bool) -> float:
        arguments = [*self.common_flags(model, options), *_sizes(workload, warm_up), "-w", int(warm_up)]
        arguments += ["-ngl", 0, "-r", 1, "-o", "json"]
        flash = (1, 0) if options.type_v in ("f16", "f32") else (1,)  # quantized values need it
        contenders = self._contenders.setdefault(repr(arguments), list(itertools.product((1, 0), flash)))
        speeds = {(rtr, fa): self._speed([*arguments, "-rtr", rtr, "-fa", fa]) for rtr, fa in contenders}
        best = max(speeds.values())
        log.info("%s: %s", self.name, ", ".join(f"-rtr {r} -fa {f}: {s:.1f}" for (r, f), s in speeds.items()))
        contenders[:] = [settings for settings, speed in speeds.items() if speed >= CONTENDER_SHARE * best]
        return best

    def _speed(self, arguments: list) -> float:
        result = self.run([*arguments, "-v"])  # or it would not say why a model fails to load
        if result.returncode:
            raise self.failure(result)
        try:  # it prints other lines too, even inside the list, but none inside a test's object
            last_test, _ = json.JSONDecoder().raw_decode(result.stdout, result.stdout.rindex("  {\n") + 2)
            return float(last_test["avg_ts"])
        except (ValueError, KeyError):
            raise InvalidInputError(f"{self.name} failed: it printed no result") from None

    def _features(self) -> set[str] | None:
        features = super()._features()
        return features and features | {"DOTPROD"}  # which it needs on Arm, and does not report


def _sizes(workload: Workload, warm_up: bool) -> list:
    if workload.n_depth:
        return ["-p", 0, "-n", 0, "-gp", f"{workload.n_depth},{workload.n_gen}"]
    if workload.n_prompt and workload.n_gen:
        return ["-p", 0, "-n", 0, "-pg", f"{workload.n_prompt},{workload.n_gen}"]
    if warm_up and workload.n_prompt > WARM_UP_PROMPT:  # its own warm-up is a single token
        return ["-p", f"{WARM_UP_PROMPT},{workload.n_prompt}", "-n", 0]
    return ["-p", workload.n_prompt, "-n", workload.n_gen]
