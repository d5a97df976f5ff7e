"""The program that compiles a grammar on trial. It imports nothing of refllm, so that it starts quickly."""

import faulthandler
import json
import signal
import sys
import threading

from llguidance import LLMatcher, LLParserLimits

STACK_BYTES = 3 * 2**20  # less than a thread of the parent has, so that what fits here fits there


def main() -> None:
    print("ready", flush=True)
    for line in sys.stdin.buffer:
        (grammar, limits), seconds = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True)  # fires even inside Rust code
        fault = LLMatcher.validate_grammar(grammar, limits=LLParserLimits(**limits))
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(fault[:1000]), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl+C is for the parent
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=main).start()
