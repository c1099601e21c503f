"""A schema means to the grammar what it meant to its author."""

import json

import pydantic
import pytest

from fd_backends.guided.schema.string_formats import PATTERNS
from tests.guided.schema.test_gaps import BOTH, allowed
from tests.guided.test_grammars import finished_walks, grammar_of, violation

INTEGER = {"type": "integer"}


def listing(*names, **more):
    return {"type": "object", "properties": dict.fromkeys(names, INTEGER), **more}


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)


BASE = {"$ref": "#/$defs/base"}


@BOTH
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (City.model_json_schema(), [{"name": "a"}], [{"name": "a", "z": 1}]),
        ({"type": "array", "items": listing("a")}, [[{"a": 1}]], [[{"z": 1}]]),
        (listing("a", additionalProperties=True), [{"a": 1, "z": 1}], []),
        (listing("a", unevaluatedProperties=INTEGER), [{"z": 1}], [{"z": ""}]),
        (listing("a", required=["b"]), [{"a": 1, "b": ""}], [{"b": 1, "z": 1}]),
        (listing("a", dependentRequired={"a": ["b"]}), [{"a": 1, "b": 1}], [{"z": 1}]),
        ({"allOf": [listing("a"), listing("b")]}, [{"a": 1, "b": 2}], [{"a": 1, "z": 2}]),
        (listing("a", anyOf=[listing("b"), listing("c")]), [{"a": 1, "c": 2}], [{"z": 2}]),
        (
            {"allOf": [listing() | {"properties": {"x": listing(key)}} for key in "ab"]},
            [{"x": {"a": 1, "b": 2}}],
            [{"x": {"z": 1}}],
        ),
        (
            {
                "type": "object",
                "properties": {"x": BASE, "y": BASE | listing("b")},
                "$defs": {"base": listing("a")},
            },
            [{"x": {"a": 1}, "y": {"b": 1, "a": 1}}],
            [{"x": {"a": 1, "b": 1}}, {"y": {"z": 1}}],
        ),
        (
            {"allOf": [listing("a", unevaluatedProperties=False), listing("b")]},
            [{"a": 1}],
            [{"a": 1, "b": 2}],
        ),
        (
            {"allOf": [listing("a"), listing("b")], "unevaluatedProperties": False},
            [{"a": 1, "b": 2}],
            [{"z": 1}],
        ),
    ],
    ids=range(12),
)
def test_object_has_only_the_keys_that_its_schema_asks_for(backend, schema, good, bad):
    texts = [json.dumps(value) for value in [*good, *bad]]
    assert allowed(grammar_of(backend, json=schema), texts) == texts[: len(good)]


WRAPPED = {"name": "n", "strict": True, "schema": listing("a")}


@pytest.mark.parametrize(
    "wrapper",
    [WRAPPED, {"type": "json_schema", "json_schema": WRAPPED}, {"type": "json_schema", **WRAPPED}],
)
def test_openais_wrapper_is_understood(wrapper):
    grammar = grammar_of(json=wrapper)
    assert (allowed(grammar, ["5", '{"a":5}']), grammar.warnings) == (['{"a":5}'], ())


@pytest.mark.parametrize(
    ("node", "named"),
    [
        ({"maxlength": 2}, "keyword `maxlength` (did you mean `maxLength`?)"),
        ({"requried": ["a"]}, "keyword `requried` (did you mean `required`?)"),
        ({"format": "e-mail"}, "format `e-mail`"),
    ],
)
def test_mistyped_keyword_is_named(node, named):
    schema = {"properties": {"own_name": node | {"title": "t", "x-own": 1}}}
    [warning] = grammar_of(json=schema).warnings
    assert warning == f"these are not known, and so constrain nothing: the {named}"


FORMATS = {
    "duration": ("P1DT2H", "P"),
    "email": ("a.b@c.de", "a@b@c"),
    "idn-email": ("是@例.cn", "是@"),
    "hostname": ("a-b.c", "-a"),
    "idn-hostname": ("例.cn", "a b"),
    "ipv4": ("10.0.0.255", "10.0.0.256"),
    "ipv6": ("::ffff:1.2.3.4", "1::2::3"),
    "uri": ("https://u@[::1]:80/a%20b?c=/#d", "/a"),
    "uri-reference": ("../a#b", "( no good ["),
    "iri": ("http://例.cn/是", "是"),
    "iri-reference": ("是/a", "a b"),
    "uri-template": ("/a/{b}{?c,d*}", "/a/{b"),
    "json-pointer": ("/a~1b/0", "/a~"),
    "relative-json-pointer": ("1/a", "01"),
    "regex": ("^a+$", "(a"),
    "uuid": ("2eb8aa08-aa98-11ea-b4aa-73b441d16380", "2eb8aa08"),
    "byte": ("YQ==", "YQ="),
}


@pytest.mark.parametrize("name", FORMATS)
def test_value_that_breaks_a_format_is_a_violation(name):
    good, bad = (json.dumps(value, ensure_ascii=False) for value in FORMATS[name])
    grammar = grammar_of(json={"type": "string", "format": name})
    assert violation(grammar, good) is None and "`format`" in violation(grammar, bad)
    if name in PATTERNS:
        assert (allowed(grammar, [good, bad]), grammar.warnings) == ([good], ())
    if name.startswith(("uri", "iri")):
        assert not any(violation(grammar, text) for text in finished_walks(grammar, 5))
