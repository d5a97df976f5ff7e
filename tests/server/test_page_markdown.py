"""The Markdown that the server parses for the chat page."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refllm.server.page_markdown import MAX_CHARACTERS, parse
from tests.server.serving import serving

ROUTE = "/page/markdown"
TAGS = re.compile(r"p|h[1-6]|[uo]l|li|blockquote|pre|code|[bh]r|em|strong|s|a|table|thead|tbody|t[rhd]")


def outline(tree):
    if isinstance(tree, str):
        return tree
    details = "".join(f" {tree[name]}" for name in ("href", "start", "align", "language") if tree.get(name))
    return f"{tree['tag']}{details}⟨{''.join(map(outline, tree['children']))}⟩"


def nodes(trees):
    for tree in trees:
        if not isinstance(tree, str):
            yield tree
            yield from nodes(tree["children"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("__bold__ **a *b* c** ~~no~~", "p⟨ strong⟨bold⟩ strong⟨a em⟨b⟩ c⟩ s⟨no⟩⟩"),
        ("    a *b*\n      c", "pre⟨code⟨a *b*\n  c⟩⟩"),
        ("```python x\n**a**\n\nb", "pre python⟨code⟨**a**\n\nb⟩⟩"),
        ("Title\n===\none\ntwo\n***", "h1⟨Title⟩ p⟨one br⟨⟩two⟩ hr⟨⟩"),
        ("3. a\n   - b\n4. c", "ol 3⟨li⟨a ul⟨li⟨b⟩⟩⟩ li⟨c⟩⟩"),
        ("|a|b|\n|-|-:|\n|1|2|", "table⟨thead⟨tr⟨th⟨a⟩ th right⟨b⟩⟩⟩ tbody⟨tr⟨td⟨1⟩ td right⟨2⟩⟩⟩⟩"),
        ("[a][1]\n\n[1]: https://example.com", "p⟨a https://example.com⟨a⟩⟩"),
        ("(https://example.com/a_(b)).", "p⟨(a https://example.com/a_(b)⟨https://example.com/a_(b)⟩).⟩"),
        ("![cat](https://example.com/c.png)", "p⟨a https://example.com/c.png⟨cat⟩⟩"),
        (r"\(x^2\), $a_{1} * b_{2}$, \[ y \]", r"p⟨code⟨\(x^2\)⟩, code⟨$a_{1} * b_{2}$⟩, code⟨\[ y \]⟩⟩"),
        ("So:\n\\[\na \\\\\n=\n- b\n\\]\nc", "p⟨So:⟩ pre tex⟨code⟨\\[\na \\\\\n=\n- b\n\\]⟩⟩ p⟨c⟩"),
        ("- a\n  $$\n  x\n  $$", "ul⟨li⟨a pre tex⟨code⟨$$\nx\n$$⟩⟩⟩⟩"),
        ("**$5** or **10$**, $A and `$B`", "p⟨strong⟨$5⟩ or strong⟨10$⟩, $A and code⟨$B⟩⟩"),
        (r"\*a\* &lt;", "p⟨*a* <⟩"),
    ],
)
def test_structure(text, expected):
    assert "".join(map(outline, parse(text))).replace(" ", "") == expected.replace(" ", "")


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 and 2 * 3 * 4",
        "x**2 + y**2 = (a+b)*(c+d)*e",
        "snake_case_name costs $5 to $10",
        "<script>alert(1)</script><b onclick='x'>a</b><!-- note -->",
        "[a](javascript:alert(1)) ![b](data:image/png;base64,AA) [c](/slots) <file:///a>",
    ],
)
def test_text_that_stays_as_it_is(text):
    assert parse(text) == [{"tag": "p", "children": [text], "line": 0}]


@pytest.mark.parametrize("text", ["> " * 300 + "a", "- " * 300 + "a", "*" * 999 + "a" + "*" * 999])
def test_deep_nesting_is_shown_as_its_source(text):
    assert [outline(block) for block in parse(f"b\n\n{text}")] == ["p⟨b⟩", f"pre⟨code⟨{text}⟩⟩"]


PIECES = [
    *"a1*_`$[]()!<>|-=#\\ \t\r",
    "\n",
    "\n\n",
    "\n- ",
    "\n2. ",
    "\n> ",
    "\n```",
    "\n\\[\n",
    "\n\\]\n",
    "$$",
]


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    st.lists(st.sampled_from([*PIECES, "\n    ", "\n|a|\n|-|\n", "https://a", "(javascript:a)"]), max_size=40)
)
def test_any_text_gives_known_tags_and_a_tail_parses_alone(pieces):
    text = "".join(pieces)
    blocks = parse(text)
    for node in nodes(blocks):
        assert TAGS.fullmatch(node["tag"])
        assert node.get("href", "https:").startswith("https:")
    for index, block in enumerate(blocks):
        tail = "".join(text.splitlines(keepends=True)[block["line"] :])
        assert list(map(outline, parse(tail))) == list(map(outline, blocks[index:]))


def test_the_route_checks_its_body(client):
    assert client.post(ROUTE, text="a\n\n# b")["blocks"][1] == {"tag": "h1", "children": ["b"], "line": 2}
    for body in ({}, {"text": 1}, {"text": "a" * (MAX_CHARACTERS + 1)}, b"[", b'{"text": "\\ud800"}'):
        assert client.ask(ROUTE, body).status == 400


def test_the_route_needs_the_key_and_goes_with_the_page(coder):
    with serving(coder, "--api-key", "sesame", "--no-webui") as client:
        assert client.ask(ROUTE, {"text": "a"}).status == 401
        assert client.ask(ROUTE, {"text": "a"}, {"X-Api-Key": "sesame"}).status == 404
