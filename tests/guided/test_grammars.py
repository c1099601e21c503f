"""Constraints without a model: engines, limits, and seeded random walks under the mask."""

import enum
import json
import random
import re
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from fd_backends import GuidedDecodingParams, InvalidRequestError
from fd_backends.guided.compiling.compiler import GrammarCompiler
from fd_backends.guided.engines.guidance_engine import BOUNDS_WHITESPACE
from fd_backends.guided.grammar import Vocabulary
from fd_backends.guided.masks.guide import accepts, next_tokens
from fd_backends.guided.params import constraint_of

WORDS = ['{"', '":', '",', '"}', "true", "null", "  ", "\\u00", "是", "12", "<f", "</f>"]
VOCABULARY = Vocabulary(
    [*(bytes([byte]) for byte in range(256)), *map(str.encode, WORDS), b"", b""]
)
# Closing marks are favoured, or hardly a walk would end.
WEIGHTS = np.array(
    [
        60.0 if token and token in b'"}]' else 6 if token in (b",", b"<f") else 1
        for token in VOCABULARY.tokens
    ]
)
COMPILERS = {name: GrammarCompiler(VOCABULARY, name) for name in ("auto", "xgrammar", "guidance")}


def grammar_of(backend="auto", **constraint):
    return COMPILERS[backend].compile(constraint_of(GuidedDecodingParams(**constraint))).result()


def violation(grammar, text):
    return grammar.check(text, False).result()


def finished_walks(grammar, count=40):
    rng, texts = random.Random(0), []
    for _ in range(count):
        matcher, data = grammar.new_matcher(), b""
        for _ in range(300):
            mask, may_end = next_tokens(matcher, VOCABULARY)
            allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
            if may_end and (not len(allowed) or rng.random() < 0.05):
                texts.append(data.decode(errors="replace"))
                break
            [token] = rng.choices(allowed.tolist(), WEIGHTS[allowed])
            assert matcher.accept(token) and VOCABULARY.tokens[token]
            data += VOCABULARY.tokens[token]
    assert texts
    return texts


def is_valid(schema, text):
    try:
        return jsonschema.validators.validator_for(schema)(schema).is_valid(json.loads(text))
    except ValueError:
        return False


class Colour(enum.Enum):
    RED = "红"
    QUOTED = 'say "hi"\n'


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    colour: Colour | None = None


class Home(pydantic.BaseModel):
    pets: list[Cat | Dog] = pydantic.Field(max_length=2)
    next_door: "Home | None" = None


class Owner(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(min_length=2, max_length=5)
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    share: float = pydantic.Field(gt=0, lt=1)


ENFORCED = [
    ("xgrammar", {"type": "object"}),
    ("xgrammar", Home.model_json_schema()),
    ("xgrammar", {"type": ["string", "null", "number"]}),
    (
        "xgrammar",
        {
            "type": "object",
            "additionalProperties": {"type": "integer", "exclusiveMinimum": -15, "maximum": 103},
        },
    ),
    ("guidance", Owner.model_json_schema()),
    ("guidance", {"type": "string", "maxLength": 5}),
    ("guidance", {"type": "string", "minLength": 10}),
    ("guidance", {"type": "string", "pattern": "^a(bc+)?$"}),
    ("guidance", {"type": "string", "pattern": "^a+$", "maxLength": 2}),
    ("guidance", {"type": "object", "required": ["a"]}),
    ("xgrammar", {"allOf": [{"type": "integer"}, {"minimum": 3}]}),
    ("guidance", {"type": "string", "enum": ["a", 1]}),
    ("xgrammar", {"$ref": "#/$defs/n", "maximum": 5, "$defs": {"n": {"type": "integer"}}}),
    ("guidance", {"type": "array", "minItems": 2, "uniqueItems": False}),
]
CHECKED = [
    ("uniqueItems", {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True}, "[1,1]"),
    ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, "1"),
    ("oneOf", {"oneOf": [Cat.model_json_schema()] * 2}, '{"kind":"cat","lives":1}'),
    ("not", {"not": {"type": "string"}}, '"a"'),
    ("if", {"type": "integer", "if": {"minimum": 1}, "then": {"minimum": 5}}, "2"),
    ("contains", {"type": "array", "contains": {"const": 1}}, "[]"),
    ("pattern", {"type": "string", "pattern": "^(?!a)"}, '"a"'),
    ("dependentRequired", {"type": "object", "dependentRequired": {"a": ["b"]}}, '{"a":1}'),
    ("minProperties", {"properties": {"a": {}, "b": {}, "c": {}}, "minProperties": 2}, "{}"),
    (
        "patternProperties",
        {"type": "object", "patternProperties": {"a": {"type": "null"}, "b": {}}},
        '{"a":1}',
    ),
]


