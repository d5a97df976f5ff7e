"""Sort what a chat model writes into thinking, content and tool calls, while it is being written.

Thinking and content are passed on at once. A call is passed on whole, once it is known to be well formed
and to name one of the tools; anything else stays content. llama.cpp's counterpart is `common_chat_parse`.
"""

import json
import re
import secrets
import string
from collections.abc import Callable
from typing import Any

from refllm.text.scanner import Scanner, Waits
from refllm.text.xml_values import read_value

Call = tuple[Any, Any]  # a name and arguments, not yet checked
Delta = dict[str, Any]


class ReplyParser:
    """`feed` and `finish` return OpenAI stream deltas, which add up to `message`."""

    def __init__(
        self,
        family: str,
        schemas: dict[str, dict[str, Any]],
        parallel: bool,
        reasoning: tuple[str, str] | None,
        reasoning_open: bool,
    ) -> None:
        self._schemas, self._parallel = schemas, parallel
        self._scanner = Scanner()
        self._texts: dict[str, list[str]] = {"content": [], "reasoning_content": []}
        self._spaces = dict.fromkeys(self._texts, "")  # held back: they may only pad a marker
        self._calls: list[dict[str, Any]] = []
        self._deltas: list[Delta] = []
        self._steps = (
            self._harmony() if family == "harmony" else self._reply(family, reasoning, reasoning_open)
        )

    def feed(self, text: str) -> list[Delta]:
        self._scanner.text += text
        next(self._steps, None)
        deltas, self._deltas = self._deltas, []
        return deltas

    def finish(self) -> list[Delta]:
        self._scanner.ended = True
        return self.feed("")

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message so far. Its content is None if there are only calls."""
        content, reasoning = ("".join(pieces) for pieces in self._texts.values())
        message = {"role": "assistant", "content": content or (None if self._calls else "")}
        extras = {"reasoning_content": reasoning, "tool_calls": list(self._calls)}
        return message | {key: value for key, value in extras.items() if value}

    def _reply(self, family: str, reasoning: tuple[str, str] | None, reasoning_open: bool) -> Waits[None]:
        scanner = self._scanner
        if reasoning and ((yield from scanner.accept(reasoning[0])) or reasoning_open):
            yield from scanner.skip_spaces()
            yield from scanner.pass_on(self._think, reasoning[1])
            yield from scanner.skip_spaces()
        readers: dict[str, Callable[[], Waits[list[Call]]]] = {
            "xml": {"<tool_call>": self._xml_call, "<function=": self._xml_function},
            "mistral": {"[TOOL_CALLS]": self._mistral_calls},
            "llama3": {"<|python_tag|>": self._json_calls},
        }.get(family, {"<tool_call>": self._hermes_call})
        if not self._schemas:
            yield from scanner.pass_on(lambda text: self._emit("content", text))
            return
        if family == "llama3":  # usually with no marker, as the whole reply
            yield from self._try(self._json_calls)
        while marker := (yield from scanner.pass_on(self._say, *readers)):
            if not (yield from self._try(readers[marker])):
                self._say(marker)
        self._emit("content", self._spaces["content"])

    def _try(self, read: Callable[[], Waits[list[Call]]]) -> Waits[bool]:
        """Read calls, or step back to where they should have started."""
        start = self._scanner.position
        try:
            self._add_calls((yield from read()))
        except ValueError:
            self._scanner.position = start
            return False
        self._spaces["content"] = "\n" if self._texts["content"] else ""  # should more text follow
        yield from self._scanner.skip_spaces()
        if self._scanner.position == len(self._scanner.text):
            self._spaces["content"] = ""
        return True

    def _json_calls(self) -> Waits[list[Call]]:
        value = yield from self._scanner.json()
        calls = value if isinstance(value, list) else [value]
        if not calls or not all(isinstance(call, dict) for call in calls):
            raise ValueError("not calls")
        return [(call.get("name"), call.get("arguments", call.get("parameters", {}))) for call in calls]

    def _hermes_call(self) -> Waits[list[Call]]:
        calls = yield from self._json_calls()
        yield from self._scanner.accept("</tool_call>")
        return calls

    def _mistral_calls(self) -> Waits[list[Call]]:
        if (yield from self._scanner.accept("[")):
            self._scanner.position -= 1
            return (yield from self._json_calls())
        head, _ = yield from self._scanner.until("[ARGS]")
        return [(head.partition("[CALL_ID]")[0].strip(), (yield from self._scanner.json()))]

    def _xml_call(self) -> Waits[list[Call]]:
        if not (yield from self._scanner.accept("<function=")):
            raise ValueError("no function")
        return (yield from self._xml_function())

    def _xml_function(self) -> Waits[list[Call]]:
        scanner = self._scanner
        name, _ = yield from scanner.until(">")
        schema, arguments = self._schemas.get(name, {}), {}
        while (yield from scanner.accept("<parameter=")):
            key, _ = yield from scanner.until(">")
            text, _ = yield from scanner.until("\n</parameter>")
            arguments[key] = read_value(
                text.removeprefix("\n"), schema.get("properties", {}).get(key), schema
            )
        if not (yield from scanner.accept("</function>")):
            raise ValueError("cut short")
        yield from scanner.accept("</tool_call>")
        return [(name, arguments)]

    def _harmony(self) -> Waits[None]:
        """gpt-oss writes a run of messages, each with a header that names its channel and its reader."""
        scanner = self._scanner
        while True:
            header, found = yield from scanner.until("<|message|>")
            if not found:
                self._emit("content", header if scanner.text == header and "<|" not in header else "")
                return
            recipient = re.search(r"to=functions\.([^\s<]+)", header)

            def read_call(name: str = recipient[1] if recipient else "") -> Waits[list[Call]]:
                return [(name, (yield from scanner.json()))]

            if recipient and (yield from self._try(read_call)):
                continue
            field = "reasoning_content" if "<|channel|>analysis" in header and not recipient else "content"
            self._spaces[field] = "\n" if self._texts[field] else ""
            yield from scanner.pass_on(
                self._say if field == "content" else self._think, "<|end|>", "<|start|>"
            )

    def _add_calls(self, calls: list[Call]) -> None:
        if not all(isinstance(n, str) and n in self._schemas and isinstance(a, dict) for n, a in calls):
            raise ValueError("not a call to one of the tools")
        for name, arguments in calls:
            if self._parallel or not self._calls:
                function = {"name": name, "arguments": _dump(arguments)}
                call = {"id": _new_id(), "type": "function", "function": function}
                self._deltas.append({"tool_calls": [{"index": len(self._calls)} | call]})
                self._calls.append(call)

    def _say(self, text: str, field: str = "content") -> None:
        if words := text.rstrip():
            self._emit(field, self._spaces[field] + words)
            self._spaces[field] = ""
        self._spaces[field] += text[len(words) :]

    def _think(self, text: str) -> None:
        self._say(text, "reasoning_content")

    def _emit(self, field: str, text: str) -> None:
        if text:
            self._texts[field].append(text)
            self._deltas.append({field: text})


def _dump(arguments: dict[str, Any]) -> str:
    """Half a surrogate pair, which a model can write as an escape, has to stay an escape."""
    return json.dumps(arguments, ensure_ascii=False).encode("utf-8", "backslashreplace").decode()


def _new_id() -> str:
    """Nine letters and digits: Mistral's templates take nothing else, and the others take anything."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
