"""The error that ends the making of a kit."""


class KitError(Exception):
    """The kit cannot be made. The message says why, and is shown without a traceback."""
