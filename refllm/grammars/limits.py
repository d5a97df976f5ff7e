"""What a grammar may cost, and llguidance's errors in our words.

Compiling cannot be interrupted, and a few bytes of grammar can ask for minutes or overflow the stack. So a
grammar is first compiled on trial in a child process, and only then in ours.
"""

import json
import re
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from refllm import cancellation
from refllm.errors import InvalidInputError
from refllm.sandbox import Sandbox, SandboxError

MAX_COMPILE_SECONDS = 3.0  # of processor time
MAX_COMPILE_MEMORY = 256 * 2**20
MAX_ALTERNATIVES = 20_000  # Earley items at one place in the text
STACK_BYTES = 8 * 2**20  # as on Linux

# GBNF is parsed a character at a time, so one token can take many items.
PARSER_LIMITS: dict[str, Any] = {
    "max_items_in_row": MAX_ALTERNATIVES,
    "step_max_items": 50_000_000,
    "verbose_errors": False,
}
_CAUSES = {
    "^NoExtension": "no token can continue it",
    "Current row has|Too many items": f"it has over {MAX_ALTERNATIVES:,} alternatives at one place",
    "grammar size|(schema|grammar) too (big|large)|symbols.len": "it is too large",
    "fuel|too many states|[Tt]oo ?[Cc]omplex": "its regular expressions are too complex",
}

_worker = Sandbox(Path(__file__).with_name("trial_worker.py"), "llguidance")


def compile_on_trial(grammar: str) -> None:
    """Raises unless the grammar, in llguidance's JSON form, compiles within the limits."""
    try:
        fault = _worker.ask(json.dumps([grammar, PARSER_LIMITS]), MAX_COMPILE_SECONDS, MAX_COMPILE_MEMORY)
    except SandboxError as error:
        raise InvalidInputError(f"compiling the grammar or schema {error}") from None
    if fault:
        raise grammar_error(fault)
    cancellation.check()  # the last chance, before it is compiled in this process


def with_large_stack(work: Callable[[], Any]) -> Any:
    """On Windows a thread gets only 2 MB, which a grammar that passed its trial could still overflow."""
    if sys.platform != "win32":
        return work()
    with ThreadPoolExecutor(1) as thread:
        usual = threading.stack_size(STACK_BYTES)
        try:
            future = thread.submit(work)
        finally:
            threading.stack_size(usual)
        return future.result()


def grammar_error(fault: str) -> InvalidInputError:
    """From llguidance's message."""
    cause = re.sub(r"^at \d+\(\d+\): ", "", fault.strip().splitlines()[0])
    cause = next((ours for theirs, ours in _CAUSES.items() if re.search(theirs, cause)), cause)
    return InvalidInputError(f"the grammar or schema cannot be used: {cause[:300]}")
