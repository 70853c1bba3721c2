"""Back-off n-gram language models: training, interpolation, scoring and ARPA files.

All scores are natural logarithms. Only ARPA files hold base-10 logarithms.

A decoder converts a model with `automaton`, and walks it with `dscrf_jax.ngram.stepping.step`. Only that module needs
numba.

Examples:
    >>> model = train([["a", "b"], ["a", "c"]], order=2)
    >>> bool(model.score([["a", "b"]])[0] > model.score([["b", "a"]])[0])
    True
"""

from dscrf_jax.ngram._arpa import read_arpa, write_arpa
from dscrf_jax.ngram._automaton import Automaton, automaton
from dscrf_jax.ngram._interpolation import interpolation_weights, mix
from dscrf_jax.ngram._model import END as END
from dscrf_jax.ngram._model import NEVER, Model
from dscrf_jax.ngram._model import START as START
from dscrf_jax.ngram._model import UNKNOWN as UNKNOWN
from dscrf_jax.ngram._training import SMOOTHINGS as SMOOTHINGS
from dscrf_jax.ngram._training import train
from dscrf_jax.ngram._word_index import WordIndex as WordIndex
from dscrf_jax.ngram._word_index import normalize_word as normalize_word

__all__ = [
    "NEVER",
    "Automaton",
    "Model",
    "automaton",
    "interpolation_weights",
    "mix",
    "read_arpa",
    "train",
    "write_arpa",
]
