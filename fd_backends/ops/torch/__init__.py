"""The portable ops in torch."""
