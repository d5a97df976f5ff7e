r"""Pre-tokenizers: the regular expressions that split text into words before BPE merges their bytes.

A GGUF file only names its rule, in `tokenizer.ggml.pre`, so every engine keeps a table; llama.cpp's is in
`llm_tokenizer_bpe`. A rule's patterns apply in turn. Each cuts the pieces left by the one before at
both ends of every match, and drops nothing. With GPT-2's, "I'm 42" becomes "I", "'m", " 42".
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]
    ignore_merges: bool = False  # a word that is a token is that token, whatever the merges would make of it
    add_bos: bool = False  # for files that don't say
    byte_level: bool = True  # False: tokens are plain text, and byte fallback spells the rest as <0xNN>
    published: tuple[str, ...] = ()  # the family's own patterns, where llama.cpp approximates them
    normalize: Callable[[str], str] | None = None  # applied before the patterns
    drops_spaces: bool = False  # white space only separates words
    byte_fallback: bool = True  # if not, a character that has no token becomes the unknown token


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # a word takes one space or sign before it
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
# Threes from the right. Only a number's first group looks ahead, or a long one would take quadratic time.
_THOUSANDS = r"(?<!\p{N})\p{N}{1,3}(?=(?:\p{N}{3})*+(?!\p{N}))|\p{N}{1,3}"
# For two families, llama.cpp leaves the text before a number joined to its first group.
_UP_TO_THOUSANDS = rf"\P{{N}}++(?:{_THOUSANDS})?|{_THOUSANDS}"
_LINES = r"[^\n]+|\n+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_PUNCTUATION = r" ?[\p{P}\p{S}]+"
_SIGN_AND_WORD = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
_UNTIL_A_STOP = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_HAN = (
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ebef\U0002f800-\U0002fa1f"
)
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_ASIAN_SCRIPTS = (
    "[\u4e00-\u9fff\u3400-\u4dbf\u8c48-\ufaff\u3040-\u309f\u30a0-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0e7f"
    "\u0e80-\u0eff\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+"
)
_EACH_EAST_ASIAN_SCRIPT = (
    "[\uac00-\ud7a3\u3131-\u318e]+"
    "|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+"
    f"|[\u3105-\u312f]+|{_HAN_AND_KANA}"
)
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_CASED_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102"
    "\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3"
    "\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06"
    "\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb"
    "\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)


def _words(number: str, letters: str = r"\p{L}") -> str:
    """The pattern that Llama 3 and Qwen share, each with its own patterns for numbers and letters."""
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _camel_case(number: str, ending: str, **options: Any) -> PreTokenizer:
    """A capital starts a new word. llama.cpp knows case only in ASCII, and we give its ids."""

    def pattern(upper: str, lower: str) -> str:
        word = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
        return rf"{word}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"

    published = pattern(_UPPER, _LOWER)
    ascii_case = pattern(r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]")
    return PreTokenizer((ascii_case,), published=(published,), **options)


def _caseless(before: tuple[str, ...], rest: str, **options: Any) -> PreTokenizer:
    """These families also start a word at a capital, but llama.cpp reads their patterns without any case."""
    ending = _CONTRACTION + "?"
    cased = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}|{rest}|{_SPACES}"
    caseless = rf"{_LEAD}[\p{{L}}\p{{M}}]+{ending}|{rest}|{_SPACES}"
    return PreTokenizer((*before, caseless), published=(*before, cased), **options)


def _any_of(*patterns: str) -> PreTokenizer:
    return PreTokenizer(("|".join(patterns),))


def _mark_spaces(text: str) -> str:
    return text.replace(" ", "▁")


def _mark_spaces_and_lines(text: str) -> str:
    return re.sub("(?m)^(?=[^\n▁])", "▁", _mark_spaces(text))


def _drop_non_joiners(text: str) -> str:
    """Nemotron's users put one after a bracket, so that a text does not spell a marker."""
    return re.sub(r"(?<=[\[<])\u200c", "", text)


def lowercase(text: str) -> str:
    return "".join(map(str.lower, text))  # letter by letter, so that Greek has no final sigma


def _lowercase_with_single_spaces(text: str) -> str:
    return re.sub(r"[^\S\x1c-\x1f]+", " ", lowercase(text))  # only Python counts those four as spaces


