"""CUDA build environments whose parts fit. The library's functions are in `provision.api`."""

__version__ = "0.1.0.dev0"
