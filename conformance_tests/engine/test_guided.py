import json
import re

import jsonschema

from conformance_tests.kit.models.tokenizer import EOS_IDS, TOKENIZER, TOKENIZER_SIZE, TOKENIZERS
from conformance_tests.kit.scripts.script import Seq
from fd_backends import GuidedDecodingParams, SamplingParams
from fd_backends.sampling import Edits, Processor

SCHEMA = {
    "type": "object",
    "properties": {
        "ok": {"enum": ["是", "否😀"]},
        "n": {"type": "integer", "minimum": 3, "maximum": 40},
    },
    "required": ["ok", "n"],
    "additionalProperties": False,
}
TAG = {
    "structures": [{"begin": "@f", "schema": SCHEMA, "end": ";"}],
    "triggers": ["@"],
}


def fits_schema(text):
    return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))


def fits_tag(text):
    calls = re.findall(r"@f(.*?);", text, re.DOTALL)
    return len(calls) == text.count("@") > 0 and all(map(fits_schema, calls))


def token(text):
    return TOKENIZER.token_to_id(text)


class Trigger(Processor):
    def edits(self, sequence):
        return None if sequence.output_token_ids else Edits(allow=[token("@")])


# Random weights never close an object by themselves, so biases lead them there.
KINDS = {
    "json": (SCHEMA, fits_schema, {}),
    "json_object": (
        True,
        lambda text: isinstance(json.loads(text), dict),
        {token("}"): 40, token('"'): 30, token(":"): 30, token('{"'): -100},
    ),
    "regex": (r"(是|the){2}-[0-9]{3}", re.compile(r"(是|the){2}-[0-9]{3}").fullmatch, {}),
    "choice": (["yes", "否😀", 'a"b'], ["yes", "否😀", 'a"b'].__contains__, {}),
    "grammar": (
        'root ::= "(" ab_c{1,3} ")"\nab_c ::= [a-c] | "12"',
        re.compile(r"\(([a-c]|12){1,3}\)").fullmatch,
        {},
    ),
    "structural_tag": (TAG, fits_tag, {}),
}


def test_six_kinds_beside_plain_rows(subject, judge):
    """Every kind of guided reply ends validly, and the plain rows between them stay unmasked."""
    check_six_kinds(subject, judge, subject.model)


def test_sentencepiece_tokenizer(subject, judge):
    """With SentencePiece, guided replies are valid, and a chat's text is the tokenizer's own."""
    model = subject.models[subject.recipe.with_sentencepiece()]
    llm, tokenizer = check_six_kinds(subject, judge, model), TOKENIZERS["sentencepiece"]
    judge.scenario = "a chat whose model prefers the word `yes` with a space in front"
    spaced = tokenizer.token_to_id("▁yes")
    for guided in (None, GuidedDecodingParams(choice=["no", "yes"])):
        params = SamplingParams(
            max_tokens=2, temperature=0, logit_bias={spaced: 100}, guided_decoding=guided
        )
        output = llm.chat([{"role": "user", "content": "是"}], params)[0].outputs[0]
        judge.equal("the reply's first token", output.token_ids[0], spaced)
        judge.equal("the reply's text", output.text, tokenizer.decode(output.token_ids))


def check_six_kinds(subject, judge, model):
    # Both stop ids are biased far up: only the mask keeps them from ending a reply early.
    guided = [
        SamplingParams(
            max_tokens=200,
            seed=number,
            enable_thinking=False,
            logit_bias=dict.fromkeys(EOS_IDS, 100) | bias,
            logits_processors=[Trigger()] if kind == "structural_tag" else [],
            guided_decoding=GuidedDecodingParams(**{kind: constraint}, max_whitespace=2),
        )
        for number, (kind, (constraint, _, bias)) in enumerate(KINDS.items())
    ]
    plain = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True)
    tokens = Seq("A", 8).tokens
    judge.scenario = f"one batch of {', '.join(KINDS)}, each followed by a plain greedy request"
    llm = subject.llm(model)
    results = llm.generate([tokens] * 12, [params for one in guided for params in (one, plain)])
    for (kind, (_, fits, _)), result in zip(KINDS.items(), results[::2], strict=True):
        output = result.outputs[0]
        judge.equal(
            f"how the {kind} reply {output.text!r} ended",
            (output.finish_reason, output.error),
            ("stop", None),
        )
        judge.require(
            fits(output.text), f"the {kind} reply", "one that satisfies it", repr(output.text)
        )
    for result in results[1::2]:
        drawn = result.outputs[0].token_ids
        judge.equal("the length of a plain reply", len(drawn), 20)
        logits = subject.model.logits(tokens + drawn)[8:-1, :TOKENIZER_SIZE]
        judge.close(
            "the logits of a plain reply's tokens",
            logits[range(20), drawn],
            logits.max(axis=1),
            2 * subject.limit(subject.model),
        )
    return llm
