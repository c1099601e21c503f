"""`return_sampling_mask`, against transformers' own filters."""

import dataclasses

import pytest
import torch
import transformers

from conformance_tests.kit.models.tokenizer import TOKENIZER_SIZE
from fd_backends import InvalidRequestError, SamplingParams
from tests.scripted import joined

PROMPT = [30, 31, 32] * 4
ASKING = {"seed": 3, "max_tokens": 8, "ignore_eos": True, "return_sampling_mask": True}


@pytest.mark.parametrize(("top_k", "top_p"), [(7, 0.8), (0, 0.5), (0, 1.0)])
def test_the_mask_holds_what_the_filters_leave(llm, model, top_k, top_p):
    params = SamplingParams(temperature=0.8, top_k=top_k, top_p=top_p, logprobs=1, **ASKING)
    plain = dataclasses.replace(params, return_sampling_mask=False)
    asked, unasked = (one.outputs[0] for one in llm.generate([PROMPT] * 2, [params, plain]))
    assert (asked.token_ids, asked.logprobs) == (unasked.token_ids, unasked.logprobs)
    assert unasked.sampling_mask is None
    logits = model.logits(PROMPT + asked.token_ids)[len(PROMPT) - 1 : -1, :TOKENIZER_SIZE]
    left = transformers.TopKLogitsWarper(top_k or TOKENIZER_SIZE)(None, torch.tensor(logits) / 0.8)
    left = transformers.TopPLogitsWarper(top_p)(None, left)
    assert asked.sampling_mask.token_ids == [
        row.isfinite().nonzero()[:, 0].tolist() for row in left
    ]


def test_streams_and_drafts_give_the_same_mask(llm, make_llm):
    params = SamplingParams(top_k=2, allowed_token_ids=PROMPT[:3], **ASKING | {"max_tokens": 30})
    [expected] = llm.generate([PROMPT], params)
    drafting = make_llm(speculative_config={"method": "ngram", "adaptive": False})
    whole = joined(drafting.stream([PROMPT], params))
    assert whole.num_accepted_tokens > 0
    assert whole.outputs[0].sampling_mask == expected.outputs[0].sampling_mask


def test_masks_past_the_limit_are_refused(llm):
    with pytest.raises(InvalidRequestError, match=r"return_sampling_mask: .* lower top_k"):
        llm.generate([PROMPT], SamplingParams(n=16384, **ASKING))
