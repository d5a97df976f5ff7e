"""The chat page's Markdown: markdown-it-py parses CommonMark here, and the page builds DOM nodes of the tree.

A tree is a string, or `{"tag", "children", ...}`. No HTML is made or accepted, so any HTML stays text.
GitHub's tables, strikethrough and bare links are added. Two rules depart from CommonMark, where it would drop
characters from the maths that models write: TeX is kept as code, and the stars of `2*3*4` are not emphasis.
"""

import re
from collections.abc import Iterator
from functools import partial

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from pydantic import BaseModel, Field
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from refllm.server.exchange import body_of, encode, parse_json, state_of
from refllm.server.failures import http_error
from refllm.server.schema import Json

MAX_CHARACTERS = 2**18
MAX_DEPTH = 24  # a deeper block is shown as its source
_QUICK_BYTES = 2**12  # more is parsed on the thread for costly requests

# No pattern reads past another opening mark, so that a run of unclosed ones takes linear time.
_TEX = re.compile(
    r"""  \\\( (?: (?!\\\() [^`] )+? \\\)
        | \\\[ (?: (?!\\\[) [^`] )+? \\\]
        | \$\$ [^$`]+ \$\$
        | \$ (?![\s*]) (?: (?!\*\*) [^$`\n] )+ (?<![\s*\\(]) \$ (?!\w)  # not "$5 or $10"
    """,
    re.VERBOSE,
)
_DISPLAY_TEX = {"\\[": "\\]", "$$": "$$"}
_OPERATOR = re.compile(r"(?<=[A-Za-z0-9)\]])(?:\*(?=[A-Za-z0-9(])|\*\*(?=[0-9]))")
_BARE_URL = re.compile(r"""(https?://(?:[^\s<>()"]|\([^\s<>()"]*\))+(?<![.,;:!?'*。，]))""")
_SAFE_URL = re.compile(r"(https?|mailto):", re.IGNORECASE)


class MarkdownRequest(BaseModel):
    text: str = Field(max_length=MAX_CHARACTERS)


async def markdown(request: Request) -> Response:
    """It needs no model, so it neither loads one nor keeps one awake."""
    state = state_of(request)

    def answer(data: bytearray) -> bytes:
        return encode({"blocks": parse(MarkdownRequest.model_validate(parse_json(data)).text)})

    try:
        async with body_of(request, state) as data:
            in_thread = state.workers.for_request(len(data), costly=len(data) > _QUICK_BYTES)
            return Response(await in_thread(partial(answer, data)), media_type="application/json")
    except ClientDisconnect:
        return Response(status_code=400)  # nobody reads it
    except ValueError as error:
        raise http_error(error) from None


def parse(text: str) -> list[Json]:
    """The top-level blocks. Each has the `line` where it starts, so that the page can send only a tail."""
    lines = re.split(r"\r\n?|\n", text)
    blocks = []
    for tokens in _top_level(_PARSER.parse(text)):
        assert tokens[0].map is not None
        start, end = tokens[0].map
        block = _tree(tokens) or _code_block("\n".join(lines[start:end]))
        blocks.append(block | {"line": start})
    return blocks


def _top_level(tokens: list[Token]) -> Iterator[list[Token]]:
    """Each top-level block's tokens, with the inline ones in their place."""
    block: list[Token] = []
    for token in tokens:
        block += token.children or [] if token.type == "inline" else [token]
        if token.level == 0 and token.nesting <= 0:
            yield block
            block = []


def _tree(tokens: list[Token]) -> Json | None:
    """None if it is nested too deep."""
    open_nodes = [_node("root")]
    for token in tokens:
        siblings = open_nodes[-1]["children"]
        if token.hidden:  # the paragraph of an item in a tight list
            continue
        if token.nesting > 0:
            open_nodes.append(_node(token.tag) | _attributes(token))
            siblings.append(open_nodes[-1])
        elif token.nesting < 0:
            open_nodes.pop()
        else:
            siblings += _leaves(token, in_link=any(node["tag"] == "a" for node in open_nodes))
        if len(open_nodes) > MAX_DEPTH:
            return None
    return open_nodes[0]["children"][0]


def _attributes(token: Token) -> Json:
    attributes: Json = {name: token.attrs[name] for name in ("href", "start") if name in token.attrs}
    if "style" in token.attrs:
        attributes["align"] = str(token.attrs["style"]).removeprefix("text-align:")
    return attributes


def _leaves(token: Token, in_link: bool) -> list[Json | str]:
    match token.type:
        case "fence" | "code_block":
            language = token.info.strip().partition(" ")[0]
            return [_code_block(token.content.removesuffix("\n"), language)]
        case "code_inline":
            return [_node("code", token.content)]
        case "softbreak" | "hardbreak":  # in a chat, a poem or an address keeps its lines
            return [_node("br")]
        case "hr":
            return [_node("hr")]
        case "image":  # a link, so that a reply cannot make the browser fetch anything
            url = str(token.attrs["src"])
            return [token.content if in_link else _link(url, token.content or url)]
    if in_link:
        return [token.content]
    parts = _BARE_URL.split(token.content)  # text, URL, text, ...
    return [_link(part, part) if index % 2 else part for index, part in enumerate(parts) if part]


def _node(tag: str, *children: Json | str) -> Json:
    return {"tag": tag, "children": list(children)}


def _link(url: str, text: str) -> Json:
    return _node("a", text) | {"href": url}


def _code_block(code: str, language: str = "") -> Json:
    return _node("pre", _node("code", code)) | {"language": language}


def _keep_as_written(pattern: re.Pattern[str], token_type: str, state: StateInline, silent: bool) -> bool:
    """An inline rule. The parser sets `silent` when it only looks ahead."""
    found = pattern.match(state.src, state.pos, state.posMax)
    if not found:
        return False
    if not silent:
        state.push(token_type, "", 0).content = found[0]
    state.pos = found.end()
    return True


def _display_tex(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A block rule for TeX on lines of its own, where a lone `=` or `- x` would start a heading or a list."""

    def line(number: int) -> str:
        return state.src[state.bMarks[number] : state.eMarks[number]].strip()

    closing = _DISPLAY_TEX.get(line(start))
    if closing is None or state.sCount[start] - state.blkIndent >= 4:
        return False
    last = start + 1
    while last < end and line(last) and line(last) != "\\[" and not line(last).endswith(closing):
        last += 1
    if last == end or not line(last).endswith(closing):
        return False
    if not silent:
        token = state.push("fence", "code", 0)
        token.info = "tex"
        token.content = state.getLines(start, last + 1, state.sCount[start], False)
        token.map = [start, last + 1]
        state.line = last + 1
    return True


class _Parser(MarkdownIt):
    def __init__(self) -> None:
        # The preset is CommonMark with tables and strikethrough, and no HTML. The parser drops the text
        # beyond `maxNesting`, and its time on a run of `[` is proportional to it.
        super().__init__("js-default", {"maxNesting": MAX_DEPTH + 4})
        self.block.ruler.before("fence", "display_tex", _display_tex, {"alt": ["paragraph"]})
        self.inline.ruler.before("escape", "tex", partial(_keep_as_written, _TEX, "code_inline"))
        self.inline.ruler.before("emphasis", "operator", partial(_keep_as_written, _OPERATOR, "text"))
        self.parse("a")  # it builds its tables of rules on first use, which is not thread-safe

    def validateLink(self, url: str) -> bool:
        """Any other link stays text."""
        return bool(_SAFE_URL.match(url))


_PARSER = _Parser()
