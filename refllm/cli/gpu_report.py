"""`refllm gpu-report`. Exits with 1 unless every check ran and passed."""

import argparse

from refllm.cli.console import printable
from refllm.cli.parser import flag
from refllm.errors import InvalidInputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag(parser, "-o --output", "default: gpu-report.md", default="gpu-report.md", metavar="FILE")
    flag(parser, "--minutes", "leave out the steps that would overrun (default: 8)", type=float, default=8.0)


def run(args: argparse.Namespace) -> int:
    from refllm.files.atomic import atomic_write, check_output
    from refllm.tools.gpu_report import examine_gpu

    if not args.minutes > 0:
        raise InvalidInputError(f"--minutes must be above 0, not {args.minutes}")
    check_output(args.output)
    rows = ["| Subject | Finding |", "|---|---|"]
    n_failed = 0

    def save(verdict: str) -> None:
        with atomic_write(args.output) as file:
            file.write("\n".join(["# refllm on a GPU", "", verdict, "", *rows, ""]).encode())

    for finding in examine_gpu(60 * args.minutes):
        text = printable(("" if finding.healthy else "FAILED: ") + " ".join(finding.text.split()))
        print(f"{finding.topic:<22} {text}", flush=True)
        rows.append(f"| {finding.topic} | " + text.replace("|", "\\|") + " |")
        n_failed += not finding.healthy
        save("The run did not finish.")  # a driver's crash must not take the findings with it
    save(verdict := f"Failures: {n_failed}." if n_failed else "Every check passed.")
    print(f"{verdict} The report is in {printable(args.output)}")
    return int(n_failed > 0)
