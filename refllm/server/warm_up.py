"""Do each kind of work once, so that no client waits for a kernel to compile or an index to be built."""

import logging
from dataclasses import replace

from refllm.api import GenerationOptions, Grammar, TextModel
from refllm.errors import InvalidInputError
from refllm.server.settings import ServerSettings

logger = logging.getLogger(__name__)


def warm_up(model: TextModel, settings: ServerSettings) -> None:
    """Also reports at start-up the faults, such as a broken --grammar, that would fail every request."""
    tokens = [0] * min(3, model.n_ctx - 1)
    model.embed(tokens, settings.pooling).result()
    if model.tokenizer.has_text:
        model.tokenize("Hello")
    if model.engine.runner.model.config.causal:
        for _ in range(2):  # the second run takes the path of a prefix cache hit
            model.generate(tokens, replace(settings.generation, max_tokens=2)).wait()
        if model.tokenizer.has_text and model.vocabulary.ends:
            model.generate(tokens, GenerationOptions(max_tokens=0, grammar=Grammar('root ::= "a"'))).wait()
            _render_a_chat(model, settings)
    model.clear_cache()


def _render_a_chat(model: TextModel, settings: ServerSettings) -> None:
    try:
        model.chat_prompt([{"role": "user", "content": "Hello"}], settings.chat)
    except InvalidInputError as error:
        logger.warning("chat requests may fail: %s", error)
