"""A processor and an observer of your own. They run unchanged on every backend."""

from fd_backends import LLM, SamplingParams
from fd_backends.sampling import Edits, Observer, Processor, SampledToken, SequenceView


class NoRepeatedPairs(Processor):
    """Bans each token that has followed the last one before."""

    def edits(self, sequence: SequenceView) -> Edits | None:
        tokens = sequence.output_token_ids
        if len(tokens) < 2:
            return None
        followers = sequence.state.setdefault("followers", {})
        followers.setdefault(tokens[-2], set()).add(tokens[-1])
        return Edits(ban=followers.get(tokens[-1]))


class Overruled(Observer):
    """Counts the tokens that were not the model's own first choice."""

    def observe(self, sequence: SequenceView, token: SampledToken) -> None:
        sequence.state["count"] = sequence.state.get("count", 0) + (token.rank > 1)

    def result(self, sequence: SequenceView) -> int:
        return int(sequence.state.get("count", 0))


with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    for processors in ([], [NoRepeatedPairs()]):
        params = SamplingParams(
            max_tokens=24, temperature=0, logits_processors=processors, observers=[Overruled()]
        )
        reply = llm.generate("red green red green red green red green", params)[0].outputs[0]
        print(repr(reply.text), reply.observations)
