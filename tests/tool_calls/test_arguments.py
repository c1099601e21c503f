"""Each value that a tool's schema allows can be written in each format, and is read back."""

import itertools
import json

import jinja2
import jsonschema
import pytest

from fd_backends.guided.masks.guide import accepts
from fd_backends.tool_calls import formats
from fd_backends.tool_calls.conversation import prepare_conversation, write_calls
from fd_backends.tool_calls.detection import choose_format
from fd_backends.tool_calls.tools import CallRules, check_tools
from tests.guided.test_grammars import VOCABULARY, finished_walks, violation
from tests.tool_calls.families import TEMPLATES
from tests.tool_calls.test_grammars import FAMILIES, XML, compiled, parse

STRING, INTEGER, NULL = ({"type": kind} for kind in ("string", "integer", "null"))
PAIR = {"type": "object", "properties": {"a": INTEGER, "b": STRING}, "required": ["b"]}


def tools_of(parameters, choice="auto", **more):
    function = {"name": "f", "parameters": parameters, **more}
    return check_tools([{"type": "function", "function": function}], choice, None, parallel=False)


class Tool:
    def __init__(self, family, parameters, choice="auto", backend="auto", **more):
        self.rules = CallRules.of(tools_of(parameters, choice, **more), formats.FORMATS[family])
        self.grammar = compiled(self.rules, backend)

    def text(self, arguments):
        return write_calls([{"name": "f", "arguments": arguments}], self.rules.format)

    def allows(self, arguments):
        return accepts(self.grammar, VOCABULARY, self.text(arguments))

    def keeps(self, arguments):
        text = self.text(arguments)
        expected = "", [("f", json.dumps(arguments, ensure_ascii=False))]
        is_read = parse(self.rules, text) == parse(self.rules, text, range(len(text))) == expected
        return self.allows(arguments) and is_read and not violation(self.grammar, text)


@pytest.mark.parametrize("family", FAMILIES)
def test_arguments_come_in_any_order_at_any_depth(family):
    properties = {"limit": INTEGER, "query": STRING, "rows": {"type": "array", "items": PAIR}}
    tool = Tool(family, {"properties": properties, "required": ["query"]})
    members = {"limit": 5, "query": "cats", "rows": [{"b": "x", "a": 1}, {"a": 2, "b": ""}]}
    assert all(tool.keeps(dict(order)) for order in itertools.permutations(members.items()))
    bad = [{"limit": 5}, {}, {"query": "a", "other": 1}, {"query": "a", "rows": [{"a": 1}]}]
    assert [arguments for arguments in bad if tool.allows(arguments)] == []
    twice = tool.text({"limit": 5, "query": "a", "again": 6}).replace("again", "limit")
    assert not accepts(tool.grammar, VOCABULARY, twice)


def test_forcing_xgrammar_loses_no_argument():
    tool = Tool("hermes", PAIR, backend="xgrammar")
    assert tool.keeps({"b": "x", "a": 1}) and "guidance enforces" in tool.grammar.warnings[0]


@pytest.mark.parametrize("family", ["hermes", "gemma4", *XML])
def test_strict_tool_keeps_the_order_of_its_schema(family):
    tool = Tool(family, PAIR, strict=True)
    assert tool.keeps({"a": 1, "b": "x"}) and tool.keeps({"b": "x"})
    assert not tool.allows({"b": "x", "a": 1}) and not tool.allows({"a": 1})


@pytest.mark.parametrize("family", ["hermes", "gemma4", *XML])
def test_more_keys_than_a_parameter_has_bits_come_in_any_order(family):
    tool = Tool(family, {"properties": {f"k{n}": INTEGER for n in range(70)}, "required": ["k69"]})
    assert tool.keeps({f"k{n}": n for n in (68, 69, 0, 64)}) and not tool.allows({"k68": 1})


