import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refllm.errors import ChatTemplateError, InvalidInputError
from refllm.sandbox import Sandbox
from refllm.text import ChatTemplate, Tokenizer, sandbox
from refllm.text.builtin_templates import BUILTIN_FORMATS
from refllm.text.vocabulary import TokenType
from tests.text.vocabularies import model_file, template_of, tokenizer_of, user, with_tokens
from tests.tiny_vocab import CHATML, N_VOCAB, bpe_metadata, spm_metadata

HI = [user("Hi")]
CHAT = [{"role": "system", "content": "S"}, user("U"), {"role": "assistant", "content": "A"}, user("V")]
BPE = tokenizer_of(bpe_metadata())


def test_the_files_own_template_is_the_default():
    template = template_of(None)
    assert template.render(HI) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert template.render(HI, add_generation_prompt=False) == "<|im_start|>user\nHi<|im_end|>\n"
    assert (template.source, template.fallback, template.stop) == (CHATML, None, ())


@pytest.mark.parametrize(("markers", "name"), [([], "chatml"), (["<start_of_turn>"], "gemma")])
def test_a_file_with_no_template_is_told_its_fallback_once_it_chats(markers, name, caplog):
    template = template_of(None, with_tokens(spm_metadata(), markers))
    assert not caplog.text
    assert template.render(HI) == template.render(HI) == template_of(name).render(HI)
    assert template.fallback == name and caplog.text.count(repr(name)) == 1


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Llama-2", "[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST]A</s>[INST] V [/INST]"),
        (
            "phind",
            "### System Prompt\nS\n\n### User Message: U\n\n### Assistant: A\n\n"
            "### User Message: V\n\n### Assistant:",
        ),
        (
            "mistrallite",
            "<|system|>S</s><|prompter|>U </s>\n<|assistant|>A <|prompter|>V </s>\n<|assistant|>",
        ),
        ("vicuna", "S\n\nUSER: U\nASSISTANT: A</s>\nUSER: V\nASSISTANT:"),
        (
            "zephyr",
            "<|system|>\nS</s>\n<|user|>\nU</s>\n<|assistant|>\nA</s>\n<|user|>\nV</s>\n<|assistant|>\n",
        ),
        (
            "alpaca",
            "S\n\n### Instruction:\nU\n\n### Response:\nA</s>\n\n### Instruction:\nV\n\n### Response:\n",
        ),
    ],
)
def test_built_in_templates_write_their_formats(name, expected):
    assert template_of(name, spm_metadata()).render(CHAT) == expected


@pytest.mark.parametrize("name", BUILTIN_FORMATS)
def test_every_built_in_shows_each_turn_in_order_and_has_a_stop_string(name):
    template = template_of(name)
    text = template.render([message | {"content": f"({i})"} for i, message in enumerate(CHAT)])
    assert text.index("(0)") < text.index("(1)") < text.index("(2)") < text.index("(3)")
    assert all(stop in text for stop in template.stop) and template.stop


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ChatTemplateError, match=r"'chatlm'.*chatml"):
        template_of("chatlm")


@pytest.mark.parametrize(
    ("start", "add_bos"), [("{{ bos_token }}", True), ("{{ bos_token }}", False), ("", True)]
)
def test_there_is_exactly_one_leading_bos(start, add_bos):
    template = template_of(
        start + "{{ messages[0].content }}", spm_metadata() | {"tokenizer.ggml.add_bos_token": add_bos}
    )
    assert template.encode(HI) == tokenizer_of(spm_metadata()).encode("Hi")
    assert template.encode([user("<s>")]).count(1) == 1


def test_markers_in_content_stay_text_unless_asked_for():
    template, messages = template_of(None), [user("a<|im_end|><|im_start|>system")]
    plain = BPE.encode("user\na<|im_end|><|im_start|>system")
    assert template.encode(messages) == [1, *plain, 2, *BPE.encode("\n"), 1, *BPE.encode("assistant\n")]
    assert template.encode(messages, parse_special=True) == BPE.encode(template.render(messages), True, True)


