"""The phrase-based decoder, which searches for the best translations of a sentence. Importing it requires numba."""

from dscrf_jax.translation.search._decoder import SearchSettings, decode_sentence

__all__ = ["SearchSettings", "decode_sentence"]
