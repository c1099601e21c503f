"""The OpenAI-compatible server. docs/server.md is the guide to it."""

from fd_backends.server.app import create_app
from fd_backends.server.options import ServerOptions

__all__ = ["ServerOptions", "create_app"]
