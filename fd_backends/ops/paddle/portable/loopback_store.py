"""Paddle's rendezvous store, on the loopback interface alone.

Paddle has no setting for the store's address: its rank 0 listens on every interface. So every rank
joins the store as a client, and rank 0 starts Paddle's own server on a socket that is bound here.
That server has no Python binding, and is called by its C++ names.
"""

from __future__ import annotations

import ctypes
import os
import socket
from typing import Final

import paddle

from fd_backends.contract import BackendUnavailableError, Rank

# From paddle/phi/core/distributed/store/tcp_store.h.
_CREATE: Final = "_ZN3phi11distributed6detail12MasterDaemon12createDaemonEiii"
_START: Final = "_ZN3phi11distributed6detail12DaemonThread5startEv"
_TIMEOUT_SECONDS: Final = 900  # Paddle's own default.


class _UniquePointer(ctypes.Structure):
    """A returned `std::unique_ptr`. C++ returns it through memory, as C does a struct this big."""

    _fields_ = (("address", ctypes.c_void_p), ("padding", ctypes.c_void_p * 3))


def connect(rank: Rank) -> None:
    """Make the process's one store, which Paddle's process groups then use.

    The environment must already name the store's address and the number of ranks.
    """
    if rank.index == 0:
        _serve(rank)
    os.environ["PADDLE_TRAINER_ID"] = "1"  # As rank 0, Paddle would start a server of its own.
    try:
        paddle.base.core.create_or_get_global_tcp_store()
    finally:
        os.environ["PADDLE_TRAINER_ID"] = str(rank.index)


def _serve(rank: Rank) -> None:
    """The server runs in a thread of Paddle's, until the process ends."""
    library = ctypes.CDLL(paddle.base.libpaddle.__file__)
    try:
        create, start = library[_CREATE], library[_START]
    except AttributeError as error:
        raise BackendUnavailableError(
            f"with Paddle {paddle.__version__}, the ranks' store cannot be kept on the loopback "
            f"interface ({error}); use Paddle 3.3 for tensor parallelism"
        ) from error
    create.restype, start.restype = _UniquePointer, None
    listener = socket.create_server(("127.0.0.1", rank.port))
    server = create(listener.detach(), rank.size, _TIMEOUT_SECONDS)
    start(ctypes.c_void_p(server.address))
