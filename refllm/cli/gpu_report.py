"""`refllm gpu-report`. Exits with 1 unless every check ran and passed."""

import argparse

from refllm.cli.console import printable
from refllm.cli.load_flags import add_device_list_argument
from refllm.cli.parser import flag
from refllm.errors import InvalidInputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag(parser, "-o --output", "default: gpu-report.md", default="gpu-report.md", metavar="FILE")
    flag(parser, "--backend", "cuda, webgpu or a package's (default: what -ngl would take)", metavar="NAME")
    flag(
        parser, "-dev --device", "the GPU to check, as CUDA1; a second shares some models", metavar="NAME,..."
    )
    add_device_list_argument(parser)
    flag(parser, "--only", "the checks whose names start so, as conformance/matmul,tiny/*/F32,speed",
         type=lambda text: text.split(","), action="extend", default=[], metavar="PATTERN,...")  # fmt: skip
    flag(parser, "-j --jobs", "steps at a time (default: one for each core, up to 8)", type=int)
    flag(parser, "--minutes", "stop after this long (default: 8)", type=float, default=8.0)


def run(args: argparse.Namespace) -> int:
    from refllm.files.atomic import atomic_write, check_output
    from refllm.tools.gpu_report import choose_gpus, examine_gpu

    if not args.minutes > 0:
        raise InvalidInputError(f"--minutes must be above 0, not {args.minutes}")
    if args.jobs is not None and args.jobs < 1:
        raise InvalidInputError(f"--jobs must be at least 1, not {args.jobs}")
    check_output(args.output)
    gpus = choose_gpus(args.backend, args.device)
    rows = ["| Subject | Finding |", "|---|---|"]
    n_failed = 0

    def save(verdict: str) -> None:
        with atomic_write(args.output) as file:
            file.write("\n".join(["# refllm on a GPU", "", verdict, "", *rows, ""]).encode())

    for finding in examine_gpu(gpus, 60 * args.minutes, args.only, args.jobs):
        text = printable(("" if finding.healthy else "FAILED: ") + " ".join(finding.text.split()))
        print(f"{finding.topic:<26} {text}", flush=True)
        rows.append(f"| {finding.topic} | " + text.replace("|", "\\|") + " |")
        n_failed += not finding.healthy
        save("The run did not finish.")  # a driver's crash must not take the findings with it
    passed = f"Every check of {', '.join(args.only)} passed." if args.only else "Every check passed."
    save(verdict := f"Failures: {n_failed}." if n_failed else printable(passed))
    print(f"{verdict} The report is in {printable(args.output)}")
    return int(n_failed > 0)
