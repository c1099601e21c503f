"""A small chat template for each format of tool calls, and two kinds of tokenizer for them."""

import tokenizers
import transformers

END = "<|end|>"
SPECIAL = [
    "[TOOL_CALLS]", END, "<|turn|>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>",
    "<arg_value>", "</arg_value>", "<|python_tag|>", "[ARGS]", "[CALL_ID]", "<|tool_call|>",
    "<|assistant|>",
]  # fmt: skip
WORDS = ["lamp", " lamp", '{"', '":', ' {"', " on", "true", "\n\n", "]<"]


def _template(calls, *, answer="{{ m.content }}", result="{{ m.content }}"):
    return (
        "{% if tools %}<|turn|>{{ tools | tojson }}<|end|>{% endif %}"
        "{% for m in messages %}<|turn|>{{ m.role }}{{ ':\\n' }}"
        f"{{% if m.tool_calls %}}{calls}{{% elif m.role == 'tool' %}}{result}"
        f"{{% elif m.role == 'assistant' %}}{answer}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
        "<|end|>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant:\n{% endif %}"
    )


def _each(call, separator=""):
    return (
        f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}"
        f"{{{{ '' if loop.last else {separator!r} }}}}{{% endfor %}}"
    )


def _nine(id_):
    refusal = "{{ raise_exception('bad id') }}"
    return f"{{% if {id_} | length != 9 %}}{refusal}{{% endif %}}{{{{ {id_} }}}}"


def _elements(element):
    value = "{{ v if v is string else v | tojson }}"
    return "{% for k, v in f.arguments.items() %}" + element.replace("V", value) + "{% endfor %}"


_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}'
_HERMES = _each(f"<tool_call>\n{_JSON}}}\n</tool_call>", "\n")
_RESULT = _nine("m.tool_call_id") + "{{ m.content }}"
_GLM_TURNS = (
    "{% if m.content %}<|{{ m.role }}|>{{ m.metadata }}\n{{ m.content }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
TEMPLATES = {
    "hermes": _template(_HERMES),
    "ernie45": _template(f"\n\n{_HERMES}\n\n", answer="<response>\n{{ m.content }}\n</response>\n"),
    "qwen3_xml": _template(
        _each(
            "<tool_call>\n<function={{ f.name }}>\n"
            + _elements("<parameter={{ k }}>\nV\n</parameter>\n")
            + "</function>\n</tool_call>",
            "\n",
        )
    ),
    "glm45": _template(
        _each(
            "<tool_call>{{ f.name }}\n"
            + _elements("<arg_key>{{ k }}</arg_key>\n<arg_value>V</arg_value>\n")
            + "</tool_call>",
            "\n",
        )
    ),
    "llama3_json": _template(
        _each(_JSON.replace('"arguments"', '"parameters"') + "}"), result="ipython {{ m.content }}"
    ),
    "mistral_array": _template(
        "[TOOL_CALLS][" + _each(f'{_JSON}, "id": "{_nine("c.id")}"}}', ", ") + "]", result=_RESULT
    ),
    "mistral_args": _template(_each("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")),
    "mistral_args with ids": _template(
        _each(
            "[TOOL_CALLS]{{ f.name }}[CALL_ID]" + _nine("c.id") + "[ARGS]{{ f.arguments | tojson }}"
        ),
        result=_RESULT,
    ),
    # The rest never look at `tool_calls`.
    "granite": (
        "{% if tools %}<|turn|>Start a list of calls with <|tool_call|>: {{ tools | tojson }}"
        "{% endif %}{% for m in messages %}<|turn|>{{ m.role }}:\n{{ m.content }}<|end|>"
        "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant:\n{% endif %}"
    ),
    "glm4": (
        "{% if tools %}{{ tools | tojson }}{% endif %}"
        "{% for m in messages if m.role in ['user', 'assistant', 'observation'] %}" + _GLM_TURNS
    ),
    "glm4 with tools in a message": (
        "{% for m in messages %}{% if m['tools'] is defined %}{{ m['tools'] | tojson }}{% endif %}"
        + _GLM_TURNS
    ),
}


def make_tokenizer(kind, special=SPECIAL, end=END):
    """Build a "byte_level" or a "sentencepiece" tokenizer, whose markers are special tokens."""
    if kind == "byte_level":
        splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        letters, decoder = sorted(splitter.alphabet()), tokenizers.decoders.ByteLevel()
        words = [splitter.pre_tokenize_str(word)[0][0] for word in WORDS]
    else:
        splitter = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        letters = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
        steps = tokenizers.decoders
        decoder = steps.Sequence(
            [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
        )
        words = [word.replace(" ", "▁") for word in WORDS if "\n" not in word]
    merges = [(word[:end], word[end]) for word in words for end in range(1, len(word))]
    tokens = dict.fromkeys([*letters, *map("".join, merges)])
    vocabulary = {token: id_ for id_, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, merges, byte_fallback=kind != "byte_level")
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoder
    tokenizer.add_special_tokens(special)
    return transformers.TokenizersBackend(tokenizer_object=tokenizer, eos_token=end)
