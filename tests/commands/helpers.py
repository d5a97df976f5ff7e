import ast
import json
import re
import shlex

# Greedy, and nothing but letters, so that a random model's text can be compared and never ends.
LETTERS = ["--temp", "0", *(word for token in range(100, 126) for word in ("-l", f"{token}+50"))]
LONG_LINE = shlex.split(
    "--ctx_size 2048 --temp 0.2 --top_k 40 --top_p 0.75 --repeat_last_n 256 --batch_size 1024 "
    "--repeat_penalty 1.01 --n_predict 2048 --color --interactive --gpu-layers 51 "
    '--reverse-prompt "### User Message:" --in-prefix " " --in-suffix "### Assistant" --keep -1'
)


def says(text):
    """Flags that leave a random model nothing else to write."""
    return ["--grammar", f"root ::= {json.dumps(text, ensure_ascii=False)}"]


def count(log, name):
    """The number of tokens in a line of the closing timings."""
    return int(re.search(rf": +{name} time = +[\d.]+ ms / +(\d+)", log)[1])


def prompts(log):
    """The text of each prompt that --verbose-prompt logged."""
    blocks = re.findall(r"(?:^ *\d+ -> .*\n)+", log, re.MULTILINE)
    return [
        "".join(ast.literal_eval(line.partition("-> ")[2]) for line in block.splitlines()) for block in blocks
    ]
