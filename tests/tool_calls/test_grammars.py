"""The grammars and the parser of each format, without a model."""

import dataclasses
import itertools
import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fd_backends import InvalidRequestError
from fd_backends.guided.masks.guide import accepts
from fd_backends.guided.params import ToolCallParams, constraint_of
from fd_backends.tool_calls import formats
from fd_backends.tool_calls.conversation import prepare_conversation, write_calls
from fd_backends.tool_calls.parser import CallPatterns, ToolCallParser
from fd_backends.tool_calls.tools import CallRules
from tests.guided.test_grammars import COMPILERS, VOCABULARY, finished_walks, violation

FAMILIES = [name for name, format_ in formats.FORMATS.items() if format_.opening]
INLINE = [name for name in FAMILIES if name != "harmony"]  # Their text needs no header.
XML = ["qwen3_xml", "qwen3_coder", "glm45"]


def holding(value, key="v"):
    return {
        "type": "object",
        "properties": {key: {"$ref": "#/$defs/V"}},
        "required": [key],
        "additionalProperties": False,
        "$defs": {"V": value},
    }


def rules_of(family, schemas, choice="auto", *, parallel=True, content=None):
    return CallRules(
        format=formats.FORMATS[family],
        schemas=schemas,
        choice=choice,
        parallel=parallel,
        content_schema=content,
    )


def compiled(rules, backend="auto"):
    return COMPILERS[backend].compile(constraint_of(ToolCallParams(rules=rules))).result()


def parse(rules, text, cuts=()):
    parser, content, calls = ToolCallParser(CallPatterns(rules)), "", {}
    for start, end in itertools.pairwise([0, *sorted(cuts), 9999]):
        more, deltas = parser.read(text[start:end], last=end == 9999)
        content += more
        for delta in deltas:
            calls[delta.index] = delta.name, calls.get(delta.index, ("", ""))[1] + delta.arguments
    return content, [*calls.values()]


def written(family, *values, name="add"):
    format_ = formats.FORMATS[family]
    return write_calls([{"name": name, "arguments": {"v": value}} for value in values], format_)


@pytest.mark.parametrize("family", formats.FORMATS)
def test_every_forced_reply_holds_valid_calls(family):
    awkward = 'say "是"\\/(.*)>'
    schemas = {awkward: holding({"enum": ["}", "1", 2]}, 'k">'), "t": holding({"type": "boolean"})}
    choice = "named" if family == "plain_arguments" else "required"
    if choice == "named":
        del schemas["t"]
    rules, names = rules_of(family, schemas, choice, parallel=choice != "named"), set()
    grammar = compiled(rules)
    for text in finished_walks(grammar, count=15):
        content, calls = parse(rules, text)
        assert calls and (content, violation(grammar, text)) == ("", None), text
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), schemas[name])
            names.add(name)
    assert names == set(schemas)


@pytest.mark.parametrize("content", [None, {"const": {"name": "x"}}], ids=["text", "json"])
@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize("family", INLINE)
def test_auto_enforces_the_schema_and_the_number_of_calls(family, parallel, content):
    schemas = {"add": holding({"enum": [7, 14]}), "加": holding({"enum": [1]})}
    rules = rules_of(family, schemas, parallel=parallel, content=content)
    grammar, opening = compiled(rules), formats.FORMATS[family].opening
    call = written(family, 14)
    opened = opening + call.removeprefix(opening)
    allowed = {call: True, opened: True, f" {call}": True, written(family, 14, 7): parallel}
    allowed |= {written(family, 1, name="加"): True, written(family, 7, name="加"): False}
    allowed |= {written(family, 15): False, f"So {opening} no": False, '{"name":"x"}': True}
    free = ["no call", "add", "加是\n<", '{"name": "Bob"}', f"So {opened}", f"<{opened}"]
    allowed |= dict.fromkeys(free, content is None)
    assert {text: accepts(grammar, VOCABULARY, text) for text in allowed} == allowed
    assert [text for text in allowed if allowed[text] and violation(grammar, text)] == []
    assert "15" in violation(grammar, written(family, 15))
    assert bool(violation(grammar, "8")) == bool(content)


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("family", FAMILIES)
def test_multiple_of_is_enforced_in_every_format(family, choice):
    schema = holding({"type": "integer", "multipleOf": 7})
    grammar = compiled(rules_of(family, {"add": schema}, choice))
    assert accepts(grammar, VOCABULARY, written(family, 14))
    assert not accepts(grammar, VOCABULARY, written(family, 15))
    assert grammar.warnings == ()


