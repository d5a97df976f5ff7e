"""What `cli` and `completion` share while they run: replies, the prompt cache and the closing timings."""

import argparse
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from refllm.api import ChatPrompt, Generation, GenerationOptions, Piece, TextModel
from refllm.cli.console import Console
from refllm.cli.generation_flags import generation_options
from refllm.engine.job import Timings
from refllm.engine.sampler import resolve_seed
from refllm.errors import ContextOverflowError, InvalidInputError, UnsupportedError

logger = logging.getLogger(__name__)


class Session:
    def __init__(self, args: argparse.Namespace, model: TextModel) -> None:
        self.args = args
        self.model = model
        self.console = Console(args.color, args.multiline_input, not args.simple_io)
        self.options = replace(
            generation_options(args, model), special=args.special, stop=args.reverse_prompt
        )
        self.context: list[int] = []  # after the last reply
        if self.options.keep is not None and model.engine.runner.state_bytes:  # not only at the first reply
            raise UnsupportedError("a recurrent model cannot shift its context (--keep, --context-shift)")
        if args.prompt_cache and model.images:
            raise UnsupportedError("--prompt-cache cannot hold images, so it does not go with --mmproj")
        self._seed = resolve_seed(self.options.sampling.seed)
        self._timings: list[Timings] = []
        self._started = time.perf_counter()
        self._saves_prompt = bool(args.prompt_cache) and not args.prompt_cache_ro
        logger.info("sampling: seed = %d, %s", self._seed, self.options.sampling.describe())
        self.cached = self._load_prompt_cache() if args.prompt_cache else []

    def keep(self, n_prompt: int) -> None:
        """Fix how many leading tokens a context shift keeps, once the opening prompt is known."""
        if (keep := self.options.keep) is not None:
            keep = n_prompt if keep < 0 else min(keep + self.model.tokenizer.add_bos, n_prompt)
            self.options = replace(self.options, keep=keep)

    def check_fits(self, name: str, n_tokens: int) -> None:
        """Refuse text that is too long, which a context shift would otherwise truncate silently."""
        if n_tokens >= (n_ctx := self.model.n_ctx):
            raise ContextOverflowError(f"{name} has {n_tokens} tokens, too many for a context of {n_ctx}")

    def reply(self, prompt: list[int] | ChatPrompt, show: Callable[[Piece], None]) -> Generation:
        """Generate, and show the pieces as they come. Ctrl+C ends the reply as cancelled."""
        tokens = prompt.tokens if isinstance(prompt, ChatPrompt) else prompt
        if self.args.verbose_prompt:
            self._log_tokens(tokens)
        if self._saves_prompt and self.cached[: len(tokens)] != tokens:
            self._save_prompt_cache(tokens)
        self._saves_prompt = False
        options = replace(self.options, sampling=replace(self.options.sampling, seed=self._seed))
        self._seed = (self._seed + 1) % (2**32 - 1)  # so that /regen gives another reply
        generation = self.model.generate(prompt, options)
        try:
            self._consume(generation, show)
        except KeyboardInterrupt:
            generation.cancel()
            self._consume(generation, show)
        self._timings.append(generation.timings)
        self.context = generation.context
        return generation

    def warn_if_full(self, generation: Generation) -> bool:
        full = generation.finish_reason == "length" and len(generation.tokens) != self.options.max_tokens
        if full and self.args.n_predict != -2:
            self.console.end_line()
            logger.warning(
                "the context of %d tokens is full; raise -c, or use --context-shift", self.model.n_ctx
            )
        return full

    def finish(self) -> None:
        self.console.end_line()
        if self.args.prompt_cache_all and not self.args.prompt_cache_ro and self.context:
            self._save_prompt_cache(self.context)
        if self.args.perf:
            self._log_timings()

    def _consume(self, generation: Generation, show: Callable[[Piece], None]) -> None:
        n_cached = None
        for piece in generation:
            if piece.progress is None:
                show(piece)
            elif n_cached is None:
                n_cached = piece.progress[0]
            elif piece.progress[1] - n_cached > self.model.options.n_batch:
                self.console.show_progress(*piece.progress)

    def _load_prompt_cache(self) -> list[int]:
        path = Path(self.args.prompt_cache)
        if not self.args.prompt_cache_ro and (not path.exists() or not path.stat().st_size):
            if not path.parent.is_dir():
                raise InvalidInputError(
                    f"the prompt cache cannot be written: there is no folder {path.parent}"
                )
            return []
        tokens = self.model.load_prompt_cache(path)
        logger.info("prompt cache: read %d tokens from %s", len(tokens), path)
        return tokens

    def _save_prompt_cache(self, tokens: list[int]) -> None:
        prefill = self.model.generate(tokens, GenerationOptions(max_tokens=0, keep=self.options.keep))
        self._consume(prefill, lambda piece: None)
        self._timings.append(prefill.timings)
        self.model.save_prompt_cache(self.args.prompt_cache, prefill.context)
        logger.info("prompt cache: wrote %d tokens to %s", len(prefill.context), self.args.prompt_cache)

    def _log_tokens(self, tokens: list[int]) -> None:
        piece = self.model.vocabulary.piece
        lines = (f"{token:6d} -> {piece(token).decode(errors='backslashreplace')!r}" for token in tokens)
        logger.info("the prompt has %d tokens:\n%s", len(tokens), "\n".join(lines))

    def _log_timings(self) -> None:
        """In llama.cpp's format, since scripts parse it."""

        def total(name: str) -> float:
            return sum(getattr(timings, name) for timings in self._timings)

        def line(name: str, seconds: float, count: float | None = None, unit: str = "tokens") -> None:
            text = f"common_perf_print: {name:>11} time = {seconds * 1e3:10.2f} ms"
            if count is not None:
                text += f" / {count:5d} {unit:<6}"
            if count is not None and name != "total":
                each = seconds * 1e3 / count if count else 0.0
                rate = count / seconds if seconds else 0.0
                text += f" ({each:8.2f} ms per token, {rate:8.2f} tokens per second)"
            logger.info("%s", text)

        n_runs = sum(max(0, each.n_generated - 1) for each in self._timings)  # prefill gives the first
        line("sampling", total("sampling_s"), total("n_generated"), "runs")
        line("load", self.model.load_s)
        line("prompt eval", total("prompt_s"), total("n_prompt"))
        line("eval", total("generation_s") - total("sampling_s"), n_runs, "runs")
        line("total", time.perf_counter() - self._started, total("n_prompt") + n_runs)
        if drafted := total("n_drafted"):
            accepted = total("n_accepted")
            logger.info(
                "draft acceptance = %.3f (%d accepted / %d drafted)", accepted / drafted, accepted, drafted
            )
