"""`dscrf train`: trains a tagger on labelled text, a time series or frames, and saves it."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

from dscrf_jax import io, plots
from dscrf_jax.batching.devices import mesh_of
from dscrf_jax.cli import _data, _devices, _training_data
from dscrf_jax.cli._data import Dataset
from dscrf_jax.cli._error_locations import locate_in_file
from dscrf_jax.cli._gold_labels import UNKNOWN_LABEL
from dscrf_jax.cli._models import load_model, save_model, summarize_training
from dscrf_jax.cli._options import TaggerJobOptions, TaggerSettings, TrainOptions, collect_settings
from dscrf_jax.cli._output import print_message, print_results
from dscrf_jax.cli._reports import compute_scores
from dscrf_jax.cli._stream import ExampleStream
from dscrf_jax.errors import InputError
from dscrf_jax.estimators import CRF, DeepCRF, Tagger, configure_warm_start, create_tagger, finalize_tagger
from dscrf_jax.features import Pipeline
from dscrf_jax.serialization import storage


class _TrainingJob(NamedTuple):
    """A tagger that is ready to fit, its training data, and a pipeline with the column layout of that data."""

    tagger: Tagger
    dataset: Dataset
    pipeline: Pipeline


def train_tagger(options: TrainOptions) -> None:
    """Runs `dscrf train`."""
    start_time = time.perf_counter()
    _check_paths(options)
    with _devices.join_processes(options):
        if options.warm_start:
            tagger, dataset, pipeline = _prepare_warm_start(options.warm_start, options)
        else:
            tagger, dataset, pipeline = _prepare_new_tagger(options)
        dev_set = _read_dev_set(options, pipeline)
        if _devices.is_primary_process():
            print_message(_training_data.describe_dataset(dataset, pipeline, options.stream))
        if options.stream:
            check_labels = functools.partial(_training_data.check_label_count, pipeline=pipeline)
            stream = ExampleStream(dataset, mesh_of(tagger.devices), None if options.warm_start else check_labels)
            dataset = _fit_stream(cast(CRF | DeepCRF, tagger), stream, dataset, dev_set, options.scratch)
        else:
            fit_in_memory(tagger, dataset, dev_set)
    if not _devices.is_primary_process():
        return

    with locate_in_file(dataset.file_name, dataset.sentences):
        finalize_tagger(tagger, dataset.y, file_pipeline=pipeline, infer_constraints=options.constraints is None)
    save_model(tagger, options.model)
    training_summary = summarize_training(tagger.result_, start_time)
    if dev_set:
        dev_scores = compute_scores(*_data.predict_dataset(tagger, dev_set))
        training_summary |= {f"dev_{name}": value for name, value in dev_scores.items()}
    print_results(training_summary, options.json)
    if options.plot:
        figure = plots.overview(tagger, dev_set.X, dev_set.y) if dev_set else plots.overview(tagger, dataset.X)
        plots.save(figure, options.plot)


def _check_paths(options: TrainOptions) -> None:
    """Rejects unusable paths before any data is read, and reports a checkpoint that will be resumed."""
    storage.check_target(options.model)
    if options.checkpoint:
        storage.check_directory(options.checkpoint)
        model_directory = Path(options.model).resolve()
        checkpoint_directory = Path(options.checkpoint).resolve()
        # A checkpoint inside a new model directory would make it non-empty, and saving would then be refused.
        is_inside_new_model_directory = checkpoint_directory.is_relative_to(model_directory) and not storage.exists(
            model_directory
        )
        if checkpoint_directory == model_directory or is_inside_new_model_directory:
            raise InputError("--checkpoint must differ from --model, and must not be inside it")
        stage_directories = [checkpoint_directory / "joint", *checkpoint_directory.glob("layer-*")]
        if any(map(storage.exists, [checkpoint_directory, *stage_directories])):
            print_message(f"resuming from {options.checkpoint}")
    if options.scratch and not Path(options.scratch).is_dir():
        raise InputError(f"--scratch must be an existing directory, got {options.scratch}")
    if options.stream and _data.is_frames_file(options.train):
        raise InputError("--stream requires a text file; for frames, use fit_stream in Python")


def _prepare_new_tagger(options: TrainOptions) -> _TrainingJob:
    training_data = _training_data.read_training_data(options, options.stream)
    dataset, pipeline, _ = training_data
    if not options.stream:  # The first chunk of a sorted file may have only one label.
        _training_data.check_label_count(dataset, pipeline)
    tagger = create_new_tagger(options, training_data, stream=options.stream, **_get_run_settings(options))
    return _TrainingJob(tagger, dataset, pipeline)


def create_new_tagger(options: TaggerJobOptions, training_data: _training_data.TrainingData, **settings: Any) -> Tagger:
    """Returns the unfitted tagger that the flags select. `settings` are further arguments of `create_tagger`."""
    return create_tagger(
        options.preset,
        algorithm=options.algorithm,
        pairs=options.pairs,
        has_template=bool(options.template),
        **training_data.feature_settings,
        **_get_estimator_settings(options),
        **settings,
    )


def _prepare_warm_start(model_path: str, options: TrainOptions) -> _TrainingJob:
    tagger = load_model(Tagger, model_path)  # type: ignore[type-abstract]
    pipeline = tagger.pipeline_
    template = io.read_template(options.template, options.encoding) if options.template else None
    if template is not None:
        pipeline = dataclasses.replace(pipeline, template=template.canonical_text)
    configure_warm_start(
        tagger,
        template=template,
        gazetteers=_training_data.read_gazetteers(options.gazetteer, options.encoding),
        stream=options.stream,
        **_get_estimator_settings(options),
        **_get_run_settings(options),
    )
    dataset = _data.read_dataset(pipeline, options.train, options, options.partial, stream=options.stream)
    if options.stream and pipeline.kind == "arrays":
        raise InputError(f"--stream does not apply, since {options.train} is a time series")
    if dataset.sentences and dataset.sentences[0].text is None:
        pipeline = dataclasses.replace(pipeline, token_boundaries={})  # The fit extends the tokenizer by the new words.
    return _TrainingJob(tagger, dataset, pipeline)


def _get_estimator_settings(options: TaggerJobOptions) -> dict[str, Any]:
    settings = collect_settings(options, TaggerSettings)
    if options.constraints is not None:
        settings["constraints"] = _training_data.read_constraints(options.constraints, options.encoding)
    settings["random_state"] = options.seed
    return settings


def _get_run_settings(options: TrainOptions) -> dict[str, Any]:
    return {"devices": _devices.resolve_devices(options), "checkpoint": options.checkpoint}


def _read_dev_set(options: TrainOptions, pipeline: Pipeline) -> Dataset | None:
    if not options.dev:
        return None
    dev_set = _data.read_dataset(pipeline, options.dev, options)
    if options.partial and any(UNKNOWN_LABEL in labels for labels in dev_set.y):
        raise InputError("the file has unknown labels, but --dev is scored and needs them all", file=dev_set.file_name)
    return dev_set


def fit_in_memory(tagger: Tagger, dataset: Dataset, dev_set: Dataset | None) -> None:
    """Fits the tagger, with the weights and the groups of the file."""
    sentence_weights = [sentence.weight for sentence in dataset.sentences]
    sample_weight = sentence_weights if any(weight != 1 for weight in sentence_weights) else None
    with locate_in_file(dataset.file_name, dataset.sentences), _open_dev_arguments(dev_set) as dev_arguments:
        tagger.fit(dataset.X, dataset.y, **dev_arguments, sample_weight=sample_weight, groups=dataset.groups)


@contextlib.contextmanager
def _open_dev_arguments(dev_set: Dataset | None) -> Iterator[dict[str, Any]]:
    """Yields a fit's arguments for the development data, and locates the errors in that data."""
    if not dev_set:
        yield {}
        return
    with locate_in_file(dev_set.file_name, dev_set.sentences, "X_dev"):
        yield {"X_dev": dev_set.X, "y_dev": dev_set.y}


def _fit_stream(
    tagger: CRF | DeepCRF,
    stream: ExampleStream,
    dataset: Dataset,
    dev_set: Dataset | None,
    scratch_directory: str | None,
) -> Dataset:
    """Fits the tagger while the file is read, and returns the labels of one example of each transition."""
    validation_set = dev_set if isinstance(tagger, DeepCRF) else None  # A linear CRF is only scored on it.
    with (
        locate_in_file(dataset.file_name, stream.recent_sentences),
        _open_dev_arguments(validation_set) as dev_arguments,
    ):
        tagger.fit_stream(stream, scratch_directory, is_partitioned=dataset.is_partitioned, **dev_arguments)
    stream.merge_processes()
    if _devices.is_primary_process():
        print_message(f"read {stream.sequence_count:,} sequences, {stream.token_count:,} tokens in all")
    return stream.transition_examples
