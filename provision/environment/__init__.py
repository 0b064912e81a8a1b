"""The prefix, the toolkit view and activation."""