@pytest.mark.parametrize("family", ["hermes", "gemma4", *XML])
@pytest.mark.parametrize(
    ("parameters", "good", "bad"),
    [
        ({"properties": {}}, [{}], [{"a": 1}]),
        ({"type": "object"}, [{}, {"a": 1, "b": "x"}], []),
        (PAIR | {"additionalProperties": INTEGER}, [{"z": 1, "b": "2"}], [{"b": "", "z": "x"}]),
        (PAIR | {"patternProperties": {"^x": INTEGER}}, [{"x1": 1, "b": ""}], [{"b": "", "y": 1}]),
        (PAIR | {"maxProperties": 1}, [{"b": ""}], [{"a": 1, "b": ""}]),
        (PAIR | {"minProperties": 2}, [{"b": "", "a": 1}], [{"b": ""}]),
        ({"allOf": [PAIR, {"properties": {"c": NULL}}]}, [{"c": None, "b": "1"}], [{"c": None}]),
        (
            {"properties": {"a": INTEGER, "b": INTEGER, "c": INTEGER}}
            | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
            [{"c": 1, "b": 2}, {"a": 1}],
            [{"c": 1}],
        ),
        (
            {"properties": {"a": INTEGER, "next": {"$ref": "#"}}},
            [{"next": {"next": {}, "a": 1}}],
            [],
        ),
        (
            PAIR | {"patternProperties": {"a": {"minimum": 5}}},
            [{"a": 5, "b": ""}],
            [{"a": 4, "b": ""}],
        ),
        (
            {"anyOf": [{"properties": {"a": STRING}}, {"properties": {"b": INTEGER}}]},
            [{"a": "12"}, {"b": 12}],
            [],
        ),
        (
            {
                "anyOf": [
                    {"properties": {"kind": {"const": kind}, "x": {"type": kind}}}
                    for kind in ("string", "integer")
                ]
            },
            [{"kind": "string", "x": "12"}, {"kind": "integer", "x": 12}],
            [],
        ),
    ],
    ids=range(12),
)
def test_keys_follow_the_schema(family, parameters, good, bad):
    tool = Tool(family, parameters)
    assert [arguments for arguments in good if not tool.keeps(arguments)] == []
    assert [arguments for arguments in bad if tool.allows(arguments)] == []
    assert tool.grammar.warnings == ()


def test_patterns_that_may_overlap_are_warned_of():
    tool = Tool("hermes", {"patternProperties": {"a": INTEGER, "b": {"minimum": 5}}})
    assert "`patternProperties`" in tool.grammar.warnings[0]


ODD = [2**53 + 1, [1, "a"], {"k": True}, " "]
VALUES = [
    ({"type": "array"}, [[1, 2], [], [{"a": [None]}, "x"]], [1]),
    ({"type": "object"}, [{"b": 1, "a": {"c": []}}, {}], [[]]),
    ({"type": "boolean"}, [True, False], [1]),
    (INTEGER | {"nullable": True}, [None, -3], [1.5]),
    (STRING, ["None", "True", "a</parameter>b</arg_value>c", "\n是\n", "\x7f\x00\\"], []),
    (STRING | {"minLength": 2, "maxLength": 3}, ["\n\n", 'a"\t', " a "], ["a", "abcd"]),
    (STRING | {"pattern": "b|^c$"}, ["abc", "c", "\nb"], ["ac"]),
    (STRING | {"format": "uri-reference"}, ["../a?b#c"], ["( no ["]),
    ({"anyOf": [STRING | {"minLength": 10}, NULL]}, [None, "ten letters"], ["short"]),
    ({"anyOf": [STRING | {"pattern": "^[0-9]+$"}, NULL]}, [None, "12"], ["a"]),
    ({"anyOf": [{"const": "auto"}, INTEGER | {"minimum": 1}, NULL]}, ["auto", 7, None], [0]),
    ({"anyOf": [STRING, {"type": "array", "items": INTEGER}]}, [[1], '["a"]', " [1]"], []),
    ({"anyOf": [PAIR, NULL]}, [{"b": "</parameter>\n<", "a": 1}, None], [{}]),
    ({"type": "number", "minimum": 0, "maximum": 1}, [1e-05, 2.5e-10, 0.5, 1], [1e16, -1e-05]),
    ({"type": "number", "exclusiveMinimum": 1e-06}, [5e-05, 1e20], [1e-06]),
    ({"enum": ODD}, ODD, [[1]]),
    ({"type": "array", "prefixItems": [INTEGER, STRING], "items": False}, [[1, "a"], []], [[1, 2]]),
    ({"type": "array", "minItems": 2, "maxItems": 3}, [[1, 2], [1, 2, 3]], [[1], [1, 2, 3, 4]]),
    ({"type": "array", "items": {"type": "boolean"}, "maxItems": 1}, [[], [True]], [[True, True]]),
]  # fmt: skip


