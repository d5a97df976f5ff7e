"""Schemas as pydantic, zod and MCP servers write them, each with a value that fits."""

import datetime
import decimal
import enum
import ipaddress
import pathlib
import uuid
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BaseModel, Field


class Colour(enum.Enum):
    RED = "red"
    ONE = "1"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    friends: list["Dog"] = []


class Everything(BaseModel):
    days: Literal[1, 3, 7] = 1
    note: str | None = None
    colour: Colour = Field(Colour.RED, description="Which.")
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    tags: set[str] = set()
    point: tuple[float, int] = (0.5, 1)
    counts: dict[Colour, int] = {}
    extra: dict[str, Any] = {}
    anything: Any = None
    path: pathlib.Path | None = None
    data: bytes = b""
    secret: pydantic.SecretStr | None = None
    key: pydantic.UUID4 | None = None
    when: datetime.datetime | None = None
    span: datetime.timedelta | None = None
    host: ipaddress.IPv6Address | None = None
    link: pydantic.HttpUrl | None = None
    price: decimal.Decimal = decimal.Decimal(1)
    rate: float = Field(0.5, gt=0, le=1)
    step: int = Field(5, multiple_of=5)
    code: str = Field("ab", pattern=r"^[a-z]{2}\d?$")
    either: int | list[int] | bool = 1


PYDANTIC_VALUE = {
    "pet": {"friends": [{"kind": "dog"}], "kind": "dog"},
    "days": 3,
    "note": None,
    "colour": "1",
    "tags": ["a", "b"],
    "point": [1.5, -2],
    "counts": {"red": 1},
    "extra": {"a": [True, {"b": None}]},
    "anything": [1],
    "path": "/a b",
    "key": str(uuid.UUID(int=5, version=4)),
    "when": "2024-02-29T10:00:00Z",
    "span": "P1DT2H",
    "host": "fe80::1",
    "link": "https://example.com/a?b=c",
    "rate": 1e-05,
    "step": -15,
    "code": "ab1",
    "either": [1],
}
ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "mail": {"type": "string", "format": "email", "pattern": r"^(?!\.)[\w.]+@[\w.]+$"},
        "n": {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991},
        "name": {"type": ["string", "null"], "minLength": 1, "maxLength": 5},
        "other": {"$ref": "#/properties/name"},
        "maybe": {"anyOf": [{"not": {}}, {"type": "boolean"}]},
        "pair": {
            "type": "array",
            "items": [{"const": "a"}, {"type": "number"}],
            "minItems": 2,
            "maxItems": 2,
        },
        "record": {"type": "object", "propertyNames": {"pattern": r"^[\w-.]+$"}, "additionalProperties": {}},
        "both": {"allOf": [{"properties": {k: {"type": "boolean"}}, "required": [k]} for k in "ab"]},
    },
    "required": ["name"],
    "additionalProperties": False,
}
ZOD_VALUE = {
    "name": "Ann",
    "mail": "a.b@example.com",
    "n": 9007199254740991,
    "other": "Bo",
    "maybe": True,
    "pair": ["a", 2.5],
    "record": {"a.b": 1},
    "both": {"b": True, "a": False},
}
MCP = {
    "type": "object",
    "properties": {
        "free": {"type": "object", "properties": {}},
        "list": {"type": "array"},
        "bare": {},
        "sloppy": {"type": "str", "required": True, "description": None},
        "lost": {"$ref": "https://example.com/other.json"},
        "old": {"type": "number", "minimum": 0, "exclusiveMinimum": True, "nullable": True},
        "level": {"enum": [1, "high", None]},
        "-n": {"type": "boolean", "default": False},
    },
    "anyOf": [{"required": ["free"]}, {"required": ["list"]}],
}
MCP_VALUE = {
    "list": [1, "a"],
    "free": {"k": 1},
    "bare": "text",
    "sloppy": "x",
    "lost": 1,
    "old": 2,
    "level": "high",
}

SAMPLES = {
    "pydantic": (Everything.model_json_schema(), PYDANTIC_VALUE),
    "recursive": (Dog.model_json_schema(), {"kind": "dog", "friends": [{"kind": "dog", "friends": []}]}),
    "zod": (ZOD, ZOD_VALUE),
    "mcp": (MCP, MCP_VALUE),
}
