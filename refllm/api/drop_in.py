"""Stand in for the `llama_cpp` package, in libraries that import it themselves.

The modules are made in `sys.modules`. A `llama_cpp` folder in our wheel would collide with the real one.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

import refllm
from refllm import llama_chat_format, llama_speculative
from refllm.errors import InvalidInputError

PACKAGE = "llama_cpp"
VERSION = "0.3.38"  # of the llama-cpp-python that `Llama` is compared with

# llama-cpp-python's `TypedDict`s, which libraries import for annotations. Our results are plain dicts too.
_DICT_TYPES = (
    *("Completion", "CompletionChunk", "CompletionChoice", "CompletionLogprobs", "CompletionUsage"),
    *("ChatCompletion", "ChatCompletionChunk", "ChatCompletionMessage", "ChatCompletionTool", "Embedding"),
    *("ChatCompletionRequestMessage", "ChatCompletionResponseMessage", "ChatCompletionRequestResponseFormat"),
    *("CreateCompletionResponse", "CreateCompletionStreamResponse", "CreateEmbeddingResponse"),
    *("CreateChatCompletionResponse", "CreateChatCompletionStreamResponse"),
)


def install_as_llama_cpp() -> None:
    """Make `import llama_cpp` give refllm, in this process. Call it before anything imports that name."""
    if (present := sys.modules.get(PACKAGE)) is not None:
        if getattr(present, "Llama", None) is refllm.Llama:
            return
        raise InvalidInputError(
            "llama_cpp has been imported already; call install_as_llama_cpp() before that"
        )
    names = {name: getattr(refllm, name) for name in refllm.__all__ if name != "install_as_llama_cpp"}
    types = dict.fromkeys(_DICT_TYPES, dict[str, Any])
    submodules = {
        "llama": names | types,
        "llama_cpp": {name: value for name, value in names.items() if name.isupper()},
        "llama_cache": {name: names[name] for name in ("LlamaCache", "LlamaRAMCache")},
        "llama_grammar": {"LlamaGrammar": names["LlamaGrammar"]},
        "llama_types": types,
        "llama_chat_format": {name: getattr(llama_chat_format, name) for name in llama_chat_format.__all__},
        "llama_speculative": {name: getattr(llama_speculative, name) for name in llama_speculative.__all__},
    }
    package = module_from_spec(ModuleSpec(PACKAGE, None, is_package=True))
    vars(package).update(names | types, __version__=VERSION)
    for name, contents in submodules.items():
        module = module_from_spec(ModuleSpec(f"{PACKAGE}.{name}", None))
        vars(module).update(contents)
        setattr(package, name, module)
        sys.modules[module.__name__] = module
    sys.modules[PACKAGE] = package
