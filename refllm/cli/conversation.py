"""A chat through the model's template. Counterpart: llama-cli.

Every turn renders the whole conversation again, and the engine prefills only the new part (prefix caching).
"""

import logging
import re
import sys
from typing import Any

from refllm.api import ChatPrompt, Piece
from refllm.cli.attachments import Attachments
from refllm.cli.console import printable
from refllm.cli.generation_flags import chat_options
from refllm.cli.session import Session
from refllm.engine.prefix_cache import common_prefix
from refllm.errors import ContextOverflowError, InvalidInputError

logger = logging.getLogger(__name__)

HELP = r"""/regen answers again, /clear forgets the chat, and /bye or Ctrl+D leaves. Ctrl+C stops a reply.
/image FILE adds an image to the next message.
End a line with \ to add another, or with / to send what there is."""


class Conversation:
    def __init__(self, session: Session, system_prompt: str, images: list[tuple[str, bytes]]) -> None:
        self.session = session
        self.console = session.console
        self._options = chat_options(session.args)
        self._system_messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self.messages: list[dict[str, Any]] = list(self._system_messages)
        self._attachments = Attachments(session.model)
        self._thinking = False
        self._failed = False
        # The common prefix of two different chats is the system prompt. A broken template also fails here.
        session.keep(common_prefix(*(self._prompt(self._with_user(text)).tokens for text in "a1")))
        for name, data in images:
            self._attachments.add(name, data)

    def answer_once(self, text: str) -> None:
        if not text:
            text = (self.console.read("> ") if self.console.has_keyboard else self.console.read_all()) or ""
        elif self.session.args.display_prompt:
            self._echo(text)
        if not text.strip():
            raise InvalidInputError("there is nothing to answer: give a prompt with -p, -f or standard input")
        if self._answer(self._with_user(text.removesuffix("\n"))) == "cancelled":
            raise KeyboardInterrupt

    def chat(self, first: str) -> int:
        """Take turns until the input ends. Returns the exit status: 1 if a piped turn failed."""
        if self.console.has_keyboard:
            logger.info("%s", HELP)
        if first:
            self._echo(first)
            self._try_answer(self._with_user(first))
        while (text := self.console.read("> ")) is not None:
            if not self.console.has_keyboard and text.strip():
                self._echo(text)
            match text.strip():
                case "":
                    pass
                case "/bye" | "/exit" | "/quit":
                    break
                case "/clear":
                    self.messages = list(self._system_messages)
                    self._attachments.waiting = []
                    logger.info("the chat is forgotten")
                case "/regen" if len(self.messages) > len(self._system_messages):
                    self._try_answer(self.messages[:-1])
                case "/regen":
                    self._report_error("there is no reply to make again")
                case "/help" | "/?":
                    print(HELP, file=sys.stderr)
                case command if command.split()[0] == "/image":
                    self._attach(command.removeprefix("/image"))
                case command if re.fullmatch(r"/[a-z]+|/(audio|video|read) .*", command):
                    self._report_error(f"there is no command {command.split()[0]}; /help lists them")
                case _:
                    self._try_answer(self._with_user(text))
        if self._attachments.waiting:
            logger.warning("the chat ended before a message took the last image along")
        return int(self._failed and not self.console.has_keyboard)

    def _attach(self, name: str) -> None:
        try:
            self._attachments.add_typed(name)
        except InvalidInputError as error:
            self._report_error(str(error))

    def _try_answer(self, messages: list[dict[str, Any]]) -> None:
        """A turn that is refused is left out, and the chat goes on."""
        try:
            self._answer(messages)
        except ContextOverflowError as error:
            shifts = self.session.options.keep is not None
            advice = "start with a larger -c" if shifts else "use /clear, a larger -c or --context-shift"
            self._report_error(f"{error}; {advice}")
        except InvalidInputError as error:
            self._report_error(str(error))
        self.console.write("\n" if self.console.is_terminal else "")

    def _answer(self, messages: list[dict[str, Any]]) -> str | None:
        if self.session.options.keep is not None:
            self.session.check_fits(
                "this turn", len(self._prompt([*self._system_messages, messages[-1]]).tokens)
            )
        generation = self.session.reply(self._prompt(messages), self._show)
        self._set_thinking(False)
        self.console.end_line()
        self.session.warn_if_full(generation)
        self.messages = [*messages, generation.message]
        return generation.finish_reason

    def _prompt(self, messages: list[dict[str, Any]]) -> ChatPrompt:
        return self.session.model.chat_prompt(messages, self._options)

    def _with_user(self, text: str) -> list[dict[str, Any]]:
        return [*self.messages, {"role": "user", "content": self._attachments.content_with(text)}]

    def _show(self, piece: Piece) -> None:
        for delta in piece.deltas:
            thought = delta.get("reasoning_content")
            self._set_thinking(thought is not None)
            self.console.write(thought or delta.get("content", ""), "thinking" if thought else None)

    def _set_thinking(self, thinking: bool) -> None:
        if thinking != self._thinking:
            self.console.end_line()
            self.console.write("[Start thinking]\n" if thinking else "[End thinking]\n\n", "thinking")
        self._thinking = thinking

    def _echo(self, text: str) -> None:
        """Show a turn that came from -p or a pipe. Piped output omits it, unless --display-prompt."""
        wanted = self.session.args.display_prompt
        if self.console.is_terminal if wanted is None else wanted:
            self.console.write(f"> {text}\n", "prompt")

    def _report_error(self, message: str) -> None:
        self._failed = True
        self.console.end_line()
        print(f"refllm: error: {printable(message)}", file=sys.stderr)
