"""Takes an answer out of the tags that some families write around it, such as `<response>`."""

from __future__ import annotations


def start_of_held_text(text: str, marker: str) -> int:
    """Return where the end of `text` begins that is whitespace, and then perhaps part of `marker`.

    A stream holds that end back, since the next delta may complete the marker.
    """
    places = range(max(0, len(text) - len(marker)), len(text) + 1)
    return len(text[: next(at for at in places if marker.startswith(text[at:]))].rstrip())


class AnswerUnwrapper:
    """Removes, delta by delta, the tag that starts an answer and the tag that ends it.

    The whitespace beside the tags goes too. A tag in the middle of an answer is text, and stays.
    """

    def __init__(self, opening: str, closing: str) -> None:
        self._opening = opening
        self._closing = closing
        self._has_started = False
        self._held = ""

    def read(self, text: str, *, last: bool) -> str:
        """Take the next delta, and return the part of the answer that is now certain."""
        text = self._held + text
        if not self._has_started:
            inside = text.lstrip().removeprefix(self._opening).lstrip()
            if not last and (not inside or self._opening.startswith(text.lstrip())):
                self._held = text
                return ""
            text, self._has_started = inside, True
        if not self._closing:
            self._held = ""
            return text
        trimmed = text.rstrip()
        if trimmed.endswith(self._closing):
            end = len(trimmed.removesuffix(self._closing).rstrip())
        else:
            end = len(trimmed) if last else start_of_held_text(text, self._closing)
        self._held = text[end:]
        return text[:end]
