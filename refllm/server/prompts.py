"""Turn each form of prompt (text, ids, chat, fill-in-the-middle) into token ids."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from refllm.api import ChatOptions, ChatPrompt, TextModel
from refllm.errors import ContextOverflowError, InvalidInputError
from refllm.server.schema import ChatRequest, InfillRequest
from refllm.server.settings import MAX_TEXTS, ServerSettings, max_characters
from refllm.text.messages import checked_messages

_SNIPPET_RULE = "\n\n--- snippet ---\n\n"  # between files, for a model with no token for that


def split_prompts(prompt: Any, name: str, limit: int) -> list[Any]:
    """A list with a number in it is one prompt; any other list is several."""
    several = isinstance(prompt, list) and not any(isinstance(part, int) for part in prompt)
    prompts = prompt if several else [prompt]
    if not 1 <= len(prompts) <= limit:
        raise InvalidInputError(f"{name} has {len(prompts)} entries; it may have 1 to {limit}")
    return prompts


def encode(model: TextModel, prompt: Any, add_special: bool = True, parse_special: bool = True) -> list[int]:
    """Tokenize a text, or a list of texts and ids. Only a text at the very start gets BOS."""
    match prompt:
        case {"prompt_string": str(text), **others}:
            if others.get("multimodal_data"):
                raise InvalidInputError("multimodal_data is not supported; send images in a chat")
            prompt = text
    parts = prompt if isinstance(prompt, list) else [prompt]
    if not all(type(part) in (str, int) for part in parts):
        raise InvalidInputError("a prompt must be a string, or a list of strings and token ids")
    if sum(isinstance(part, str) for part in parts) > MAX_TEXTS:
        raise InvalidInputError(f"a prompt may be made of at most {MAX_TEXTS} strings")
    check_length(model, parts)
    tokens: list[int] = []
    for index, part in enumerate(parts):
        if isinstance(part, str):
            tokens += model.tokenizer.encode(part, add_special and index == 0, parse_special)
        else:
            tokens.append(part)
    return model.tokenize(tokens)


def completion_prompt(model: TextModel, prompt: Any) -> list[int]:
    return model.tokenize("") if prompt == "" else encode(model, prompt)


def check_length(model: TextModel, parts: Iterable[Any]) -> None:
    texts = [part for part in parts if isinstance(part, str)]
    length = sum(map(len, texts))
    limit = max_characters(model.n_ctx)
    if length > limit:
        raise ContextOverflowError(
            f"the text has {length} characters; the limit is {limit}, for a context of {model.n_ctx} tokens"
        )
    n_bytes = sum(len(text.encode(errors="replace")) for text in texts)  # each can become a token
    if n_bytes > 2 * limit:
        raise ContextOverflowError(f"the text has {n_bytes} bytes of UTF-8; the limit is {2 * limit}")


def prefills_assistant(body: ChatRequest, settings: ServerSettings) -> bool:
    """Whether the last message is the start of the reply."""
    if body.continue_final_message is not None:
        return body.continue_final_message
    last = body.messages[-1] if len(body.messages) > 1 else {}
    begun = last.get("role") == "assistant" and not last.get("tool_calls")
    return begun and settings.prefill_assistant and body.add_generation_prompt is None


def chat_options(body: ChatRequest, settings: ServerSettings) -> ChatOptions:
    default = settings.chat
    variables = {**default.template_variables, **body.chat_template_kwargs}
    if not isinstance(variables.get("enable_thinking", True), bool):
        raise InvalidInputError("chat_template_kwargs.enable_thinking must be true or false")
    if body.enable_thinking is not None:
        variables["enable_thinking"] = body.enable_thinking
    if body.reasoning_effort == "none":
        variables["enable_thinking"] = False
    elif body.reasoning_effort:
        variables["reasoning_effort"] = body.reasoning_effort
    return replace(
        default,
        tools=body.tools,
        tool_choice=body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        response_format=body.response_format,
        template_variables=variables,
        reasoning=variables.get("enable_thinking", default.reasoning is not False),  # on, as in llama-server
        reasoning_budget=default.reasoning_budget if body.reasoning_budget < 0 else body.reasoning_budget,
        reasoning_budget_message=body.reasoning_budget_message or default.reasoning_budget_message,
        reasoning_format=body.reasoning_format or default.reasoning_format,
        continue_final_message=prefills_assistant(body, settings),
    )


def chat_prompt(model: TextModel, body: ChatRequest, settings: ServerSettings) -> ChatPrompt:
    check_length(model, _texts(body.messages))
    if body.add_generation_prompt is False and not body.continue_final_message:
        raise InvalidInputError("add_generation_prompt can be false only with continue_final_message")
    return model.chat_prompt(body.messages, chat_options(body, settings))


def chat_text(model: TextModel, body: ChatRequest, settings: ServerSettings) -> str:
    """The prompt as text to send to `/completion`, and so without a BOS that tokenizing will add."""
    check_length(model, _texts(body.messages))
    checked_messages(body.messages)  # refuses images, which have no text
    options = chat_options(body, settings)
    if options.continue_final_message or body.add_generation_prompt is not False:
        text = model.chat_prompt(body.messages, options).text
    else:
        text = model.template.render(body.messages, False, options.tools, **options.variables)
    tokenizer = model.tokenizer
    if tokenizer.add_bos and tokenizer.bos is not None:
        return text.removeprefix(tokenizer.piece(tokenizer.bos, special=True).decode(errors="replace"))
    return text


def _texts(value: Any) -> Iterable[str]:
    """The strings in messages, except for pictures, which are not tokenized."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key != "image_url"]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value


def infill_prompt(
    model: TextModel, body: InfillRequest, max_tokens: int | None, suffix_first: bool
) -> list[int]:
    """Other files first, then the text around the cursor, cut to fit. Counterpart: `format_prompt_infill`."""
    tokenizer = model.tokenizer

    def plain(text: Any) -> list[int]:
        return encode(model, text, add_special=False, parse_special=False)

    def heading(marker: int | None, name: str) -> list[int]:
        return [] if marker is None else [marker, *plain(name + "\n")]

    # Text near the cursor is prefilled again at every keystroke, so keep it short: 3/4 prefix, 1/4 suffix.
    quarter = min(model.options.n_batch, model.n_ctx // 2) // 4
    line = encode(model, body.prompt, add_special=False)
    prefix = _last(plain(body.input_prefix), 3 * quarter) + line
    suffix = plain(body.input_suffix)[: max(0, quarter - 2 - len(line))]
    middle = model.infill_prompt(prefix, suffix, suffix_first)

    check_length(model, (text for chunk in body.input_extra for text in (chunk.text, chunk.filename)))
    extra = heading(tokenizer.fim_repo, "myproject")
    for chunk in body.input_extra:
        extra += heading(tokenizer.fim_separator, chunk.filename) or plain(_SNIPPET_RULE)
        extra += plain(chunk.text)
    extra += heading(tokenizer.fim_separator, "filename")
    # Cut at the same place in every request where possible, so that the prefix cache keeps hitting.
    for_reply = max(quarter, min(max_tokens or 0, model.n_ctx // 4))
    room = model.n_ctx - max(4 * quarter + 2, len(middle)) - for_reply
    return _last(extra, room) + middle


def _last(tokens: list[int], n: int) -> list[int]:
    return tokens[-n:] if n > 0 else []
