"""Commands and rendering: the only package that prints or exits."""
