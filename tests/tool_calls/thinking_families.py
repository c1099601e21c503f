"""Families that think before they call: a small template of each, and what the model writes.

The templates have the habits of the published ones that matter here, such as showing one call of a
message, or keeping a list.
"""

from dataclasses import dataclass

from tests.tool_calls.families import TEMPLATES

ARGUMENTS = '{"level": 12, "on": true, "room": "是"}'


@dataclass(frozen=True, kw_only=True)
class Family:
    template: str
    special: list[str]
    """The first one is the only stop token that the model's config names."""
    thought: str
    """How it thinks "Hm."."""
    calls: list[str]
    """How it then calls `lamp` alone, and `lamp` and `lamp_count`."""
    replayed: str
    """The prompt's end after those two calls, whose results are "one" and "two"."""
    answer_header: str = ""
    end_of_call: str = ""
    end_of_answer: str = ""


def _deepseek(call, separator, arguments):
    calls = [call.format("lamp", ARGUMENTS), call.format("lamp_count", "{}")]
    texts = [
        f"<｜tool▁calls▁begin｜>{separator.join(calls[:n])}<｜tool▁calls▁end｜>" for n in (1, 2)
    ]
    return Family(
        template=(
            "{% for m in messages %}{% if m.tool_calls %}<｜tool▁calls▁begin｜>"
            "{% for c in m.tool_calls %}"
            + call.format("{{ c.function.name }}", arguments)
            + f"{{{{ '' if loop.last else {separator!r} }}}}{{% endfor %}}<｜tool▁calls▁end｜><eos>"
            "{% elif m.role == 'tool' %}<out>{{ m.content }}{% else %}<in>{{ m.content }}"
            "{% endif %}{% endfor %}<reply><think>"
        ),
        special=["<eos>", "<in>", "<out>", "<reply>"],
        thought="Hm.</think>",
        calls=texts,
        replayed=f"{texts[1]}<eos><out>one<out>two<reply><think>",
    )


_KIMI = "<|tool_call_begin|>functions.{}<|tool_call_argument_begin|>{}<|tool_call_end|>"
_KIMI_CALLS = [
    f"<|tool_calls_section_begin|>{_KIMI.format('lamp:0', ARGUMENTS)}{more}"
    "<|tool_calls_section_end|>"
    for more in ("", _KIMI.format("lamp_count:1", "{}"))
]
_GEMMA = '<|tool_call>call:lamp{level:12,on:true,room:<|"|>是<|"|>}<tool_call|>'
_GEMMA_BOTH = _GEMMA + "<|tool_call>call:lamp_count{}<tool_call|>"
_QWEN = (
    "<tool_call>\n<function=lamp>\n<parameter=level>\n12\n</parameter>\n<parameter=on>\ntrue\n"
    "</parameter>\n<parameter=room>\n是\n</parameter>\n</function>\n</tool_call>"
)
_QWEN_BOTH = _QWEN + "\n<tool_call>\n<function=lamp_count>\n</function>\n</tool_call>"
_TO = "<|start|>assistant to=functions.{}<|channel|>commentary json<|message|>{}<|call|>"
_FROM = "<|start|>functions.{}<|message|>{}<|end|>"