@pytest.mark.parametrize(("engine", "schema"), ENFORCED)
def test_every_walk_under_an_enforced_schema_is_valid(engine, schema):
    grammar = grammar_of(json=schema)
    assert (grammar.engine, grammar.warnings) == (engine, ())
    assert [
        text
        for text in finished_walks(grammar)
        if not is_valid(schema, text) or violation(grammar, text)
    ] == []


@pytest.mark.parametrize(("keyword", "schema", "invalid"), CHECKED)
def test_keyword_that_no_engine_enforces_is_named_and_validated(keyword, schema, invalid):
    grammar = grammar_of(json=schema)
    assert f"`{keyword}`" in grammar.warnings[0]
    assert accepts(grammar, VOCABULARY, invalid) and "breaks the schema" in violation(
        grammar, invalid
    )
    for text in finished_walks(grammar):
        assert (violation(grammar, text) is None) == is_valid(schema, text)


def test_relaxing_keeps_what_can_be_enforced():
    fields = {
        "a": {"type": "string", "pattern": "^(?!x)", "maxLength": 2},
        "b": {"type": "string", "pattern": "^b$", "format": "regex"},
    }
    grammar = grammar_of(json={"type": "object", "properties": fields})
    texts = ['{"a":"x"}', '{"a":"abc"}', '{"b":"b"}', '{"b":"c"}']
    assert [accepts(grammar, VOCABULARY, text) for text in texts] == [True, False, True, False]


def test_forced_xgrammar_warns_and_its_mistakes_are_caught():
    grammar = grammar_of("xgrammar", json={"type": "string", "maxLength": 5})
    assert grammar.engine == "xgrammar" and "`maxLength`" in grammar.warnings[0]
    assert "cannot be read as JSON" in violation(grammar, '"a\tb"')


def test_escaped_key_cannot_dodge_its_type():
    grammar = grammar_of(
        json={
            "type": "object",
            "properties": {"a": {"type": "integer"}},
            "additionalProperties": True,
        }
    )
    assert "`type` at $.a" in violation(grammar, '{"\\u0061": "text"}')


def test_schema_that_names_no_draft_is_read_in_one_that_fits():
    grammar = grammar_of(json={"type": "integer", "minimum": 1, "exclusiveMinimum": True})
    assert violation(grammar, "1") and not violation(grammar, "2")


