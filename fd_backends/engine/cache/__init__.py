"""The KV cache on the host's side: which blocks each sequence holds, and which prefixes remain."""
