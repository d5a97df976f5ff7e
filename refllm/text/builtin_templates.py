"""Chat formats by name, for files that carry no template or a wrong one.

They differ only in the text around each turn, so each is a row of a table and one Jinja template serves all.
The names are those of llama.cpp's `--chat-template` (`llama-chat.cpp`) and llama-cpp-python's `chat_format`.
"""

import json
from dataclasses import dataclass, replace

_TEMPLATE = """\
{%- set pending = namespace(system='') %}
{%- for message in messages %}
    {%- set content = message.content | trim if style.trim else message.content %}
    {%- if message.role not in style.turns %}
        {{- raise_exception('this chat format has no role ' ~ message.role) }}
    {%- endif %}
    {%- set before, after = style.turns[message.role] | map('replace', '$EOS', eos_token) %}
    {%- if message.role == 'system' and style.system_in_user %}
        {%- set pending.system = pending.system ~ before ~ content ~ after %}
    {%- elif message.role == 'user' %}
        {{- before ~ pending.system ~ content ~ after }}
        {%- set pending.system = '' %}
    {%- else %}
        {{- before ~ content ~ after }}
    {%- endif %}
    {%- if message.role == 'assistant' and style.bos_between and not loop.last %}{{ bos_token }}{% endif %}
{%- endfor %}
{{- pending.system }}
{%- if add_generation_prompt %}{{ style.prompt }}{% endif %}"""


@dataclass(frozen=True)
class ChatFormat:
    """In a turn, {} is the content and $EOS the model's end-of-text marker."""

    system: str
    user: str
    assistant: str
    prompt: str  # the generation prompt
    stop: tuple[str, ...] = ()  # stop strings, for a model that writes the end of a turn as text
    system_in_user: bool = False  # the system turn goes inside the next user turn
    bos_between: bool = False
    trim: bool = False

    @property
    def source(self) -> str:
        turns = {role: getattr(self, role).split("{}") for role in ("system", "user", "assistant")}
        style = {name: getattr(self, name) for name in ("prompt", "system_in_user", "bos_between", "trim")}
        return f"{{%- set style = {json.dumps(style | {'turns': turns}, ensure_ascii=False)} %}}\n{_TEMPLATE}"


def _headed(header: str, end: str, roles: str = "system user assistant", trim: bool = False) -> ChatFormat:
    """Every turn is a header that names the role, the content, and an end marker."""
    system, user, assistant = (header.format(role) for role in roles.split())
    marker = end.strip().replace("$EOS", "")
    stop = (marker or user.strip(),)
    return ChatFormat(
        system + "{}" + end, user + "{}" + end, assistant + "{}" + end, assistant, stop, trim=trim
    )


def _instruct(system: str, user: str, assistant: str) -> ChatFormat:
    return ChatFormat(system, user, assistant, "", ("[INST]",), system_in_user="PROMPT" not in system)


_CHATML = _headed("<|im_start|>{}\n", "<|im_end|>\n")
_GEMMA = _headed("<start_of_turn>{}\n", "<end_of_turn>\n", "system user model", trim=True)
_LLAMA2 = _instruct("<<SYS>>\n{}\n<</SYS>>\n\n", "[INST] {} [/INST]", "{}$EOS")
_VICUNA = ChatFormat("{}\n\n", "USER: {}\n", "ASSISTANT: {}$EOS\n", "ASSISTANT:", ("\nUSER:",))
_COHERE_TURN = "<|START_OF_TURN_TOKEN|><|{}_TOKEN|>"

