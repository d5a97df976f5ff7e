"""The stored results are what script.py printed for llama-cpp-python 0.3.38."""

import inspect
import json
from pathlib import Path

import pytest

import refllm
from refllm.api.llama_arguments import NO_EFFECT, NOT_IMPLEMENTED
from tests.api import script
from tests.outside import peer_path, run_python
from tests.real_models import smollm2

STORED = Path(__file__).with_name("llama_cpp_python_results.json")
METHODS = "__init__ __call__ create_completion create_chat_completion create_embedding embed generate sample"
METHODS += " tokenize detokenize from_pretrained"


def run_with_peer(*args):
    env = {"PYTHONPATH": peer_path("llama_cpp_python-0.3.38"), "LLAMA_CPP_LIB_PATH": peer_path("build/bin")}
    result = run_python(*args, env=env)
    assert result.returncode == 0, result.stderr[-2000:]
    return json.loads(result.stdout)


def differences(ours, theirs, where=""):
    if isinstance(theirs, dict) and isinstance(ours, dict) and ours.keys() == theirs.keys():
        return [d for key in theirs for d in differences(ours[key], theirs[key], f"{where}/{key}")]
    if isinstance(theirs, list) and isinstance(ours, list) and len(ours) == len(theirs):
        return [d for i in range(len(theirs)) for d in differences(ours[i], theirs[i], f"{where}/{i}")]
    if where.endswith("/bytes") and theirs is None:  # it leaves out a token's bytes; we follow OpenAI
        return []
    same = ours == (pytest.approx(theirs, abs=0.02) if isinstance(theirs, float) else theirs)
    return [] if same else [f"{where}: {ours!r}, but theirs is {theirs!r}"]


@pytest.mark.real
def test_the_script_gives_llama_cpp_pythons_results():
    ours = script.plain(script.run(refllm, smollm2("F16")))
    found = differences(ours, json.loads(STORED.read_text()))
    assert not found, "\n".join(found)


@pytest.mark.peer
def test_the_stored_results_are_llama_cpp_pythons():
    theirs = run_with_peer(script.__file__, "llama_cpp", smollm2("F16"))
    assert differences(json.loads(STORED.read_text()), theirs) == []


@pytest.mark.peer
def test_arguments_have_the_same_names_order_and_defaults():
    code = f"""import inspect, json, llama_cpp
print(json.dumps({{name: {{p.name: repr(p.default) for p in inspect.signature(getattr(llama_cpp.Llama, name))
    .parameters.values()}} for name in {METHODS.split()}}}))"""
    for name, theirs in run_with_peer("-c", code).items():
        parameters = inspect.signature(getattr(refllm.Llama, name)).parameters
        ours = {key: repr(value.default).replace("()", "[]") for key, value in parameters.items()}
        if name == "__init__":  # all by keyword
            theirs = {key: theirs[key] for key in theirs.keys() - NO_EFFECT - NOT_IMPLEMENTED.keys()}
            assert theirs.items() <= ours.items()
        else:
            ours |= {"filename": theirs["filename"]} if name == "from_pretrained" else {}  # optional here
            assert list(ours.items())[: len(theirs)] == list(theirs.items()), name
