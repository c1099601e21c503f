"""`Speculator`: deciding which drafts each step verifies."""

from __future__ import annotations

from collections import abc
from typing import Final
from weakref import WeakKeyDictionary

from fd_backends.engine.cache.manager import CacheManager
from fd_backends.engine.scheduling.sequence import Sequence
from fd_backends.engine.scheduling.step import Chunk
from fd_backends.engine.speculation.acceptance import Acceptance
from fd_backends.engine.speculation.backoff import Backoff
from fd_backends.engine.speculation.config import SpeculativeConfig
from fd_backends.engine.speculation.costs import Payoff, StepCosts
from fd_backends.engine.speculation.draft import Draft, Drafter, Guess
from fd_backends.engine.speculation.lookahead import GrammarLookahead, forced_guesses
from fd_backends.guided import bitmask

_ANY_GUESS: Final = Guess(-1, "any", prior=0.7)
"""Stands for a guess that the drafter has yet to make."""
_BEST_CHANCE: Final = 0.9  # Hardly any kind of guess is right more often.
_HOST_SECONDS_PER_STEP: Final = 1e-3  # About what overlapping two steps hides.
_NOTABLE_SHARE: Final = 0.02
_TRIAL_STEPS: Final = 8
_USUAL_REPLY: Final = 64  # The tokens that a reply is expected to go on for, at the least.
_USUAL_SAVING: Final = 0.5  # The share of a reply's time that a good draft model saves.


