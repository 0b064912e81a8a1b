"""The recipe's model and file."""
