"""For every kind of tokenizer, ids, text, streamed text and offsets are the tokenizer's own."""

import io
import json
import random
import shutil
from typing import NamedTuple

import pytest
import sentencepiece
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece import sentencepiece_model_pb2
from tokenizers import decoders, normalizers, pre_tokenizers

from conformance_tests.kit.models.recipes import VOCAB_SIZE
from conformance_tests.kit.models.tokenizer import TOKENIZERS
from fd_backends import LLM, ModelError, SamplingParams
from fd_backends import GuidedDecodingParams as Guided
from tests.scripted import Says

TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}go"
USER = [{"role": "user", "content": "the"}]
WORDS = ["the", "and", "yes", "no", "a", "b", "是", "é"]
TEXTS = st.lists(st.sampled_from([*WORDS, " ", " ", "  ", "\n", "😀", "ﬁ", "\t"])).map("".join)


def train(**options):
    """A SentencePiece model, with Llama 2's runs of spaces: early ids, and the lowest score."""
    rng, file = random.Random(0), io.BytesIO()
    lines = [
        " ".join(rng.choices(WORDS, k=8)) + "".join(rng.choices(WORDS, k=2)) for _ in range(99)
    ]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=file, vocab_size=300, hard_vocab_limit=False,
        byte_fallback=True, num_threads=1, minloglevel=2, **options,
    )  # fmt: skip
    model = sentencepiece_model_pb2.ModelProto.FromString(file.getvalue())
    if options["model_type"] == "bpe":
        for count in (3, 5, 4, 2):
            model.pieces.insert(259, model.SentencePiece(piece="▁" * count, score=-1e9))
    return model.SerializeToString()


AS_WRITTEN = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
MODELS = {
    "bpe.model": {"model_type": "bpe", **AS_WRITTEN},
    "no-prefix.model": {"model_type": "bpe", "add_dummy_prefix": False, **AS_WRITTEN},
    "unigram.model": {"model_type": "unigram", "user_defined_symbols": ["<call>", "ab"]},
}


def variant(name):
    tokenizer = tokenizers.Tokenizer.from_str(
        TOKENIZERS.get(name, TOKENIZERS["sentencepiece"]).to_str()
    )
    if name == "legacy.json":
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([])
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    if name == "metaspace.json":
        tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    return tokenizer


class Kind(NamedTuple):
    llm: LLM
    encode: object
    decode: object


def write_model(folder, source, name, **config):
    shutil.copytree(source.folder, folder, dirs_exist_ok=True)
    if name not in MODELS:
        variant(name).save(str(folder / "tokenizer.json"))
        return
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(train(**MODELS[name]))
    (folder / "generation_config.json").write_text('{"eos_token_id": 2}')
    usual = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | config))


@pytest.fixture(scope="module", params=[*TOKENIZERS, "legacy.json", "metaspace.json", *MODELS])
def kind(request, model, plugins, tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("kind"), model, name := request.param)
    with LLM(folder, backend="cpu", plugins=plugins) as llm:
        if name in MODELS:
            own = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
            yield Kind(llm, own.encode, own.decode)
        else:
            own = variant(name)
            yield Kind(llm, lambda text: own.encode(text).ids, own.decode)


def saying(ids, **params):
    return SamplingParams(max_tokens=len(ids), logits_processors=[Says(ids)], **params)


@settings(max_examples=60)
@given(TEXTS)
def test_ids_and_their_text_are_the_tokenizers_own(kind, text):
    tokenizer = kind.llm.engine.tokenizer
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert ids == kind.encode(text)
    assert tokenizer.decode(ids) == kind.decode(ids)


@settings(max_examples=20)
@given(TEXTS)
def test_a_chat_starts_a_text_and_a_completion_continues_its_prompt(kind, text):
    if not (ids := kind.encode(text)):
        return
    streamed = [delta.outputs[0].text for delta in kind.llm.stream_chat(USER, saying(ids))]
    assert "".join(streamed) == kind.decode(ids)
    prompt = kind.encode("the")
    [continued] = kind.llm.generate([prompt], saying(ids))
    assert "the" + continued.outputs[0].text == kind.decode(prompt + ids)


