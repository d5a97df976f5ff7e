import json

from refllm import LlamaGrammar

NO_END = {0: -1e9, 2: -1e9}  # as a logit_bias, this keeps a tiny model writing
GREEDY = {"temperature": 0, "logit_bias": NO_END}
HELLO = [{"role": "user", "content": "Hello"}]


def says(text):
    """A grammar that leaves a random model nothing else to write."""
    return LlamaGrammar.from_string(f"root ::= {json.dumps(text, ensure_ascii=False)}")


def text_of(reply):
    """Of a completion, whole or streamed."""
    return "".join(chunk["choices"][0]["text"] for chunk in ([reply] if isinstance(reply, dict) else reply))
