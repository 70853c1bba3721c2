"""Runners that reproduce the tables in docs/results.md. Run one with `python -m experiments.NAME`."""