FAMILIES = {
    "qwen3.5": Family(
        template=TEMPLATES["qwen3_xml"] + "<think>",
        special=["<|end|>", "<|turn|>"],
        thought="Hm.</think>",
        calls=[f"\n\n{_QWEN}", f"\n\n{_QWEN_BOTH}"],
        replayed=f"{_QWEN_BOTH}<|end|><|turn|>tool:\ntwo<|end|><|turn|>tool:\none<|end|>"
        "<|turn|>assistant:\n<think>",
    ),
    "deepseek-r1": _deepseek(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{}\n```json\n{}\n```<｜tool▁call▁end｜>",
        "\n",
        "{{ c.function.arguments }}",
    ),
    "deepseek-v3.1": _deepseek(
        "<｜tool▁call▁begin｜>{}<｜tool▁sep｜>{}<｜tool▁call▁end｜>",
        "",
        "{{ c.function.arguments | tojson }}",
    ),
    "kimi": Family(
        template=(
            "{% set waiting = namespace(ids=[]) %}{{ tools | tojson }}{% for m in messages %}<in>"
            "{% if m.tool_calls %}<think>{{ m.reasoning_content }}</think>"
            "<|tool_calls_section_begin|>{% for c in m.tool_calls %}"
            "{%- set _ = waiting.ids.append(c.id) -%}<|tool_call_begin|>{{ c.id }}"
            "<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>"
            "{% endfor %}<|tool_calls_section_end|>{% elif m.role == 'tool' %}"
            "{% set id = waiting.ids.pop(0) %}{{ id }} {{ m.content }}"
            "{% else %}{{ m.content }}{% endif %}<eos>{% endfor %}<in>"
        ),
        special=["<eos>", "<in>"],
        thought="<think>Hm.</think>",
        calls=_KIMI_CALLS,
        replayed=f"<think>Hm.</think>{_KIMI_CALLS[1]}<eos><in>functions.lamp:0 one<eos>"
        "<in>functions.lamp_count:1 two<eos><in>",
    ),
    "gemma4": Family(
        template=(
            "{{ tools | tojson }}{% for m in messages %}{% if m.tool_calls %}"
            "<|channel>thought\n{{ m.reasoning_content }}<channel|>{% for c in m.tool_calls %}"
            "<|tool_call>call:{{ c.function.name }}{{ '{' }}{% if c.function.arguments is string %}"
            "{{ c.function.arguments }}{% else %}{% for k, v in c.function.arguments | dictsort %}"
            "{{ k }}:{{ '<|\"|>' ~ v ~ '<|\"|>' if v is string else v | tojson }}"
            "{{ '' if loop.last else ',' }}{% endfor %}{% endif %}}<tool_call|>{% endfor %}"
            "{% elif m.role == 'tool' %}<|tool_response>{{ m.content }}<tool_response|>"
            "{% else %}{{ m.content }}<turn|>{% endif %}{% endfor %}"
        ),
        special=[
            "<eos>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>',
            "<|tool_response>", "<tool_response|>",
        ],
        thought="<|channel>thought\nHm.<channel|>",
        calls=[_GEMMA, _GEMMA_BOTH],
        replayed=f"<|channel>thought\nHm.<channel|>{_GEMMA_BOTH}"
        "<|tool_response>one<tool_response|><|tool_response>two<tool_response|>",
        end_of_call="<|tool_response>",
        end_of_answer="<turn|>",
    ),
    "harmony": Family(
        template=(
            "{% for t in tools or [] %}{{ '// ' + t.function.description }}{% endfor %}"
            "{% set last = namespace(name='') %}{% for m in messages %}{% if m.tool_calls %}"
            "{% if m.content and m.thinking %}{{ raise_exception('not both') }}{% endif %}"
            "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}"
            "<|end|>{% endif %}{% set f = m.tool_calls[0].function %}{% set last.name = f.name %}"
            + _TO.format("{{ f.name }}", "{{ f.arguments | tojson }}")
            + "{% elif m.role == 'tool' %}"
            + _FROM.format("{{ last.name }}", "{{ m.content }}")
            + "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' * (m.role == 'assistant') }}"
            "<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
            "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
        ),
        special=[
            "<|end|>", "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|return|>",
            "<|call|>",
        ],
        thought="<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        calls=[f"<|channel|>commentary to=functions.lamp <|constrain|>json<|message|>{ARGUMENTS}"],
        replayed="<|channel|>analysis<|message|>Hm.<|end|>"
        + _TO.format("lamp", ARGUMENTS)
        + _FROM.format("lamp", "one")
        + _TO.format("lamp_count", "{}")
        + _FROM.format("lamp_count", "two")
        + "<|start|>assistant",
        answer_header="<|channel|>final<|message|>",
        end_of_call="<|call|>",
        end_of_answer="<|return|>",
    ),
}  # fmt: skip
