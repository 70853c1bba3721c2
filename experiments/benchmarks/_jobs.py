"""The jobs that are timed through functions and estimators, each in a new process: `NAME SCALE [peer]`.

A job prepares its data and times its own work. Training includes compilation; prediction is warm.
"""

import functools
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NotRequired, TypedDict

import numpy as np
import sklearn_crfsuite

import dscrf_jax
from dscrf_jax import CRF, DeepCRF, DeepCRFClassifier, batching, features, model, optim, training
from dscrf_jax.io import datasets
from experiments._common import time_call
from experiments._task_suite import load_task
from experiments.benchmarks import _corpora
from experiments.benchmarks._corpora import CAPPED_ITERATIONS
from experiments.benchmarks._small_fit_job import extract_word_features

type CrfClass = type[CRF]  # Or sklearn-crfsuite's class, which has the same interface.


class JobReport(TypedDict):
    """The fields of `_process.Measurement` that a job reports."""

    seconds: float
    objective: NotRequired[float]
    iterations: NotRequired[int]
    status: NotRequired[str]
    accuracy: NotRequired[float]


def _choose_max_iterations(corpus_scale: float) -> int | None:
    return CAPPED_ITERATIONS if corpus_scale > 1 else None


def _build_feature_dicts(corpus_scale: float) -> tuple[list[list[dict[str, object]]], list[list[str]]]:
    sentences, labels = zip(*_corpora.generate_chunking_sentences(corpus_scale), strict=True)
    return list(map(extract_word_features, sentences)), list(labels)


def _time_fit(estimator: Any, X: Sequence[object], y: Sequence[object]) -> JobReport:
    _, seconds = time_call(estimator.fit, X, y)
    if hasattr(estimator, "training_log_") and estimator.algorithm == "lbfgs" and not estimator.max_iterations:
        last_iteration = estimator.training_log_.last_iteration
        return JobReport(seconds=seconds, objective=last_iteration["loss"], iterations=last_iteration["num"])
    return JobReport(seconds=seconds)


def _time_warm_calls(function: Callable[[], object]) -> JobReport:
    function()
    durations: list[float] = []
    while len(durations) < 3 or sum(durations) < 0.5:
        start_time = time.perf_counter()
        function()  # The time includes freeing the output.
        durations.append(time.perf_counter() - start_time)
    return JobReport(seconds=statistics.median(durations))


def fit_dicts(corpus_scale: float, crf_class: CrfClass) -> JobReport:
    crf = crf_class(algorithm="lbfgs", c2=1.0, max_iterations=_choose_max_iterations(corpus_scale))
    return _time_fit(crf, *_build_feature_dicts(corpus_scale))


def fit_online(algorithm: str, corpus_scale: float, crf_class: CrfClass) -> JobReport:
    return _time_fit(
        crf_class(algorithm=algorithm, max_iterations=CAPPED_ITERATIONS), *_build_feature_dicts(corpus_scale)
    )


def fit_letters(corpus_scale: float, crf_class: CrfClass) -> JobReport:
    word_images, y = _corpora.sample_ocr_words(corpus_scale)
    X: list[Any] = [np.pad(word, ((0, 0), (0, 1)), constant_values=1) for word in word_images]
    if crf_class is not CRF:  # The peer is fastest with a list of the nonzero pixels.
        X = [[list(map(sys.intern, map(str, np.flatnonzero(letter)))) for letter in word] for word in X]
    crf = crf_class(
        algorithm="lbfgs",
        c2=1.0,
        max_iterations=_choose_max_iterations(corpus_scale),
        all_possible_states=True,
        all_possible_transitions=True,
    )
    return _time_fit(crf, X, y)


def fit_phones(_: float, crf_class: CrfClass) -> JobReport:
    """Fits the standardized frames of the TIMIT sample, on which no optimizer was tuned."""
    train_split = load_task("timit_sample").folds[0].train
    frames = np.vstack(train_split.X)
    X: list[Any] = [(utterance - frames.mean(0)) / frames.std(0) for utterance in train_split.X]
    settings: dict[str, Any] = {"c2": 1.0, "all_possible_states": True, "all_possible_transitions": True}
    if crf_class is not CRF:
        X = [[{str(index): value for index, value in enumerate(frame)} for frame in clip.tolist()] for clip in X]
        settings["min_freq"] = -1e30  # The default of 0 drops each feature whose values have a negative sum.
    return _time_fit(crf_class(**settings), X, train_split.y)


def fit_stack(
    settings: dict[str, Any], large_corpus_settings: dict[str, Any], corpus_scale: float, _: CrfClass
) -> JobReport:
    if corpus_scale > 1:
        settings = settings | large_corpus_settings
    return _time_fit(DeepCRF(**settings), *_corpora.sample_ocr_words(corpus_scale))


