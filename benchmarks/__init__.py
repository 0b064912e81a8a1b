"""Benchmarks. Each reports ratios from one run; `docs/benchmarks.md` has the method."""