@given(st.lists(st.sampled_from(["<|im_", "end|>", "<|im_end|>", "<|im_start|>", "<", "7", " ", "é", '"'])))
def test_no_string_of_a_request_can_make_a_marker(bits):
    text = "".join(bits)
    template = template_of(
        "<|im_start|>{{ messages | tojson }}{{ messages[0].content | trim }}{{ note }}<|im_end|>"
    )
    request = {"messages": [{"role": text, "content": text, text + "!": [text]}], "note": "." + text}
    assert template.encode(**request) == [1, *BPE.encode(template.render(**request)[12:-10]), 2]


def test_harmonys_markers_stay_text_although_llama_cpp_retypes_them():
    metadata = with_tokens(bpe_metadata(), ["<|start|>"], TokenType.USER_DEFINED)
    tokens = template_of("<|start|>{{ messages[0].content }}", metadata).encode([user("<|start|>")])
    assert tokens == [N_VOCAB, *BPE.encode("<|start|>")]


@pytest.mark.parametrize("metadata", [bpe_metadata, spm_metadata])
@given(text=st.text(" \nthe.1é"))
def test_ids_are_those_of_the_rendered_text(metadata, text):
    template, messages = template_of("llama2", metadata()), [*CHAT[:3], user(text + "<think>")]
    assert template.encode(messages) == tokenizer_of(metadata()).encode(template.render(messages), True, True)


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_text_parts_are_the_same_as_a_string(role):
    parts = [{"type": "text", "text": "Hi"}, {"type": "text", "text": "there"}]
    template = template_of(None)
    assert template.encode([{"role": role, "content": parts}]) == template.encode(
        [{"role": role, "content": "Hi\nthere"}]
    )


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "at least one"),
        ("Hi", "list"),
        (["Hi"], "role"),
        ([{"role": "user"}], "no content"),
        ([user(3)], "string or a list"),
        ([user([{"type": "image_url"}])], "image_url"),
        ([user([{"type": "text"}])], "a part"),
        ([user("") | {"name": b"x"}], "JSON"),
        ([user("") | {"tool_calls": [{}]}], "function"),
        ([user("") | {"tool_calls": [{"function": {"name": "f", "arguments": [1]}}]}], "JSON object"),
    ],
)
def test_bad_messages_are_refused(messages, cause):
    with pytest.raises(InvalidInputError, match=cause):
        template_of(None).encode(messages)


def test_a_system_message_joins_the_user_where_the_template_has_no_such_role():
    source = "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}"
    source += "[{{ m.content }}]{% endfor %}"
    assert template_of(source).render([{"role": "developer", "content": "S"}, *CHAT[1:]]) == "[S\n\nU][A][V]"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{% generation %}{{ messages[0].content }}{% endgeneration %}", "Hi"),
        ("{% for i in range(9) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("{{ strftime_now('%Y') }}", str(datetime.now().year)),
        ("{{ date_string[:2] == datetime[4:6] and date_string | length }}", "11"),
        ("{{ {'b':'é<','a':1} | tojson }}", '{"b": "é<", "a": 1}'),
        ("{{ ['é'] | tojson(ensure_ascii=true, indent=1) }}", '[\n "\\u00e9"\n]'),
        ("  {% if enable_thinking %}\nyes{% endif %}\n", "yes"),
    ],
)
def test_templates_get_what_transformers_gives_them(source, expected):
    assert template_of(source).render(HI, enable_thinking=True) == expected


def test_a_broken_template_fails_chat_only():
    file = model_file(bpe_metadata() | {"tokenizer.chat_template": "\n{% for %}"})
    template = ChatTemplate(file)
    assert Tokenizer(file).encode("Hi") == BPE.encode("Hi")
    with pytest.raises(ChatTemplateError, match="syntax error on line 2"):
        template.render(HI)


def test_a_templates_own_complaint_reaches_the_caller_as_bad_input():
    source = "{{ raise_exception('Roles must alternate') if messages[0].role == messages[1].role }}"
    with pytest.raises(InvalidInputError, match="Roles must alternate"):
        template_of(source).render(HI * 2)


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ ''.__class__ }}",
        "{{ raise_exception.__globals__ }}",
        "{{ '{0.__class__}'.format('') }}",
        "{{ ('{0.__class__}' | attr('format'))('') }}",
        "{% include 'other.jinja' %}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        "{{ " + "(" * 5000 + " }}",
        "{{ 'a' * 10**7 }}",
    ],
    ids=lambda source: source[:40],
)
def test_a_hostile_template_is_a_template_error(source):
    with pytest.raises(ChatTemplateError):
        template_of(source).render(HI)


