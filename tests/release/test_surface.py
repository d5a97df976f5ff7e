"""The names, signatures, flags, routes and hook names of release 0.1.0 still work. More may be added."""

import json
import pkgutil
from pathlib import Path

import pytest

from refllm.cli.main import COMMANDS
from tests.release import surface
from tests.server.serving import coder_model, serving


def frozen(name):
    return json.loads((Path(__file__).parent / "0.1.0" / f"{name}.json").read_text(encoding="utf-8"))


def signature_problem(old, new):
    """Why a call that fitted the parameters `old` might fail with `new`, or mean something else."""
    if not isinstance(new, list):
        return "cannot be called"
    now = {name: (position, kind, default) for position, (name, kind, *default) in enumerate(new)}
    for position, (name, kind, *default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in [parameter[1] for parameter in new]:
                return f"lost *{name}"
            continue
        if name not in now:
            return f"lost {name}"
        new_position, new_kind, new_default = now.pop(name)
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
            return f"{name} became {new_kind}"
        if kind != "KEYWORD_ONLY" and new_position != position:
            return f"{name} moved"
        if default and new_default != default:
            return f"the default of {name} changed"
    required = [name for name, (_, kind, default) in now.items() if not (default or kind.startswith("VAR_"))]
    return f"needs {required}" if required else None


def name_problem(name, old):
    owner_name, _, short = name.rpartition(".")
    try:
        owner = pkgutil.resolve_name(owner_name)
        is_field = any(
            short in getattr(base, "__annotations__", {}) for base in getattr(owner, "__mro__", ())
        )
        value = getattr(owner, short, None) if is_field else getattr(owner, short)
    except (ImportError, AttributeError):
        return "is gone"
    if short not in getattr(owner, "__all__", [short]):
        return "left __all__"
    new = surface.describe(value)
    if isinstance(old, list):
        return signature_problem(old, new)
    return None if old in (None, new) else f"changed from {old} to {new}"


def test_names_and_signatures():
    problems = {name: name_problem(name, old) for name, old in frozen("names").items()}
    assert not "\n".join(f"{name}: {problem}" for name, problem in problems.items() if problem)


@pytest.mark.parametrize(
    ("later", "problem"),
    [
        (lambda a, b=1, *, c=2: 0, None),
        (lambda a, b=1, c=2, d=3, **more: 0, None),
        (lambda a, *, c=2: 0, "lost b"),
        (lambda a, d=0, b=1, *, c=2: 0, "b moved"),
        (lambda a, *, b=1, c=2: 0, "b became KEYWORD_ONLY"),
        (lambda a, b=5, *, c=2: 0, "the default of b changed"),
        (lambda a, b, *, c=2: 0, "the default of b changed"),
        (lambda a, b=1, *, c=2, d: 0, "needs ['d']"),
        (7, "cannot be called"),
    ],
)
def test_a_broken_signature_is_noticed(later, problem):
    assert signature_problem(surface.describe(lambda a, b=1, *, c=2: 0), surface.describe(later)) == problem


def test_a_lost_name_is_noticed():
    assert name_problem("refllm.Llama.no_such_method", None) == "is gone"
    assert name_problem("refllm.no_such_module.name", None) == "is gone"
    assert name_problem("refllm.Path", None) == "left __all__"
    assert name_problem("refllm.GGML_TYPE_F16", 2) == "changed from 2 to 1"


def flag_still_works(old, new):
    takes_the_same_values = new["values"] == old["values"] or (old["values"], new["values"]) == (None, "?")
    keeps_its_choices = not new["choices"] or set() < set(old["choices"]) <= set(new["choices"])
    keeps_its_variables = set(old["variables"]) <= set(new["variables"])
    newly_required = new["required"] and not old["required"]
    return takes_the_same_values and keeps_its_choices and keeps_its_variables and not newly_required


def test_flags():
    now = {f"{command} {name}": flag for command in COMMANDS for name, flag in surface.flags(command).items()}
    released = frozen("flags")
    assert not [
        name for name, old in released.items() if not (name in now and flag_still_works(old, now[name]))
    ]
    commands = {name.split()[0] for name in released}
    added = [name for name in now.keys() - released.keys() if name.split()[0] in commands]
    assert not [name for name in added if now[name]["required"]]


@pytest.mark.parametrize("command", ["cli", "completion", "serve"])
def test_flags_without_an_effect_are_still_accepted(command):
    parser = surface.parser_of(command)
    own = surface.flags(command)
    for name, value in frozen("no_effect").items():
        if name not in own:
            parser.parse_args([name] if value == "none" else [name, "1"])


def test_routes(tmp_path):
    with serving(coder_model(tmp_path / "m.gguf"), "--backend", "reference", "--alias", "tiny") as client:

        def is_routed(route):
            method, path = route.replace("{name:path}", "tiny").split()
            return client.ask(path, {} if method == "POST" else None).status not in (404, 405)

        assert not [route for route in frozen("routes") if not is_routed(route)]
        assert not is_routed("GET /no-such-route") and not is_routed("POST /health")


@pytest.mark.parametrize("architecture", frozen("hooks"))
def test_hook_and_op_names(architecture, tmp_path):
    released = frozen("hooks")[architecture]
    assert [name for name in surface.hook_names(architecture, tmp_path) if name in released] == released