def test_a_continued_message_keeps_its_space(kind):
    ids = kind.encode("the and")[len(kind.encode("the")) :]
    turns = [*USER, {"role": "assistant", "content": "the"}]
    [result] = kind.llm.chat(turns, saying(ids), continue_final_message=True)
    assert result.outputs[0].text == " and"


@pytest.mark.parametrize("text", ["the and yes", "yes 是 no\nb", "a😀b"])
def test_offsets_point_at_each_tokens_own_text(kind, text):
    ids = kind.encode(text)
    expected = [len(kind.decode(ids[:at]).rstrip("\ufffd")) for at in range(len(ids))]
    assert kind.llm.engine.tokenizer.offsets(text, add_special_tokens=False) == expected


@pytest.mark.parametrize("chat", [False, True])
def test_a_grammar_allows_a_words_usual_first_token(kind, chat):
    ids = kind.encode("yes")
    params = saying(ids, guided_decoding=Guided(choice=["no", "yes"]), temperature=0)
    [result] = kind.llm.chat(USER, params) if chat else kind.llm.generate("a", params)
    assert (result.outputs[0].token_ids, result.outputs[0].text) == (ids, "yes")


def test_a_cut_character_is_replaced_as_the_tokenizer_replaces_it(kind):
    ids = kind.encode("a😀")[:-1]
    assert kind.llm.chat(USER, saying(ids))[0].outputs[0].text == kind.decode(ids)


@pytest.mark.parametrize("legacy", [False, True])
def test_sentencepiece_file_takes_added_tokens_as_transformers_does(
    make_llm, model, tmp_path, legacy
):
    added = {VOCAB_SIZE - 27: {"content": "<end>", "special": True, "lstrip": True, "rstrip": True}}
    write_model(tmp_path, model, "bpe.model", legacy=legacy, added_tokens_decoder=added)
    llm, reference = make_llm(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in ("the", "</s>the</s> and<s>", "yes  <end> no"):
        [result] = llm.generate(text, SamplingParams(max_tokens=1))
        assert result.prompt_token_ids == reference.encode(text)
    [result] = llm.chat(USER, SamplingParams(max_tokens=1))
    assert result.prompt_token_ids == reference.apply_chat_template(USER)["input_ids"]


@pytest.mark.parametrize("name", ["bpe.model", "unigram.model"])
def test_sentencepiece_file_keeps_a_users_control_tokens_as_text(make_llm, model, tmp_path, name):
    added = {3: {"content": "<call>", "special": True}} if name == "unigram.model" else {}
    write_model(tmp_path, model, name, added_tokens_decoder=added)
    llm, text = make_llm(tmp_path), "a</s><s><call>b"
    [result] = llm.chat([{"role": "user", "content": text}], SamplingParams(max_tokens=1))
    ids = result.prompt_token_ids
    assert [id_ for id_ in ids if id_ in (1, 2, *added)] == [1, 2]
    assert llm.engine.tokenizer.decode(ids[1 : ids.index(2)]) == text


def test_a_damaged_sentencepiece_file_is_named(make_llm, model, tmp_path):
    write_model(tmp_path, model, "bpe.model")
    (tmp_path / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelError, match=r"tokenizer\.model is not a SentencePiece model"):
        make_llm(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "chat"), [(" (no|and)", False), (" (no|and)", True), (" ?and", False)]
)
def test_a_constraint_that_starts_with_a_space_takes_the_tokens_own(kind, pattern, chat):
    ids = kind.encode("the and")[len(kind.encode("the")) :]
    params = saying(ids, guided_decoding=Guided(regex=pattern), temperature=0)
    [result] = kind.llm.chat(USER, params) if chat else kind.llm.generate("a", params)
    assert (result.outputs[0].token_ids, result.outputs[0].text) == (ids, " and")
