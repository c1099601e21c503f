"""The server's own options, and its fixed limits."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Final

from fd_backends.sampling import LogprobsMode

MOST_BODY_BYTES: Final = 32 << 20
MOST_BRACKETS: Final = 500_000  # Decoding holds the GIL, and arrays and objects are its slow part.
MOST_EDITS: Final = 1 << 22
MOST_SAMPLES: Final = 256
MOST_LOGPROBS: Final = 1 << 22
MOST_TOKENIZED_CHARACTERS: Final = 4 << 20


@dataclass(frozen=True, kw_only=True, slots=True)
class ServerOptions:
    model_names: tuple[str, ...]
    """What `/v1/models` lists. Replies carry the first, and requests may name any model at all."""
    model_root: str | None = None
    """The model's hub name or folder, where clients look for its tokenizer; or the first name."""
    api_keys: tuple[str, ...] = ()
    max_concurrency: int = 2048
    """The most sequences that are being read, queued, run or sent."""
    max_logprobs: int = -1
    """The most top tokens at one position. -1 allows the whole vocabulary."""
    logprobs_mode: LogprobsMode = "raw_logprobs"
    chat_template: str | None = None
    trust_request_chat_template: bool = False
    guided_decoding: bool = True
    max_whitespace: int = 16
    log_requests: bool = False
    weights_dir: Path | None = None
    """Turns on the routes for weight updates, which read only under it. It needs `api_keys`."""
    client_timeout: float = 60.0
    """The seconds for which a body or a reply may stall before its client is dropped."""
