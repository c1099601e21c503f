"""The tiny models and tokenizers that the checks run."""
