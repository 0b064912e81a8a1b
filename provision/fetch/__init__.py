"""Fetches package archives and git repositories into the cache."""
