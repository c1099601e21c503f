"""Every op in plain Paddle, for any device that Paddle can drive."""
