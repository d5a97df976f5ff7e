"""Render an untrusted chat template: it came with a model file, which anyone may have written.

Jinja's sandbox keeps a template away from Python's internals. Ours bounds its time and memory.
"""

import json
from pathlib import Path
from typing import Any

from refllm.errors import ChatTemplateError, InvalidInputError
from refllm.sandbox import Sandbox, SandboxError

MAX_SECONDS = 10.0
MAX_MEMORY = 512 * 2**20

_worker = Sandbox(Path(__file__).with_name("jinja_worker.py"), "jinja2")


class LimitError(ChatTemplateError):
    """The template ran out of time or memory, or its process died."""


def start() -> None:
    """Optional: it saves the first `render` a tenth of a second."""
    _worker.start()


def render(source: str, variables: dict[str, Any]) -> str:
    try:
        request = json.dumps([source, variables])
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"a chat template takes only JSON data: {error}") from None
    try:
        reply = _worker.ask(request, MAX_SECONDS, MAX_MEMORY)
    except SandboxError as error:
        raise LimitError(f"the chat template {error}") from None
    if "error" in reply:
        raise ChatTemplateError("the chat template " + " ".join(reply["error"].split()))
    return reply["text"]
