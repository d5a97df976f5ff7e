"""Request validation: field names, types and sizes. Counterpart: llama-server's `server-schema.cpp`.

Clients send many fields that mean nothing here, such as `user` or `store`, so unknown ones pass. A field that
would change the answer, and that we do not implement, is refused.
"""

import json
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self, get_type_hints

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    create_model,
    model_validator,
)

from refllm.api import Sampling
from refllm.engine.sampling import samplers_by_letter
from refllm.server import settings as limits

Json = dict[str, Any]


def _small_enough(value: Any) -> Any:
    size = len(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    if size > limits.MAX_SCHEMA_CHARACTERS:
        raise ValueError(f"has {size} characters; the limit is {limits.MAX_SCHEMA_CHARACTERS}")
    return value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _sampler_letters(value: Any) -> Any:
    return samplers_by_letter(value[:100]) if isinstance(value, str) else value


def _pairs(value: Any) -> Any:
    """OpenAI's {"15043": 1} as llama-server's [[15043, 1]]. A key that is no number is text."""
    if not isinstance(value, dict):
        return value
    return [(int(key) if key.removeprefix("-").isdecimal() else key, bias) for key, bias in value.items()]


def _response_format(given: Json | None) -> Json | None:
    """As in llama-server, a json_schema that has no schema asks for any object."""
    match given:
        case {"json_schema": {"schema": _}} | {"schema": _}:
            return given
        case {"type": "json_schema", **others} if isinstance(others.get("json_schema") or {}, dict):
            return {"type": "json_object"}
    return given or None


def _refusals_as_text(message: Json) -> Json:
    """OpenAI's clients send a refusal back as they got it: as a part of the content, or in its place."""

    def as_text(part: Any) -> Any:
        is_refusal = isinstance(part, dict) and part.get("type") == "refusal"
        return {"type": "text", "text": part.get("refusal")} if is_refusal else part

    content = message.get("content") or message.get("refusal")
    if isinstance(content, list):
        content = list(map(as_text, content))
    return message | {"content": content} if content else message


def _at_most(length: int) -> Any:
    return Field(max_length=length, fail_fast=True)


def aliases(*names: str) -> Any:
    return Field(validation_alias=AliasChoices(*names))


Count = Annotated[int, Field(ge=0, lt=2**31)]
CountOrAll = Annotated[int, Field(ge=-1, lt=2**31)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]
ShortText = Annotated[str, Field(max_length=limits.MAX_STOP_CHARACTERS)]
ShortTexts = Annotated[list[ShortText], _at_most(limits.MAX_STOPS)]
Sized = AfterValidator(_small_enough)

_CONFIG = ConfigDict(allow_inf_nan=False)
_SAMPLING_FIELDS: dict[str, Any] = {
    name: (kind, None) for name, kind in get_type_hints(Sampling).items() if kind in (int, float, bool)
}
SamplingFields = create_model("SamplingFields", __config__=_CONFIG, **_SAMPLING_FIELDS)


class RequestBody(BaseModel):
    model_config = _CONFIG

    model: Any = None

    @property
    def is_costly(self) -> bool:
        """Whether preparing it can take long, however short it is."""
        return False


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class GenerateRequest(RequestBody):
    """The fields of every request that generates. None asks for the server's default."""

    # Each of these is accepted only with a value that turns it off.
    UNSUPPORTED: ClassVar[dict[str, Callable[[Any], object]]] = {
        "audio": bool,
        "best_of": lambda value: value != 1,
        "function_call": lambda value: value != "none",
        "functions": bool,
        "grammar_lazy": bool,
        "image_data": bool,
        "lora": bool,
        "modalities": lambda value: value != ["text"],
        "n_discard": bool,
        "post_sampling_probs": bool,
        "web_search_options": lambda value: True,
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    timings_per_token: bool = False
    return_progress: bool = False
    n: Annotated[int, aliases("n_cmpl", "n"), Field(ge=1, le=limits.MAX_CHOICES)] = 1
    n_predict: Annotated[CountOrAll, aliases("n_predict", "max_completion_tokens", "max_tokens")] = -1
    stop: Annotated[ShortTexts, BeforeValidator(_listed)] = []
    n_probs: TopLogprobs = 0
    n_keep: CountOrAll | None = None
    cache_prompt: bool | None = None
    n_cache_reuse: Count | None = None
    max_draft: Annotated[Count | None, aliases("speculative.n_max")] = None

    sampling: Json  # the plain numbers and switches of `Sampling`, gathered from the top level
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    samplers: (
        Annotated[list[ShortText], _at_most(limits.MAX_SAMPLERS), BeforeValidator(_sampler_letters)] | None
    ) = None
    dry_sequence_breakers: ShortTexts | None = None
    logit_bias: Annotated[list[tuple[Any, Any]], _at_most(limits.MAX_BIASES), BeforeValidator(_pairs)] = []
    grammar: Annotated[str, Sized] = ""
    json_schema: Annotated[Json, Sized] | None = None
    response_format: Annotated[Json | None, Sized, AfterValidator(_response_format)] = None

    @model_validator(mode="before")
    @classmethod
    def _gather(cls, body: Json) -> Json:
        for name, is_used in cls.UNSUPPORTED.items():
            if name in body and is_used(body[name]):
                raise ValueError(f"{name} is not supported here")
        return body | {"sampling": SamplingFields.model_validate(body).model_dump(exclude_unset=True)}

    @property
    def is_costly(self) -> bool:
        constrained = self.grammar or self.json_schema or self.response_format
        return bool(constrained or self.dry_sequence_breakers or self.n > 1)

    @property
    def n_top_logprobs(self) -> int | None:
        """How many alternatives to list for each token; None if no log-probabilities are wanted."""
        return self.n_probs or None


class OpenAiRequest(GenerateRequest):
    UNSUPPORTED = GenerateRequest.UNSUPPORTED | {
        "n_indent": bool,
        "t_max_predict_ms": lambda value: value not in (0, -1),
    }


class ChatRequest(OpenAiRequest):
    UNSUPPORTED = OpenAiRequest.UNSUPPORTED | {"echo": bool}

    messages: Annotated[
        list[Annotated[Json, AfterValidator(_refusals_as_text)]], _at_most(limits.MAX_MESSAGES)
    ]
    tools: Annotated[list[Json], Field(fail_fast=True), Sized] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: TopLogprobs | None = None
    chat_template_kwargs: Annotated[Json, Sized] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    enable_thinking: bool | None = None
    reasoning_effort: ShortText | None = None
    reasoning_format: ShortText | None = None
    reasoning_budget_message: ShortText | None = None
    reasoning_budget: Annotated[
        CountOrAll, aliases("reasoning_budget_tokens", "thinking_budget_tokens", "reasoning_budget")
    ] = -1

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    @model_validator(mode="after")
    def _check_continuation(self) -> Self:
        if self.add_generation_prompt and self.continue_final_message:
            raise ValueError("add_generation_prompt and continue_final_message cannot both be true")
        return self

    @property
    def n_top_logprobs(self) -> int | None:
        return self.top_logprobs or 0 if self.logprobs else super().n_top_logprobs

    @property
    def is_costly(self) -> bool:
        return super().is_costly or bool(self.tools)


class TranslatedRequest(ChatRequest):
    """A request of another API. Fields of a chat that it has no name for, such as `seed`, work in it too."""

    UNSUPPORTED = ChatRequest.UNSUPPORTED | dict.fromkeys(("n", "n_cmpl"), lambda value: value != 1)

    @staticmethod
    def merged(body: Json, translated: Json) -> Json:
        """llama-server takes those fields in `extra_params`."""
        extra = body.get("extra_params", {})
        if not isinstance(extra, dict):
            raise ValueError("extra_params must be an object")
        return {name: value for name, value in (body | translated | extra).items() if value is not None}


class CompletionRequest(OpenAiRequest):
    prompt: Any
    suffix: str = ""
    echo: bool = False
    logprobs: Annotated[TopLogprobs | None, BeforeValidator(lambda n: None if n is False else n)] = None

    @property
    def n_top_logprobs(self) -> int | None:
        return super().n_top_logprobs if self.logprobs is None else self.logprobs


class NativeCompletionRequest(GenerateRequest):
    prompt: Any
    n_probs: Annotated[TopLogprobs, aliases("n_probs", "logprobs")] = 0
    return_tokens: bool = False
    response_fields: ShortTexts = []
    n_indent: Count = 0
    t_max_predict_ms: float = -1


class InfillFile(BaseModel):
    text: str
    filename: str = "tmp"


class InfillRequest(NativeCompletionRequest):
    prompt: str = ""  # the start of the line, which follows the prefix
    input_prefix: Any
    input_suffix: Any
    input_extra: Annotated[list[InfillFile], _at_most(1024)] = []


class EmbeddingRequest(RequestBody):
    input: Annotated[Any, aliases("input", "content")]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    embd_normalize: Annotated[int, Field(ge=-1, le=1000)] = 2  # the p of a p-norm; -1 is none, 0 the maximum
    truncate: bool | None = None
    model: str | None = None


class RerankRequest(RequestBody):
    query: Any
    documents: list[Any] | None = None
    texts: list[Any] | None = None
    top_n: Annotated[int, Field(ge=0)] | None = None
    return_documents: bool = False
    return_text: bool = False
    raw_scores: bool = True  # if not, their sigmoid
    truncate: bool | None = None
    model: str | None = None


class TokenizeRequest(RequestBody):
    content: Any = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeRequest(RequestBody):
    tokens: Annotated[list[int], Field(fail_fast=True)] = []
