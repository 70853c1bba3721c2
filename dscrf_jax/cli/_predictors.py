"""Loads the tagger of `dscrf tag` and `dscrf eval`, without JAX where NumPy is enough."""

from collections.abc import Sequence, Sized
from pathlib import Path

import numpy as np

from dscrf_jax import prediction
from dscrf_jax.batching import segment_offsets
from dscrf_jax.errors import InputError
from dscrf_jax.prediction import Predictor
from dscrf_jax.serialization import Arrays, Description, storage

# NumPy's recursions loop over the positions in Python. This many steps cost about as much as starting JAX.
_MAX_NUMPY_STEPS = 100_000


class PredictorSelector:
    """Loads a portable file or the directory of a tagger, and selects the implementation for each batch.

    The directory of a tagger of tokens starts as a `PortableTagger`, and becomes an estimator on long sequences.
    Any other directory is an estimator from the start, since sequences of dense frames are often long.

    Args:
        path: The value of `--model`.
        jax_flag: The name of a given flag that only an estimator supports, if there is one.

    Attributes:
        predictor: The current implementation. All have the same fitted attributes.

    Raises:
        InputError: The model is not a tagger, or it is a portable file and `jax_flag` is set.
    """

    predictor: Predictor

    def __init__(self, path: str, jax_flag: str | None = None) -> None:
        self._path = path
        self._step_count = 0
        self._saved_form: tuple[Description, Arrays] | None = None  # Set while the estimator is an alternative.
        if Path(path).is_file():
            self.predictor = prediction.load_portable_file(path)
            if jax_flag is not None:
                raise InputError(f"--{jax_flag} needs the model's directory, but {path} is a portable file")
            return
        description, arrays = storage.load(path)
        if jax_flag is None and prediction.is_token_tagger(description):
            self.predictor = prediction.restore_portable_tagger(path, description, arrays)
            self._saved_form = (description, arrays)
        else:
            self.predictor = _restore_tagger(path, description, arrays)

    def select_predictor(self, sequences: Sequence[Sized]) -> Predictor:
        """Returns the implementation for the next batch."""
        if self._saved_form is not None:
            frames_per_batch = prediction.choose_frames_per_batch(self.predictor.spec_)
            self._step_count += _estimate_step_count(list(map(len, sequences)), frames_per_batch)
            if self._step_count > _MAX_NUMPY_STEPS:
                self.predictor = _restore_tagger(self._path, *self._saved_form)
                self._saved_form = None
        return self.predictor


def _estimate_step_count(lengths: list[int], frames_per_batch: int) -> int:
    """Returns the sum of the maximum lengths in NumPy's batches."""
    batch_indices = segment_offsets(lengths) // frames_per_batch
    max_lengths = np.zeros(batch_indices[-1] + 1, int)
    np.maximum.at(max_lengths, batch_indices[:-1], np.array(lengths, int))
    return int(max_lengths.sum())


def _restore_tagger(path: str, description: Description, arrays: Arrays) -> Predictor:
    from dscrf_jax.cache import enable_compilation_cache

    enable_compilation_cache()
    from dscrf_jax.cli._models import check_model_class
    from dscrf_jax.estimators import Tagger, restore_estimator

    return check_model_class(Tagger, restore_estimator(path, description, arrays), path)  # type: ignore[type-abstract]
