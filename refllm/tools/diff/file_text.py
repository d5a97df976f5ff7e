"""Compare a file's tokenizer, chat template and end tokens with its source's, by what they do."""

from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any

import numpy as np

from refllm.errors import RefllmError
from refllm.files import ModelFile
from refllm.text import ChatTemplate, Tokenizer
from refllm.tools.diff.file_report import FileCheck

# Each is there for a rule on which pre-tokenizers and normalizers differ.
AWKWARD_TEXTS = (
    "Hello world",
    " Hello  world   ",
    "\n\nline one\r\n\tline two \n \n",
    "I'm sure they'LL say it's O'Neil's",
    "1 12 123 1234 12345678 3.14159 1,000,000",
    "def f(x):\n    return {'a': x**2}  # ...!?\n",
    "camelCase snake_case kebab-case HTTPServer a/b/c.txt",
    "naïve café ÅNGSTRÖM ß İstanbul",
    "Привет, мир! Γειά σου مرحبا नमस्ते",
    "你好，世界。こんにちは 안녕하세요",
    "🦙 👩‍👩‍👧 ❤️ ½ ² €5",
    "no\u00a0break\u2003em\u200bzero",
    "",
)
_USER = {"role": "user", "content": "What is 2 + 2?"}
_REPLY = {"role": "assistant", "content": "Four."}
CHATS = {
    "a question": [_USER],
    "a system prompt": [{"role": "system", "content": "Be brief."}, _USER],
    "several turns": [_USER, _REPLY, {"role": "user", "content": " And 3 + 3?\n"}],
}
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "add",
            "description": "Add two numbers.",
            "parameters": {"type": "object", "properties": {"a": {"type": "number", "description": "One."}}},
        },
    }
]
_TEMPLATE = "tokenizer.chat_template"


def check_text(file: ModelFile, truth: ModelFile) -> tuple[list[FileCheck], list[str]]:
    """The checks, and what they could have missed."""
    try:
        right = Tokenizer(truth)
    except RefllmError as error:
        return [], [f"a fault in the tokenizer, since refllm cannot read the source's: {error}"]
    if not right.has_text:
        return [], ["a fault in the tokenizer, since the source has none"]
    try:
        ours = Tokenizer(file)
        checks = [*_tokenizer(file, ours, truth, right), *_template(file, ours, truth, right)]
    except RefllmError as error:
        return [FileCheck("tokenizer", "the tokenizer", False, f"does not work: {error}")], []
    checks += _end_tokens(ours, right)
    return checks, [f"a tokenizer rule that {len(AWKWARD_TEXTS)} awkward texts do not reach"]


def first_difference(ours: Any, right: Any, shown: int = 6) -> str:
    """Of two lists or texts that differ."""
    at = next(index for index, (a, b) in enumerate(zip_longest(ours, right)) if a != b)
    return f"{ours[at : at + shown]!r} at {at}, not {right[at : at + shown]!r}"


def _tokenizer(file: ModelFile, ours: Tokenizer, truth: ModelFile, right: Tokenizer) -> Iterator[FileCheck]:
    summary = f"and {len(AWKWARD_TEXTS)} awkward texts were compared"
    yield FileCheck("tokenizer", f"{right.n_vocab} tokens", True, summary)
    # Converters name the rows that pad the vocabulary differently. Those have no piece.
    pieces = [[each.piece(token, True) for token in range(each.n_vocab)] for each in (ours, right)]
    size = max(map(len, pieces))
    pieces = [each + [b""] * (size - len(each)) for each in pieces]
    if pieces[0] != pieces[1]:
        yield FileCheck(
            "tokenizer", "the vocabulary", False, f"has {first_difference(pieces[0], pieces[1], 1)}"
        )
    for token in sorted(ours.control_tokens ^ right.control_tokens)[:1]:
        detail = "is a control token" if token in ours.control_tokens else "is not a control token"
        yield FileCheck("tokenizer", _token(right, token), False, f"{detail}, unlike the source's")
    ranks = _merge_ranks(file, right), _merge_ranks(truth, right)
    if ranks[0] != ranks[1]:
        yield FileCheck(
            "tokenizer", "the merges or scores", False, f"have {first_difference(*ranks, shown=1)}"
        )

    cause = None
    for text in AWKWARD_TEXTS:
        found, wanted = (each.encode(text, True, True) for each in (ours, right))
        if found != wanted:
            cause = cause or _key_that_mends(file, truth, right)
            yield FileCheck("tokenizer", repr(text), False, f"gives {first_difference(found, wanted)}", cause)


