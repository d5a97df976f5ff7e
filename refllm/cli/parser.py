"""argparse, with the habits of llama.cpp's parser that scripts rely on. Counterpart: `common_params_parse`.

An underscore in a long flag is a hyphen. A flag's value is the next argument, even if that starts with a
hyphen. A flag is never split, so an unknown `-fit` is an error and not `-f it`. `LLAMA_ARG_*` variables stand
for flags that the command line leaves out.
"""

import argparse
import difflib
import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from refllm.cli.foreign_flags import FOREIGN, REFUSED_VARIABLES, find_foreign

SWITCH_VALUES = {
    **dict.fromkeys(("on", "true", "enabled", "1"), True),
    **dict.fromkeys(("off", "false", "disabled", "0"), False),
    **dict.fromkeys(("auto", "-1"), None),
}
_MODEL_SOURCES = {"model", "hf_repo", "hf_file"}


def flag(group: argparse._ActionsContainer, names: str, help: str, env: str = "", **options: Any) -> None:
    """`add_argument`, with the names in one string. `env` names its LLAMA_ARG_* variables, unprefixed."""
    if options.get("type") in (int, float):
        options.setdefault("metavar", "N")
    group.add_argument(*names.split(), help=help, **options).env = env  # type: ignore[attr-defined]


def switch(text: str) -> bool | None:
    """The type of a value that is on, off or auto."""
    if text.lower() not in SWITCH_VALUES:
        raise argparse.ArgumentTypeError(f"expected on, off or auto, not {text!r}")
    return SWITCH_VALUES[text.lower()]


def _variables(action: argparse.Action) -> dict[str, bool]:
    """A flag's variables, highest priority first, and whether each is the negation of a switch."""
    names = getattr(action, "env", "").split()
    negated = names if isinstance(action, argparse.BooleanOptionalAction) else []
    return {f"LLAMA_ARG_NO_{name}": True for name in negated} | {f"LLAMA_ARG_{name}": False for name in names}


class Parser(argparse.ArgumentParser):
    """If `no_effect` has a default, llama.cpp's flags that change no result are accepted and listed there."""

    def parse_known_args(self, args: Sequence[str], namespace: Any = None) -> Any:  # type: ignore[override]
        given, no_effect = self._normalize(deque(args))
        parsed, rest = super().parse_known_args([*self._from_environment(given), *given], namespace)
        if no_effect:
            parsed.no_effect = no_effect
        if self._knows_foreign_flags:
            known = {variable for action in self._actions for variable in _variables(action)}
            parsed.unread_variables = sorted(
                name for name in os.environ.keys() - known if name.startswith("LLAMA_ARG_")
            )
        return parsed, rest

    def error(self, message: str) -> Any:
        """One line: the usage of a command with a hundred flags would bury it."""
        self.exit(2, f"{self.prog}: error: {message}\n")

    def _normalize(self, args: deque[str]) -> tuple[list[str], list[str]]:
        """The arguments as argparse needs them, and the flags that were dropped for having no effect."""
        normal = list[str]()
        no_effect = list[str]()
        while args and args[0] != "--":
            argument = args.popleft()
            if not re.match(r"--?[A-Za-z]\S*?(=|$)", argument):
                normal.append(argument)
                continue
            name, equals, value = argument.partition("=")
            name = name if name in self._option_string_actions else name.replace("_", "-")
            if action := self._option_string_actions.get(name):
                if action.nargs is None and not equals:
                    if not args:
                        self.error(f"argument {name}: expected one argument")
                    equals = "="
                    value = args.popleft()
                if value == "--":  # argparse would lose it
                    self.error(f"the value of {name} cannot be --")
                normal.append(name + equals + value)
            else:
                self._skip_foreign(name, deque([value]) if equals else args)
                no_effect.append(name)
        actions = self._option_string_actions
        if all(action.nargs in (None, 0) for action in actions.values()):
            # Flags first: in older Pythons, a flag between two plain arguments can lose the second.
            normal.sort(key=lambda item: item.partition("=")[0] not in actions)
        return [*normal, *args], list(dict.fromkeys(no_effect))

    def _skip_foreign(self, name: str, args: deque[str]) -> None:
        foreign = find_foreign(name) if self._knows_foreign_flags else None
        if foreign is None:
            close = difflib.get_close_matches(name, self._option_string_actions, 1, 0.8)
            self.error(
                f"{name} is not supported; " + (f"did you mean {close[0]}?" if close else "see --help")
            )
        elif foreign.refusal:
            self.error(f"{name} is not supported: {foreign.refusal}")
        elif foreign.value == "required" and not args:
            self.error(f"argument {name}: expected one argument")
        elif foreign.value == "required" or (foreign.value == "switch" and args and args[0] in SWITCH_VALUES):
            args.popleft()

    @property
    def _knows_foreign_flags(self) -> bool:
        return self.get_default("no_effect") is not None

    def _from_environment(self, given: list[str]) -> Iterator[str]:
        actions = self._option_string_actions
        taken = {actions[name].dest for item in given if (name := item.partition("=")[0]) in actions}
        taken |= _MODEL_SOURCES if taken & {"model", "hf_repo"} else set()
        for refused, name in REFUSED_VARIABLES.items() if self._knows_foreign_flags else ():
            if os.environ.get(refused) and name not in actions:
                self.error(f"{refused} is set, but {name} is not supported: {FOREIGN[name].refusal}")
        for action in self._actions:
            variable = next(filter(os.environ.get, _variables(action)), None)
            if action.dest in taken or variable is None:
                continue
            value = os.environ[variable]
            name = next(name for name in action.option_strings if name.startswith("--"))
            if action.nargs != 0:
                self._check_variable(action, variable, value)
                yield f"{name}={value}"
            elif (on := SWITCH_VALUES.get(value.lower())) is None:
                self.error(f"{variable} must be on or off (1 or 0), not {value!r}")
            elif on != _variables(action)[variable]:
                yield name
            elif f"--no-{name[2:]}" in actions:
                yield f"--no-{name[2:]}"

    def _check_variable(self, action: argparse.Action, variable: str, value: str) -> None:
        """argparse would blame a flag that the user never typed."""
        try:
            converted = action.type(value) if callable(action.type) else value
            if action.choices is not None and converted not in action.choices:
                raise ValueError(value)
        except (ValueError, argparse.ArgumentTypeError):
            self.error(f"{variable}={value!r} is not a valid value for {action.option_strings[-1]}")
