"""Errors, progress events, the subprocess runner and file handling."""
