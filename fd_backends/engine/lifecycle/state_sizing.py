"""Choosing how many slots hold recurrent state, and so how many sequences can run at once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final

from fd_backends.contract import ConfigError
from fd_backends.engine.options import EngineOptions
from fd_backends.engine.speculation.config import read_speculative_config

_CACHED_SNAPSHOTS: Final = 128  # The prompts and replies of 64 chats that take turns.
_EMULATED_STATES: Final = 64  # An emulator may copy all of a layer's slots for each op.


@dataclass(frozen=True, slots=True)
class StateNeeds:
    """The slots that an engine with these options needs."""

    options: EngineOptions

    @property
    def _per_sequence(self) -> int:
        """One to work in, one for its reply's snapshot or a late mask, and one for its prompt's."""
        return 3 if self.options.enable_prefix_caching else 2

    @property
    def _per_draft(self) -> int:
        asked = self.options.speculative_config
        return 0 if asked is None else read_speculative_config(asked).num_speculative_tokens + 1

    @property
    def _shared(self) -> int:
        """A starting sequence may read one more snapshot and take another. One draft fits too."""
        return (2 if self.options.enable_prefix_caching else 0) + self._per_draft

    def max_sequences(self, num_states: int) -> int:
        """How many sequences may run at once."""
        assert self.options.max_num_seqs
        return min(self.options.max_num_seqs, (num_states - self._shared) // self._per_sequence)

    def count(self, state_bytes: int, share: int, limit: int) -> int:
        """How many slots to allocate: within `share` bytes if that works, and always in `limit`."""
        options, fewest = self.options, self._per_sequence + self._shared
        if not state_bytes:
            if options.num_state_slots:
                raise ConfigError("num_state_slots is set, but the model has no recurrent state")
            return 0
        assert options.max_num_seqs
        wanted = options.max_num_seqs * (self._per_sequence + self._per_draft) + self._shared
        wanted += _CACHED_SNAPSHOTS if options.enable_prefix_caching else 0
        if options.emulate:
            wanted = min(wanted, _EMULATED_STATES)
        count = options.num_state_slots or max(fewest, min(wanted, share // state_bytes))
        if count < fewest:
            raise ConfigError(
                f"num_state_slots={count}, but one sequence needs {fewest}, with its snapshots and "
                "drafts"
            )
        if count * state_bytes > limit:
            asked = f"num_state_slots={count}" if options.num_state_slots else None
            raise ConfigError(
                f"{asked or f'one sequence needs {count} slots of recurrent state'}, but only "
                f"{max(0, limit) // state_bytes} slots of {state_bytes:,} bytes fit beside "
                "the KV cache; allow the cache more memory, or do without prefix caching or drafts"
            )
        return count
