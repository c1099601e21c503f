"""Turns text into token ids and back, and renders chat templates."""

from fd_backends.tokenizer.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