def _deepseek(*patterns: str) -> PreTokenizer:
    """These ranges hold a few wide spaces, such as U+3000, which llama.cpp never matches as part of one."""
    narrowed = (p.removesuffix("]+") + r"&&\S]+" if p.endswith("]+") else p for p in patterns)
    # Tried from every space of a long run, "spaces at the end" would take quadratic time.
    return PreTokenizer(tuple(p.replace(r"\s+$", r"(?<!\s)\s+$") for p in narrowed), published=patterns)


_LLAMA3 = PreTokenizer((_words(_THREE_DIGITS),))
_QWEN2 = PreTokenizer((_words(_DIGIT),))
_GPT4O = _camel_case(_THREE_DIGITS, _CONTRACTION + "?")
_TEKKEN = _camel_case(_DIGIT, "", ignore_merges=True, add_bos=True)
_LIKE_SENTENCEPIECE = PreTokenizer((_LINES,), byte_level=False, normalize=_mark_spaces)
_HALVING_SPACES = "|".join(rf"\s{{{2**power}}}(?!\S)" for power in range(9, 1, -1)) + r"|\s{1,2}(?!\S)|\s{1}"
# What is left over when ASCII digits are grouped in threes from the right, or anything else.
_UNGROUPED = "(?:(?<![0-9])[0-9]{1,2}(?=(?:[0-9]{3})*+(?![0-9]))|[^0-9]++)"

# The first name of each group is the one that `name_split_rule` gives.
_FAMILIES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum modern-bert "
    "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code roberta-bpe": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2": replace(
        _LLAMA3, ignore_merges=True, add_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": _LLAMA3,
    "glm4 glm5": replace(_LLAMA3, ignore_merges=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2 domyn-edge hunyuan solar-open grok-2": _QWEN2,
    "qwen35": PreTokenizer((_words(_DIGIT, letters=r"\p{L}\p{M}"),)),
    "tekken pixtral": _TEKKEN,
    "gpt-4o llama4 kanana2 talkie minimax-m2": _GPT4O,
    "inkling2 granite-embed-multi-97m": replace(_GPT4O, ignore_merges=True),
    "deepseek-coder": _deepseek(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT),
    "deepseek-llm": _deepseek(
        r"[\r\n]",
        rf"\s?[{_CASED_LETTERS}]+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+$",
        _CJK,
        r"\p{N}+",
    ),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": PreTokenizer(
        (_THREE_DIGITS, _HAN_AND_KANA, rf"{_SIGN_AND_WORD}|{_PUNCTUATION}[\r\n]*|{_SPACES}")
    ),
    "spark2_5": PreTokenizer(
        (_THREE_DIGITS, _HAN_AND_KANA, rf"{_SIGN_AND_WORD}|{_PUNCTUATION}|[\r\n]|\s+(?!\S)|\s+", _DIGIT)
    ),
    "afmoe": PreTokenizer(
        (_UP_TO_THOUSANDS, _ASIAN_SCRIPTS, rf"{_SIGN_AND_WORD}|{_PUNCTUATION}[\r\n]*|{_SPACES}")
    ),
    "flint": _caseless((_THREE_DIGITS, _HAN_AND_KANA), _PUNCTUATION + r"[\r\n]*"),
    "youtu": _caseless((_EACH_EAST_ASIAN_SCRIPT,), rf"{_DIGIT}|{_SIGNS}[\r\n/]*", ignore_merges=True),
    "tiny_aya cohere2moe": _caseless((_UP_TO_THOUSANDS,), rf"{_THREE_DIGITS}|{_SIGNS}[\r\n/]*"),
    "tekken-num3": _camel_case(_THOUSANDS, "", ignore_merges=True, add_bos=True),
    "nemotron-3.5-embed": replace(_TEKKEN, normalize=_drop_non_joiners),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _words(r"\p{N}+")), ignore_merges=True),
    "jais-2": PreTokenizer((_words(_THREE_DIGITS).removesuffix(r"\s+(?!\S)|\s+") + _HALVING_SPACES,)),
    "laguna": PreTokenizer((_LINES, _words(_DIGIT))),
    "ufakzeka": PreTokenizer((_words(_DIGIT).removeprefix(_CONTRACTION + "|"),)),
    "bailingmoe bailingmoe2 llada-moe": _any_of(
        "'(?i:[sdmt]|ll|ve|re)", _LEAD + r"+\p{L}+", _DIGIT, _SIGNS + r"+[\r\n]*", r"\s*[\r\n]|\s+(?!\S)|\s+"
    ),
    "seed-coder": _any_of(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1}", r" ?[^\s\p{L}\p{N}\r\n]+", _SPACES),
    "exaone-moe": _any_of(
        _CONTRACTION,
        _LEAD + r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+",
        _DIGIT,
        _SIGNS + r"[\r\n/]?",
        r"\s*[\r\n]|\s+(?!\S)|\s+",
    ),
    "k2-horizon": _any_of(
        _CONTRACTION, _LEAD + r"(?:\p{L}|\p{M}|\u200C|\u200D)+", _THREE_DIGITS, _SIGNS + r"[\r\n]*", _SPACES
    ),
    "kimi-k2": _any_of(
        f"[{_HAN}]+",
        rf"{_LEAD}[\p{{L}}&&[^{_HAN}]]+{_CONTRACTION}?",
        _THREE_DIGITS,
        _SIGNS + r"[\r\n]*",
        _SPACES,
    ),
    "zonos3": _any_of(_THREE_DIGITS, r" ?[^\s\p{L}\p{N}]{2,}[\r\n/]*", r" +(?!\S)"),
    "superbpe": PreTokenizer((r"\p{N}+", f"{_UNGROUPED}+|[0-9]{{3}}{_UNGROUPED}*")),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_UNTIL_A_STOP,)),
    "viking": PreTokenizer((_UNTIL_A_STOP, _DIGIT)),
    "chameleon": PreTokenizer(
        (
            "<sentinel:[0-9]+>",
            "IMGIMG[A-I]{1,4}Z",
            r"[\t\n]| {4}| {2}",
            _DIGIT,
            r"[\p{P}!-/:-@\[-`{-~]",
            _GPT2,
        ),
        add_bos=True,
    ),
    "gemma4 granite-embed-multi-311m": replace(_LIKE_SENTENCEPIECE, add_bos=True),
    "sarvam-moe domyn-small": _LIKE_SENTENCEPIECE,
    "mmbert": PreTokenizer((_LINES, "▁[^▁]*"), byte_level=False, normalize=_mark_spaces_and_lines),
    "soprano": PreTokenizer(
        (_DIGIT, r"\s+|[\p{L}\p{N}_]+|[^\p{L}\p{N}_\s]+"),
        byte_level=False,
        normalize=_lowercase_with_single_spaces,
        byte_fallback=False,
    ),
    "whitespace": PreTokenizer((), byte_level=False, drops_spaces=True),
}
PRE_TOKENIZERS = {name: rule for names, rule in _FAMILIES.items() for name in names.split()}


