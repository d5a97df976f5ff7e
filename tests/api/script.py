"""One script for llama-cpp-python and for refllm: `python tests/api/script.py PACKAGE MODEL` prints JSON."""

import importlib
import json
import sys

import numpy as np

ONE_THREAD = {"n_threads": 1, "n_threads_batch": 1}
PROMPT = "The capital of France is"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name three planets."}]
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}


def run(package, path):
    llm = package.Llama(
        model_path=str(path), n_gpu_layers=100, n_ctx=256, **ONE_THREAD, logits_all=True, verbose=False
    )
    greedy = {"temperature": 0, "model": "m"}
    tokens = llm.tokenize(PROMPT.encode())
    out = {}

    def ban_paris(input_ids, scores):
        scores[llm.tokenize(b" Paris", add_bos=False)[0]] = -np.inf
        return scores

    question = "Q: Name the planets in the solar system? A: "
    out["readme"] = llm(question, max_tokens=24, stop=["Q:", "\n"], echo=True, **greedy)
    out["default length"] = llm.create_completion(PROMPT, **greedy)
    out["ids"] = llm(tokens, max_tokens=3, **greedy)
    out["stop"] = llm("A B C D E F G H", stop="K L M", **greedy)
    out["stream"] = list(llm(PROMPT, max_tokens=4, stream=True, **greedy))
    out["logprobs"] = llm(PROMPT, max_tokens=2, logprobs=2, **greedy)
    out["streamed logprobs"] = list(llm(PROMPT, max_tokens=2, logprobs=1, stream=True, **greedy))
    out["penalties"] = llm("la la la", repeat_penalty=1.4, frequency_penalty=0.5, max_tokens=10, **greedy)
    out["bias"] = llm(PROMPT, max_tokens=3, logit_bias={tokens[1]: 100}, **greedy)
    out["processor"] = llm(
        PROMPT, max_tokens=3, logits_processor=package.LogitsProcessorList([ban_paris]), **greedy
    )
    criteria = package.StoppingCriteriaList([lambda ids, logits: len(ids) >= len(tokens) + 3])
    out["criteria"] = llm(PROMPT, stopping_criteria=criteria, **greedy)
    grammar = package.LlamaGrammar.from_string('root ::= " " ("Rome" | "Paris") "!"', verbose=False)
    out["grammar"] = llm(PROMPT, grammar=grammar, **greedy)
    out["chat"] = llm.create_chat_completion(CHAT, max_tokens=24, **greedy)
    out["chat stream"] = list(llm.create_chat_completion(CHAT, max_tokens=3, stream=True, **greedy))
    out["chat logprobs"] = llm.create_chat_completion(
        CHAT, max_tokens=1, logprobs=True, top_logprobs=2, **greedy
    )
    asked = [{"role": "user", "content": "Give the capital of France as JSON."}]
    reply = llm.create_chat_completion(
        asked, response_format={"type": "json_object", "schema": SCHEMA}, **greedy
    )
    out["json"] = json.loads(reply["choices"][0]["message"]["content"])
    tool = {"type": "function", "function": {"name": "visit", "parameters": SCHEMA}}
    choice = {"type": "function", "function": {"name": "visit"}}
    message = llm.create_chat_completion(asked, tools=[tool], tool_choice=choice, **greedy)["choices"][0][
        "message"
    ]
    # The two describe tools to the model in different words, so only the shapes can agree.
    out["tool"] = [sorted(message), message["content"], sorted(message["tool_calls"][0])]
    out["tool"] += [
        message["function_call"]["name"],
        sorted(json.loads(message["function_call"]["arguments"])),
    ]

    out["generate"] = [token for _, token in zip(range(5), llm.generate(tokens, temp=0), strict=False)]
    llm.reset()
    llm.eval(tokens)
    state = llm.save_state()
    out["scores"] = [list(llm.scores.shape), llm.n_tokens, llm.scores[: llm.n_tokens].max(1).tolist()]
    llm("Something else", max_tokens=1)
    llm.load_state(state)
    out["state"] = [llm.n_tokens, llm.input_ids[: llm.n_tokens].tolist(), llm(PROMPT, max_tokens=2, **greedy)]
    marked = "<|im_start|>é 🦙\n".encode()
    out["tokens"] = [llm.tokenize(marked), ids := llm.tokenize(marked, special=True)]
    out["bytes"] = [llm.detokenize(ids).decode(), llm.detokenize(ids, special=True).decode()]
    out["tokenizer"] = llm.tokenizer().decode(llm.tokenizer().encode(PROMPT))
    out["sizes"] = [
        llm.n_ctx(),
        llm.n_embd(),
        llm.n_vocab(),
        llm.token_bos(),
        llm.token_eos(),
        llm.token_nl(),
    ]
    out["metadata"] = {key: value for key, value in llm.metadata.items() if key.startswith("llama.")}
    llm.close()

    mean = package.LLAMA_POOLING_TYPE_MEAN
    llm = package.Llama(str(path), embedding=True, pooling_type=mean, **ONE_THREAD, verbose=False)
    out["embedding"] = llm.create_embedding([PROMPT, "Hello"], model="m")
    for item in out["embedding"]["data"]:
        item["embedding"] = [len(item["embedding"]), *item["embedding"][:6]]
    llm.close()
    return out


def plain(value):
    """As JSON holds it, with what changes from run to run reduced to its form."""

    def steady(item):
        if "created" in item:
            item |= {"id": item["id"].split("-")[0], "created": type(item["created"]).__name__}
        return item

    return json.loads(json.dumps(value, default=lambda number: number.item()), object_hook=steady)


if __name__ == "__main__":
    results = plain(run(importlib.import_module(sys.argv[1]), sys.argv[2]))
    print("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in results.items()) + "\n}")
