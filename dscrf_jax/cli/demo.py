"""`dscrf demo`: compares the linear and the deep preset on dates that are spelled with handwritten digits."""

import datetime
import tempfile
import time
from typing import NamedTuple

import numpy as np

from dscrf_jax import plots
from dscrf_jax.cli._models import load_model
from dscrf_jax.cli._options import DemoOptions
from dscrf_jax.errors import ModelError
from dscrf_jax.estimators import DeepCRF
from dscrf_jax.serialization import storage

_TRAIN_IMAGE_COUNT = 1200
_TRAIN_DATE_COUNT = 600
_TEST_DATE_COUNT = 1000
_MAX_PIXEL_VALUE = 16
_START_DATE = datetime.date(1950, 1, 1)
_STOP_DATE = datetime.date(2030, 1, 1)


class _DateDataset(NamedTuple):
    """Each date's `(8, 64)` array of digit images, and its eight digits."""

    images: list[np.ndarray]
    digits: list[list[int]]


def run_demo(options: DemoOptions) -> None:
    """Runs `dscrf demo`."""
    from sklearn.datasets import load_digits

    if options.model:
        storage.check_target(options.model)
    images, digits = load_digits(return_X_y=True)
    images = images / _MAX_PIXEL_VALUE
    rng = np.random.default_rng(0)
    train_dates = _sample_dates(rng, _TRAIN_DATE_COUNT, images[:_TRAIN_IMAGE_COUNT], digits[:_TRAIN_IMAGE_COUNT])
    test_dates = _sample_dates(rng, _TEST_DATE_COUNT, images[_TRAIN_IMAGE_COUNT:], digits[_TRAIN_IMAGE_COUNT:])
    print(
        "Random dates from 1950 to 2029 (DDMMYYYY), spelled with scikit-learn's 8x8 handwritten digits.\n"
        f"{_TRAIN_DATE_COUNT} training dates draw on the first {_TRAIN_IMAGE_COUNT} images, "
        f"{_TEST_DATE_COUNT} held-out dates on the other {len(images) - _TRAIN_IMAGE_COUNT}.\n",
        flush=True,
    )
    _train_and_report("linear", train_dates, test_dates)
    tagger, predicted_digits = _train_and_report("deep", train_dates, test_dates)

    with tempfile.TemporaryDirectory() as temporary_directory:
        model_directory = options.model or temporary_directory
        tagger.save(model_directory)
        if load_model(DeepCRF, model_directory).predict(test_dates.images) != predicted_digits:
            raise ModelError("the restored model predicts differently from the one that was saved")
    destination_description = options.model or "a temporary directory"
    print(f"\nSaved the deep model to {destination_description} and restored it: the same predictions.")
    if options.plot:
        plots.save(plots.overview(tagger, test_dates.images, test_dates.digits), options.plot)


def _train_and_report(
    preset: str, train_dates: _DateDataset, test_dates: _DateDataset
) -> tuple[DeepCRF, list[list[int]]]:
    """Trains a preset, prints its error rates, and returns it with its predictions for `test_dates`."""
    start_time = time.perf_counter()
    tagger = DeepCRF(preset=preset).fit(train_dates.images, train_dates.digits)
    training_seconds = time.perf_counter() - start_time
    predicted_digits = tagger.predict(test_dates.images)
    is_error = np.array(predicted_digits) != np.array(test_dates.digits)
    model_name = f"{preset} CRF"
    print(
        f"{model_name:11} held-out error: {is_error.mean():6.2%} of digits, {is_error.any(1).mean():6.2%} of dates "
        f"(trained in {training_seconds:.0f} s)",
        flush=True,
    )
    return tagger, predicted_digits


def _sample_dates(rng: np.random.Generator, date_count: int, images: np.ndarray, digits: np.ndarray) -> _DateDataset:
    """Draws random dates, and for each of their digits a random image of that digit."""
    date_ordinals = rng.integers(_START_DATE.toordinal(), _STOP_DATE.toordinal(), date_count)
    date_digits = [list(map(int, f"{datetime.date.fromordinal(ordinal):%d%m%Y}")) for ordinal in date_ordinals]
    indices_by_digit = [np.flatnonzero(digits == digit) for digit in range(10)]
    return _DateDataset(
        [images[[rng.choice(indices_by_digit[digit]) for digit in date]] for date in date_digits], date_digits
    )
