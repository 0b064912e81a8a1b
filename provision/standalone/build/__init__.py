"""Code that runs under the environment's Python, which may be as old as 3.7 and has none of our libraries.

So these modules import only the standard library and each other, by relative imports.
"""
