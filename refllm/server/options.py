"""Merge a request's fields with the server's defaults into `GenerationOptions`."""

import math
from dataclasses import replace
from typing import Any

from refllm.api import GenerationOptions, Grammar, Sampling, TextModel
from refllm.api.chat import response_grammar
from refllm.engine.sampler import RANDOM_SEEDS
from refllm.engine.sampling import samplers_by_name
from refllm.errors import InvalidInputError
from refllm.server.prompts import check_length
from refllm.server.schema import ChatRequest, GenerateRequest
from refllm.server.settings import MAX_BIASES


def choice_options(
    model: TextModel, body: GenerateRequest, default: GenerationOptions
) -> list[GenerationOptions]:
    """One for each of the `n` choices. Choice i gets seed + i, or all would be the same."""
    options = replace(
        default,
        sampling=_sampling(model, body, default.sampling),
        max_tokens=default.max_tokens if body.n_predict == -1 else body.n_predict,
        stop=[text for text in body.stop if text] or default.stop,
        grammar=_grammar(body, default.grammar),
        logprobs=body.n_top_logprobs,
        keep=_keep(model, body, default.keep),
        **_given(cache_prompt=body.cache_prompt, cache_reuse=body.n_cache_reuse, max_draft=body.max_draft),
    )
    seed = options.sampling.seed
    if seed is None or seed in RANDOM_SEEDS:
        return [options] * body.n
    return [replace(options, sampling=replace(options.sampling, seed=seed + i)) for i in range(body.n)]


def _sampling(model: TextModel, body: GenerateRequest, default: Sampling) -> Sampling:
    check_length(model, (target for target, _ in body.logit_bias))
    bias: dict[int, float] = {}
    for target, amount in body.logit_bias:
        if type(target) not in (int, str) or not (amount is False or type(amount) in (int, float)):
            raise InvalidInputError("logit_bias must pair a token id or a text with a number or false")
        tokens = model.tokenizer.encode(target, add_special=False) if isinstance(target, str) else [target]
        bias |= dict.fromkeys(tokens, -math.inf if amount is False else amount)
    if len(bias) > MAX_BIASES:
        raise InvalidInputError(f"logit_bias names {len(bias)} tokens; the limit is {MAX_BIASES}")
    others = _given(
        seed=body.seed,
        samplers=body.samplers and samplers_by_name(body.samplers),
        dry_sequence_breakers=body.dry_sequence_breakers,
        logit_bias=bias or None,
    )
    return replace(default, **body.sampling, **others)


def _grammar(body: GenerateRequest, default: Grammar | None) -> Grammar | None:
    asked = [Grammar.from_text(body.grammar)] if body.grammar else []
    # Front ends send both fields, with an empty schema for none. Alone, an empty schema is any object.
    if body.json_schema or (body.json_schema is not None and "grammar" not in body.model_fields_set):
        asked.append(Grammar.from_json_schema(body.json_schema or {"type": "object"}))
    if isinstance(body, ChatRequest):  # ChatPrompt builds the grammar for response_format and tools
        if body.response_format or body.tools:
            default = None
    elif grammar := response_grammar(body.response_format):
        asked.append(grammar)
    if len(asked) > 1:
        raise InvalidInputError("only one of grammar, json_schema and response_format can be given")
    return asked[0] if asked else default


def _keep(model: TextModel, body: GenerateRequest, default: int | None) -> int | None:
    """`n_keep` leading tokens survive a context shift. Only the server's flags can turn shifting on."""
    if default is None:
        return None
    keep = default if body.n_keep is None else body.n_keep
    return keep + 1 if keep >= 0 and model.tokenizer.add_bos else keep


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
