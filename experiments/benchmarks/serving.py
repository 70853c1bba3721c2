"""Times the portable model against python-crfsuite, which gets the same model from the CRFsuite export.

Raw tokens have CRF++'s chunking template on conll2000, and the default text features on mit_movie_eng. A warm tagger
has seen 2,000 training sentences, and then tags each test sentence once, so its caches miss as they would in service.
"""

import gc
import itertools
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import pycrfsuite
from absl import flags

import dscrf_jax
from dscrf_jax.io import datasets
from experiments import _common
from experiments.benchmarks import _corpora, _crfsuite_tagger
from experiments.benchmarks._process import Measurement, run_python
from experiments.benchmarks._small_fit_job import extract_word_features

type _Sentence = list[list[str]]
type _TagFunction = Callable[[Any], list[str]]

_CORPUS_NAMES = ["conll2000", "mit_movie_eng"]
_CORPORA_FLAG = flags.DEFINE_multi_enum("corpus", _CORPUS_NAMES, _CORPUS_NAMES, "The corpora to run.")
_TOKEN_COUNTS_FLAG = flags.DEFINE_multi_integer("tokens", [100_000, 1_000_000], "The sizes of the files to tag.")
_ITERATION_COUNT = 30
_DICT_TRAINING_SENTENCES = 3000
_WARM_UP_SENTENCES = 2000
_SENTENCES_PER_TURN = 50  # The taggers alternate, so that both see the same load of the machine.
_TYPICAL_LENGTHS = range(18, 23)
_START_UP_REPETITIONS = 5
_JAX_COPY_COUNT = 2  # With this many copies of the test set, an estimator's call is large enough to run in JAX.
_MAX_DIRECTORY_TOKENS = 100_000  # The directory differs from the file only in the time to load it.
_MIN_AGREEMENT = 0.9999
_ONE_SENTENCE_SCRIPT = "import dscrf_jax; print(dscrf_jax.load({path!r}).predict_single({sentence!r}))"


def train_and_export(X: Sequence[Any], y: Sequence[Any], features: Any, path: Path) -> dscrf_jax.CRF:
    """Writes the model to `path` with the suffixes `.portable` and `.crfsuite`."""
    with warnings.catch_warnings(action="ignore", category=dscrf_jax.ConvergenceWarning):
        crf = dscrf_jax.CRF(features=features, max_iterations=_ITERATION_COUNT).fit(X, y)
    for file_format in ("portable", "crfsuite"):
        crf.export(path.with_suffix(f".{file_format}"), file_format)
    return crf


def describe_agreement(labels: Iterable[str], reference_labels: Iterable[str], reference_name: str) -> str:
    agreement = statistics.fmean(label == other for label, other in zip(labels, reference_labels, strict=True))
    if agreement < _MIN_AGREEMENT:
        raise SystemExit(f"only {agreement:.3%} of the labels equal those of {reference_name}")
    return f"{agreement:.3%} as {reference_name}"


def time_warm_sentences(
    job_name: str,
    crf: dscrf_jax.CRF,
    model_path: Path,
    extract_peer_features: Callable[[Any], Any],
    X_train: Sequence[Any],
    X_test: Sequence[Any],
) -> None:
    """Prints the mean time of one call, over all test sentences and over those of about 20 tokens."""
    peer = pycrfsuite.Tagger()
    peer.open(str(model_path.with_suffix(".crfsuite")))
    tag_functions: list[_TagFunction] = [
        dscrf_jax.load(model_path.with_suffix(".portable")).predict_single,
        lambda sentence: peer.tag(extract_peer_features(sentence)),
    ]
    for tag_sentence, sentence in itertools.product(tag_functions, X_train[:_WARM_UP_SENTENCES]):
        tag_sentence(sentence)
    gc.collect()
    duration_lists: list[list[float]] = [[], []]
    label_lists: list[list[str]] = [[], []]
    for sentences in itertools.batched(X_test, _SENTENCES_PER_TURN, strict=False):
        for tag_sentence, durations, labels in zip(tag_functions, duration_lists, label_lists, strict=True):
            for sentence in sentences:
                start_time = time.perf_counter()
                labels += tag_sentence(sentence)
                durations.append(time.perf_counter() - start_time)
    jax_labels = itertools.chain.from_iterable(crf.predict([*X_test] * _JAX_COPY_COUNT)[: len(X_test)])
    labels, peer_labels = label_lists
    agreement = f"{describe_agreement(labels, jax_labels, 'JAX')}, {describe_agreement(labels, peer_labels, 'peer')}"
    masks_by_size = {
        f"mean {statistics.fmean(map(len, X_test)):.0f} tokens": [True] * len(X_test),
        "18 to 22 tokens": [len(sentence) in _TYPICAL_LENGTHS for sentence in X_test],
    }
    for size, mask in masks_by_size.items():
        seconds, peer_seconds = (statistics.fmean(itertools.compress(durations, mask)) for durations in duration_lists)
        time_cells = [f"{1e6 * duration:.0f} µs" for duration in (seconds, peer_seconds)]
        _common.print_row(f"{job_name}, {size}", *time_cells, f"{peer_seconds / seconds:.2f}x", "", agreement)


