"""Grammars that are written here, in the Lark dialect that llguidance reads."""
