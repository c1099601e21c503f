import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, normalizers

from conformance_tests.kit.models.tokenizer import TOKENIZER
from fd_backends.engine.outputs.detokenizer import Detokenizer
from fd_backends.tokenizer.token_table import TokenTable


def sentencepiece_like():
    words = ["▁", "a", "b", "▁a", "ab", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE(
        {word: id_ for id_, word in enumerate(words)}, [("▁", "a"), ("a", "b")], byte_fallback=True
    )
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return tokenizer


TABLES = [
    (tokenizer, TokenTable.of(tokenizer, 331)) for tokenizer in (TOKENIZER, sentencepiece_like())
]


@given(
    st.text(
        st.sampled_from("ab 是😀\n\x00\x7f\xa0\xad")
        | st.characters(codec="utf-8", exclude_characters="▁")
    )
)
def test_pieces_spell_the_text_exactly(text):
    for tokenizer, table in TABLES:
        assert b"".join(table.pieces[id_] for id_ in tokenizer.encode(text).ids) == text.encode()


@given(
    st.text("ab是", max_size=14),
    st.lists(st.text("ab是", min_size=1, max_size=4), max_size=3),
    st.integers(1, 5),
)
def test_stop_string_cuts_the_same_text_however_the_bytes_arrive(text, stops, size):
    ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    detokenizer, released, data = Detokenizer(stops, include_stop=False), "", text.encode()
    for at in range(0, len(data), size):
        piece, stop = detokenizer.push(data[at : at + size], may_stop=True)
        released += piece
        if stop:
            break
    assert released + detokenizer.flush() == (text[: min(ends)[1]] if ends else text)
