"""`dscrf classify`: gives each recording or array in a manifest one label."""

import time
import zipfile
from collections.abc import Mapping

import numpy as np

from dscrf_jax import io, plots, serialization
from dscrf_jax.cli import _devices
from dscrf_jax.cli._classify_series import ClassifierInput, read_classifier_input
from dscrf_jax.cli._models import load_model, save_model, summarize_training
from dscrf_jax.cli._options import ColumnOptions, collect_settings
from dscrf_jax.cli._output import print_message, print_results
from dscrf_jax.cli._reports import report_accuracy, report_predictions
from dscrf_jax.cli._system_options import (
    ClassifyEvalOptions,
    ClassifyExportOptions,
    ClassifyPredictOptions,
    ClassifyTrainOptions,
)
from dscrf_jax.errors import InputError, locate_errors
from dscrf_jax.estimators import DeepCRFClassifier
from dscrf_jax.features import FrontEnd


def train_classifier(options: ClassifyTrainOptions) -> None:
    """Runs `dscrf classify train`."""
    start_time = time.perf_counter()
    serialization.storage.check_target(options.model)
    examples = read_classifier_input(options.train, options.encoding, **collect_settings(options, ColumnOptions))
    print_message(f"{examples.description}, {len(set(examples.labels)):,} labels")
    with _devices.join_processes(options):
        classifier = DeepCRFClassifier(preset=options.preset, devices=_devices.resolve_devices(options))
        with locate_errors(file=options.train), examples.locate_errors():
            classifier.fit(examples.X, examples.labels, examples.groups)
    if not _devices.is_primary_process():
        return
    if classifier.pipeline_.table_encoder is None and any(map(io.read_sample_rate, examples.X)):
        print_message(f"per-clip normalisation is {_describe_normalization(classifier.front_end_)}")
    if classifier.result_.selected_model:
        print_message(f"selected features: {classifier.result_.selected_model}")
    save_model(classifier, options.model)
    print_results(summarize_training(classifier.result_, start_time), options.json)
    if options.plot:
        plots.save(plots.overview(classifier, examples.X), options.plot)


def predict_labels(options: ClassifyPredictOptions) -> None:
    """Runs `dscrf classify predict`."""
    classifier = load_model(DeepCRFClassifier, options.model)
    examples = read_classifier_input(options.manifest, options.encoding, classifier.pipeline_, is_labeled=False)
    probabilities = _predict_probabilities(classifier, examples)
    report_predictions(examples.names, classifier.classes_, probabilities, options.json)


def evaluate_classifier(options: ClassifyEvalOptions) -> None:
    """Runs `dscrf classify eval`."""
    classifier = load_model(DeepCRFClassifier, options.model)
    examples = read_classifier_input(options.manifest, options.encoding, classifier.pipeline_)
    report_accuracy(
        options.manifest,
        examples.labels,
        classifier.classes_,
        _predict_probabilities(classifier, examples),
        count_key="sequences",
        as_json=options.json,
        plot_path=options.plot,
    )


def export_posteriors(options: ClassifyExportOptions) -> None:
    """Runs `dscrf classify export`."""
    serialization.check_output_file(options.output)
    classifier = load_model(DeepCRFClassifier, options.model)
    examples = read_classifier_input(options.manifest, options.encoding, classifier.pipeline_, is_labeled=False)
    with examples.locate_errors():
        posteriors = classifier.transform(examples.X)
    _write_archive(options.output, dict(zip(examples.names, posteriors, strict=True)))


def _describe_normalization(front_end: FrontEnd) -> str:
    if front_end.normalise:
        return "on"
    return "limited to the energy (relative_energy)" if front_end.relative_energy else "off"


def _predict_probabilities(classifier: DeepCRFClassifier, examples: ClassifierInput) -> np.ndarray:
    with examples.locate_errors():
        return classifier.predict_proba(examples.X)


def _write_archive(path: str, arrays_by_name: Mapping[str, np.ndarray]) -> None:
    """Creates an .npz file. `np.savez` would mistake an array named `file` for its own parameter."""
    try:
        with zipfile.ZipFile(path, "x") as archive:
            for array_name, array in arrays_by_name.items():
                with archive.open(f"{array_name}.npy", "w", force_zip64=True) as member_file:
                    np.save(member_file, array, allow_pickle=False)
    except OSError as error:
        raise InputError(f"cannot write the file: {error.strerror}", file=path) from None