def name_split_rule(tokenizer_json: dict[str, Any]) -> str | None:
    """The `tokenizer.ggml.pre` for a parsed tokenizer.json, or None if no rule here splits as it does."""
    patterns = _patterns_of(tokenizer_json.get("pre_tokenizer") or {})
    if patterns is None:
        return None
    wanted = [_respell(pattern) for pattern in patterns]
    matches = [
        name
        for name, rule in PRE_TOKENIZERS.items()
        if rule.byte_level
        and not rule.normalize
        and wanted == [*map(_respell, rule.published or rule.patterns)]
    ]
    ignore_merges = bool(tokenizer_json.get("model", {}).get("ignore_merges"))
    return min(matches, key=lambda name: PRE_TOKENIZERS[name].ignore_merges != ignore_merges, default=None)


def _patterns_of(step: dict[str, Any]) -> list[str] | None:
    match step:
        case {"type": "Sequence", "pretokenizers": steps}:
            found = [_patterns_of(inner) for inner in steps]
            return None if None in found else [pattern for patterns in found for pattern in patterns or []]
        case {"type": "ByteLevel"} if not step.get("add_prefix_space"):
            return [_GPT2] if step.get("use_regex", True) else []
        case {"type": "Digits"}:
            return [_DIGIT if step.get("individual_digits") else r"\p{N}+"]
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": behavior}:
            # Removing everything but the matches is the same cut, for patterns that match everywhere.
            keeps_all = behavior == "Isolated" or (behavior == "Removed" and step.get("invert"))
            return [pattern] if keeps_all else None
    return None


def _respell(pattern: str) -> str:
    """One spelling for patterns that mean the same."""
    same = {"(?i:'s|'t|'re|'ve|'m|'ll|'d)": _CONTRACTION, r"[\p{L}]": r"\p{L}", "\r": r"\r", "\n": r"\n"}
    same[r"\d{1,3}(?=(?:\d{3})*\b)"] = _UP_TO_THOUSANDS
    same[r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"] = _THOUSANDS
    for old, new in same.items():
        pattern = pattern.replace(old, new)
    return pattern
