"""Describe what a release promises: its names, flags, routes and hook names.

`python -m tests.release.surface` writes the description of this checkout into a new folder, named after its
version. The folder of a version that is out is never rewritten.
"""

import dataclasses
import enum
import inspect
import json
import pkgutil
import re
import tempfile
from functools import cached_property
from importlib import import_module
from pathlib import Path

import refllm
from refllm.backends.cpu.simd import LANES
from refllm.cli.foreign_flags import FOREIGN
from refllm.cli.main import COMMANDS
from refllm.cli.parser import Parser
from refllm.tools.synthetic import TINY_SHAPES, write_tiny_model
from tests.outside import ROOT
from tests.tiny_models import ENCODERS

# The manual names these, but no `__all__` does. Of such a class, only the members listed here are promised.
MANUAL_ONLY = """
    refllm.engine.placement.load_stages refllm.engine.runner.Runner refllm.engine.runner.Runner.logits
    refllm.engine.stage.Stage refllm.engine.stage.CacheLost""".split()  # noqa: SIM905
SPECIAL_METHODS = {"__bool__", "__call__", "__enter__", "__exit__", "__iter__", "__len__", "_repr_html_"}
PLAIN_VALUES = (bool, int, float, str, bytes, type(None))


def parameters(function):
    """Each parameter as `[name, kind]` or `[name, kind, default]`. None if Python knows no signature."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        return None
    described = []
    for parameter in signature.parameters.values():
        default = [] if parameter.default is parameter.empty else [_shown(parameter.default)]
        if parameter.name == "lanes" and parameter.default == LANES:
            default = ["32"]  # as with AVX-512, on any processor
        described.append([parameter.name, parameter.kind.name, *default])
    return described


def _shown(value):
    """Only a plain value is compared. Any other default is just a default."""
    items = value if isinstance(value, (tuple, list)) else [value]
    return repr(value) if all(isinstance(item, PLAIN_VALUES) for item in items) else "..."


def members(cls):
    """The public methods, properties, constants and dataclass fields that our own classes give it."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("refllm")]
    names = {name for base in ours for name in vars(base)}
    names |= {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    return sorted(name for name in names if name in SPECIAL_METHODS or not name.startswith("_"))


def describe(value):
    """The parameters of what can be called, the value of a number, and None for anything else."""
    if isinstance(value, (int, enum.Enum)) and not isinstance(value, bool):
        return getattr(value, "value", value)
    is_enum = isinstance(value, type) and issubclass(value, enum.Enum)
    if callable(value) and not is_enum and not isinstance(value, cached_property):
        return parameters(value)
    return None


def public_names():
    names = {name: describe(pkgutil.resolve_name(name)) for name in MANUAL_ONLY}
    backend = refllm.backends.Backend
    for module in map(import_module, _modules_with_all()):
        for short in module.__all__:
            name = f"{module.__name__}.{short}"
            value = getattr(module, short)
            names[name] = None if short == "LANES" else describe(value)  # LANES depends on the processor
            # The built-in backends promise the interface, and not their insides.
            if isinstance(value, type) and (value is backend or not issubclass(value, backend)):
                for member in members(value):
                    names[f"{name}.{member}"] = describe(getattr(value, member, None))
    return names


def _modules_with_all():
    for folder in ("refllm", "backends", "quant"):
        for path in sorted((ROOT / folder).rglob("*.py")):
            if re.search(r"^__all__ =", path.read_text(encoding="utf-8"), re.M):
                parts = path.relative_to(ROOT).with_suffix("").parts
                yield "refllm" + ".".join(["", *parts]).removeprefix(".refllm").removesuffix(".__init__")


def parser_of(command):
    parser = Parser(f"refllm {command}", allow_abbrev=False)
    import_module(f"refllm.cli.{command.replace('-', '_')}").add_arguments(parser)
    return parser


def flags(command):
    """Each flag's number of values, choices and variables. A plain argument is known by its position."""
    described = {}
    plain = 0
    for action in parser_of(command)._actions:
        plain += not action.option_strings
        for name in action.option_strings or [f"argument {plain}"]:
            described[name] = {
                "values": action.nargs,
                "required": action.required,
                "choices": [str(choice) for choice in action.choices or ()],
                "variables": getattr(action, "env", "").split(),
            }
    return described


def routes():
    """Each route as `METHOD PATH`, apart from the chat page's own scripts, styles and private routes."""
    from refllm.server.app import create_app
    from refllm.server.settings import Settings

    return sorted(
        f"{method} {route.path}"
        for route in create_app(Settings()).routes
        for method in route.methods - {"HEAD"}
        if not route.path.endswith((".js", ".css")) and not route.path.startswith("/page/")
    )


def hook_names(architecture, folder):
    """`NAME OP` for each intermediate of one forward pass, in order."""
    path = folder / f"{architecture}.gguf"
    write_tiny_model(path, architecture, "F32", 0)
    seen = []

    def note(tensor):
        seen.append(f"{tensor.name} {tensor.op}")

    llm = refllm.Llama(str(path), backend="reference", n_ctx=64, n_threads=1, verbose=False)
    with llm, llm.hook("*", note), llm.hook("*.weights", note):
        llm.embed("Hi") if architecture in ENCODERS else llm("Hi", max_tokens=1)
    return seen


def freeze(folder):
    def write(name, table):
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
        (folder / name).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")

    (folder / "examples").mkdir(parents=True)
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S)
        for number, block in enumerate(blocks, 1):
            (folder / "examples" / f"{page.stem}-{number}.txt").write_text(block, encoding="utf-8")
    write("names.json", public_names())
    write("flags.json", {f"{c} {name}": flag for c in COMMANDS for name, flag in flags(c).items()})
    write("no_effect.json", {name: flag.value for name, flag in FOREIGN.items() if not flag.refusal})
    write("routes.json", dict.fromkeys(routes()))
    with tempfile.TemporaryDirectory() as models:
        write("hooks.json", {name: hook_names(name, Path(models)) for name in TINY_SHAPES})


if __name__ == "__main__":
    freeze(Path(__file__).parent / refllm.__version__)
