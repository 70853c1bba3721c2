"""The prediction methods of all taggers, inference in NumPy, and the portable model. It does not import JAX."""

from dscrf_jax.prediction._column_check import check_columns
from dscrf_jax.prediction._hidden_states import get_hidden_decoding, score_hypotheses
from dscrf_jax.prediction._numpy_inference import GainMatrix, NumpyInference, choose_frames_per_batch
from dscrf_jax.prediction._outputs import Segment, Span
from dscrf_jax.prediction._portable import (
    PortableTagger,
    is_token_tagger,
    load_portable_file,
    restore_portable_tagger,
    write_portable_file,
)
from dscrf_jax.prediction._predictor import Pinned, Predictor
from dscrf_jax.prediction._prepared_model import Inference, PreparedModel
from dscrf_jax.prediction._saved_params import FIELD_NAME_BY_SAVED_KEY, read_layer_weights

__all__ = [
    "FIELD_NAME_BY_SAVED_KEY",
    "GainMatrix",
    "Inference",
    "NumpyInference",
    "Pinned",
    "PortableTagger",
    "Predictor",
    "PreparedModel",
    "Segment",
    "Span",
    "check_columns",
    "choose_frames_per_batch",
    "get_hidden_decoding",
    "is_token_tagger",
    "load_portable_file",
    "read_layer_weights",
    "restore_portable_tagger",
    "score_hypotheses",
    "write_portable_file",
]
