"""Tool calls, in the format that each model family's chat template teaches.

`formats` holds the formats as data, and `detection` chooses one. `conversation` brings tools and
earlier calls into the prompt, `grammar` makes new calls valid, and `parser` finds them in a reply.
"""
