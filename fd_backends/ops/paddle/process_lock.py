"""The lock under which engines take turns with Paddle. It imports no framework."""

from __future__ import annotations

import threading
from typing import Final

PADDLE_LOCK: Final = threading.RLock()
"""Paddle has one current device for the whole process, and one graph capture, during which every
allocation and copy is treated as part of that graph."""
