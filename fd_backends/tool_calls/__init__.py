"""Tool calls, in the format that each model family's chat template teaches.

`formats` holds the formats as data, and `detection` chooses one. `conversation` brings tools and
earlier calls into the prompt. From the `CallRules` in `tools`, `fd_backends.guided` makes the
grammar that keeps new calls valid, and `parser` finds them in a reply.

transformers' response parser is not used: it returns calls only whole, rewrites their numbers, and
does not follow a `$ref` when it types an XML value.
"""
