"""A list of messages to the prompt that a chat model was trained on.

The model file carries a Jinja chat template, which writes special tokens and user content into one string.
To prevent special token injection, `apply` puts a nonce inside any "<|im_end|>" that a message spells, and
removes it once the template's own tokens are split off. Counterpart: `common_chat_templates_apply`.
"""

import logging
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from refllm.errors import ChatTemplateError, InvalidInputError
from refllm.files import ModelFile
from refllm.text import sandbox, tool_syntax
from refllm.text.builtin_templates import BUILTIN_FORMATS, FALLBACK_BY_MARKER, find_format
from refllm.text.messages import Message, checked_messages, fold_system_into_user
from refllm.text.tokenizer import Tokenizer
from refllm.text.tool_calls import ReplyFormat

logger = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | None


class RenderedPrompt(NamedTuple):
    text: str
    tokens: list[int]
    source: str  # the Jinja that was used: a file may have a second template for tools


class ChatTemplate:
    """`template` is Jinja source or a built-in name. Left out, it is the file's own, or else a fallback.

    The fallback is the built-in template that the special tokens suggest, or else `default`.
    A fault in the file's template shows when it is rendered, so that it cannot get in the way of plain text.
    """

    def __init__(
        self,
        model_file: ModelFile,
        tokenizer: Tokenizer | None = None,
        template: str | None = None,
        *,
        default: str = "chatml",
    ) -> None:
        self._tokenizer = tokenizer = tokenizer or Tokenizer(model_file)
        if template is not None and not re.search("{[{%]", template) and not find_format(template):
            raise ChatTemplateError(
                f"{template!r:.60} is neither Jinja nor a built-in template: {', '.join(BUILTIN_FORMATS)}"
            )
        own = [model_file.metadata.get(f"tokenizer.chat_template{variant}") for variant in ("", ".tool_use")]
        own = [source if isinstance(source, str) else None for source in own]
        source = template or own[0] or own[1]
        self.fallback: str | None = None  # the name of the built-in template, if the file has none
        if not source:
            present = [marker for marker in FALLBACK_BY_MARKER if tokenizer.token_id(marker) is not None]
            source = self.fallback = FALLBACK_BY_MARKER[present[0]] if present else default
        self._warn_of_fallback = self.fallback is not None
        builtin = find_format(source)
        self.source = builtin.source if builtin else source
        self.stop = builtin.stop if builtin else ()  # strings that end a reply
        self._tool_source = own[1] if own[1] and template is None else self.source

    def render(
        self, messages: Messages, add_generation_prompt: bool = True, tools: Tools = None, **variables: Any
    ) -> str:
        """The prompt as text. `variables`, such as `enable_thinking`, go to the template."""
        return self._render(*self._prepare(messages, add_generation_prompt, tools, variables))

    def encode(
        self,
        messages: Messages,
        add_generation_prompt: bool = True,
        tools: Tools = None,
        *,
        parse_special: bool = False,
        placeholders: Mapping[str, int] | None = None,
        **variables: Any,
    ) -> list[int]:
        """The prompt as token ids. The keywords are those of `apply`."""
        options = {"parse_special": parse_special, "placeholders": placeholders, **variables}
        return self.apply(messages, add_generation_prompt, tools, **options).tokens

    def apply(
        self,
        messages: Messages,
        add_generation_prompt: bool = True,
        tools: Tools = None,
        *,
        parse_special: bool = False,
        placeholders: Mapping[str, int] | None = None,
        **variables: Any,
    ) -> RenderedPrompt:
        """Render once, and tokenize. With `parse_special`, special tokens in the messages count too.

        `placeholders` are texts in the messages that each become a given id.
        """
        tokenizer = self._tokenizer
        source, values = self._prepare(messages, add_generation_prompt, tools, variables)
        nonce = f"{secrets.randbelow(10**24):024d}"  # digits come through tojson, upper and trim unchanged

        def break_markers(text: str) -> str:
            for marker in tokenizer.markers_in(text):
                text = text.replace(marker, marker[0] + nonce + marker[1:])
            return text

        try:
            values = values if parse_special else _map_strings(break_markers, values)
        except RecursionError:
            raise InvalidInputError("the messages or tools are nested too deeply") from None
        text = self._render(source, values)
        parts = tokenizer.split_special(text, parse_special=True)
        parts = _with_ids(parts, placeholders) if placeholders else parts
        tokens = tokenizer.encode_parts(p.replace(nonce, "") if isinstance(p, str) else p for p in parts)
        if tokenizer.bos is not None and tokenizer.add_bos and tokens[:1] != [tokenizer.bos]:
            tokens.insert(0, tokenizer.bos)
        return RenderedPrompt(text.replace(nonce, ""), tokens, source)

    def reply_format(
        self,
        messages: Messages,
        tools: Tools = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        **variables: Any,
    ) -> ReplyFormat:
        """How to read, and constrain, the reply to the prompt that the same arguments make."""
        prompt = self.apply(messages, True, tools, **variables)
        return self.format_after(prompt, tools, tool_choice, parallel_tool_calls)

    def format_after(self, prompt: RenderedPrompt, tools: Tools, choice: Any, parallel: bool) -> ReplyFormat:
        """`reply_format` for a prompt that is already rendered."""
        functions = tool_syntax.checked_tools(tools)
        return ReplyFormat(
            self._tokenizer, prompt.source, prompt.text, self._tool_syntax, functions, choice, parallel
        )

    def _prepare(
        self, messages: Messages, add_generation_prompt: bool, tools: Tools, variables: dict[str, Any]
    ) -> tuple[str, dict[str, Any]]:
        """The source to render and its variables, with the messages fitted to what it can express."""
        if self._warn_of_fallback:
            logger.warning("the model file has no chat template; using the built-in %r", self.fallback)
            self._warn_of_fallback = False
        turns = checked_messages(messages)
        functions = tool_syntax.checked_tools(tools)
        uses_tools = functions or any("tool_calls" in turn or turn["role"] == "tool" for turn in turns)
        native_tools = uses_tools and self._tool_syntax is not tool_syntax.GENERIC
        source = self._tool_source if native_tools and functions else self.source
        if "developer" not in source:
            turns = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in turns]
        if uses_tools:
            turns = tool_syntax.fit_messages(self._tool_syntax, turns, functions)
        if any(turn["role"] == "system" for turn in turns) and not self._has_system_role:
            turns = fold_system_into_user(turns)
        values = {"messages": turns, "add_generation_prompt": add_generation_prompt}
        return source, variables | values | ({"tools": functions} if native_tools and functions else {})

    def _render(self, source: str, values: dict[str, Any]) -> str:
        tokenizer = self._tokenizer
        markers = {
            name: "" if token is None else tokenizer.piece(token, special=True).decode(errors="replace")
            for name, token in (("bos_token", tokenizer.bos), ("eos_token", tokenizer.eos))
        }
        return sandbox.render(source, markers | values)

    def _probe(self, source: str, messages: list[Message], **variables: Any) -> str:
        """Render test messages, to learn what the template supports. Empty if it refuses them."""
        try:
            return self._render(source, {"messages": messages, "add_generation_prompt": True} | variables)
        except sandbox.LimitError:
            raise
        except ChatTemplateError:
            return ""

    @cached_property
    def _has_system_role(self) -> bool:
        user = {"role": "user", "content": "Say hello."}
        if "Be brief." in self._probe(self.source, [{"role": "system", "content": "Be brief."}, user]):
            return True
        return "Say hello." not in self._probe(self.source, [user])  # it fails without the role too

    @cached_property
    def _tool_syntax(self) -> tool_syntax.ToolSyntax:
        probe = self._probe(self._tool_source, tool_syntax.PROBE_MESSAGES, tools=tool_syntax.PROBE_TOOLS)
        return tool_syntax.detect_syntax(probe)


def _with_ids(parts: list[str | int], ids: Mapping[str, int]) -> list[str | int]:
    split = re.compile(f"({'|'.join(map(re.escape, ids))})").split
    pieces = (piece for part in parts for piece in (split(part) if isinstance(part, str) else [part]))
    return [ids.get(piece, piece) if isinstance(piece, str) else piece for piece in pieces if piece != ""]


def _map_strings(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_map_strings(change, key): _map_strings(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(change, item) for item in value]
    return change(value) if isinstance(value, str) else value
