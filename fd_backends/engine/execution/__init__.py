"""The third stop: a scheduled step goes through the runner, and its tokens are sampled."""