SNOWPLOW = "http://iglucentral.com/schemas/com.snowplowanalytics.self-desc/schema/jsonschema/1-0-0#"
DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{n}/schema#" for n in (4, 7))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"$schema": SNOWPLOW, "type": "string", "maxLength": 3.0}, '"\\n"', '"\t"'),
        ({"$schema": DRAFT_4, "type": "integer", "exclusiveMinimum": 1, "required": []}, "2", "1"),
        (
            {
                "$schema": DRAFT_7,
                "$ref": "#/definitions/a<b>",
                "type": "null",
                "definitions": {"a<b>": {"const": 1}},
            },
            "1",
            "null",
        ),
        (
            {
                "id": "urn:x",
                "items": {"$ref": "urn:x#n"},
                "definitions": {"n": {"id": "#n", "const": 1}},
            },
            "[1]",
            "[2]",
        ),
        ({"items": [{"const": 1}], "additionalItems": False}, "[1]", "[1,1]"),
        (
            {"type": "object", "properties": {"a": {"type": "any", "required": True}}},
            '{"a":1}',
            "{}",
        ),
        ({"type": "object", "properties": {}}, '{"a":1}', "1"),
        (
            {"type": "array", "items": {"$schema": DRAFT_7, "pattern": "^\\p{L}$"}},
            '["是"]',
            '["1"]',
        ),
        ({"type": "string", "pattern": "^{a}[\\w-.]\\<$"}, '"{a}-<"', '"a"'),
        (
            {"type": "object", "properties": {f"k{n}": {"type": "null"} for n in range(1500)}},
            '{"k1400":null}',
            '{"k7":1}',
        ),
        (
            {
                "properties": {"a": {"$ref": "#/$defs/no"}},
                "$defs": {"no": {"type": "integer", "minimum": 1, "maximum": 0}},
            },
            "{}",
            '{"a":1}',
        ),
    ],
    ids=range(11),
)
def test_schemas_as_people_write_them_are_enforced(schema, good, bad):
    grammar = grammar_of(json=schema)
    assert grammar.warnings == ()
    assert accepts(grammar, VOCABULARY, good) and not violation(grammar, good)
    assert not accepts(grammar, VOCABULARY, bad) and violation(grammar, bad)


def test_old_spelling_does_not_switch_off_a_newer_keyword():
    schema = {"properties": {"a": {"items": [{}]}}, "dependentRequired": {"a": ["z"]}}
    assert "dependentRequired" in violation(grammar_of(json=schema), '{"a":[]}')


def test_optional_part_behind_a_remote_ref_is_left_out():
    fields = {"near": {"const": 1}, "far": {"$ref": "https://schemas.invalid/a.json"}}
    grammar = grammar_of(json={"type": "object", "properties": fields})
    assert "schemas.invalid/a.json" in grammar.warnings[0]
    assert accepts(grammar, VOCABULARY, '{"near":1}') and not accepts(
        grammar, VOCABULARY, '{"far":1}'
    )
    assert "never fetched" in violation(grammar, '{"far":1}')


def test_validation_that_would_take_forever_is_a_violation():
    grammar = grammar_of(json={"type": "string", "pattern": "^(?=(a|aa)+$)"})
    assert "took more than 1" in violation(grammar, json.dumps("a" * 90 + "b"))


def test_dict_text_and_pydantic_model_are_one_constraint():
    schema = Cat.model_json_schema()
    assert (
        grammar_of(json=Cat)
        is grammar_of(json=schema)
        is grammar_of(json=json.dumps(schema, indent=2))
    )


TAG = {
    "structures": [{"begin": "<f=a>", "schema": {"type": "object"}, "end": "</f>"}],
    "triggers": ["<f"],
}


@pytest.mark.parametrize("backend", ["xgrammar", "guidance"])
@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        (
            {"json_object": True},
            ["{}", '{"a": [1]}', "{" + " " * 16 + "}"],
            ["[]", "1", "{" + "\n" * 17 + "}"],
        ),
        ({"json_object": True, "max_whitespace": 1}, ['{"a": 1}'], ['{"a":  1}']),
        (
            {"choice": ["是", 'a" | "b', "x\n\\", ".*", ""]},
            ["是", 'a" | "b', "x\n\\", ".*", ""],
            ["a", "b", "zz"],
        ),
        ({"regex": r"^\w+@[a-c/]{2}$\n"}, ["x_1@a/\n"], ["x@ab", "是@ab\n"]),
        ({"regex": r"a\$"}, ["a$"], ["a"]),
        ({"grammar": '\n  root ::= a_b ("," a_b)*\n  a_b ::= [0-9]+\n'}, ["1,22"], ["1,", ""]),
        (
            {"structural_tag": TAG},
            ["text", "x<f=a>{}</f>y"],
            ["<f=b>", "<f=a>[]</f>", "<f=a>{}", "<f=a>{" + " " * 17 + "}</f>"],
        ),
    ],
    ids=["object", "whitespace", "choice", "regex", "dollar", "ebnf", "tag"],
)
def test_both_engines_take_the_same_language(backend, constraint, good, bad):
    grammar = grammar_of(backend, **constraint)
    assert grammar.engine == backend
    if backend == "guidance" and not BOUNDS_WHITESPACE:  # It has none after a bracket.
        good = [text for text in good if not text.startswith("{ ")]
    assert [text for text in good + bad if accepts(grammar, VOCABULARY, text)] == good


