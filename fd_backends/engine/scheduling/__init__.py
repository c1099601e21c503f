"""Which sequences run in each step, and what a step does to them."""
