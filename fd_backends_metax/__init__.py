"""The backend for MetaX C500 and C550, on Paddle."""

from typing import Final

VISIBLE_DEVICES: Final = "MACA_VISIBLE_DEVICES"
"""The environment variable that chooses which devices a process sees."""
