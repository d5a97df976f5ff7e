"""Pick the subcommand, and turn errors into one line and an exit status."""

import argparse
import errno
import importlib
import io
import logging
import os
import stat
import sys
from collections.abc import Sequence

from refllm import __version__
from refllm.cli.console import printable
from refllm.cli.parser import Parser
from refllm.errors import RefllmError

# A command's module has its name, and is imported only when it runs.
COMMANDS = {
    "cli": "chat with a model",
    "completion": "continue a text",
    "serve": "answer OpenAI and llama-server requests over HTTP",
    "embedding": "turn texts into vectors",
    "tokenize": "show the tokens of a text",
    "download": "fetch a model from Hugging Face",
    "list": "show the downloaded and converted models, with their sizes",
    "remove": "delete a downloaded or converted model",
    "convert": "write a GGUF file from a checkpoint, a LoRA adapter or a legacy GGML file",
    "inspect": "show a model file's metadata, tensors and memory needs",
    "quantize": "write a model in a smaller format",
    "imatrix": "measure which weights matter, for quantize",
    "perplexity": "measure a model's quality on a text",
    "bench": "measure speed, alone or against llama.cpp",
    "batched-bench": "measure speed with several sequences at once",
    "diff": "find the first tensor where two engines disagree",
    "synth": "write a tiny model with seeded random weights",
    "doctor": "describe this machine, and check each backend",
    "gpu-report": "check and time this machine's GPU",
    "shims": "write launchers named like llama.cpp's programs",
}


class _PrintableFormatter(logging.Formatter):
    """Messages quote files, and a file's text must not reach the terminal as control sequences."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    for stream in (sys.stdout, sys.stderr):
        if sys.platform == "win32" and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=stream.errors)  # or a pipe gets the local code page
    name = _top_parser().parse_args(arguments[:1]).command
    logger = logging.getLogger("refllm")
    handler = logging.StreamHandler()
    level = logger.level
    handler.setFormatter(_PrintableFormatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    command = None
    try:
        command = importlib.import_module(f"refllm.cli.{name.replace('-', '_')}")
        parser = Parser(f"refllm {name}", description=COMMANDS[name], allow_abbrev=False)
        command.add_arguments(parser)
        status = command.run(parser.parse_args(arguments[1:]))
        sys.stdout.flush()
        return status or 0
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except (RefllmError, OSError, MemoryError) as error:
        if _is_broken_pipe(error):  # the reader, such as `head`, has all it wants
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        print(f"refllm: error: {printable(str(error)) or 'out of memory'}", file=sys.stderr)
        return int(getattr(command, "ERROR_STATUS", 1))
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _is_broken_pipe(error: Exception) -> bool:
    """Windows reports one as an invalid argument, with no file name or error code of its own."""
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return not (error.filename or error.winerror) and stat.S_ISFIFO(os.fstat(1).st_mode)
    return isinstance(error, BrokenPipeError)


def _top_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "refllm",
        description="Run GGUF language models in nothing but Python.",
        epilog="commands:\n" + "\n".join(f"  {name:<15}{summary}" for name, summary in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"refllm {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="each has its own --help")
    return parser