OPTIONAL_TEXT = {"anyOf": [{"type": "string"}, {"type": "null"}]}
TYPED_VALUES = [
    ({"type": "string"}, ["12", "null", '"quoted"', "", "  if a:\n    b\n", "[1", "<b>&amp;"]),
    (OPTIONAL_TEXT, [None, "12", "true", "{}"]),
    ({"type": ["string", "integer"]}, [12, "1.5", "a"]),
    ({"enum": ["1", 2, "true"]}, ["1", 2, "true"]),
    ({"type": "string", "pattern": "^[0-9]+$"}, ["007", "12"]),
    ({"type": "string", "maxLength": 4}, [" ab", "1234"]),
    ({"type": "string", "format": "date"}, ["2020-02-03"]),
    ({"type": "number"}, [1.5, -3]),
    ({"enum": [f"c{number}" for number in range(3000)]}, ["c0", "c2999"]),
    ({"type": "array", "items": {"type": "string"}}, [["</parameter>", "</arg_value>"], []]),
    ({}, [1, "a", {"b": None}, False]),
]


@pytest.mark.parametrize("family", [*XML, "gemma4"])
@pytest.mark.parametrize(("schema", "values"), TYPED_VALUES, ids=lambda given: str(given)[:50])
def test_xml_values_are_typed_by_their_schema(family, schema, values):
    rules = rules_of(family, {"add": holding(schema)})
    grammar = compiled(rules)
    for value in values:
        text = written(family, value)
        assert accepts(grammar, VOCABULARY, text) and violation(grammar, text) is None, value
        expected = "", [("add", json.dumps({"v": value}))]
        assert parse(rules, text) == parse(rules, text, range(len(text))) == expected


@pytest.mark.parametrize("key", ["a b", "dc:title", "a:1", "{x,y}", "<b>", " ", "true", "键"])
def test_gemmas_keys_and_strings_may_hold_its_punctuation(key):
    rules = rules_of("gemma4", {"add": holding({}, key), "add_up": holding({})})
    value = {"s": '}<tool_call|>,a:"\\n\n<|"', "list": [[], {}, -1.5e-07, None, ""]}
    text = write_calls([{"name": "add", "arguments": {key: value}}], rules.format)
    expected = "", [("add", json.dumps({key: value}, ensure_ascii=False))]
    for spelled in (text, text.replace("null", "None")):
        assert accepts(compiled(rules), VOCABULARY, spelled)
        assert parse(rules, spelled) == parse(rules, spelled, range(len(spelled))) == expected
    assert not accepts(compiled(rules), VOCABULARY, text.replace('<|"|>', '"'))


FINAL, PREAMBLE = "<|channel|>final<|message|>", "<|channel|>commentary<|message|>"
NEXT = "<|end|><|start|>assistant"
BEFORE = ' to=functions.add<|channel|>commentary json<|message|>{"v": 7}'
AFTER = '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"v": 7}'
ADD = [("add", '{"v": 7}')]


@pytest.mark.parametrize(
    ("text", "content", "expected"),
    [
        (BEFORE, None, ("", ADD)),
        (AFTER, {"type": "integer"}, ("", ADD)),
        (f"{PREAMBLE}I add.{NEXT}{BEFORE}", None, ("I add.", ADD)),
        (f"{PREAMBLE}Hm.{NEXT}{FINAL}No <b>", None, ("Hm.\n\nNo <b>", [])),
        (f"{FINAL}12", {"type": "integer"}, ("12", [])),
        (f"{FINAL}a", {"type": "integer"}, None),
        ("12", {"type": "integer"}, None),
        ("No header", None, None),
        (f"{FINAL}a{NEXT}{AFTER}", None, None),
        (f"{PREAMBLE}I add.", None, None),
        (AFTER.replace("7", "8"), None, None),
    ],
)
def test_harmony_is_a_call_or_an_answer_under_its_header(text, content, expected):
    rules = rules_of("harmony", {"add": holding({"const": 7})}, parallel=False, content=content)
    assert accepts(grammar := compiled(rules), VOCABULARY, text) == bool(expected)
    if expected:
        assert parse(rules, text) == parse(rules, text, range(len(text))) == expected
        assert violation(grammar, text) is None


