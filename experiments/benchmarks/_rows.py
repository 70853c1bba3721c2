"""The rows of the main table: each pairs one of our jobs with the peer's."""

import dataclasses
import functools
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from experiments.benchmarks import _corpora
from experiments.benchmarks._process import Measurement, run_python

_JOBS_WITH_PEER = ("fit dicts", "fit letters", "fit l2sgd", "fit ap", "predict", "predict_marginals")
_JOBS_WITHOUT_PEER = ("iteration", "fit stacked", "fit deep", "fit classifier", "predict_spans", "predict_nbest")
_TEN_MILLION_TOKEN_SCALE = 47.3  # As a multiple of the usual corpus.
_WARM_UP_SCALE = 0.95

type Benchmark = Callable[[], Measurement]


class BenchmarkRow(NamedTuple):
    job_name: str
    size_label: str
    benchmark: Benchmark
    peer_benchmark: Benchmark | None = None


class TrainingFiles(NamedTuple):
    """Functions that return a column file and its template, and write them if needed."""

    get_corpus_path: Callable[[], Path]
    get_template_path: Callable[[], Path]


def run_job(
    job_name: str, corpus_scale: float, use_peer: bool = False, cache_directory: Path | None = None
) -> Measurement:
    """Runs one of `_jobs.JOBS`, which times itself, in a new process."""
    arguments = [job_name, corpus_scale, *(["peer"] if use_peer else [])]
    process_measurement = run_python("-m", "experiments.benchmarks._jobs", *arguments, cache_directory=cache_directory)
    return Measurement(
        peak_megabytes=process_measurement.peak_megabytes, **json.loads(process_measurement.output or "")
    )


def create_job_row(job_name: str, size_label: str, corpus_scale: float, has_peer: bool = False) -> BenchmarkRow:
    peer_benchmark = functools.partial(run_job, job_name, corpus_scale, use_peer=True) if has_peer else None
    return BenchmarkRow(job_name, size_label, functools.partial(run_job, job_name, corpus_scale), peer_benchmark)


def create_warm_job_row(job_name: str, directory: Path) -> BenchmarkRow:
    """Times a job at the usual size, after a run on fewer sequences has filled the cache."""

    def run_warm_job() -> Measurement:
        with tempfile.TemporaryDirectory(dir=directory) as cache_directory:
            run_job(job_name, _WARM_UP_SCALE, cache_directory=Path(cache_directory))
            return run_job(job_name, 1, cache_directory=Path(cache_directory))

    return BenchmarkRow(f"{job_name}, warm cache", "usual", run_warm_job, functools.partial(run_job, job_name, 1, True))


def create_training_benchmarks(
    directory: Path, files: TrainingFiles, settings: dict[str, float], *extra_flags: object
) -> tuple[Benchmark, Benchmark]:
    """Returns benchmarks of `dscrf train` and of the peer, which save their models in `directory`."""

    def run_training(*arguments: object) -> Measurement:
        process_measurement = run_python(*arguments)
        training_report = json.loads(process_measurement.output or "")
        if "max_iterations" in settings:  # The objectives of unconverged runs do not compare.
            return process_measurement
        return dataclasses.replace(
            process_measurement, objective=training_report["objective"], iterations=training_report["iterations"]
        )

    def train_dscrf() -> Measurement:
        file_flags = ["--train", files.get_corpus_path(), "--model", directory / "dscrf"]
        model_flags = ["--template", files.get_template_path(), "--pairs=seen"]
        model_flags += [f"--{name}={value}" for name, value in settings.items()]
        return run_training("-m", "dscrf_jax", "train", "--json", *file_flags, *model_flags, *extra_flags)

    def train_peer() -> Measurement:
        paths = [files.get_corpus_path(), files.get_template_path(), directory / "peer"]
        return run_training("-m", "experiments.benchmarks._crfsuite_job", *paths, json.dumps(settings))

    return train_dscrf, train_peer


def train_deep_preset(directory: Path, files: TrainingFiles, *extra_flags: object) -> Measurement:
    file_flags = ["--train", files.get_corpus_path(), "--model", directory / "deep"]
    return run_python("-m", "dscrf_jax", "train", *file_flags, *extra_flags)


def list_rows(directory: Path) -> Iterator[BenchmarkRow]:
    """Yields the rows without running them. Their files are written to `directory`."""

    def get_chunking_files(corpus_scale: float) -> TrainingFiles:
        write_corpus = functools.partial(_corpora.write_chunking_file, corpus_scale, directory)
        return TrainingFiles(write_corpus, _corpora.get_template_path)

    files_by_size = {size_label: get_chunking_files(scale) for size_label, scale in _corpora.SCALES.items()}
    files_by_size["movies"] = TrainingFiles(
        functools.partial(_corpora.write_movie_file, directory),
        functools.partial(_corpora.write_word_template, directory),
    )
    iteration_limit_settings: dict[str, float] = {"max_iterations": _corpora.CAPPED_ITERATIONS}
    _, train_usual_peer = create_training_benchmarks(directory, files_by_size["usual"], {"c2": 1.0})
    train_usual_peer = functools.cache(train_usual_peer)  # Two rows share this long run.
    for size_label, files in files_by_size.items():
        for name, penalties in (("dscrf train", {"c2": 1.0}), ("dscrf train, L1", {"c1": 1.0, "c2": 0.001})):
            settings = penalties | iteration_limit_settings if size_label == "large" else penalties
            train_dscrf, train_peer = create_training_benchmarks(directory, files, settings)
            is_shared = (name, size_label) == ("dscrf train", "usual")
            yield BenchmarkRow(name, size_label, train_dscrf, train_usual_peer if is_shared else train_peer)
    for size_label, corpus_scale in _corpora.SCALES.items():
        yield from (create_job_row(name, size_label, corpus_scale, has_peer=True) for name in _JOBS_WITH_PEER)
        yield from (create_job_row(name, size_label, corpus_scale) for name in _JOBS_WITHOUT_PEER)
    yield create_warm_job_row("fit letters", directory)
    yield create_job_row("fit phones", "usual", 1, has_peer=True)

    train_default = functools.partial(train_deep_preset, directory, files_by_size["usual"])
    yield BenchmarkRow("dscrf train, default", "usual", train_default, train_usual_peer)
    yield BenchmarkRow("dscrf --help", "", functools.partial(run_python, "-m", "dscrf_jax", "--help"))

    streamed_files = get_chunking_files(_TEN_MILLION_TOKEN_SCALE)
    stream_flags = ("--stream", "--hash_bits=20", "--scratch", directory)
    train_streamed, _ = create_training_benchmarks(directory, streamed_files, iteration_limit_settings, *stream_flags)
    yield BenchmarkRow("dscrf train --stream", "10M tokens", train_streamed)

    def train_deep_streamed() -> Measurement:
        model_flags = ("--preset=deep", "--template", streamed_files.get_template_path(), "--max_iterations=3")
        return train_deep_preset(directory, streamed_files, "--stream", "--scratch", directory, *model_flags)

    yield BenchmarkRow("dscrf train --stream, deep", "10M tokens", train_deep_streamed)
    yield from (create_job_row(name, "", 1) for name in ("million frames", "500 labels"))
