"""The limits that bound what one sample adds to each step."""

import pytest

from fd_backends import InvalidRequestError, SamplingParams


@pytest.mark.parametrize(
    ("field", "of_size", "limit"),
    [
        ("logit_bias", lambda size: dict.fromkeys(range(size), 1), 4096),
        ("bad_words", lambda size: ["a"] * size, 4096),
        ("bad_words", lambda size: ["a" * size], 256),
        ("stop_token_ids", lambda size: [5] * size, 1024),
        ("stop", lambda size: ["a"] * size, 128),
        ("stop", lambda size: "a" * size, 256),
    ],
)
def test_a_field_is_refused_just_past_its_limit(field, of_size, limit):
    SamplingParams(**{field: of_size(limit)})
    with pytest.raises(InvalidRequestError, match=f"^{field}: .*{limit:,}"):
        SamplingParams(**{field: of_size(limit + 1)})


def test_a_bad_word_of_many_tokens_is_refused(llm):
    with pytest.raises(InvalidRequestError, match="more than 64 tokens"):
        llm.generate("a", SamplingParams(bad_words=["~" * 65]))
