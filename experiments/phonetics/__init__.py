"""Runners for forced alignment from raw transcripts and the CMU Pronouncing Dictionary."""
