"""Compatibility rules, the checker and stack selection. Uses neither the network nor the host."""