ARGUMENTS = '{"v": "}</tool_call>\\"[TOOL_CALLS]", "x": 1.10}'
CALL = f'{{"name": "a:\\"b", "arguments": {ARGUMENTS}}}'
TEXTS = {
    "hermes": (
        f"a <b <tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call> <t",
        "a <b <t",
    ),
    "granite": (f'Ok\n<|tool_call|>[ {CALL} ,\n{CALL}, {{"name": "a', 'Ok, {"name": "a'),
    "phi4_mini_json": (f"Ok <|tool_call|>[{CALL}, {CALL}] <|/tool_call|> <|/a", "Ok <|/a"),
    "functools": (f"import functools functools[{CALL}, {CALL}]", "import functools"),
    "mistral_args": (f'[x] [TOOL_CALLS]a:"b[ARGS]{ARGUMENTS}' * 2, "[x][x]"),
    "glm4": (f'a:"b\n{ARGUMENTS}<|assistant|>a:"b\n{ARGUMENTS}\n', ""),
    "ernie45": (
        "\n<response>\nOk\n</response>\n" + f"\n<tool_call>\n{CALL}\n</tool_call>\n" * 2,
        "Ok",
    ),
}


@given(st.sampled_from([*TEXTS]), st.sets(st.integers(0, 280)))
def test_calls_are_found_wherever_the_text_is_cut(family, cuts):
    (text, content), rules = TEXTS[family], rules_of(family, {'a:"b': {}, "a": {}})
    assert parse(rules, text, cuts) == (content, [('a:"b', ARGUMENTS)] * 2)


@pytest.mark.parametrize("family", [name for name in FAMILIES if formats.FORMATS[name].writes_json])
def test_a_named_function_that_is_cut_short_keeps_its_arguments(family):
    text = written(family, "abcXYZ").partition("XYZ")[0]
    rules = rules_of(family, {"add": {}}, "named", parallel=False)
    assert parse(rules, text, range(len(text))) == ("", [("add", '{"v": "abc')])


def test_json_content_that_quotes_a_call_stays_content():
    rules = rules_of("glm45", {"add": {}}, content={"type": "string"})
    assert parse(rules, '"<tool_call>add</tool_call>"') == ('"<tool_call>add</tool_call>"', [])


@pytest.mark.parametrize(
    ("use", "arguments"),
    [
        ("{{ c.function.arguments | tojson }}", {"a": 1}),
        ("{{ '(' + c['function']['arguments'] + ')' }}", '{"a":1}'),
        ("{{ c.arguments if c.arguments is string else c.arguments | tojson }}", '{"a":1}'),
    ],
)
def test_replayed_arguments_take_the_shape_that_the_template_uses(use, arguments):
    call = {"function": {"name": "f", "arguments": '{"a":1}'}}
    messages = [{"role": "assistant", "content": "", "tool_calls": [call]}]
    template = f"{{% for c in messages[0].tool_calls %}}{use}{{% endfor %}}"
    [turn] = prepare_conversation(messages, None, template, "auto").messages
    assert turn["tool_calls"][0]["function"]["arguments"] == arguments


def test_many_bare_calls_are_told_apart():
    schemas = {f"tool_{number}": holding({"enum": [7]}) for number in range(100)}
    grammar = compiled(rules_of("llama3_json", schemas, parallel=False))
    texts = [written("llama3_json", value, name="tool_99") for value in (7, 8)]
    assert [accepts(grammar, VOCABULARY, text) for text in texts] == [True, False]


def test_rules_share_a_grammar_only_if_they_are_equal():
    rules = rules_of("hermes", {"a": holding({"type": "integer"}), "b": holding({})})
    assert compiled(rules) is compiled(dataclasses.replace(rules, schemas=dict(rules.schemas)))
    changes = {
        "format": formats.GRANITE,
        "schemas": {"a": holding({"type": "string"}), "b": holding({})},
        "choice": "required",
        "parallel": False,
        "content_schema": {"type": "object"},
        "strict": ("a",),
    }
    others = [dataclasses.replace(rules, **{name: value}) for name, value in changes.items()]
    assert len({constraint_of(ToolCallParams(rules=one)) for one in [rules, *others]}) == 7


def test_a_schema_that_is_changed_later_does_not_reach_the_grammar():
    value = {"const": 7531}
    params = ToolCallParams(rules=rules_of("hermes", {"add": holding(value)}, "required"))
    value["const"] = 2
    grammar = COMPILERS["auto"].compile(constraint_of(params)).result()
    assert [accepts(grammar, VOCABULARY, written("hermes", v)) for v in (7531, 2)] == [True, False]


def test_tools_have_the_size_limit_of_any_constraint():
    rules = rules_of("hermes", {"add": {"description": "a" * (1 << 20)}})
    with pytest.raises(InvalidRequestError, match="tool_calls: is larger than the limit of 1 MiB"):
        ToolCallParams(rules=rules)