def test_the_longest_list_of_choices_goes_to_the_engine_that_is_quick_with_it():
    grammar = grammar_of(choice=[f"label {number}" for number in range(10_000)])
    assert grammar.engine == "guidance" and accepts(grammar, VOCABULARY, "label 9999")
    assert not accepts(grammar, VOCABULARY, "label 10000")


def test_regex_walks_match_in_python():
    for pattern in (r"(\w+ ?){1,3}", r"\d\D\W[^a-y]", "a(bc+)?|是{2}", r'{"a": "\w{,3}"}\<[x[]\Z'):
        assert all(
            re.fullmatch(pattern, text) for text in finished_walks(grammar_of(regex=pattern))
        )


SHORT = {"type": "json_schema", "json_schema": {"type": "string", "maxLength": 2}}
CALL = {"type": "tag", "begin": "<f=a>", "content": SHORT, "end": "</f>"}


def test_tag_with_a_schema_that_xgrammar_lets_slip_goes_to_guidance():
    grammar = grammar_of(
        structural_tag={"format": {"type": "triggered_tags", "triggers": ["<f"], "tags": [CALL]}}
    )
    assert (grammar.engine, grammar.warnings) == ("guidance", ())
    assert accepts(grammar, VOCABULARY, '<f=a>"\\n"</f>') and not accepts(
        grammar, VOCABULARY, '<f=a>"\t"</f>'
    )
    assert not any(violation(grammar, text) for text in finished_walks(grammar))


def test_tags_in_place_of_one_json_value_are_enforced_and_validated():
    calls = {"type": "tags_with_separator", "tags": [CALL], "separator": ",", "at_least_one": True}
    grammar = grammar_of(structural_tag={"format": {"type": "or", "elements": [SHORT, calls]}})
    assert (grammar.engine, grammar.warnings) == ("guidance", ())
    good, bad = ['"ab"', '<f=a>"a"</f>,<f=a>""</f>'], ['"abc"', '<f=a>"abc"</f>']
    assert [text for text in good + bad if accepts(grammar, VOCABULARY, text)] == good
    assert [text for text in good + bad if violation(grammar, text)] == bad


def test_json_inside_a_composed_tag_is_validated():
    parts = [{"type": "const_string", "value": "go "}, CALL]
    grammar = grammar_of(
        structural_tag={"type": "structural_tag", "format": {"type": "sequence", "elements": parts}}
    )
    assert grammar.engine == "guidance" and "`maxLength`" in grammar.warnings[0]
    assert violation(grammar, 'go <f=a>"ab"</f>') is None
    assert "after '<f=a>'" in violation(grammar, 'go <f=a>"\t"</f>')


def nested(depth):
    return json.loads('{"type":"array","items":' * (depth - 1) + "{}" + "}" * (depth - 1))


def chain(links, link):
    definitions = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(links - 1)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{links - 1}": {"type": "null"}}}


def in_object(child):
    return {"type": "object", "properties": {"a": child}, "required": ["a"]}


@pytest.mark.parametrize("backend", ["xgrammar", "guidance"])
@pytest.mark.parametrize(
    ("constraint", "text"),
    [
        ({"json": nested(100)}, "[[]]"),
        ({"json": chain(128, in_object)}, '{"a":' * 127 + "null" + "}" * 127),
        ({"json": {"enum": list(range(10_000))}}, "9999"),
        ({"choice": list(map(str, range(10_000)))}, "9999"),
    ],
    ids=["nesting", "chain", "enum", "choice"],
)
def test_constraint_at_a_limit_is_served(backend, constraint, text):
    assert accepts(grammar_of(backend, **constraint), VOCABULARY, text)


