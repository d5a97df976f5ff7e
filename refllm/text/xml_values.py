"""Arguments in Qwen's XML calls, where a string has no quotes and so only the schema tells 12 from "12"."""

from typing import Any

from refllm.text.scanner import strict_json

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # the templates print these
_STRING_LIMITS = ("pattern", "format", "minLength", "maxLength")
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}


def string_forms(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """The alternatives of an argument's schema that allow a string."""
    return [form for form in _alternatives(schema, root) if "string" in _types(form)]


def needs_quotes(form: dict[str, Any]) -> bool:
    """Only a JSON grammar can hold a string to a pattern or a length, and that writes it in quotes."""
    return any(limit in form for limit in _STRING_LIMITS)


def read_value(text: str, schema: Any, root: dict[str, Any]) -> Any:
    try:
        value = strict_json(_PYTHON_WORDS.get(text, text))
    except ValueError:
        return text
    strings = string_forms(schema, root)
    if not strings:
        return value
    if isinstance(value, str):
        return value if any(map(needs_quotes, strings)) else text
    allowed = {name for form in _alternatives(schema, root) for name in _types(form)}
    kind = _TYPE_NAMES[type(value)]
    return value if kind in allowed or (kind == "integer" and "number" in allowed) else text


def _alternatives(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    found, pending = [], [schema]
    for _ in range(1000):  # references can form a loop
        match pending.pop() if pending else None:
            case {"$ref": str(pointer)}:
                target: Any = root
                for step in pointer.split("/")[1:]:
                    target = target.get(step) if isinstance(target, dict) else None
                pending.append(target)
            case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": [_] as options}:
                pending += options
            case dict(form):
                found.append(form)
        if not pending:
            break
    return found


def _types(form: dict[str, Any]) -> list[str]:
    match form:
        case {"type": str(name)}:
            return [name]
        case {"type": list(names)}:
            return [str(name) for name in names]
        case {"enum": list(values)}:
            return [_TYPE_NAMES.get(type(value), "string") for value in values]
        case {"const": value}:
            return [_TYPE_NAMES.get(type(value), "string")]
    return []
