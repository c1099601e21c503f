"""Speculative decoding: guessing a reply's next tokens, so that one step can verify several.

A draft only decides which rows a step computes. Each row is sampled as plain decoding would sample
it, so nothing in this package can change a result. `SequenceUpdater` accepts or rejects the rows.
"""
