"""Scripts that run without provision installed: standard library only, on Python 3.7 and later."""