@pytest.mark.parametrize("family", ["hermes", "gemma4", *XML])
@pytest.mark.parametrize(("schema", "good", "bad"), VALUES, ids=range(len(VALUES)))
def test_value_is_written_and_read_back(family, schema, good, bad):
    parameters = {"properties": {"x": schema}, "required": ["x"]}
    tool = Tool(family, parameters, "required")
    assert [value for value in good if not tool.keeps({"x": value})] == []
    assert [value for value in bad if tool.allows({"x": value})] == []
    assert tool.grammar.warnings == ()


@pytest.mark.parametrize("family", ["hermes", "gemma4", *XML])
def test_every_walk_gives_valid_arguments(family):
    short = STRING | {"minLength": 1, "maxLength": 2}
    properties = {
        "a": {"anyOf": [short, NULL]},
        "b": {"anyOf": [{"enum": ["1", True]}, INTEGER | {"minimum": 2, "maximum": 9}]},
        "c": {"type": "array", "items": {"enum": [1, None]}, "maxItems": 2},
    }
    parameters = {"properties": properties, "required": ["b"], "additionalProperties": False}
    tool = Tool(family, parameters, "required")
    for text in finished_walks(tool.grammar, 20):
        [(_, arguments)] = parse(tool.rules, text)[1]
        jsonschema.validate(json.loads(arguments), parameters)


@pytest.mark.parametrize(
    ("value", "null", "word"),
    [
        ("v | tojson if v is mapping else v | string", "None", "null"),
        ("v | string if v is string else v | tojson", "null", "None"),
    ],
)
def test_template_decides_which_word_is_null_and_which_is_a_string(value, null, word):
    family = choose_format(f"<tool_call><function=<parameter={{{{ {value} }}}}", "qwen3_xml").name
    tool = Tool(family, {"properties": {"x": {"type": ["string", "null"]}}})
    assert f"\n{null}\n" in tool.text({"x": None})
    assert tool.keeps({"x": None}) and tool.keeps({"x": word})


PHI = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% if m.role == 'system' and 'tools' in m %}"
    "{{ '<|tool|>' + m['tools'] + '<|/tool|>' }}{% endif %}<|end|>{% endfor %}"
)  # fmt: skip


def replayed(template, arguments, parser="auto"):
    messages = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]},
        {"role": "tool", "content": "Done."},
    ]
    ready = prepare_conversation(messages, tools_of({"type": "object"}), template, parser)
    return jinja2.Template(template).render(messages=ready.messages, **ready.template_variables)


@pytest.mark.parametrize("parser", ["auto", "phi4_mini_json"])
def test_phi4_mini_gets_its_tools_in_the_system_message(parser):
    assert replayed(PHI, '{"a": 1}', parser) == (
        '<|system|><|tool|>[{"name": "f", "parameters": {"type": "object"}}]<|/tool|><|end|>'
        '<|user|>Go.<|end|><|assistant|><|tool_call|>[{"name": "f", "arguments": {"a": 1}}]'
        "<|/tool_call|><|end|><|tool_response|>Done.<|end|>"
    )


@pytest.mark.parametrize(
    "marks", [("<|tool_call|>", "<|/tool_call|>"), ("<|tool_call|>", ""), ("", "")]
)
def test_phi4_mini_may_leave_out_its_markers(marks):
    tool = Tool("phi4_mini_json", PAIR)
    text = '[{"name":"f","arguments":{"b":"x"}}]'.join(marks)
    assert accepts(tool.grammar, VOCABULARY, text)
    assert parse(tool.rules, text, range(len(text))) == ("", [("f", '{"b":"x"}')])


@pytest.mark.parametrize(
    "arguments", ['{"a": "cut', '["cut"]', '"cut"', '{"cut": "\\ud800"}', "null"]
)
@pytest.mark.parametrize("family", TEMPLATES)
def test_history_with_a_broken_call_is_rendered(family, arguments):
    prompt = replayed(TEMPLATES[family], arguments).encode()
    assert b"Done." in prompt and (b"cut" in prompt or arguments == "null")


def test_replayed_arguments_that_are_a_list_are_not_lost():
    template = (
        "{% for m in messages %}{% for c in m.tool_calls %}{% set f = c.function %}<tool_call>"
        "{% if f.arguments is string or f.arguments is mapping %}{{ f.arguments }}{% endif %}"
        "{% endfor %}{% endfor %}"
    )
    assert replayed(template, [1]) == "<tool_call>{'invalid_arguments': '[1]'}"
