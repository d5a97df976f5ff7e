"""The program that compiles a grammar on trial. It imports nothing of refllm, so that it starts quickly."""

import faulthandler
import json
import os
import signal
import sys
import threading

from llguidance import LLMatcher, LLParserLimits

STACK_BYTES = 3 * 2**20  # less than the parent compiles with, so that what fits here fits there


def exit_after(seconds: float) -> None:
    """Of processor time where that can be had, so that a busy machine refuses no more. 0 cancels it."""
    if hasattr(signal, "setitimer"):
        signal.setitimer(signal.ITIMER_PROF, seconds)  # nothing handles its signal, which ends the process
    elif seconds:
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


def main() -> None:
    print(os.getpid(), flush=True)
    for line in sys.stdin.buffer:
        (grammar, limits), seconds = json.loads(line)
        exit_after(seconds)
        fault = LLMatcher.validate_grammar(grammar, limits=LLParserLimits(**limits))
        exit_after(0)
        print(json.dumps(fault[:1000]), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl+C is for the parent
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=main).start()
