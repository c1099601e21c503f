"""Drafts that a test dictates: right, wrong or partly right."""

from conformance_tests.kit.models.tokenizer import TOKENIZER_SIZE
from fd_backends.engine.speculation.draft import Drafter, Guess

EVERY_GUESS = {"method": "ngram", "adaptive": False, "num_speculative_tokens": 4}


class Dictated(Drafter):
    """Knows each reply in advance, and is right at the positions where `pattern` has a 1."""

    def __init__(self, reply_of, pattern="1", wrong=lambda token: (token + 1) % TOKENIZER_SIZE):
        self.reply_of, self.pattern, self.wrong = reply_of, pattern, wrong

    def guess(self, drafts):
        return [self._guess(draft) for draft in drafts]

    def _guess(self, draft):
        position = draft.first_position + len(draft.tokens)
        token = [*self.reply_of(draft.sequence)[position:], 40][0]  # It runs past the reply's end.
        is_right = self.pattern[position % len(self.pattern)] == "1"
        return Guess(token if is_right else self.wrong(token), "dictated", 0.9)


def dictate(llm, *arguments, **options):
    llm.engine._started.speculator.drafter = Dictated(*arguments, **options)
    return llm
