"""`Guide`: one reply's way through a grammar."""

from __future__ import annotations

import math
import time
from concurrent.futures import Future
from typing import Final, Literal

import numpy as np

from fd_backends.contract import Ints
from fd_backends.guided import bitmask
from fd_backends.guided.grammar import Grammar, GrammarError, Matcher, Vocabulary

GuideErrorCode = Literal["grammar_failed", "grammar_too_slow"]

CUT_SHORT: Final = "a stop string ended the reply before its constraint was met"
MASK_SECONDS: Final = 1.0
_SLOW_SECONDS: Final = 0.02  # A guide whose mask takes longer would hold up a batch.
_UNBATCHED_MASKS: Final = 16  # So many quick masks in a row clear it of that suspicion.


def _mask_of(matcher: Matcher, vocabulary: Vocabulary) -> Ints:
    words = np.zeros(bitmask.words_for(len(vocabulary.tokens)), np.int32)
    matcher.fill(words)
    return words


def next_tokens(matcher: Matcher, vocabulary: Vocabulary) -> tuple[Ints, bool]:
    """Return the mask over the model's ids, and whether the reply may end here."""
    words = _mask_of(matcher, vocabulary)
    [may_end] = bitmask.take(words[None], vocabulary.end)
    return bitmask.cut(words[None], vocabulary.model_size)[0], bool(may_end)


def accepts(grammar: Grammar, vocabulary: Vocabulary, text: str) -> bool:
    """Tell whether the masks would let a reply be exactly this text."""
    data = b" " * vocabulary.drops_first_space + text.encode()
    matcher, tokens = grammar.new_matcher(), vocabulary.tokenize(data)
    try:
        whole = b"".join(vocabulary.tokens[token] for token in tokens) == data
        return whole and all(map(matcher.accept, tokens)) and next_tokens(matcher, vocabulary)[1]
    except GrammarError:
        return False


class Guide:
    """Follows one reply's tokens through its grammar. `MaskFiller` has it make its masks."""

    def __init__(
        self, grammar: Grammar, vocabulary: Vocabulary, continues_text: bool = False
    ) -> None:
        self.vocabulary = vocabulary
        self.keeps_first_space = False
        """Whether a space that starts the answer is part of it. It is known with the first mask."""
        self._continues_text = continues_text
        self.error: str | None = None
        """Why the reply cannot go on, in words for the user. The first failure is kept."""
        self.error_code: GuideErrorCode | None = None
        """The kind of that failure, for programs."""
        self.busy = False
        """True while a worker thread owns the matcher."""
        self.matcher: Matcher | None = None
        self.tokens: list[int] = []
        self.accepted = 0
        """How many of the tokens the matcher has seen."""
        self.unbatched_masks_left = 1
        """How many masks it must still make by itself before it may join a batch."""
        self.waiting_mask: Ints | None = None
        """The next mask, if it was made outside the step's buffer."""
        self.grammar = grammar
        self._started = math.inf

    def advance(self, token: int) -> None:
        """Note a drawn token. The matcher sees it later, when the next mask is made."""
        self.tokens.append(token)
        self.waiting_mask = None

    @property
    def is_slow(self) -> bool:
        """Whether one of its recent masks would have held up a batch."""
        return self.unbatched_masks_left > 1

    def twin(self) -> Guide:
        """A new guide at the start of the same answer."""
        return Guide(self.grammar, self.vocabulary, self._continues_text)

    def rewind(self, count: int) -> None:
        """Forget all but the first `count` tokens. It must not be busy."""
        del self.tokens[count:]
        self.waiting_mask = None
        if self.accepted and not count and self.vocabulary.drops_first_space:
            self.start_again()  # The first token may have taken a space with it.
        elif self.matcher and self.accepted > count:
            try:
                self.matcher.roll_back(self.accepted - count)
            except Exception as error:
                self._fail("grammar_failed", f"the grammar cannot be rolled back: {error}")
            self.accepted = count

    def start_again(self) -> None:
        """Give up a matcher that is stuck in a batch, or failed there. A new one will catch up."""
        self.matcher, self.accepted, self.unbatched_masks_left = None, 0, 1

    def make_mask(self) -> None:
        """Catch up with the tokens and make the next mask, in the calling worker thread."""
        try:
            self._started = time.monotonic()
            self.matcher = self.matcher or self._new_matcher()
            for token in self.tokens[self.accepted :]:
                if self.error:  # It has run out of time, and nobody waits for the mask.
                    raise GrammarError(self.error)
                self._started = time.monotonic()  # The time limit is for each token.
                if not self.matcher.accept(token):
                    raise GrammarError(f"it refused token {token}, which its mask had allowed")
            self.accepted = len(self.tokens)
            self.waiting_mask = _mask_of(self.matcher, self.vocabulary)
            slow = time.monotonic() - self._started > _SLOW_SECONDS
            self.unbatched_masks_left = _UNBATCHED_MASKS if slow else self.unbatched_masks_left - 1
            if self.vocabulary.drops_first_space and not self.accepted:
                # A batch cannot take the first token.
                self.unbatched_masks_left = max(self.unbatched_masks_left, 1)
        except BaseException as error:  # A panic in Rust is no Exception.
            self._fail("grammar_failed", f"the grammar failed: {error}")
        self._started, self.busy = math.inf, False

    def _new_matcher(self) -> Matcher:
        """Decide whether a tokenizer that drops a text's first space does so for this answer.

        The space stays if the constraint demands one, or if it allows one after earlier text.
        """
        matcher, vocabulary = self.grammar.new_matcher(), self.vocabulary
        if not vocabulary.drops_first_space:
            return matcher
        matcher.accept(vocabulary.space)  # It now stands at the constraint's own start.
        first, spaced = _mask_of(matcher, vocabulary), vocabulary.starting_with_space
        allows, demands = (first & spaced).any(), not (first & ~spaced).any()
        self.keeps_first_space = bool(allows and (demands or self._continues_text))
        return matcher if self.keeps_first_space else self.grammar.new_matcher()

    def check_deadline(self) -> None:
        """Set `error` if the mask that is being made has taken too long."""
        if time.monotonic() - self._started > MASK_SECONDS:
            self._fail(
                "grammar_too_slow",
                f"the grammar took more than {MASK_SECONDS:g} s for one token; simplify it",
            )

    def _fail(self, code: GuideErrorCode, message: str) -> None:
        if self.error_code is None:
            self.error_code = code  # First, since another thread reads it once it sees `error`.
            self.error = message

    def check(self, text: str, *, cut: bool) -> Future[str | None]:
        """Start validating a finished reply. `cut` says that a stop string ended it.

        The future gives why the reply breaks the constraint, or None. It never raises, and is done
        within `reply_checker.CHECK_SECONDS`: a reply that cannot be checked by then counts as a
        violation. Cancelling the future stops the work. Its callbacks may run in another thread.
        """
        return self.grammar.check(text, cut)