class Speculator:
    """Adds drafts to a step's decoding chunks, for as long as each raises the expected speed.

    A draft is worth its row if its chance of being accepted outweighs the row's time. Chances are
    learned for each sequence, starting from those of all. Without `costs`, every guess is verified.
    """

    def __init__(
        self,
        config: SpeculativeConfig,
        drafter: Drafter,
        pieces: abc.Sequence[bytes],
        *,
        max_rows: int,
        max_sampled_rows: int,
        overlaps: bool,
        costs: StepCosts | None = None,
        drafter_costs: StepCosts | None = None,
    ) -> None:
        self.drafter = drafter
        self._config, self._pieces = config, pieces
        self._max_rows, self._max_sampled_rows = max_rows, max_sampled_rows
        self._overlaps, self._costs, self._drafter_costs = overlaps, costs, drafter_costs
        self._of_all = Acceptance(memory=100, prior_weight=3)
        self._of_each = WeakKeyDictionary[Sequence, Acceptance]()
        self._rest = Backoff(4, 64)
        """Lets steps overlap again while drafts gain less than that would."""
        self._trial_steps = self._trial_tokens = self._trial_gain = 0
        self._probe = Backoff(16, 256)
        """Has a draft model guess now and then while it does not pay, since the text may change."""
        self.reset()

    def reset(self) -> None:
        """Forget whatever a failed step may have left half done."""
        self._lookahead = GrammarLookahead()

    def wants_step(self, running: abc.Collection[Sequence]) -> bool:
        """Whether the next step may get drafts. It then needs the last step's tokens first."""
        self._lookahead.check_late_masks()
        count = len(running)
        return (
            0 < count < min(self._max_sampled_rows, self._config.disable_by_batch_size or count + 1)
            and Payoff(self._costs, count, count).gain(_BEST_CHANCE) > 0
            and any((s.output or s.num_pending) and s.sampling.takes_drafts for s in running)
            and not self._rest.is_waiting()
        )

    def draft(self, chunks: list[Chunk], cache: CacheManager) -> list[Draft]:
        """Fill in `Chunk.drafts`. Return the drafts, the empty ones too, for `learn`."""
        if not (drafts := [Draft(chunk) for chunk in chunks if _takes_drafts(chunk)]):
            return []
        rows, sampled = sum(c.end - c.start for c in chunks), sum(c.samples for c in chunks)
        room = min(self._max_rows - rows, self._max_sampled_rows - sampled)
        payoff = Payoff(self._costs, sampled, rows)
        growing = self._with_masks(drafts) if room and payoff.gain(_BEST_CHANCE) > 0 else []
        while room and (growing := [draft for draft in growing if self._may_grow(draft)]):
            guesses = self._guess(growing, payoff)
            chances = {d: d.chance * self._rate(d.sequence, guess) for d, guess in guesses.items()}
            grown = []
            for draft in sorted(chances, key=chances.__getitem__, reverse=True)[:room]:
                token, chance = guesses[draft].token, chances[draft]
                end = draft.sequence.length + len(draft.tokens) + 1
                if (
                    payoff.gain(chance) > 0
                    and (state := draft.states[-1].after_draft(token))
                    and cache.allocate_draft(draft.sequence, end)  # A draft preempts nobody.
                ):
                    draft.tokens.append(token)
                    draft.states.append(state)
                    draft.chance = chance
                    payoff.add_row(chance)
                    grown.append(draft)
            growing = self._with_masks(grown)
            room -= len(growing)
        for draft in drafts:
            draft.chunk.drafts = tuple(draft.tokens)
        return drafts

    def _may_grow(self, draft: Draft) -> bool:
        """The last drafted row draws a token too, and that must be within `max_tokens`."""
        left = draft.sequence.max_tokens - draft.first_position - 1
        return len(draft.tokens) < min(left, self._config.num_speculative_tokens)

    def _with_masks(self, drafts: list[Draft]) -> list[Draft]:
        """A token whose row has no grammar mask cannot be verified, so its draft ends before it."""
        if not (lacking := set(self._lookahead.add_masks(drafts))):
            return drafts
        for draft in lacking:
            if draft.tokens:
                del draft.tokens[-1], draft.states[-1]
        return [draft for draft in drafts if draft not in lacking]

    def _guess(self, drafts: list[Draft], payoff: Payoff) -> dict[Draft, Guess]:
        """Forced text comes first, then the drafter's guess if the grammar allows it."""
        forced = {d: forced_guesses(d.masks[-1], self._pieces) for d in drafts if d.masks}
        unsure = [draft for draft in drafts if not (draft in forced and forced[draft][0])]
        asked = self._worth_asking(unsure, payoff)
        answers = dict(zip(asked, self.drafter.guess(asked), strict=True)) if asked else {}
        guesses = {}
        for draft in drafts:
            answer, (sure, weak) = answers.get(draft), forced.get(draft, (None, None))
            if answer and draft.masks and not bitmask.allows(draft.masks[-1], answer.token):
                answer = None
            if guess := sure or answer or weak:
                guesses[draft] = guess
                draft.guesses.append((guess, guess is answer))
        return guesses

    def _worth_asking(self, drafts: list[Draft], payoff: Payoff) -> list[Draft]:
        """The drafts for which a step of the draft model is likely to gain more than it costs."""
        if (costs := self._drafter_costs) is None or not drafts:
            return drafts
        drafts = [draft for draft in drafts if self._can_repay_backlog(draft, payoff, costs)]
        if not drafts:
            return []
        gains = {d: payoff.gain(d.chance * self._rate(d.sequence, _ANY_GUESS)) for d in drafts}
        each = payoff.price(costs(len(drafts) + 1) - costs(len(drafts)))
        asked = [draft for draft in drafts if gains[draft] > each]
        if asked and sum(gains[draft] for draft in asked) > payoff.price(costs(len(asked))):
            self._probe.reset()
            self._probe.wait()
        elif (
            not drafts[0].tokens
            and len(drafts) * payoff.gain(_BEST_CHANCE) > payoff.price(costs(len(drafts)))
            and not self._probe.is_waiting()
        ):
            asked = [max(drafts, key=gains.__getitem__)]
            self._probe.wait()
        else:
            return []
        payoff.add_seconds(costs(len(asked)))
        return asked

    def _can_repay_backlog(self, draft: Draft, payoff: Payoff, costs: StepCosts) -> bool:
        """Whether the rest of a reply would make up for the draft model's reading of its prompt.

        The longer a reply has been, the longer it is expected to go on.
        """
        sequence, done = draft.sequence, draft.first_position
        if draft.tokens or (backlog := self.drafter.backlog(sequence)) <= 1:
            return True
        ahead = min(sequence.max_tokens - done, max(_USUAL_REPLY, done))
        return payoff.price(costs(backlog) - costs(1)) < ahead * _USUAL_SAVING

    def _rate(self, sequence: Sequence, guess: Guess) -> float:
        rate, own = self._of_all.rate(guess.kind, guess.prior), self._of_each.get(sequence)
        return own.rate(guess.kind, rate) if own else rate

    def learn(self, drafts: list[Draft]) -> None:
        """Compare a step's guesses with the tokens that came. That needs no row for a guess."""
        for draft in drafts:
            sequence = draft.sequence
            tokens = sequence.output[draft.first_position :]
            self._trial_gain += max(0, len(tokens) - 1)
            for (guess, by_drafter), token in zip(draft.guesses, tokens, strict=False):
                own = self._of_each.setdefault(sequence, Acceptance(memory=20, prior_weight=1.5))
                for kind in (guess.kind, _ANY_GUESS.kind) if by_drafter else (guess.kind,):
                    own.record(kind, guess.token == token)
                    self._of_all.record(kind, guess.token == token)
        if self._overlaps and self._costs:
            self._weigh_against_overlap(len(drafts), self._costs)

    def _weigh_against_overlap(self, num_drafts: int, costs: StepCosts) -> None:
        """A step that may have drafts cannot overlap, and on a quick device that is a real loss."""
        self._trial_steps += 1
        self._trial_tokens += num_drafts
        if self._trial_steps == _TRIAL_STEPS:
            loss = _HOST_SECONDS_PER_STEP / (costs(num_drafts) + _HOST_SECONDS_PER_STEP)
            if loss > _NOTABLE_SHARE and self._trial_gain < loss * self._trial_tokens:
                self._rest.wait()
            else:
                self._rest.reset()
            self._trial_steps = self._trial_tokens = self._trial_gain = 0


def _takes_drafts(chunk: Chunk) -> bool:
    sequence = chunk.sequence
    return (
        chunk.samples
        and chunk.end - chunk.start == 1
        and bool(sequence.output)
        and sequence.length != sequence.undrafted_length
        and not sequence.num_nan_blocks
        and sequence.sampling.takes_drafts
    )
