"""How text is cut into words before BPE. A GGUF file only names its rule, in `tokenizer.ggml.pre`.

The rules are llama.cpp's, so that the ids are too.
"""

from __future__ import annotations

from typing import Final, NamedTuple

from fd_backends.tokenizer.kimi import SPLIT_PATTERN as _KIMI


class Splitting(NamedTuple):
    """A rule, and the defaults that come with it."""

    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before has left."""
    whole_words: bool = False
    """Whether a word that is in the vocabulary becomes that token, whatever the merges say."""
    adds_bos: bool = False


_CONTRACTION: Final = "(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
_BEFORE_WORD: Final = r"[^\r\n\p{L}\p{N}]?"
_SPACES: Final = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT: Final = r"\p{N}"
_THREE_DIGITS: Final = r"\p{N}{1,3}"
_GPT2: Final = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _by_letters(number: str, letters: str = r"\p{L}") -> str:
    """GPT-4's rule: a word is a run of letters."""
    other = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return f"{_CONTRACTION}|{_BEFORE_WORD}[{letters}]+|{number}|{other}|{_SPACES}"


def _by_case(number: str, ending: str = "") -> str:
    """GPT-4o's rule: a capital begins a word. llama.cpp knows the case only of ASCII letters."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = (f"{_BEFORE_WORD}{upper}{a}{lower}{b}{ending}" for a, b in ("*+", "+*"))
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


_CJK: Final = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_V2: Final = (
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{10780}-\x{107bf}\x{16e40}-\x{1dfff}\x{10d0}-\x{10ff}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
    r"\s+\z",
    _CJK,
    r"\p{N}+",
)
_DEEPSEEK_V3: Final = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_BY_NAMES: Final = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo": Splitting((_GPT2,)),
    "smollm starcoder refact command-r exaone minerva-7b": Splitting((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3": Splitting(
        (_by_letters(_THREE_DIGITS),), whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_by_letters(_THREE_DIGITS),)),
    "glm4": Splitting((_by_letters(_THREE_DIGITS),), whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez": Splitting((_by_letters(_DIGIT),)),
    "qwen35": Splitting((_by_letters(_DIGIT, r"\p{L}\p{M}"),)),
    "tekken pixtral": Splitting((_by_case(_DIGIT),), whole_words=True, adds_bos=True),
    "gpt-4o": Splitting((_by_case(_THREE_DIGITS, f"{_CONTRACTION}?"),)),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    "deepseek-llm": Splitting(_DEEPSEEK_V2),
    "deepseek-v3": Splitting(_DEEPSEEK_V3),
    "kimi-k2": Splitting((_KIMI,)),
}
SPLITTINGS: Final = {name: rule for names, rule in _BY_NAMES.items() for name in names.split()}
