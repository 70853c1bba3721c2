"""Phrase pairs: their extraction from aligned text, their scores, and the phrase table."""

from dscrf_jax.translation.phrases._ibm1_lexicon import Ibm1Lexicon as Ibm1Lexicon
from dscrf_jax.translation.phrases._ibm1_lexicon import compute_noisy_or_scores as compute_noisy_or_scores
from dscrf_jax.translation.phrases._scoring import phrase_table
from dscrf_jax.translation.phrases._table import MAX_PHRASE_LENGTH as MAX_PHRASE_LENGTH
from dscrf_jax.translation.phrases._table import ORIENTATIONS, SCORES, PhraseTable, read_table, write_table
from dscrf_jax.translation.phrases._table import gather_phrases as gather_phrases

__all__ = ["ORIENTATIONS", "SCORES", "PhraseTable", "phrase_table", "read_table", "write_table"]
