"""Making a random model say something, and driving an engine by hand."""

from conformance_tests.kit.models.tokenizer import EOS_IDS, TOKENIZER
from fd_backends import SamplingParams
from fd_backends.sampling import Edits, Processor


class Says(Processor):
    """Pushes these tokens and then EOS. A mask or a ban can still overrule it."""

    def __init__(self, tokens):
        self.tokens = tokens

    def edits(self, sequence):
        rest = self.tokens[len(sequence.output_token_ids) :]
        return Edits(bias={rest[0] if rest else EOS_IDS[0]: 1000})


def say(text, hooks=(), **params):
    return SamplingParams(
        **{"max_tokens": 100, "seed": 0} | params,
        logits_processors=[Says(TOKENIZER.encode(text).ids), *hooks],
    )


def joined(deltas):
    """One request's whole output, from the pieces that were streamed."""
    first, *later = deltas
    for delta in later:
        first.add(delta)
    return first


def drain(engine, earlier=()):
    """Step to the end, and return each request's whole output by its id."""
    stream, results = list(earlier), {}
    while engine.has_unfinished_requests():
        stream += engine.step()
    for delta in stream:
        if delta.request_id in results:
            assert delta.prompt_logprobs is None and not results[delta.request_id].finished
            results[delta.request_id].add(delta)
        else:
            results[delta.request_id] = delta
    return results
