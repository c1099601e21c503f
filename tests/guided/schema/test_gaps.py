"""Ordinary schemas: the grammar allows what is valid, and nothing that validation would reject."""

import datetime
import json
import random
from decimal import Decimal

import pytest

from fd_backends.guided.masks.guide import accepts
from fd_backends.guided.schema.graph import Schema
from tests.guided.test_grammars import VOCABULARY, finished_walks, grammar_of, violation

BOTH = pytest.mark.parametrize("backend", ["xgrammar", "guidance"])


def allowed(grammar, texts):
    return [text for text in texts if accepts(grammar, VOCABULARY, text)]


def closed(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


@BOTH
@pytest.mark.parametrize("nothing", [{"not": {}}, {"not": True}, False, {"$ref": "#/$defs/never"}])
def test_zods_optional_field_keeps_its_constraint(backend, nothing):
    optional = {"anyOf": [nothing, {"type": "string", "enum": ["eu", "us"]}]}
    schema = closed(a={"anyOf": [optional, {"type": "null"}]})
    grammar = grammar_of(backend, json=schema | {"$defs": {"never": {"not": {"title": "any"}}}})
    good = ["{}", '{"a":"eu"}', '{"a":null}']
    assert allowed(grammar, [*good, '{"a":7}', '{"a":"fr"}']) == good
    assert grammar.warnings == ()


@BOTH
def test_field_that_allows_nothing_is_left_out(backend):
    grammar = grammar_of(backend, json=closed(a={"not": {}}, b={"type": "null"}))
    assert allowed(grammar, ['{"a":1}', '{"b":null}']) == ['{"b":null}']


@pytest.mark.parametrize(
    ("keyword", "troublesome"),
    [
        ("maximum", {"type": "number", "maximum": 1e300}),
        ("multipleOf", {"type": "number", "multipleOf": 1e-30}),
        ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}),
        ("patternProperties", {"type": "object", "patternProperties": {"a": {}, "b": {}}}),
    ],
)
def test_relaxing_gives_up_one_keyword_in_one_place(keyword, troublesome):
    schema = closed(
        x=troublesome,
        n={"type": "integer", "maximum": 10, "multipleOf": 5},
        s={"type": "string", "maxLength": 2, "pattern": "^a"},
        m={"patternProperties": {"^k": {"type": "null"}}, "additionalProperties": False},
    )
    grammar = grammar_of(json=schema)
    assert f"enforce `{keyword}` while" in grammar.warnings[0]
    good = ['{"n":10}', '{"s":"ab"}', '{"m":{"k":null}}']
    bad = ['{"n":15}', '{"n":7}', '{"s":"abc"}', '{"s":"b"}', '{"m":{"z":null}}']
    assert allowed(grammar, good + bad) == good


def test_values_keep_their_types_when_the_patterns_of_their_keys_are_given_up():
    patterns = {"a": {"type": "null"}, "b": {"type": "boolean"}}
    grammar = grammar_of(json={"patternProperties": patterns, "additionalProperties": False})
    good = ['{"a":null}', '{"b":true}']
    assert allowed(grammar, [*good, '{"a":1}']) == good


@pytest.mark.parametrize(
    ("names", "good", "bad"),
    [
        ({"type": "string"}, "any", None),
        ({"enum": ["a.b", "是"]}, "a.b", "axb"),
        ({"pattern": "^k"}, "key", "other"),
        ({"maxLength": 2}, "ab", "abc"),
        ({"format": "date"}, "2024-02-29", "2023-02-29"),
    ],
)
def test_keys_of_a_map_are_enforced(names, good, bad):
    schema = {"type": "object", "propertyNames": names, "additionalProperties": {"type": "null"}}
    grammar = grammar_of(json=schema)
    texts = [f'{{"{good}":null}}', f'{{"{good}":1}}', *[f'{{"{bad}":null}}'] * bool(bad)]
    assert (allowed(grammar, texts), grammar.warnings) == (texts[:1], ())