_FORMATS = {
    "chatml qwen mistral-orca": _CHATML,
    "phi4": _headed("<|im_start|>{}<|im_sep|>", "<|im_end|>"),
    "phi3": _headed("<|{}|>\n", "<|end|>\n"),
    "zephyr": _headed("<|{}|>\n", "$EOS\n"),
    "falcon3": _headed("<|{}|>\n", "\n"),
    "llama3": _headed("<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>", trim=True),
    "llama4": _headed("<|header_start|>{}<|header_end|>\n\n", "<|eot|>", trim=True),
    "granite": _headed("<|start_of_role|>{}<|end_of_role|>", "<|end_of_text|>\n"),
    "command-r": _headed(_COHERE_TURN, "<|END_OF_TURN_TOKEN|>", "SYSTEM USER CHATBOT", trim=True),
    "gemma": replace(_GEMMA, system="{}\n\n", system_in_user=True),
    # llama.cpp's "llama2" drops the <<SYS>> marks; we keep them, as llama-cpp-python and Meta do.
    "llama2 llama2-sys": _LLAMA2,
    "llama2-sys-bos": replace(_LLAMA2, bos_between=True),
    "llama2-sys-strip": replace(_LLAMA2, trim=True),
    "mistral-v1": _instruct("{}\n\n", " [INST] {} [/INST]", " {}$EOS"),
    "mistral-v3": _instruct("{}\n\n", "[INST] {}[/INST]", " {}$EOS"),
    "mistral-v3-tekken": _instruct("{}\n\n", "[INST]{}[/INST]", "{}$EOS"),
    "mistral-v7": _instruct("[SYSTEM_PROMPT] {}[/SYSTEM_PROMPT]", "[INST] {}[/INST]", " {}$EOS"),
    "mistral-v7-tekken": _instruct("[SYSTEM_PROMPT]{}[/SYSTEM_PROMPT]", "[INST]{}[/INST]", "{}$EOS"),
    "mistral mistral-instruct": _instruct("{}\n\n", "[INST] {} [/INST]", "{}$EOS"),
    "vicuna": _VICUNA,
    "vicuna-orca": replace(_VICUNA, system="SYSTEM: {}\n"),
    "alpaca snoozy": ChatFormat(
        "{}\n\n",
        "### Instruction:\n{}\n\n",
        "### Response:\n{}$EOS\n\n",
        "### Response:\n",
        ("\n### Instruction",),
    ),
    "intel": _headed("### {}:\n", "\n", "System User Assistant"),
    "phind": ChatFormat(
        "### System Prompt\n{}\n\n",
        "### User Message: {}\n\n",
        "### Assistant: {}\n\n",
        "### Assistant:",
        ("\n### User Message",),
    ),
    "openbuddy": ChatFormat("{}\n\n", "User: {}\n", "Assistant: {}\n", "Assistant:", ("\nUser:",)),
    "open-orca": replace(
        _headed("{}: ", "<|end_of_turn|>\n", "System User Assistant"), system="{}<|end_of_turn|>\n"
    ),
    "mistrallite": ChatFormat(
        "<|system|>{}$EOS", "<|prompter|>{} $EOS\n", "<|assistant|>{} ", "<|assistant|>", ("<|prompter|>",)
    ),
    "openchat": ChatFormat(
        "{}<|end_of_turn|>",
        "GPT4 Correct User: {}<|end_of_turn|>",
        "GPT4 Correct Assistant: {}<|end_of_turn|>",
        "GPT4 Correct Assistant:",
        ("<|end_of_turn|>",),
    ),
    "oasst-llama": _headed("<|{}|>", "$EOS", "system prompter assistant"),
    "redpajama-incite": ChatFormat("{}\n", "<human>: {}\n", "<bot>: {}\n", "<bot>:", ("\n<human>",)),
    "pygmalion": _headed("<|{}|>", "\n", "system user model"),
    "deepseek": ChatFormat(
        "{}", "### Instruction:\n{}\n", "### Response:\n{}\n<|EOT|>\n", "### Response:\n", ("<|EOT|>",)
    ),
    "deepseek2": ChatFormat("{}\n\n", "User: {}\n\n", "Assistant: {}$EOS", "Assistant:", ("\nUser:",)),
    "deepseek3": ChatFormat(
        "{}\n\n", "<｜User｜>{}", "<｜Assistant｜>{}$EOS", "<｜Assistant｜>", ("<｜User｜>",)
    ),
}
BUILTIN_FORMATS = {name: chat_format for names, chat_format in _FORMATS.items() for name in names.split()}

# For a file with no template: a token that identifies its format. Otherwise it gets ChatML, as in llama.cpp.
FALLBACK_BY_MARKER = {
    "<|im_start|>": "chatml",
    "<|start_header_id|>": "llama3",
    "<start_of_turn>": "gemma",
    "<|assistant|>": "phi3",
    "[INST]": "mistral-v3",
}


def find_format(name: str) -> ChatFormat | None:
    """Case, hyphens and underscores don't matter: llama-2 is llama2."""
    plain = str.maketrans("", "", "-_ \r\n")
    wanted = name.lower().translate(plain)
    return next((found for known, found in BUILTIN_FORMATS.items() if known.translate(plain) == wanted), None)
