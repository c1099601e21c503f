"""`SequenceUpdater`: applying a step's output to its sequences."""

from __future__ import annotations

from collections.abc import Collection

from fd_backends.engine.outputs.results import SampleError
from fd_backends.engine.scheduling.scheduler import Scheduler
from fd_backends.engine.scheduling.sequence import Sequence
from fd_backends.engine.scheduling.step import StepOutput, Verification
from fd_backends.sampling.hook_calls import HookError


class SequenceUpdater:
    """Hands tokens, scores and routed experts to sequences, and accepts or rejects drafts."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._cache = scheduler, scheduler.cache

    def update(self, output: StepOutput) -> Collection[Sequence]:
        """Apply a step's output to its sequences. Tokens and scores reach them nowhere else.

        Return the sequences that start again. Later steps in flight must ignore their rows.
        """
        restarted = self._handle_failures(output)
        scored = [entry for entry in output.prompt_scores if entry[0] not in restarted]
        for sequence, first_token, scores in scored:
            assert sequence.prompt_scores is not None
            if not isinstance(scores, SampleError):
                sequence.prompt_scores.write(first_token, scores)
        routed = self._record_routes(output, restarted) if self._cache.routes else []
        has_drafts = bool(output.verifications)
        self._cache.commit(
            [c for c in output.chunks if not c.drafts] if has_drafts else output.chunks
        )
        for sequence in [entry[0] for entry in scored] + routed:
            if sequence.is_answered():
                self._scheduler.finish(sequence, "length")

        logprobs, updated = output.logprobs, self._scheduler.updated
        for row, (owner, token) in enumerate(zip(output.sampled, output.token_ids, strict=True)):
            if owner is None or owner.status == "finished" or owner in restarted:
                continue
            owner.num_pending -= 1
            if row in output.survivors:
                owner.completion.add_survivors(output.survivors[row])
            owner.append_token(token, logprobs.get(row))
            if owner.status == "finished":  # type: ignore[comparison-overlap]
                self._scheduler.retire(owner)
            elif owner.streams:
                updated[owner] = None
        for verification in output.verifications:
            if verification.chunk.sequence.status == "running":
                self._verify(verification, output)
        return restarted

    def _verify(self, verification: Verification, output: StepOutput) -> None:
        """Take the tokens of a chunk with drafts, and give back all that its other rows hold."""
        chunk, sequence = verification.chunk, verification.chunk.sequence
        sequence.num_pending -= 1
        length = sequence.length
        if verification.has_mask:
            self._take_verified_tokens(verification, output)
        taken = sequence.tokens(length, sequence.length)
        accepted = sum(token == draft for token, draft in zip(taken, chunk.drafts, strict=False))
        for counter in (self._scheduler, sequence):
            counter.num_drafted_tokens += len(chunk.drafts)
            counter.num_accepted_tokens += accepted
        if not taken:  # A draft that overflows spoils the rows before it, so they run again alone.
            sequence.undrafted_length = length
        sequence.num_computed = sequence.length - 1
        if sequence.status == "finished":
            self._scheduler.retire(sequence)
        else:
            self._cache.roll_back(sequence)
            if taken and sequence.streams:
                self._scheduler.updated[sequence] = None

    def _take_verified_tokens(self, verification: Verification, output: StepOutput) -> None:
        """Treat each row as a plain step would, for as long as it had the input of that step.

        A row whose draw has failed is left to a plain step, which handles the failure.
        """
        chunk, sequence = verification.chunk, verification.chunk.sequence
        for number in range(len(chunk.drafts) + 1):
            if (row := verification.first_sampled_row + number) in output.failed_rows:
                return
            try:
                if number and sequence.sampling.ask_processors():
                    return  # This row was sampled without their edits. The next step applies them.
            except HookError as error:
                sequence.finish("error", error=SampleError("hook_failed", str(error)))
                return
            chunk.end = sequence.length
            self._cache.commit([chunk])
            if sequence.routes and output.routed_experts is not None:
                ids = output.routed_experts[verification.first_row + number, None]
                sequence.routes.extend(chunk.end - 1, ids)
            if row in output.survivors:
                sequence.completion.add_survivors(output.survivors[row])
            sequence.append_token(token := output.token_ids[row], output.logprobs.get(row))
            if sequence.status == "finished" or chunk.drafts[number : number + 1] != (token,):
                return

    def _record_routes(self, output: StepOutput, restarted: Collection[Sequence]) -> list[Sequence]:
        """Keep the experts that the step's rows went to. Return the sequences that ask for them."""
        assert self._cache.routes and output.slots is not None
        if (ids := output.routed_experts) is not None:
            self._cache.routes.write(output.slots, ids)
        asking, row = [], 0
        for chunk in output.chunks:
            sequence, first, row = chunk.sequence, row, row + chunk.end - chunk.start
            row += len(chunk.drafts)
            if sequence.routes is None or sequence.status == "finished" or sequence in restarted:
                continue
            if ids is None:
                problem = "the backend left routed_experts out of a step's result"
                self._scheduler.finish(sequence, "error", SampleError("step_failed", problem))
            elif not chunk.drafts:
                sequence.routes.extend(chunk.start, ids[first:row])
                asking.append(sequence)
        return asking

    def _handle_failures(self, output: StepOutput) -> set[Sequence]:
        """End the sequences whose rows have failed, and return those that get another try.

        NaN may have come from a cached block that another sequence spoiled. So a sequence that had
        borrowed blocks runs again without any, and fails only if it gets NaN by itself.
        """
        failures = {output.sampled[row]: error for row, error in output.failed_rows.items()}
        failures |= {one: e for one, _, e in output.prompt_scores if isinstance(e, SampleError)}
        restarted = set()
        for sequence, error in failures.items():
            if sequence is None or sequence.status == "finished":
                continue
            if error.code == "logits_not_finite" and self._cache.handle_nan(sequence):
                sequence.num_pending = 0
                if not sequence.output:
                    sequence.num_cached_tokens = 0
                    if sequence.routes:
                        sequence.routes.clear()
                self._scheduler.put_back(sequence)
                restarted.add(sequence)
                continue
            self._scheduler.finish(sequence, "error", error)
        return restarted
