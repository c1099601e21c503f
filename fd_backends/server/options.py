"""The server's own options, and its fixed limits."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from fd_backends.contract import ConfigError

MAX_BODY_BYTES: Final = 32 << 20
MAX_BRACKETS: Final = 500_000  # Decoding holds the GIL, and arrays and objects are its slow part.
MAX_SAMPLES: Final = 256
MAX_LOGPROBS: Final = 1 << 20
MAX_SEQUENCES: Final = 1024  # Half of the default queue, so that one request cannot fill it.
MAX_PROMPT_TOKENS: Final = 1 << 21  # Over all sequences, since each may repeat or penalize its own.
MAX_TOKENIZED_BYTES: Final = 2 << 20  # A byte may be a token, for which a tokenizer needs 300.


@dataclass(frozen=True, kw_only=True, slots=True)
class ServerOptions:
    """Configures the HTTP server. The engine is configured apart, by `EngineOptions`."""

    model_names: tuple[str, ...]
    """The names that `/v1/models` lists. Replies carry the first; a request may give any name."""
    model_root: str | None = None
    """The hub name or folder where clients find the tokenizer. The default is the first name."""
    api_keys: tuple[str, ...] = ()
    """The Bearer tokens that are accepted. If there are none, no key is asked for."""
    admin_key: str | None = None
    """The only key for the routes of `weights_dir`. Without it, a sole API key serves for them."""
    max_concurrency: int = 2048
    """The most sequences that are being read, queued, run or sent."""
    max_logprobs: int = 20
    """The most top tokens at one position. -1 allows the whole vocabulary."""
    trust_request_chat_template: bool = False
    """Whether a request may bring its own chat template, which is a program."""
    guided_decoding: bool = True
    """If false, a request with a constraint is refused."""
    max_whitespace: int = 16
    """The longest run of whitespace between two tokens of guided JSON."""
    log_requests: bool = False
    """Whether to log the body of each request for generation, with its prompt."""
    weights_dir: Path | None = None
    """Turns on the routes for weight updates, which read only under it. It needs a key."""
    client_timeout: float = 60.0
    """The seconds for which a body or a reply may stall before its client is dropped."""
    log_stats: bool = True
    """Whether to log the throughput and the load every ten seconds, while there is work."""

    def __post_init__(self) -> None:
        check_keys(self.api_keys, self.admin_key, updates_weights=bool(self.weights_dir))


def check_key(source: str, key: str) -> str:
    """Refuse a key that no client could send. `source` is the flag or variable that gave it."""
    if not key.strip():
        raise ConfigError(f"{source} is empty; give a key, or leave it out to ask for none")
    if key != key.strip():
        raise ConfigError(f"{source} starts or ends with white space, which a header cannot carry")
    return key


def check_keys(api_keys: Collection[str], admin_key: str | None, *, updates_weights: bool) -> None:
    """Raise `ConfigError` unless the keys keep clients away from the weights."""
    if isinstance(api_keys, str):
        raise ConfigError("api_keys must be a tuple of keys, and not one string")
    for key in api_keys:
        check_key("--api-key", key)
    if admin_key is not None:
        if check_key("--admin-key", admin_key) in api_keys:
            raise ConfigError("--admin-key must differ from every --api-key")
    elif updates_weights and not api_keys:
        raise ConfigError("--weights-dir needs --admin-key, or one API key in --api-key")
    elif updates_weights and len(set(api_keys)) > 1:
        raise ConfigError(
            "with several API keys, --weights-dir needs --admin-key, or each client could replace "
            "the weights"
        )
