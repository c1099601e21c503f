"""The handlers. Each reads a body through `requests`, and answers through `replies`."""
