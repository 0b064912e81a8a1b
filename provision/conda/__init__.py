"""Wraps rattler: conda channels, solving and installing."""
