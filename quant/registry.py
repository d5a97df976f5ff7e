"""Every format, by name and by the id that GGUF files use. Counterpart: `enum ggml_type`."""

from functools import cache
from importlib.metadata import entry_points

from refllm.errors import InvalidInputError, UnsupportedError
from refllm.quant import codebooks, floats, k_quants, linear, nonlinear, ternary
from refllm.quant.format import Format

GROUP = "refllm.formats"  # of entry points, each a `Format`

FORMATS: dict[str, Format] = {
    described.name: described
    for module in (floats, linear, k_quants, nonlinear, codebooks, ternary)
    for described in vars(module).values()
    if isinstance(described, Format)
}
_BUILT_IN = frozenset(FORMATS)

# Ids that llama.cpp has or had, so that a refusal can name them.
_OTHER_IDS = {
    4: "Q4_2", 5: "Q4_3", 9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64",
    31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 36: "IQ4_NL_4_4", 37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8",
}  # fmt: skip


def get_format(key: str | int | Format) -> Format:
    """The format with this name (in any letter case) or id. Of two that share an id, the first."""
    if isinstance(key, Format):
        return key
    if _find(key) is None:
        register_installed()
    if found := _find(key):
        return found
    if isinstance(key, str):
        raise UnsupportedError(f"there is no weight format {key!r}; the formats are {', '.join(FORMATS)}")
    known_as = f" ({_OTHER_IDS[key]})" if key in _OTHER_IDS else ""
    raise UnsupportedError(f"tensor type {key}{known_as} is not supported")


def register_format(format: Format) -> Format:
    """Make a format of your own known to `quantize`, to the file reader and writer, and to the backends.

    It replaces an earlier one of yours with the same name, so a notebook's cell can be run again.
    """
    if format.block_size < 1 or not 0 <= format.type_id < 2**32:
        raise InvalidInputError(
            f"{format.name} needs a block size of at least 1 and an id from 0 to 2^32 - 1"
        )
    keys: tuple[str | int, ...] = (format.name, *format.aliases, format.type_id)
    replaced = None if format.name in _BUILT_IN else FORMATS.get(format.name)
    for key in keys:
        owner = _find(key)
        if owner not in (None, format, replaced):
            raise InvalidInputError(f"{format.name} cannot be registered: {key!r} already means {owner}")
    FORMATS[format.name] = format
    return format


@cache
def register_installed() -> None:
    """Register the formats that installed packages list. It is done only once a format is missing."""
    for entry in entry_points(group=GROUP):
        try:
            format = entry.load()
        except (ImportError, AttributeError) as error:
            raise UnsupportedError(f"the weight format {entry.name!r} cannot be loaded: {error}") from error
        if not isinstance(format, Format):
            raise UnsupportedError(f"the weight format {entry.name!r} must be a Format, not {format!r:.60}")
        register_format(format)


def _find(key: str | int) -> Format | None:
    wanted = key.upper() if isinstance(key, str) else key
    for format in FORMATS.values():
        if wanted in (format.type_id, format.name.upper(), *map(str.upper, format.aliases)):
            return format
    return None
