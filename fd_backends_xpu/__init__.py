"""The backend for Kunlunxin P800 (XPU3), on Paddle."""

from typing import Final

VISIBLE_DEVICES: Final = "XPU_VISIBLE_DEVICES"
"""The environment variable that chooses which devices a process sees."""
