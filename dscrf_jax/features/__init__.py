"""Feature extraction: converts raw tokens, feature dicts, dense arrays and audio to NumPy arrays.

`fit_pipeline` learns a `Pipeline` from training sequences, and `Pipeline.encode` converts new sequences to `Frames`.
Importing this package does not import JAX.
"""

# `__all__` lists the API reference. The other imports serve the rest of the package, or are released helpers.
# ruff: noqa: F401

from dscrf_jax.features._audio import FrontEnd, deltas, normalize_clip
from dscrf_jax.features._basis_functions import monomials, polynomial, spline_weights
from dscrf_jax.features._cached_encoders import CachedEncoder
from dscrf_jax.features._dataframes import find_column_names, get_column_names
from dscrf_jax.features._extractors import WHOLE_VALUE_VIEWS as WHOLE_VALUE_VIEWS
from dscrf_jax.features._frames import Frames, locate_frame, place
from dscrf_jax.features._gazetteer import Gazetteer
from dscrf_jax.features._outliers import (
    FeatureRanges,
    find_corrupt_rows,
    is_outside,
    remove_corrupt_values,
    remove_outliers,
)
from dscrf_jax.features._overflow import Overflow
from dscrf_jax.features._packed_names import PackedNames
from dscrf_jax.features._pipeline import VOCABULARY_FIELDS, Features, Pipeline, fit_pipeline
from dscrf_jax.features._scaling import (
    Scaling,
    compute_constant_bounds,
    compute_moments,
    fit_scaling,
    fit_vector_scaling,
)
from dscrf_jax.features._sequences import RawSequence as RawSequence
from dscrf_jax.features._sequences import join_tokens, lengths_of, read_arrays, read_vectors, to_token_rows
from dscrf_jax.features._silence import Timeline
from dscrf_jax.features._step_tables import StepTable, fit_table_encoder, format_category, is_missing_value
from dscrf_jax.features._template import Template, text_template
from dscrf_jax.features._temporal import TemporalFeatures, fit_temporal_features
from dscrf_jax.features._tokenizer import Tokenizer, fit_tokenizer, tokenize
from dscrf_jax.features._vocabulary import frequent, intern, known_as, occurrences
from dscrf_jax.features._waveform import as_sample_array, check_audio_size

__all__ = [
    "Frames",
    "FrontEnd",
    "Gazetteer",
    "Pipeline",
    "Scaling",
    "StepTable",
    "Template",
    "TemporalFeatures",
    "Tokenizer",
    "deltas",
    "fit_pipeline",
    "fit_scaling",
    "frequent",
    "lengths_of",
    "monomials",
    "occurrences",
    "polynomial",
    "read_arrays",
    "read_vectors",
    "spline_weights",
    "text_template",
    "tokenize",
]
