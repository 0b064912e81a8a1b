"""Tiny real packages, and a loopback mirror that serves them. Only `fixtures` needs pytest."""
