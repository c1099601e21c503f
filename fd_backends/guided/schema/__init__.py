"""JSON schemas: one plain form, the rewrites that each grammar engine needs, and validation."""
