"""Probe programs: compiling them, running them and reporting."""
