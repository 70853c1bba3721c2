"""Speech recognition and forced alignment with GMM-HMM and hybrid acoustic models. Needs the `speech` extra.

The design follows section 2 of Ney (2009), "Statistical Methods for Speech, Language and Image Processing: Achievements
and Open Problems".
"""

from dscrf_jax.speech._forced_aligner import ForcedAligner
from dscrf_jax.speech._lattice import Hypothesis, Lattice, Weights
from dscrf_jax.speech._lexicon import MissingWordsError
from dscrf_jax.speech._recogniser import DEFAULT_STAGES as DEFAULT_STAGES
from dscrf_jax.speech._recogniser import Recogniser
from dscrf_jax.speech._rover import vote
from dscrf_jax.speech._scored_alignment import ScoredAlignment
from dscrf_jax.speech._timings import Alignment, Interval
from dscrf_jax.speech._training import STAGES
from dscrf_jax.speech._unknown_words import guess_pronunciations
from dscrf_jax.speech._word_errors import WordErrors, word_errors

__all__ = [
    "STAGES",
    "Alignment",
    "ForcedAligner",
    "Hypothesis",
    "Interval",
    "Lattice",
    "MissingWordsError",
    "Recogniser",
    "ScoredAlignment",
    "Weights",
    "WordErrors",
    "guess_pronunciations",
    "vote",
    "word_errors",
]
