"""Gaussian mixtures and HMMs: their training by EM, and their exact conversion to and from log-linear form."""

from dscrf_jax.generative._conversions import crf_to_hmm, hmm_to_crf, to_log_linear, to_mixtures
from dscrf_jax.generative._em import DEFAULT_ROUNDS as DEFAULT_ROUNDS
from dscrf_jax.generative._em import fit_mixtures
from dscrf_jax.generative._estimation import Covariance as Covariance
from dscrf_jax.generative._estimation import Form, split
from dscrf_jax.generative._hmm import HMM, Discrete
from dscrf_jax.generative._hmm import estimate_feature_ranges as estimate_feature_ranges
from dscrf_jax.generative._hmm_training import count_hmm, fit_hmm, flat_start
from dscrf_jax.generative._lda import Projection, lda, spliced
from dscrf_jax.generative._mixtures import Mixtures

__all__ = [
    "HMM",
    "Discrete",
    "Form",
    "Mixtures",
    "Projection",
    "count_hmm",
    "crf_to_hmm",
    "fit_hmm",
    "fit_mixtures",
    "flat_start",
    "hmm_to_crf",
    "lda",
    "spliced",
    "split",
    "to_log_linear",
    "to_mixtures",
]
