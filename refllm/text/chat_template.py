"""A list of messages to the prompt that a chat model was trained on.

The model file carries a Jinja chat template, which writes special tokens and user content into one string.
To prevent special token injection, `apply` puts a nonce inside any "<|im_end|>" that a message spells, and
removes it once the template's own tokens are split off. Counterpart: `common_chat_templates_apply`.
"""

import logging
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from refllm.errors import ChatTemplateError, InvalidInputError
from refllm.files import ModelFile
from refllm.text import sandbox
from refllm.text.builtin_templates import BUILTIN_FORMATS, FALLBACK_BY_MARKER, find_format
from refllm.text.messages import Message, checked_messages, fold_system_into_user, join_leading_system
from refllm.text.probing import TemplateProfile
from refllm.text.reply_format import ReplyFormat, ReplyStart, start_reply
from refllm.text.reply_syntax import GENERIC
from refllm.text.tokenizer import Tokenizer
from refllm.text.tools import Tool, checked_tools, fit_messages, plain_tool

logger = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | None


class RenderedPrompt(NamedTuple):
    text: str
    tokens: list[int]
    profile: TemplateProfile  # of the Jinja that was used: a file may have a second template for tools
    start: ReplyStart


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
        self._profile = self._tool_profile = TemplateProfile(self.source, self._render, tokenizer)
        if own[1] and template is None:
            self._tool_profile = TemplateProfile(own[1], self._render, tokenizer)

    def render(
        self, messages: Messages, add_generation_prompt: bool = True, tools: Tools = None, **variables: Any
    ) -> str:
        """The prompt as text. `variables`, such as `enable_thinking`, go to the template."""
        variables["add_generation_prompt"] = add_generation_prompt
        return self._render_chat(checked_messages(messages), checked_tools(tools), variables)[1]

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
        edit_prompt: Callable[[str], str] = str,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> RenderedPrompt:
        """Render once, and tokenize. With `parse_special`, special tokens in the messages count too.

        `placeholders` are texts in the messages that each become a given id, and `edit_prompt` may change the
        rendered text. With `continue_final_message`, the last message is the start of the reply.
        """
        tokenizer = self._tokenizer
        nonce = f"{secrets.randbelow(10**24):024d}"  # digits come through tojson, upper and trim unchanged

        def break_markers(text: str) -> str:
            for marker in tokenizer.markers_in(text):
                text = text.replace(marker, marker[0] + nonce + marker[1:])
            return text

        request: list[Any] = [checked_messages(messages), checked_tools(tools), variables]
        try:
            turns, functions, variables = request if parse_special else _map_strings(break_markers, request)
        except RecursionError:
            raise InvalidInputError("the messages or tools are nested too deeply") from None
        prefill = turns.pop() if continue_final_message else None
        if prefill and (prefill["role"] != "assistant" or "tool_calls" in prefill or not turns):
            raise InvalidInputError("only an assistant's reply without tool calls can be continued")
        variables["add_generation_prompt"] = add_generation_prompt
        profile, text = self._render_chat(turns, functions, variables)
        start = start_reply(profile.turn, text, prefill)
        text = edit_prompt(text) + start.text
        parts = tokenizer.split_special(text, parse_special=True)
        parts = _with_ids(parts, placeholders) if placeholders else parts
        tokens = tokenizer.encode_parts(p.replace(nonce, "") if isinstance(p, str) else p for p in parts)
        if tokenizer.bos is not None and tokenizer.add_bos and tokens[:1] != [tokenizer.bos]:
            tokens.insert(0, tokenizer.bos)
        start = start._replace(
            content=start.content.replace(nonce, ""), thought=start.thought.replace(nonce, "")
        )
        return RenderedPrompt(text.replace(nonce, ""), tokens, profile, start)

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
        functions = checked_tools(tools)
        calls = prompt.profile.calls.syntax if functions else GENERIC
        return ReplyFormat(self._tokenizer, prompt.profile, prompt.start, calls, functions, choice, parallel)

    def _render_chat(
        self, turns: list[Message], tools: list[Tool], variables: dict[str, Any]
    ) -> tuple[TemplateProfile, str]:
        """The template that is used, and its text, with the messages fitted to what it can express."""
        if self._warn_of_fallback:
            logger.warning("the model file has no chat template; using the built-in %r", self.fallback)
            self._warn_of_fallback = False
        profile = (
            self._tool_profile if tools and not self._tool_profile.calls.syntax.taught else self._profile
        )
        if "developer" not in profile.source:
            turns = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in turns]
        turns = [_with_thinking_key(profile, turn) if turn["role"] == "assistant" else turn for turn in turns]
        if tools or any("tool_calls" in turn or turn["role"] == "tool" for turn in turns):
            turns = fit_messages(profile.calls, turns, tools)
        values = variables | {"messages": _with_system_fitted(profile, turns)}
        if not tools or not profile.calls.lists_tools:
            return profile, self._render(profile.source, values)
        try:
            return profile, self._render(profile.source, values | profile.tool_variables(tools))
        except sandbox.LimitError:
            raise
        except ChatTemplateError:  # many templates walk a schema, and know only a few of its forms
            plain = profile.tool_variables(list(map(plain_tool, tools)))
            return profile, self._render(profile.source, values | plain)

    def _render(self, source: str, values: dict[str, Any]) -> str:
        tokenizer = self._tokenizer
        markers = {
            name: "" if token is None else tokenizer.piece(token, special=True).decode(errors="replace")
            for name, token in (("bos_token", tokenizer.bos), ("eos_token", tokenizer.eos))
        }
        if _reads_only_parts(source):
            values = values | {"messages": list(map(_with_parts, values["messages"]))}
        return sandbox.render(source, markers | values)


@lru_cache(16)
def _reads_only_parts(source: str) -> bool:
    """Some vision models' templates, such as SmolVLM's, drop content that is a string and not a list."""
    if "image" not in source or "string" in source:
        return False
    message = {"role": "user", "content": "What is this?"}
    shown = []
    for probe in (message, _with_parts(message)):
        try:
            shown.append(message["content"] in sandbox.render(source, {"messages": [probe]}))
        except ChatTemplateError:
            shown.append(False)
    return shown == [False, True]


def _with_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message.get("content") or ""}]}


def _with_thinking_key(profile: TemplateProfile, message: Message) -> Message:
    """Templates differ in the name of the field for thinking, and in whether it may be missing."""
    if "reasoning_content" not in message:
        return message | {"reasoning_content": ""} if profile.needs_thinking_key else message
    if "tool_calls" in message and message["content"] and profile.calls.refuses_thinking_with_content:
        return message
    return {profile.thinking_key: message["reasoning_content"]} | message


def _with_system_fitted(profile: TemplateProfile, turns: list[Message]) -> list[Message]:
    places = [at for at, turn in enumerate(turns) if turn["role"] in ("system", "developer")]
    if places and not profile.has_system_role:
        return fold_system_into_user(turns)
    if places and places[-1] >= len(places) and not profile.keeps_later_system_messages:
        turns = fold_system_into_user(turns, keep_leading=True)
    if places[:2] == [0, 1] and not profile.keeps_several_system_messages:
        turns = join_leading_system(turns)
    return turns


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
