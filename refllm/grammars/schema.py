"""A JSON schema as plain alternatives: `$ref`, `allOf`, `anyOf` and `oneOf` are resolved on demand.

A grammar is written from the alternatives, and a parser asks them whether an unquoted 12 is a string.
"""

import json
import math
import sys
import time
from typing import Any
from urllib.parse import unquote

from refllm import cancellation
from refllm.errors import InvalidInputError

Form = dict[str, Any]  # a schema with one `type`, and nothing in it that refers to or combines others

MAX_FORMS = 50_000  # in one schema; combining `anyOf`s multiplies them
MAX_SECONDS = 1.0  # of processor time, to find them all
MAX_PROPERTIES = 2_000  # of one object
TYPES = ("string", "number", "boolean", "null", "array", "object")

_SCHEMA = (dict, bool)
_NUMBER = (int, float)
_KEYWORDS: dict[str, tuple[type, ...]] = {
    "type": (str, list),
    "enum": (list,),
    "properties": (dict,),
    "patternProperties": (dict,),
    "additionalProperties": _SCHEMA,
    "propertyNames": _SCHEMA,
    "required": (list,),
    "items": _SCHEMA,
    "prefixItems": (list,),
    "pattern": (str,),
    "format": (str,),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), _NUMBER),
    **{end + name: (int,) for end in ("min", "max") for name in ("Length", "Items", "Properties")},
}
# No context-free grammar of a useful size can check these. Keywords that only annotate are not listed.
_UNENFORCED = {
    "not",
    "if",
    "uniqueItems",
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
}
_UNENFORCED |= {"unevaluatedProperties", "unevaluatedItems", "$dynamicRef", "$recursiveRef"}
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_RANGES = {"string": "Length", "array": "Items", "object": "Properties"}


class Schema:
    """If `lenient`, a part that is not valid allows anything, and is listed in `unenforced`."""

    def __init__(self, root: Any, lenient: bool = False) -> None:
        self.root = root
        self.unenforced: set[str] = set()
        self._lenient = lenient
        self._n_forms = 0
        self._seconds_left = MAX_SECONDS
        self._deadline = 0.0
        # By the id of a node, which each entry keeps alive.
        self._resolved: dict[int, tuple[Any, list[Form]]] = {}
        self._split: dict[int, tuple[Any, list[Form]]] = {}
        self._anchors: dict[str, Any] | None = None

    def forms(self, node: Any) -> list[Form]:
        """The alternatives of the root or a part of it. There are none if no value fits."""
        self._deadline = time.thread_time() + self._seconds_left
        try:
            resolved = self._resolve(node)
        except RecursionError:
            raise InvalidInputError("the JSON schema is nested too deeply") from None
        for form in resolved:
            if id(form) not in self._split:
                self._split[id(form)] = (form, self._counted(_by_type(form)))
        self._seconds_left = self._deadline - time.thread_time()
        return [typed for form in resolved for typed in self._split[id(form)][1]]

    def types(self, node: Any) -> set[str]:
        return {form["type"] for form in self.forms(node)}

    def invalid(self, fault: str) -> None:
        if not self._lenient:
            raise InvalidInputError(f"the JSON schema is not valid: {fault}")
        self.unenforced.add(fault)

    def _resolve(self, node: Any) -> list[Form]:
        if id(node) not in self._resolved:
            self._resolved[id(node)] = (node, [{}])  # what a reference gets if it leads back here
            self._resolved[id(node)] = (node, self._combine(node))
        return self._resolved[id(node)][1]

    def _combine(self, node: Any) -> list[Form]:
        if not isinstance(node, dict):
            if not isinstance(node, bool):
                self.invalid(f"{node!r:.40} is not a schema")
            return [] if node is False else [{}]
        parts = [[self._own_keywords(node)]]  # each is a list of alternatives, and all must hold
        for keyword, value in node.items():
            if keyword == "$ref":
                parts.append(self._resolve(self._target(value)))
            elif keyword in ("allOf", "anyOf", "oneOf") and not isinstance(value, list):
                self.invalid(f"{keyword} must be a list")
            elif keyword == "allOf":
                parts += map(self._resolve, value)
            elif keyword in ("anyOf", "oneOf"):
                parts.append([form for option in value for form in self._counted(self._resolve(option))])
        forms: list[Form] = [{}]
        for part in parts:
            forms = [self._intersect(left, right) for left in forms for right in self._counted(part)]
        return [*forms, {"type": ["null"]}] if node.get("nullable") is True else forms

    def _own_keywords(self, node: dict[str, Any]) -> Form:
        self.unenforced |= {name for name in node.keys() & _UNENFORCED if node[name] is not False}
        form = {}
        for keyword, value in _in_todays_draft(node).items():
            if keyword in _KEYWORDS and _is_valid(keyword, value):
                form[keyword] = [value] if keyword == "type" and isinstance(value, str) else value
            elif keyword in _KEYWORDS:
                self.invalid(f"{keyword} cannot be {value!r:.40}")
        if max(len(form.get("properties", ())), len(form.get("required", ()))) > MAX_PROPERTIES:
            raise InvalidInputError(
                f"an object in a JSON schema may have at most {MAX_PROPERTIES:,} properties"
            )
        return form

    def _target(self, reference: Any) -> Any:
        try:
            if not isinstance(reference, str):
                raise LookupError
            base, _, fragment = reference.partition("#")
            if self._anchors is None:
                self._anchors = _anchors_in(self.root)
            if fragment and not fragment.startswith("/"):
                return self._anchors["#" + fragment]
            target = self._anchors[base] if base else self.root
            for step in unquote(fragment).split("/")[1:]:
                step = step.replace("~1", "/").replace("~0", "~")
                target = target[int(step)] if isinstance(target, list) else target[step]
            return target
        except (LookupError, TypeError, ValueError):
            self.invalid(f"$ref {reference!r:.60} leads nowhere")
            return True

    def _intersect(self, left: Form, right: Form) -> Form:
        if not left or not right:
            return left or right  # the same object, so that a recursive schema gives a recursive grammar
        both = left | right
        for keyword in left.keys() & right.keys():
            a, b = left[keyword], right[keyword]
            if keyword == "type":
                both[keyword] = [
                    name for name in dict.fromkeys(a + b) if _has_type(a, name) and _has_type(b, name)
                ]
            elif keyword == "enum":
                allowed = set(map(json.dumps, b))
                both[keyword] = [value for value in a if json.dumps(value) in allowed]
            elif keyword == "required":
                both[keyword] = a + b
            elif keyword.startswith(("min", "exclusiveMin")):
                both[keyword] = max(a, b)
            elif keyword.startswith(("max", "exclusiveMax")):
                both[keyword] = min(a, b)
            elif keyword in ("items", "additionalProperties", "propertyNames"):
                both[keyword] = _all_of(a, b)
            elif keyword != "properties" and a != b:
                self.unenforced.add(f"a second {keyword}")
        if "properties" in both:
            keys = [*left.get("properties", ()), *right.get("properties", ())]
            both["properties"] = {
                key: _all_of(property_of(left, key), property_of(right, key)) for key in keys
            }
        self._n_forms += sum(len(both.get(keyword, ())) for keyword in ("properties", "required"))
        return self._counted([both])[0]

    def _counted(self, forms: list[Form]) -> list[Form]:
        cancellation.check()
        self._n_forms += len(forms)
        if self._n_forms > MAX_FORMS:
            raise InvalidInputError(f"the JSON schema is too large: it expands to over {MAX_FORMS:,} parts")
        if time.thread_time() > self._deadline:
            raise InvalidInputError(f"the JSON schema is too large: expanding it took over {MAX_SECONDS:g} s")
        return forms


