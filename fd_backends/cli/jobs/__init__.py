"""Jobs over a file of JSON lines: `generate --input` and `score --input`."""
