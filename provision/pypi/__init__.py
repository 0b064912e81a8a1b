"""Wraps uv: Python indexes, solving, installing and project metadata."""