def property_of(form: Form, key: str) -> Any:
    """The schema of one of an object's values."""
    return form.get("properties", {}).get(key, form.get("additionalProperties", True))


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def _all_of(a: Any, b: Any) -> Any:
    if a is True or a is b:
        return b
    return a if b is True else {"allOf": [a, b]}


def _has_type(names: list[str], name: str) -> bool:
    return name in names or (name == "integer" and "number" in names)


def _is_valid(keyword: str, value: Any) -> bool:
    if type(value) not in _KEYWORDS[keyword]:
        return False
    if keyword == "type":
        return all(name in (*TYPES, "integer") for name in ([value] if isinstance(value, str) else value))
    if keyword == "required":
        return all(isinstance(name, str) for name in value)
    if _KEYWORDS[keyword] == (int,):
        return value >= 0
    return type(value) not in _NUMBER or abs(value) <= sys.float_info.max


def _in_todays_draft(node: dict[str, Any]) -> dict[str, Any]:
    """Respell draft 4's tuples and exclusive bounds, and `const`."""
    node = {keyword: value for keyword, value in node.items() if value is not None or keyword == "const"}
    if "const" in node:
        node["enum"] = [node["const"]]
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node["items"]
        node["items"] = node.get("additionalItems", True)
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    return node


def _by_type(form: Form) -> list[Form]:
    """One form for each type. As in llama.cpp, a schema that lists properties or items implies its type."""
    if "enum" in form:
        groups: dict[str, list[Any]] = {}
        for value in form["enum"]:
            if _has_type(form.get("type", TYPES), type_of(value)) and _is_in_range(form, value):
                groups.setdefault(type_of(value), []).append(value)
        return [{"type": name, "enum": values} for name, values in groups.items()]
    names = list(TYPES)
    if form.keys() & {"properties", "required", "additionalProperties"}:
        names = ["object"]
    elif form.keys() & {"items", "prefixItems"}:
        names = ["array"]
    typed = (form | {"type": name} for name in form.get("type", names))
    return [form for form in typed if _has_values(form)]


def _is_in_range(form: Form, value: Any) -> bool:
    if size := _RANGES.get(type_of(value)):
        return form.get("min" + size, 0) <= len(value) <= form.get("max" + size, math.inf)
    if type(value) not in _NUMBER:
        return True
    inside = form.get("exclusiveMinimum", -math.inf) < value < form.get("exclusiveMaximum", math.inf)
    return inside and form.get("minimum", value) <= value <= form.get("maximum", value)


def _has_values(form: Form) -> bool:
    if size := _RANGES.get(form["type"]):
        return form.get("min" + size, 0) <= form.get("max" + size, math.inf)
    low = max(form.get("minimum", -math.inf), form.get("exclusiveMinimum", -math.inf))
    high = min(form.get("maximum", math.inf), form.get("exclusiveMaximum", math.inf))
    return form["type"] not in ("number", "integer") or low < high or _is_in_range(form, low)


def _anchors_in(root: Any) -> dict[str, Any]:
    anchors = {}
    pending = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            pending += node.values()
            for keyword, prefix in (("$id", ""), ("$anchor", "#")):
                if isinstance(node.get(keyword), str):
                    anchors[prefix + node[keyword].removesuffix("#")] = node
    return anchors