def _merge_ranks(file: ModelFile, right: Tokenizer) -> list[Any]:
    """What decides which pair merges first: BPE's list, or SentencePiece's scores of ordinary tokens."""
    if file.get("tokenizer.ggml.model", str, "") != "llama":
        return file.get("tokenizer.ggml.merges", list, [])
    scores = file.get("tokenizer.ggml.scores", np.ndarray, np.zeros(0))[: right.n_vocab].tolist()
    return [(token, score) for token, score in enumerate(scores) if right.piece(token)]


def _key_that_mends(file: ModelFile, truth: ModelFile, right: Tokenizer) -> str | None:
    """The one setting of the source that makes the file tokenize every text alike."""
    for key in sorted(file.metadata.keys() | truth.metadata.keys()):
        value = truth.metadata.get(key)
        is_setting = key.startswith("tokenizer.ggml.") and isinstance(value, str | int | None)
        if not is_setting or not isinstance(file.metadata.get(key), str | int | None):
            continue
        if file.metadata.get(key) != value:
            metadata = {name: x for name, x in (file.metadata | {key: value}).items() if x is not None}
            mended = _attempt(Tokenizer, ModelFile(file.paths, file.container, metadata))
            if isinstance(mended, Tokenizer) and all(
                _attempt(mended.encode, text, True, True) == right.encode(text, True, True)
                for text in AWKWARD_TEXTS
            ):
                return f"without {key}" if value is None else f"with {key} = {value}"
    return None


def _template(file: ModelFile, ours: Tokenizer, truth: ModelFile, right: Tokenizer) -> Iterator[FileCheck]:
    sources = [{k: x for k, x in each.metadata.items() if k.startswith(_TEMPLATE)} for each in (file, truth)]
    if not sources[1]:
        yield FileCheck("chat template", "the source", True, "has none")
    elif sources[0] == sources[1]:
        yield FileCheck("chat template", "the template", True, "is the source's, letter for letter")
    elif not sources[0]:
        yield FileCheck("chat template", _TEMPLATE, False, "is missing")
    else:
        templates = ChatTemplate(file, ours), ChatTemplate(truth, right)
        cases = [(name, chat, None) for name, chat in CHATS.items()] + [("tools", [_USER], _TOOLS)]
        for name, chat, tools in cases:
            for prompted in (True, False):
                found, wanted = (_attempt(each.render, chat, prompted, tools) for each in templates)
                if found == wanted or isinstance(wanted, RefllmError):
                    continue
                detail = f"is refused: {found}"
                if isinstance(found, str):
                    detail = f"gives {first_difference(found, wanted, 30)}"
                yield FileCheck("chat template", f"a chat with {name}", False, detail)
                break
        detail = f"is not the source's text; {2 * len(cases)} renderings were compared"
        yield FileCheck("chat template", "the template", True, detail)


def _end_tokens(ours: Tokenizer, right: Tokenizer) -> Iterator[FileCheck]:
    ends = ", ".join(_token(right, token) for token in sorted(right.end_of_generation))
    yield FileCheck("end tokens", "the source's generation", True, f"ends at {ends or 'no token'}")
    for token in sorted(ours.end_of_generation ^ right.end_of_generation):
        detail = "ends generation" if token in ours.end_of_generation else "does not end generation"
        yield FileCheck("end tokens", _token(right, token), False, f"{detail}, unlike in the source")
    for role in ("bos", "eos"):
        found, wanted = (getattr(each, role) for each in (ours, right))
        if found != wanted:
            detail = f"is {_token(ours, found)}, not {_token(right, wanted)}"
            yield FileCheck("end tokens", f"tokenizer.ggml.{role}_token_id", False, detail)


def _token(tokenizer: Tokenizer, token: int | None) -> str:
    if token is None or token >= tokenizer.n_vocab:
        return str(token)
    return f"{token} {tokenizer.piece(token, True).decode(errors='replace')!r}"


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """The result, or the error."""
    try:
        return function(*arguments)
    except RefllmError as error:
        return error
