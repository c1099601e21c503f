"""Taking a scheduled step through the runner, and sampling its tokens."""