@pytest.mark.parametrize(
    ("constraint", "problem"),
    [
        ({"json": "{"}, "not valid JSON"),
        ({"json": {"const": float("nan")}}, "not valid JSON"),
        ({"json": "[]"}, "must be a JSON object"),
        ({"json": {"type": "text"}}, "not a valid JSON schema: in `type`"),
        ({"json": {"properties": {"a": {"minimum": "1"}}}}, "in `minimum`"),
        ({"json": {"pattern": "("}}, "pattern '\\(' is malformed"),
        ({"json": {"$ref": "#/nowhere"}}, "points to nothing"),
        ({"json": {"$ref": "https://schemas.invalid/a.json"}}, "never fetched"),
        ({"json": {"$ref": 3}}, "malformed"),
        ({"json": "false"}, "unsatisfiable"),
        ({"json": {"enum": []}}, "unsatisfiable"),
        ({"json": {"$ref": "#"}}, "unsatisfiable"),
        ({"json": in_object({"$ref": "#"})}, "unsatisfiable"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 1}}, "unsatisfiable"),
        ({"json": {"allOf": [{"type": "string"}, {"type": "null"}]}}, "unsatisfiable"),
        ({"json": nested(101)}, "deeper than 100"),
        ({"json": "[" * 100_000}, "deeper than 100"),
        ({"json": chain(129, dict)}, "chain of 129"),
        ({"json": chain(9000, in_object)}, "chain of 9,000"),
        ({"json": {"enum": list(range(10_001))}}, "limit is 10,000"),
        ({"json": {"description": "x" * 2**20}}, "1 MiB"),
        ({"choice": []}, "is empty"),
        ({"choice": "yes"}, "must be a list"),
        ({"choice": ["a"] * 10_001}, "limit is 10,000"),
        ({"choice": ["\ud800"]}, "lone surrogate"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "(?=a)a"}, "look-around"),
        ({"regex": r"[^\s\S]"}, "unsatisfiable"),
        ({"regex": "(" * 200_000}, "regex"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": 'root ::= "a" root'}, "unsatisfiable"),
        ({"grammar": "root ::= " + "(" * 200_000}, "Nest"),
        ({"structural_tag": {"structures": []}}, "`structures` and `triggers`"),
        ({"structural_tag": {**TAG, "triggers": ["<g"]}}, "trigger"),
        ({"structural_tag": {"format": {"type": "odd"}}}, "odd"),
        ({"structural_tag": {**TAG, "triggers": ["<f", "<g"]}}, "the trigger '<g'"),
        (
            {"structural_tag": {"format": {**CALL, "content": {**SHORT, "any_order": True}}}},
            "may set only",
        ),
        (
            {
                "structural_tag": {
                    "format": {
                        "type": "sequence",
                        "elements": [CALL, {**CALL, "content": {**SHORT, "json_schema": {}}}],
                    }
                }
            },
            "different `begin`s",
        ),
        ({"structural_tag": {"format": {"type": "sequence", "elements": [SHORT]}}}, "maxLength"),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_bad_constraint_is_refused_by_name(constraint, problem):
    with pytest.raises(InvalidRequestError, match=problem) as refusal:
        grammar_of(**constraint)
    assert refusal.value.field == f"guided_decoding.{next(iter(constraint))}"
    assert len(str(refusal.value)) < 500


@pytest.mark.parametrize(
    "constraints", [{}, {"json_object": False}, {"regex": "a", "choice": ["a"]}]
)
def test_exactly_one_constraint_is_needed(constraints):
    with pytest.raises(InvalidRequestError, match="exactly one"):
        GuidedDecodingParams(**constraints)


def test_cache_forgets_the_least_recently_used():
    first = grammar_of(regex="first")
    for number in range(256):
        assert grammar_of(regex=f"other{number}") is not first
        kept = grammar_of(regex="kept")
    assert grammar_of(regex="kept") is kept and grammar_of(regex="first") is not first
