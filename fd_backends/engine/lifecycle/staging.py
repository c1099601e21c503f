"""Weight updates that arrive in pieces, and take effect all at once."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from typing_extensions import Self

from fd_backends.contract import ModelError
from fd_backends.engine.lifecycle.updates import Weights, checked_version
from fd_backends.engine.lora.adapter import LoraAdapter
from fd_backends.engine.lora.config import read_lora_config
from fd_backends.support.host_tensors import Arrays, Tensors, given_twice, host_arrays


class _Pieces:
    """Keeps copies of the pieces on the host. The engine sees none of them before the commit."""

    def __init__(self, version: str | int | None, lora_config: Any) -> None:
        self._version = checked_version(version)
        self._lora_config = None if lora_config is None else read_lora_config(lora_config)
        self._arrays: Arrays | None = {}
        self._lock = threading.Lock()

    @property
    def is_open(self) -> bool:
        """Whether it has been neither committed nor abandoned."""
        return self._arrays is not None

    def abandon(self) -> None:
        """Drop the pieces, and change nothing. Safe to repeat."""
        self._arrays = None

    def _add(self, tensors: Tensors | str, tensor: Any) -> None:
        held = self._held()
        piece = host_arrays({tensors: tensor} if isinstance(tensors, str) else tensors, copy=True)
        with self._lock:
            if repeated := [name for name in piece if name in held]:
                raise given_twice(repeated[0])
            held |= piece

    def _held(self) -> Arrays:
        if self._arrays is None:
            raise ModelError("this update has been committed or abandoned; begin another")
        return self._arrays

    def _whole(self, merged: bool | None) -> Weights:
        with self._lock:
            arrays = dict(self._held())
        if self._lora_config:
            return LoraAdapter(arrays, self._lora_config, merged=merged)
        if merged is not None:
            raise ModelError("merged is for an adapter, and this update has no lora_config")
        return arrays


class StagedUpdate(_Pieces):
    """A weight update that takes pieces. `LLM.begin_weight_update` makes one.

    As a context manager, it is committed at the end of the block, or abandoned if that raises.
    """

    def __init__(
        self, apply: Callable[..., str], version: str | int | None, lora_config: Any
    ) -> None:
        super().__init__(version, lora_config)
        self._apply = apply

    def add(self, tensors: Tensors | str, tensor: Any = None) -> None:
        """Take a bucket of named tensors, or one name and its tensor. They are copied at once."""
        self._add(tensors, tensor)

    def commit(self, *, version: str | int | None = None, merged: bool | None = None) -> str:
        """Replace every weight with the pieces, as `update_weights` does. Return the new version.

        After a `ModelError` nothing has changed, and missing pieces can still be added.
        `merged` is for an adapter, as in `LoraAdapter`.
        """
        whole = self._whole(merged)
        new = self._apply(whole, version=self._version if version is None else version)
        self.abandon()
        return new

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if failure is None and self.is_open:
                self.commit()
        finally:
            self.abandon()


class AsyncStagedUpdate(_Pieces):
    """`StagedUpdate` for `AsyncLLM`, with `async with`."""

    def __init__(
        self, apply: Callable[..., Awaitable[str]], version: str | int | None, lora_config: Any
    ) -> None:
        super().__init__(version, lora_config)
        self._apply = apply

    async def add(self, tensors: Tensors | str, tensor: Any = None) -> None:
        """Take a bucket of named tensors, or one name and its tensor, and copy them."""
        await asyncio.to_thread(self._add, tensors, tensor)

    async def commit(self, *, version: str | int | None = None, merged: bool | None = None) -> str:
        """Do what `StagedUpdate.commit` does."""
        whole = await asyncio.to_thread(self._whole, merged)
        new = await self._apply(whole, version=self._version if version is None else version)
        self.abandon()
        return new

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, failure: object, *_: object) -> None:
        try:
            if failure is None and self.is_open:
                await self.commit()
        finally:
            self.abandon()
