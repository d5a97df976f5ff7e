"""What llama-server says about a generation besides its text: timings, probabilities and settings."""

from collections.abc import Sequence
from dataclasses import fields

from refllm import __version__
from refllm.api import Generation, GenerationOptions, Piece, TextModel
from refllm.api.replies import logprob_entries
from refllm.engine.logprobs import Logprobs
from refllm.engine.sampler import RANDOM_SEEDS
from refllm.server.schema import GenerateRequest, Json

BUILD = f"refllm-{__version__}"

# Settings of llama-server that we lack, at the values that turn them off.
_ALWAYS = {
    "n_discard": 0,
    "grammar_lazy": False,
    "grammar_triggers": [],
    "preserved_tokens": [],
    "chat_format": "Content-only",
    "reasoning_format": "none",
    "reasoning_in_content": False,
    "generation_prompt": "",
    "speculative.types": "none",
    "post_sampling_probs": False,
    "backend_sampling": False,
    "lora": [],
}


def timings(generation: Generation) -> Json:
    t = generation.timings
    n_steps = max(0, t.n_generated - 1)  # the first token comes from prefill, not from a decode step
    return {
        "cache_n": t.n_cached,
        **_speed("prompt", t.n_prompt, t.n_prompt, t.prompt_s),
        **_speed("predicted", t.n_generated, n_steps, t.generation_s),
        **({"draft_n": t.n_drafted, "draft_n_accepted": t.n_accepted} if t.n_drafted else {}),
    }


def _speed(name: str, n_tokens: int, n_timed: int, seconds: float) -> Json:
    return {
        f"{name}_n": n_tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / n_timed if n_timed else 0.0,
        f"{name}_per_second": n_timed / seconds if seconds else 0.0,
    }


def stream_extras(body: GenerateRequest, generation: Generation, piece: Piece) -> Json:
    """What a request can ask to have on the chunks before the last."""
    extras = {"timings": timings(generation)} if body.timings_per_token else {}
    if piece.progress:
        n_done, n_prompt = piece.progress
        t = generation.timings
        progress = {"total": n_prompt, "cache": t.n_cached, "processed": n_done}
        extras["prompt_progress"] = progress | {"time_ms": round(1000 * t.prompt_s)}
    return extras


def probabilities(model: TextModel, entries: Sequence[Logprobs]) -> list[Json]:
    return logprob_entries(model.vocabulary.piece, entries, with_ids=True)


def generation_settings(options: GenerationOptions, body: GenerateRequest | None = None) -> Json:
    """Without a request, omit the settings that could reveal a client's text."""
    sampling = options.sampling
    n_predict = -1 if options.max_tokens is None else options.max_tokens
    settings = _ALWAYS | {setting.name: getattr(sampling, setting.name) for setting in fields(sampling)}
    del settings["logit_bias"], settings["dry_sequence_breakers"]
    settings |= {
        "seed": 2**32 - 1 if sampling.seed in RANDOM_SEEDS else sampling.seed,
        "max_tokens": n_predict,
        "n_predict": n_predict,
        "n_keep": options.keep or 0,
        "n_probs": options.logprobs or 0,
        "stream": bool(body and body.stream),
        "timings_per_token": bool(body and body.timings_per_token),
    }
    if body is None:
        return settings
    return settings | {
        "dry_sequence_breakers": sampling.dry_sequence_breakers,
        "stop": [options.stop] if isinstance(options.stop, str) else options.stop,
        "logit_bias": [{"token": token, "bias": bias} for token, bias in sampling.logit_bias.items()],
        "grammar": options.grammar.text if options.grammar else "",
    }
