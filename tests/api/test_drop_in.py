"""`install_as_llama_cpp`, alone and under the libraries that import `llama_cpp` themselves."""

import importlib.util
import json
import os
import sys
from types import ModuleType
from typing import Literal

import pydantic
import pytest

import refllm
from refllm.errors import InvalidInputError
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.filterwarnings("error:Llama has no argument")

HELLO = [{"role": "user", "content": "Hello"}]
OPTIONS = {"backend": "reference", "n_threads": 1}


class Answer(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    capital: bool


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    def remove():
        return {
            name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "llama_cpp"
        }

    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    real = remove()
    refllm.install_as_llama_cpp()
    yield
    remove()
    sys.modules.update(real)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return os.fspath(tiny_model(tmp_path_factory.mktemp("drop-in") / "m.gguf"))


@pytest.fixture
def llm(model_path):
    with refllm.Llama(model_path, n_ctx=2048, verbose=False, **OPTIONS) as llm:
        yield llm


def greedy(llm):
    return llm("Once upon", max_tokens=8, temperature=0, repeat_penalty=1.0)["choices"][0]["text"]


def test_the_package_and_its_submodules_are_ours():
    import llama_cpp.llama_chat_format
    from llama_cpp.llama import Llama
    from llama_cpp.llama_cpp import GGML_TYPE_Q8_0
    from llama_cpp.llama_grammar import LlamaGrammar
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    assert Llama is llama_cpp.Llama is refllm.Llama and GGML_TYPE_Q8_0 == 8
    assert (LlamaGrammar, LlamaPromptLookupDecoding) == (
        refllm.LlamaGrammar,
        refllm.LlamaPromptLookupDecoding,
    )
    assert llama_cpp.llama_chat_format.MTMDChatHandler and importlib.util.find_spec("llama_cpp")
    with pytest.raises(ModuleNotFoundError):
        import llama_cpp.server
    refllm.install_as_llama_cpp()
    assert sys.modules["llama_cpp"] is llama_cpp


def test_it_does_not_replace_a_package_that_is_in_use():
    sys.modules["llama_cpp"] = ModuleType("llama_cpp")
    with pytest.raises(InvalidInputError, match="imported already"):
        refllm.install_as_llama_cpp()


def test_replies_as_the_openai_packages_objects(llm):
    options = {"messages": HELLO, "max_tokens": 4, "temperature": 0}
    expected = llm.create_chat_completion(**options)["choices"][0]["message"]["content"]
    assert llm.create_chat_completion_openai_v1(**options).choices[0].message.content == expected
    chunks = llm.create_chat_completion_openai_v1(**options, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert llm.context_params.n_ctx == 2048


@pytest.mark.peer
def test_langchain(model_path, llm):
    from langchain_community.chat_models import ChatLlamaCpp
    from langchain_community.embeddings import LlamaCppEmbeddings
    from langchain_community.llms import LlamaCpp

    options = {"model_path": model_path, "verbose": False, "n_ctx": 2048, "n_threads": 1}
    sampling = {"temperature": 0, "repeat_penalty": 1.0, "model_kwargs": {"backend": "reference"}}
    text = LlamaCpp(**options, **sampling, max_tokens=8)
    assert text.invoke("Once upon") == "".join(text.stream("Once upon")) == greedy(llm)
    assert text.get_num_tokens("Once upon") == len(llm.tokenize(b"Once upon"))

    chat = ChatLlamaCpp(**options, **sampling, max_tokens=8)
    expected = llm.create_chat_completion(HELLO, max_tokens=8, temperature=0)["choices"][0]["message"][
        "content"
    ]
    assert (
        chat.invoke("Hello").content == "".join(chunk.content for chunk in chat.stream("Hello")) == expected
    )
    chat = ChatLlamaCpp(**options, **sampling, max_tokens=300)
    assert isinstance(chat.with_structured_output(Answer).invoke("Name a city."), Answer)

    embeddings = LlamaCppEmbeddings(**options)
    assert embeddings.embed_documents(["a", "b c"])[0] == pytest.approx(embeddings.embed_query("a"), abs=1e-5)


@pytest.mark.peer
def test_llama_index(model_path, llm):
    from llama_index.core.llms import ChatMessage
    from llama_index.llms.llama_cpp import LlamaCPP

    model = LlamaCPP(
        model_path=model_path,
        temperature=0,
        max_new_tokens=8,
        context_window=256,
        model_kwargs=OPTIONS,
        verbose=False,
    )
    assert model.metadata.context_window == 256
    assert model.complete("Once upon").text == [*model.stream_complete("Once upon")][-1].text == greedy(llm)
    assert model.chat([ChatMessage(role="user", content="Hello")]).message.content


@pytest.mark.peer
@pytest.mark.parametrize("mode", ["JSON_SCHEMA", "TOOLS"])
def test_instructor(llm, mode):
    import instructor

    create = instructor.patch(create=llm.create_chat_completion_openai_v1, mode=instructor.Mode[mode])
    answer = create(messages=HELLO, response_model=Answer, max_tokens=300, temperature=0)
    assert json.loads(answer.model_dump_json())["city"] in ("Paris", "Rome")