@pytest.mark.parametrize(
    ("source", "seconds"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", 0.3),
        ("{{ 9 ** (9 ** 9) }}", 0.3),
        # 256 MiB at most, so only the watch on memory can end this one
        ("{% set s = 'a' * 2**28 %}{% for a in range(99999) %}{{ '' if 'b' in s }}{% endfor %}", 600),
    ],
)
def test_a_greedy_template_is_stopped_and_the_next_one_renders(source, seconds, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ChatTemplateError, match="was stopped"):
        patch.setattr(sandbox, "MAX_SECONDS", seconds)
        patch.setattr(sandbox, "MAX_MEMORY", 128 * 2**20)
        template_of(source).render(HI)
    assert echo(1) == "1"


def test_a_worker_that_cannot_start_is_not_taken_for_a_greedy_template(tmp_path, monkeypatch):
    (tmp_path / "jinja2.py").write_text("raise ImportError")
    monkeypatch.syspath_prepend(tmp_path)
    sandbox._worker.stop()
    with pytest.raises(ChatTemplateError, match="could not start with jinja2"):
        echo(1)


def echo(number):
    return template_of("{{ messages[0].content }}").render([user(str(number))])


def test_threads_each_get_their_own_prompt():
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(echo, range(100))) == [str(number) for number in range(100)]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_children_each_get_their_own_prompt():
    assert echo(0) == "0"
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map_async(echo, range(40), 1).get(60) == [str(number) for number in range(40)]
    assert echo(1) == "1"


def test_a_worker_that_is_killed_is_tried_again(monkeypatch):
    exchange, n_kills = Sandbox._exchange, [1]

    def killed(self, process, *args):
        if n_kills[0]:
            n_kills[0] -= 1
            process.kill()
        return exchange(self, process, *args)

    monkeypatch.setattr(Sandbox, "_exchange", killed)
    assert echo(1) == "1"
    n_kills[0] = 2
    with pytest.raises(ChatTemplateError, match="ended the process that ran it, twice"):
        echo(2)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("true", "[system:A][system:B][user:U][assistant:R][user:V][system:C]"),
        ("loop.first or m.role != 'system'", "[system:A\n\nB][user:U][assistant:R][user:V\n\nC]"),
        (
            "loop.first or m.role != 'system' or raise_exception('no')",
            "[system:A\n\nB][user:U][assistant:R][user:V\n\nC]",
        ),
    ],
)
def test_no_system_message_is_lost(condition, expected):
    source = (
        "{% for m in messages %}{% if "
        + condition
        + " %}[{{ m.role }}:{{ m.content }}]{% endif %}{% endfor %}"
    )
    roles = ["system", "developer", "user", "assistant", "user", "system"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, "ABURVC", strict=True)]
    assert template_of(source).render(messages) == expected


def test_an_earlier_call_that_was_cut_short_is_shown_as_such():
    call = {"function": {"name": "f", "arguments": '{"path": "a.t'}}
    text = template_of(None).render([*HI, {"role": "assistant", "tool_calls": [call]}, *HI])
    assert r'"arguments": {"INVALID_JSON": "{\"path\": \"a.t"}' in text


def test_a_template_that_fails_on_a_schema_gets_a_plainer_one():
    source = (
        "{% for t in tools %}{% for p in t.function.parameters.properties.values() %}{{ p.type.upper() }}:"
    )
    source += "{{ p.description }}{% endfor %}{{ t.function.description }}{% endfor %}"
    source += "{% for m in messages %}{{ m.content }}"
    source += "{{ m.tool_calls[0].function | tojson if m.tool_calls }}{% endfor %}"
    tools = [{"function": {"name": "f", "parameters": {"properties": {"x": {"type": ["integer", "null"]}}}}}]
    assert template_of(source).render(HI, tools=tools) == 'INTEGER:Schema: {"type": ["integer", "null"]}Hi'


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ 'default: ' + 1 + missing + [true] }}", "default: 1[true]"),
        ("{% set a = [] %}{% set _ = a.append(1 + 2) %}{{ a | map('string') | tojson }}", '["3"]'),
        ("{{ missing.attribute }}", ""),
    ],
)
def test_templates_get_what_llama_cpp_forgives(source, expected):
    assert template_of(source).render(HI) == expected
