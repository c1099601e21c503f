"""A grammar that could make xgrammar's masks explode goes to llguidance, with the same language."""

import itertools

import pytest

from fd_backends import InvalidRequestError
from tests.guided.schema.test_gaps import allowed, closed
from tests.guided.test_grammars import grammar_of


def texts_of(pieces, length):
    sizes = range(length + 1)
    return ["".join(one) for size in sizes for one in itertools.product(pieces, repeat=size)]


def assert_same_language(texts, **constraint):
    ours, reference = grammar_of(**constraint), grammar_of("xgrammar", **constraint)
    expected = allowed(reference, texts)
    assert 0 < len(expected) < len(texts)
    assert (ours.engine, allowed(ours, texts)) == ("guidance", expected)


@pytest.mark.parametrize(
    "source",
    [
        'root ::= word "a" root?\nword ::= [ab]+',  # A greedy lexer would take the last "a".
        'root ::= "ab^" | "a" "b是"',
        'root ::= ("a" | "ab"){2,3} [^ab]* "b"{0}',
        'root ::= [\\^a] [^] ("\\x00" | [])?',
        'root ::= "a" root "b" | root "^" | ""',
        'root ::= item ("^" root)?\nitem ::= ("是" item)? | Regex("a+b")',
    ],
    ids=range(6),
)
def test_ebnf_keeps_its_language(source):
    assert_same_language([*texts_of("ab^是\0", 3), "ababab", "aaaa", "aabb^"], grammar=source)


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


TEXT, ONE = {"type": "any_text"}, {"type": "const_string", "value": "1"}
TAGS = [tag("aab", ONE, ""), tag("ba", {"type": "regex", "pattern": "1+"}, "b")]
TRIGGERED = {"type": "triggered_tags", "triggers": ["aab", "ba"], "tags": TAGS}


@pytest.mark.parametrize(
    "format_",
    [
        TRIGGERED,
        TRIGGERED | {"stop_after_first": True, "excludes": ["11"]},
        {"type": "sequence", "elements": [tag("", TEXT, "aab"), {"type": "star", "content": ONE}]},
        TEXT | {"excludes": ["aba", "b1"]},
    ],
    ids=range(4),
)
def test_composed_tag_keeps_its_language(format_):
    assert_same_language(texts_of("ab1", 5), structural_tag={"format": format_})


def test_pattern_in_a_composed_tags_json_stays_inside_its_string():
    string = {"type": "json_schema", "json_schema": {"type": "string", "pattern": "^a.*$"}}
    grammar = grammar_of(structural_tag={"format": tag("<", string, ">")})
    assert allowed(grammar, ['<"ab">', '<"a"b">', '<"b">']) == ['<"ab">']


def test_what_only_xgrammar_can_do_needs_the_option():
    limited = {"format": TEXT | {"max_chars": 2}}
    with pytest.raises(InvalidRequestError, match=r"`max_chars=2` needs xgrammar.*_backend"):
        grammar_of(structural_tag=limited)
    assert allowed(grammar_of("xgrammar", structural_tag=limited), ["ab", "abc"]) == ["ab"]


def tagged(value, key="kind"):
    return closed(**{key: {"const": value}}, rest={"type": "string"}) | {"required": [key]}


LIST = {"type": "array", "items": {"$ref": "#"}}


@pytest.mark.parametrize(
    ("engine", "options"),
    [
        ("xgrammar", [LIST, {"type": "string"}, {"const": "a"}, {"type": "null"}]),
        ("xgrammar", [tagged("a"), tagged("b"), tagged("a", "other")]),
        ("guidance", [LIST, LIST | {"maxItems": 3}]),
        ("guidance", [tagged("a"), {"anyOf": [tagged("b"), tagged("a") | {"required": []}]}]),
        ("guidance", [tagged("a"), {"type": "object"}]),
    ],
    ids=range(5),
)
def test_xgrammar_gets_only_unions_whose_options_start_differently(engine, options):
    assert grammar_of(json={"anyOf": options}).engine == engine
