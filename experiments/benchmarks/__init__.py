"""Timings beside the peers, each as a ratio taken in one run."""
