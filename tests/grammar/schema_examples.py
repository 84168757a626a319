"""Schemas as clients write them, each with instances whose keys are in the schema's order."""

import datetime
import decimal
import enum
import uuid
from typing import Annotated, Literal, Union

import anthropic
import openai
from pydantic import BaseModel, Field, create_model


class Colour(enum.Enum):
    RED = "red"
    GREEN = "grün"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    friends: list["Pet"] = []


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


class Owner(BaseModel):
    name: str = Field(min_length=1, max_length=12, pattern=r"^[A-Z][a-z]*$")
    pet: Pet
    colour: Colour = Field(description="A reference with a sibling")
    born: datetime.date | None = None
    heir: "Owner | None" = None


class Order(BaseModel):
    id: uuid.UUID
    at: datetime.datetime
    wait: datetime.timedelta
    price: decimal.Decimal
    place: tuple[float, float]
    counts: dict[str, int]
    shades: dict[Colour, bool]
    colours: set[Colour]


def action(n):
    fields = {"kind": (Literal[f"k{n}"], f"k{n}"), "at": (list[datetime.date], [])}
    return create_model(f"Action{n}", **fields, **{f"n{n}": (int, 0)})


class Step(BaseModel):
    """Each tag has a default, so no branch requires it."""

    do: Union[*map(action, range(8))] = Field(discriminator="kind")


OWNER = Owner(name="Bo", pet=Cat(kind="cat"), colour=Colour.RED, born=datetime.date(2000, 2, 29))
HEIR = Owner(name="Al", pet=Dog(kind="dog", friends=[OWNER.pet]), colour=Colour.GREEN, heir=OWNER)
OWNERS = [each.model_dump(mode="json") for each in (OWNER, HEIR)]
ORDER = Order(
    id=uuid.UUID(int=7, version=4),
    at=datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
    wait=datetime.timedelta(hours=2),
    price=decimal.Decimal("1.50"),
    place=(1.5, -2),
    counts={"a": 1, "b": 2},
    shades={Colour.RED: True},
    colours=set(Colour),
)
INTEGER = {"type": "integer"}
STRING = {"type": "string"}
DRAFT_4 = "http://json-schema.org/draft-04/schema#"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def linked(name, **properties):
    return {"type": "object", "properties": {**properties, "next": {"$ref": f"#/$defs/{name}"}}}


EXAMPLES = [
    (Owner.model_json_schema(), OWNERS),
    (openai.pydantic_function_tool(Owner)["function"]["parameters"], OWNERS),
    (anthropic.transform_schema(Owner), OWNERS),
    (Order.model_json_schema(), [ORDER.model_dump(mode="json")]),
    (True, [None, [[{"a": [1.5e-7]}]], "é"]),
    # In the manner of zod.
    (
        {
            "$schema": DRAFT_7,
            **closed(
                pair={"type": "array", "items": [STRING, INTEGER], "additionalItems": False},
                maybe={"anyOf": [{"not": {}}, STRING]},
                again={"$ref": "#/properties/pair/items/1"},
                safe={"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1},
                map={"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER},
            ),
        },
        [{"pair": ["a", 1], "maybe": "", "again": 2, "safe": 2**53 - 1, "map": {"k": 1}}],
    ),
    ({"$schema": DRAFT_4, **INTEGER, "minimum": 1, "exclusiveMinimum": True, "maximum": 3}, [2, 3]),
    (
        {"definitions": {"a/b~ c": INTEGER}, "items": {"$ref": "#/definitions/a~1b~0%20c"}},
        [[1, 2]],
    ),
    ({"$defs": {"n": {"$anchor": "n", **INTEGER}}, **closed(a={"$ref": "#n"})}, [{"a": 1}]),
    (
        closed(a={"$id": "urn:a", "$defs": {"n": INTEGER}, "items": {"$ref": "#/$defs/n"}})
        | {"$defs": {"n": STRING}},
        [{"a": [1]}],
    ),
    (
        {
            "$defs": {"a": linked("a", x=INTEGER), "b": linked("b", x={"minimum": 5}, y=STRING)},
            "allOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}],
        },
        [{"x": 5, "next": {"next": {"x": 6, "y": ""}}, "y": "z"}],
    ),
    (
        {"required": ["z", "a"], "allOf": [{"properties": {"b": {}}}], "properties": {"a": {}}},
        [{"b": 1, "a": 2, "z": 3, "more": 4}],
    ),
    (
        {
            "oneOf": [
                {"type": "number"},
                closed(left={"$ref": "#"}, op={"const": "+"}, right={"$ref": "#"}),
                closed(left={"$ref": "#"}, op={"const": "*"}, right={"$ref": "#"}),
                closed(minus={"$ref": "#"}),
            ]
        },
        [{"left": {"minus": 1}, "op": "*", "right": {"left": 2, "op": "+", "right": 0.5}}],
    ),
    (
        {
            "type": "object",
            "properties": {"path": STRING, "url": STRING},
            "oneOf": [{"required": ["path"]}, {"required": ["url"]}],
        },
        [{"path": "a"}, {"url": "b", "more": 1}],
    ),
    (
        {"oneOf": [closed(n={"const": n}, value=STRING) for n in range(100)]},
        [{"n": 99, "value": ""}],
    ),
    ({**STRING, "oneOf": [{"format": "ipv4"}, {"format": "date"}]}, ["192.0.2.1", "2020-01-01"]),
    ({"type": "array", "oneOf": [{"items": STRING}, {"items": INTEGER}]}, [["a"], [1, 2]]),
    ({"enum": [f"word {n}" for n in range(3000)], "pattern": "7$"}, ["word 2997"]),
    (
        {
            "type": "array",
            "items": {"enum": [1, 1.0, "a", None]},
            "uniqueItems": True,
            "minItems": 2,
        },
        [[None, 1], ["a", 1, None]],
    ),
    (
        {
            "type": "object",
            "patternProperties": {"^x-": STRING},
            "additionalProperties": False,
            "minProperties": 1,
            "maxProperties": 2,
        },
        [{"x-a": "", "x-": "b"}],
    ),
    ({"properties": {"a": INTEGER}, "unevaluatedProperties": False}, [{"a": 1}]),
    ({"properties": {f"field_{n}": INTEGER for n in range(300)}}, [{"field_7": 1, "field_299": 2}]),
    # As plain text, some of its strings would read as invalid values of the other types.
    (
        closed(a={"type": ["string", "integer", "array"], "minimum": 1000, "minItems": 9})
        | {"description": "A union with text"},
        [{"a": "12 apples"}, {"a": 1000}, {"a": "[see above]"}],
    ),
    (closed(a={"anyOf": [{"pattern": "^[0-9]$"} | STRING, {"const": 7}]}), [{"a": 7}]),
]