def fit_classifier(corpus_scale: float, _: CrfClass) -> JobReport:
    vowel_split = datasets.load("japanese_vowels")["train"]
    rng = np.random.default_rng(0)
    sampled_indices = rng.integers(len(vowel_split.X), size=int(10 * corpus_scale * len(vowel_split.X)))
    X = [vowel_split.X[index] + 0.05 * rng.normal(size=vowel_split.X[index].shape) for index in sampled_indices]
    return _time_fit(DeepCRFClassifier(), X, [vowel_split.y[index] for index in sampled_indices])


def time_iteration(corpus_scale: float, _: CrfClass) -> JobReport:
    """Times one L-BFGS iteration as the difference between a long and a short fit, both already compiled."""
    X, y = zip(*_corpora.generate_chunking_sentences(corpus_scale), strict=True)
    pipeline, frames = features.fit_pipeline(X, dscrf_jax.read_template(_corpora.get_template_path()))
    classes, labels = np.unique(list(itertools.chain.from_iterable(y)), return_inverse=True)
    spec = model.StackSpec(labels=len(classes), attributes=len(pipeline.attributes))
    packed_layout = batching.pack(frames.lengths, tight=True)
    inputs = model.Inputs.packed(frames, packed_layout)
    packed_labels = packed_layout.gather(labels)

    def run_iterations(iteration_count: int) -> None:
        optimizer = optim.Lbfgs(iteration_count, delta=0)
        training.layerwise(spec, inputs, packed_labels, support=training.Support("seen"), optimizer=optimizer)

    extra_iterations = 20  # From 30 iterations on, a fit also estimates its preconditioner.
    run_iterations(1)
    short_fit_seconds = time_call(run_iterations, 5)[1]
    long_fit_seconds = time_call(run_iterations, 5 + extra_iterations)[1]
    return JobReport(seconds=(long_fit_seconds - short_fit_seconds) / extra_iterations)


def predict_batch(method_name: str, corpus_scale: float, crf_class: CrfClass) -> JobReport:
    """At the usual size, the input is a quarter of the corpus, which is about the size of its test set."""
    tagger = crf_class(c2=1.0, max_iterations=30).fit(*_build_feature_dicts(0.25))
    X, _ = _build_feature_dicts(corpus_scale / 4)
    arguments = (X, 5) if method_name == "predict_nbest" else (X,)
    return _time_warm_calls(lambda: getattr(tagger, method_name)(*arguments))


def fit_synthetic(
    sequence_count: int, sequence_length: int, label_count: int, _: float, crf_class: CrfClass
) -> JobReport:
    """Fits labels that tend to repeat, observed through 16 noisy features."""
    rng = np.random.default_rng(0)
    frame_count = sequence_count * sequence_length
    segment_labels = rng.integers(label_count, size=frame_count)
    segment_indices = np.cumsum(rng.random(frame_count) < 0.2)
    y = segment_labels[segment_indices].reshape(sequence_count, sequence_length)
    X = (rng.normal(size=(label_count, 16))[y] + rng.normal(size=(*y.shape, 16))).astype(np.float32)
    crf = crf_class(all_possible_transitions=True)
    report = _time_fit(crf, list(X), list(y))
    report["status"] = crf.result_.status
    report["accuracy"] = crf.score(list(X), list(y))
    return report


JOBS: dict[str, Callable[[float, CrfClass], JobReport]] = {
    "fit dicts": fit_dicts,
    "fit letters": fit_letters,
    "fit phones": fit_phones,
    **{f"fit {name}": functools.partial(fit_online, name) for name in ("l2sgd", "ap")},
    "fit stacked": functools.partial(fit_stack, {"preset": "stacked"}, {"max_iterations": CAPPED_ITERATIONS}),
    "fit deep": functools.partial(fit_stack, {"pretrain": True}, {"max_iterations": CAPPED_ITERATIONS, "epochs": 1}),
    "fit classifier": fit_classifier,
    "iteration": time_iteration,
    **{
        name: functools.partial(predict_batch, name)
        for name in ("predict", "predict_marginals", "predict_spans", "predict_nbest")
    },
    "million frames": functools.partial(fit_synthetic, 1, 10**6, 10),
    "500 labels": functools.partial(fit_synthetic, 2000, 25, 500),
}


def main(job_name: str, corpus_scale: str, library: str = "dscrf") -> None:
    crf_class = sklearn_crfsuite.CRF if library == "peer" else CRF
    print(json.dumps(JOBS[job_name](float(corpus_scale), crf_class)))


if __name__ == "__main__":
    main(*sys.argv[1:])
