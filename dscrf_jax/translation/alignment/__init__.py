"""Unsupervised word alignment with IBM Models 1 to 5 and the HMM alignment model."""

from dscrf_jax.translation.alignment._aligner import DECODING_METHODS as DECODING_METHODS
from dscrf_jax.translation.alignment._aligner import Aligner, WordPairs
from dscrf_jax.translation.alignment._links import SYMMETRIZATION_HEURISTICS as SYMMETRIZATION_HEURISTICS
from dscrf_jax.translation.alignment._links import Gold, alignment_error, format_links, read_links, symmetrise
from dscrf_jax.translation.alignment._links import Links as Links
from dscrf_jax.translation.alignment._plotting import plot_alignment

__all__ = [
    "Aligner",
    "Gold",
    "WordPairs",
    "alignment_error",
    "format_links",
    "plot_alignment",
    "read_links",
    "symmetrise",
]
