"""Continue a text with no chat template, once or in turns with the user. Counterpart: llama-completion."""

import logging
from dataclasses import replace

from refllm.api import Generation, Piece
from refllm.cli.prompt_flags import expand
from refllm.cli.session import Session

logger = logging.getLogger(__name__)


class RawText:
    def __init__(self, session: Session, prompt: str) -> None:
        self.session = session
        self.args = session.args
        self.console = session.console
        self.tokenizer = session.model.tokenizer
        if session.cached and not prompt:
            self.tokens = session.cached
            prompt = self.tokenizer.decode(self.tokens, self.args.special).decode(errors="replace")
        else:
            self.tokens = session.model.tokenize(prompt)
        session.check_fits("the prompt", len(self.tokens))
        self._prompt = prompt
        # The prompt is shown with the first piece, so that progress and notices do not land inside it.
        self._unshown = prompt if self.args.display_prompt is not False else ""
        session.keep(len(self.tokens))
        markers = [tokens[0] for tokens in map(self._encode, self.args.reverse_prompt) if len(tokens) == 1]
        hidden = self.tokenizer.control_tokens  # these never reach the text, where stop strings are sought
        session.options = replace(
            session.options, stop_tokens=[token for token in markers if token in hidden]
        )

    def complete(self) -> None:
        generation = self._generate()
        if generation.finish_reason == "cancelled":
            raise KeyboardInterrupt
        if not self.session.warn_if_full(generation) and generation.end_token is not None:
            self.console.end_line()
            logger.info("[end of text]")

    def interact(self, user_first: bool) -> None:
        """Take turns until the input ends or the context is full."""
        logger.info(r"interactive mode: Ctrl+C interjects, Return hands back control, and \ adds a line")
        reverse_prompts = self.args.reverse_prompt
        if (user_first or self._prompt.endswith(tuple(reverse_prompts))) and not self._take_input():
            return
        while True:
            generation = self._generate()
            if self.session.warn_if_full(generation) or self.args.single_turn:
                return
            if generation.end_token in self.tokenizer.end_of_generation:
                self.console.end_line()
                if reverse_prompts and self._encode(reverse_prompts[0]) != [generation.end_token]:
                    self._add(reverse_prompts[0])
            if not self._take_input():
                return

    def _generate(self) -> Generation:
        generation = self.session.reply(self.tokens, self._show)
        self.console.write(generation.stopped_by or "")  # a reverse prompt is part of the text
        self.tokens = generation.context
        return generation

    def _show(self, piece: Piece) -> None:
        self._show_prompt()
        self.console.write(piece.text)

    def _show_prompt(self) -> None:
        text = self._unshown
        self._unshown = ""
        self.console.write(text, "prompt")

    def _take_input(self) -> bool:
        """Add the user's turn to the text. False if there are no more."""
        args = self.args
        framed = self.args.conversation  # -cnv hides the input's prefix and suffix
        self._show_prompt()
        if framed:
            self.console.end_line()
        else:
            self.console.write(args.in_prefix)
        text = self.console.read("> " if framed else "")
        if text is None or text.strip() == "/bye":
            return False
        if text:  # an empty line only hands back control
            if not (self.console.has_keyboard and self.console.is_terminal) and not framed:
                self.console.write(text + "\n", "input")
            if args.in_prefix_bos and self.tokenizer.bos is not None:
                self.tokens.append(self.tokenizer.bos)
            self.tokens += self._encode(args.in_prefix)
            typed = self.tokenizer.encode(expand(args, text), add_special=False)
            self.session.check_fits("the input", len(typed))
            self.tokens += typed
            self._add(args.in_suffix, shown=not framed)
        return True

    def _add(self, text: str, shown: bool = True) -> None:
        self.console.write(text if shown else "")
        self.tokens += self._encode(text)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special=False, parse_special=True)
