"""The layers that model families are built from. Each declares its own weights."""
