"""What a user may write to name something on the Hugging Face hub: `OWNER/REPO:QUANT`, or a web address."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from refllm.errors import InvalidInputError

MAIN = "main"

_ADDRESS = re.compile(
    r"(?:(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/|hf://)?"
    r"(?P<repo>(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}?)"
    r"(?:/(?P<view>tree|blob|resolve)/(?P<ref>refs/pr/\d+|[\w.%-]+)(?:/(?P<path>[^:?#]+?))?)?/?"
    r"(?::(?P<quant>[\w.-]+))?"
    r"(?:\?(?:[^#]*?show_file_info=(?P<shown>[^&#]+))?[^#]*)?(?:#.*)?",
    re.ASCII,
)
_TYPE_SPELLINGS = {"FP16": "F16", "FP32": "F32", "LATEST": None}


class HubAddress(NamedTuple):
    repo: str
    quant: str | None = None
    ref: str = MAIN  # a branch, tag or commit
    folder: str = ""  # empty, or ends with a slash
    file: str | None = None  # from the top of the repository

    @property
    def top(self) -> str:
        """The address of the same branch, with no choice of file."""
        return self.repo if self.ref == MAIN else f"{self.repo}/tree/{quote(self.ref, safe='')}"


def parse_address(text: str) -> HubAddress:
    match = _ADDRESS.fullmatch(text.strip())
    if not match:
        raise InvalidInputError(f"{text!r} is not a Hugging Face repository; expected OWNER/REPO[:QUANT]")
    quant = match["quant"] and _TYPE_SPELLINGS.get(match["quant"].upper(), match["quant"].upper())
    address = HubAddress(match["repo"], quant, unquote(match["ref"] or MAIN))
    path = unquote(match["shown"] or match["path"] or "")
    if match["view"] == "tree" and not match["shown"]:
        return address._replace(folder=f"{path}/" if path else "")
    if re.search(r"(\.safetensors|\.json|pytorch_model[^/]*\.bin)$", path):  # one part of a checkpoint
        return address._replace(folder=path[: path.rfind("/") + 1])
    return address._replace(file=path or None)
