"""The lock's model and file."""
