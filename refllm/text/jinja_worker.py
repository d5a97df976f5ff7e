"""The program that renders Jinja templates, one JSON request and reply to a line. `sandbox` runs it.

It gives templates what transformers gives them, since that is what their authors test against, and is as
forgiving as llama.cpp's own Jinja, in `common/jinja`. It imports nothing of refllm, to start quickly.
"""

import faulthandler
import json
import os
import signal
import sys
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment, SecurityError


class Rejection(Exception):
    """The template called `raise_exception`."""


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class Environment(SandboxedEnvironment):
    """Templates may change lists, as Kimi's do: each render has its own copy of the variables."""

    intercepted_binops = frozenset("+")

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        """Jinja would print nothing in its place, and go on."""
        raise SecurityError(f"attribute {attribute!r} of a {type(obj).__name__} is off limits")

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Templates add a schema's parts to text, though these may be numbers, lists or missing."""
        if isinstance(left, str) != isinstance(right, str):
            return as_text(left) + as_text(right)
        return left + right


def as_text(value: Any) -> str:
    return str(value) if isinstance(value, str | jinja2.Undefined) else to_json(value)


def raise_exception(message: str) -> NoReturn:
    raise Rejection(message)


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model saw in training."""
    return json.dumps(value, ensure_ascii=ensure_ascii, default=as_json, **options)


def as_json(value: Any) -> Any:
    """Of what JSON lacks: a missing value, or the result of a filter such as `map`."""
    return None if isinstance(value, jinja2.Undefined) else list(value)


@lru_cache(maxsize=16)
def compile_template(source: str) -> jinja2.Template:
    environment = Environment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[loopcontrols, GenerationTag],
        undefined=jinja2.ChainableUndefined,
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)


def answer(source: str, variables: dict[str, Any], max_length: int) -> dict[str, str]:
    now = datetime.now()
    today = {"datetime": f"{now:%b %d %Y}", "date_string": f"{now:%d %b %Y}"}  # or Llama 3 says July 2024
    try:
        text = compile_template(source).render(today | variables)
    except Rejection as error:
        return {"error": f"rejected the messages: {error}"[:1000]}
    except jinja2.TemplateSyntaxError as error:
        return {"error": f"has a syntax error on line {error.lineno}: {error.message}"[:1000]}
    except Exception as error:  # a template is a program, and can fail as any program can
        return {"error": f"failed: {str(error) or type(error).__name__}"[:1000]}
    if len(text) > max_length:
        return {"error": f"made {len(text)} characters, over the limit of {max_length} for these messages"}
    return {"text": text}


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl+C is for the parent
    print(os.getpid(), flush=True)
    for line in sys.stdin.buffer:
        (source, variables), seconds = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True)  # fires even inside C code, or with no parent
        reply = answer(source, variables, max_length=2**20 + 8 * len(line))
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
