"""The schemas of pydantic's standard types are served."""

import collections
import datetime
import decimal
import enum
import fractions
import ipaddress
import pathlib
import re
import uuid
from typing import Annotated, Any, Literal

import pydantic as p
from schema_check import refusal


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(p.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(p.BaseModel):
    kind: Literal["dog"] = "dog"
    pups: list["Dog"] = []


def field(kind: Any, **limits: Any) -> Any:
    return Annotated[kind, p.Field(**limits)]


TYPES: list[Any] = [
    *(bool, int, float, str, bytes, complex, None, Any, Colour, Literal["a", 1], int | str | None, Dog),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, p.AwareDatetime, p.PastDate),
    *(decimal.Decimal, field(decimal.Decimal, max_digits=5, decimal_places=2), fractions.Fraction),
    *(list[int], tuple[int, str], tuple[int, ...], set[int], frozenset[str], collections.deque[int]),
    *(dict[str, int], dict[int, str], dict[Colour, int], dict[uuid.UUID, int], collections.Counter[str]),
    *(uuid.UUID, p.UUID4, pathlib.Path, p.FilePath, re.Pattern, p.SecretStr, p.Base64Str, p.ByteSize),
    *(p.Json[list[int]], p.JsonValue, p.AnyUrl, p.HttpUrl, p.PostgresDsn, p.PositiveInt, p.FiniteFloat),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, p.IPvAnyAddress, p.IPvAnyInterface),
    *(field(int, gt=0, le=9, multiple_of=3), field(float, ge=-1.5, lt=1e30), field(float, multiple_of=0.01)),
    *(field(str, min_length=2, max_length=9, pattern=r"^\w+\b"), field(str, deprecated=True, examples=["a"])),
    *(field(list[str], min_length=1, max_length=3), field(dict[str, int], min_length=1, max_length=3)),
    dict[field(str, pattern="^a"), int],  # type: ignore[misc, valid-type]
    field(Cat | Dog, discriminator="kind"),
]


def test_every_standard_type_is_served(tiny):
    schemas = {str(kind): p.create_model("Model", x=(kind, ...)).model_json_schema() for kind in TYPES}
    assert {kind: problem for kind, schema in schemas.items() if (problem := refusal(tiny, schema))} == {}