def write_tokens(sentences: Sequence[_Sentence], min_token_count: int, path: Path) -> Path:
    """Writes a column file with a dummy label, repeating the sentences as needed."""
    token_count = 0
    with path.open("w") as file:
        for sentence in itertools.cycle(sentences):
            file.writelines([*(f"{' '.join(token)} O\n" for token in sentence), "\n"])
            token_count += len(sentence)
            if token_count >= min_token_count:
                break
    return path


def run_in_turns(argument_lists: Sequence[Sequence[object]], repetitions: int) -> list[Measurement]:
    """Runs each Python command line that many times, and returns its run with the median time."""
    rounds = [[run_python(*arguments) for arguments in argument_lists] for _ in range(repetitions)]
    return [sorted(runs, key=lambda run: run.seconds)[repetitions // 2] for runs in zip(*rounds, strict=True)]


def time_start_up(corpus_name: str, model_path: Path, sentence: _Sentence) -> None:
    """Prints the time of a new process that tags one sentence, relative to one that only imports NumPy."""
    portable_path = model_path.with_suffix(".portable")
    data_path = write_tokens([sentence], 1, model_path.with_suffix(".txt"))
    arguments_by_name: dict[str, list[object]] = {
        "`load` and `predict_single`": ["-c", _ONE_SENTENCE_SCRIPT.format(path=str(portable_path), sentence=sentence)],
        "`dscrf tag`": ["-m", "dscrf_jax", "tag", "--model", portable_path, data_path],
    }
    numpy_run, *runs = run_in_turns([["-c", "import numpy"], *arguments_by_name.values()], _START_UP_REPETITIONS)
    for name, run in zip(arguments_by_name, runs, strict=True):
        time_cells = [f"{run.seconds:.3f} s", f"`import numpy`: {numpy_run.seconds:.3f} s"]
        ratio = f"{run.seconds / numpy_run.seconds:.2f} times as long"
        _common.print_row(f"{corpus_name}: new process, {name}", *time_cells, ratio, run.peak_megabytes, "")


def time_command(corpus_name: str, model_path: Path, sentences: Sequence[_Sentence], token_count: int) -> None:
    """Prints the time of `dscrf tag` with the portable file, and for a small input also with the directory."""
    data_path = write_tokens(sentences, token_count, model_path.with_suffix(".txt"))
    model_paths = {"file": model_path.with_suffix(".portable")}
    if token_count <= _MAX_DIRECTORY_TOKENS:
        model_paths["directory"] = model_path
    peer_paths = [_crfsuite_tagger.__file__, data_path, *map(model_path.with_suffix, (".template", ".crfsuite"))]
    commands = [["-m", "dscrf_jax", "tag", "--model", path, data_path] for path in model_paths.values()]
    peer_run, *runs = itertools.starmap(run_python, [peer_paths, *commands])
    for model_form, run in zip(model_paths, runs, strict=True):
        labels, peer_labels = (
            [line.split()[-1] for line in (output or "").splitlines() if line]
            for output in (run.output, peer_run.output)
        )
        _common.print_row(
            f"{corpus_name}: `dscrf tag`, {token_count:,} tokens, {model_form}",
            *(f"{seconds:.2f} s" for seconds in (run.seconds, peer_run.seconds)),
            f"{peer_run.seconds / run.seconds:.2f}x",
            run.peak_megabytes,
            describe_agreement(labels, peer_labels, "peer"),
        )


def run_corpus(corpus_name: str, directory: Path) -> None:
    splits = datasets.load(corpus_name)
    X_train, X_test = (
        [[[token] if isinstance(token, str) else token for token in sentence] for sentence in splits[name].X]
        for name in ("train", "test")
    )
    y_train = splits["train"].y
    features = dscrf_jax.read_template(_corpora.get_template_path()) if corpus_name == "conll2000" else "text"
    model_path = directory / "tokens"
    crf = train_and_export(X_train, y_train, features, model_path)
    crf.save(model_path)
    model_path.with_suffix(".template").write_text(crf.pipeline_.template)

    time_start_up(corpus_name, model_path, next(sentence for sentence in X_test if len(sentence) in _TYPICAL_LENGTHS))
    extract_features = _crfsuite_tagger.compile_template(crf.pipeline_.template)
    time_warm_sentences(f"{corpus_name}: warm, raw tokens", crf, model_path, extract_features, X_train, X_test)
    training_dicts = list(map(extract_word_features, X_train[:_DICT_TRAINING_SENTENCES]))
    dict_crf = train_and_export(training_dicts, y_train[:_DICT_TRAINING_SENTENCES], None, directory / "dicts")
    test_dicts = list(map(extract_word_features, X_test))
    job_name = f"{corpus_name}: warm, feature dicts"
    time_warm_sentences(job_name, dict_crf, directory / "dicts", lambda dicts: dicts, training_dicts, test_dicts)
    for token_count in _TOKEN_COUNTS_FLAG.value:
        time_command(corpus_name, model_path, X_test + X_train, token_count)


def main() -> None:
    _common.print_header("Job", "dscrf-jax", "python-crfsuite", "Speedup", "Peak MB", "Same labels")
    for corpus_name in _CORPORA_FLAG.value:
        with tempfile.TemporaryDirectory() as directory:
            run_corpus(corpus_name, Path(directory))


if __name__ == "__main__":
    _common.run_main(main, has_model_flags=False)