@pytest.mark.parametrize(("low", "high"), [(0, 0.001), (0, 1), (1, 1.5), (-0.5, 0), (-1, 99.99)])
def test_exclusive_bounds_hold_for_the_float_that_a_client_reads(low, high):
    schema = {"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high}
    grammar = grammar_of(json=schema)
    steps = map(Decimal, ["0", "0.1", "0.01", "0.0001", "1e-20"])
    texts = ["-0", "0", "1", "99.9"] + [
        f"{(Decimal(str(bound)) + sign * step).normalize():f}"
        for step in steps
        for bound in (low, high)
        for sign in (1, -1)
    ]
    assert allowed(grammar, texts) == [text for text in texts if low < float(text) < high]
    assert grammar.warnings == ()


def is_date(text):
    try:
        return bool(datetime.date.fromisoformat(json.loads(text)))
    except ValueError:
        return False


@BOTH
def test_only_days_of_the_calendar_are_dates(backend):
    days = [f'"{year:04}-02-29"' for year in [*range(0, 2500, 100), *range(1990, 2030), 4]]
    days += [f'"2023-{month:02}-{day:02}"' for month in range(14) for day in (0, 28, 29, 30, 31)]
    days += ['"0000-01-01"', '"0001-01-01"']
    grammar = grammar_of(backend, json={"type": "string", "format": "date"})
    assert allowed(grammar, days) == list(filter(is_date, days))


@BOTH
@pytest.mark.parametrize(("name", "day"), [("time", ""), ("date-time", "2024-02-29T")])
def test_a_minute_has_no_second_60(backend, name, day):
    grammar = grammar_of(backend, json={"type": "string", "format": name})
    times = ["23:59:59Z", "00:00:00.25+05:30", "23:59:60Z", "24:00:00Z", "12:00:005Z"]
    texts = [f'"{day}{time}"' for time in times]
    assert allowed(grammar, texts) == texts[:2]
    assert not any(violation(grammar, text) for text in finished_walks(grammar, 10))


@pytest.mark.parametrize("cents", [1, 5, 7, 29])
def test_decimal_multiple_is_judged_by_its_digits(cents):
    grammar = grammar_of(json={"type": "number", "multipleOf": cents / 100})
    prices = {f"{count // 100}.{count % 100:02}": count for count in range(1960, 2020)}
    prices["123456789012345678901.23"] = 12345678901234567890123
    good = [price for price, count in prices.items() if count % cents == 0]
    assert allowed(grammar, prices) == good == [p for p in prices if not violation(grammar, p)]
    assert grammar.warnings == () and violation(grammar, "19.991")


@pytest.mark.parametrize(("pattern", "letter"), [(r"^[^\d]$", "٣"), (r"^[^\w]$", "é")])
def test_negated_class_leaves_out_what_validation_puts_in_it(pattern, letter):
    grammar = grammar_of(json={"type": "string", "pattern": pattern})
    assert violation(grammar, f'"{letter}"')
    assert allowed(grammar, [f'"{letter}"', '"-"']) == ['"-"']


@pytest.mark.parametrize(
    ("keyword", "schema", "invalid"),
    [
        ("minProperties", {"type": "object", "minProperties": 2}, '{"a":1,"a":2}'),
        ("minimum", {"type": "integer", "minimum": 2**53 + 1}, str(2**53)),
        ("enum", {"enum": [0.5, 2**53 + 1]}, str(2**53)),
    ],
)
def test_gap_in_a_keyword_that_llguidance_takes_is_named(keyword, schema, invalid):
    grammar = grammar_of(json=schema)
    assert accepts(grammar, VOCABULARY, invalid) and violation(grammar, invalid)
    assert f"`{keyword}`" in grammar.warnings[0]


@pytest.mark.parametrize("backend", ["auto", "xgrammar"])
def test_longest_enum_allows_its_values_and_no_other(backend):
    rng = random.Random(0)
    values = [f"item {rng.randrange(10**6)}" for _ in range(9996)] + ['a"\n是\\', "item", 7, None]
    grammar = grammar_of(backend, json=closed(a={"enum": values}))
    texts = [json.dumps({"a": value}, ensure_ascii=False) for value in [*values[-9:], "item ", 8]]
    assert (allowed(grammar, texts), grammar.warnings) == (texts[:-2], ())
    assert grammar.engine == ("guidance" if backend == "auto" else backend)


def test_long_enum_in_a_structural_tag_allows_its_values_and_no_other():
    schema = {"enum": [f"v{number}" for number in range(300)]}
    structure = {"begin": "<f>", "schema": schema, "end": "</f>"}
    grammar = grammar_of(structural_tag={"structures": [structure], "triggers": ["<f"]})
    good = ['say <f>"v299"</f>.', '<f>"v2"</f>']
    assert allowed(grammar, [*good, '<f>"v300"</f>', "<f>v2</f>"]) == good


@pytest.mark.parametrize("union", ["anyOf", "oneOf"])
def test_long_union_of_constants_is_compiled_as_an_enum(union):
    options = [{"type": "string", "const": f"v{n}", "title": f"Value {n}"} for n in range(200)]
    assert Schema(json.dumps({union: options})).root == {"enum": [f"v{n}" for n in range(200)]}
    options[0]["type"] = "null"  # No value fits this option, so the enum would allow too much.
    assert union in Schema(json.dumps({union: options})).root
