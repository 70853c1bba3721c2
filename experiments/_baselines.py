"""The baselines of `experiments.defaults`. Each is tuned on a sample of a fold's training data, then trained on all."""

import collections
import functools
import re
import tempfile
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.interpolate import make_interp_spline
from scipy.ndimage import uniform_filter1d
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import RidgeClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder, StandardScaler

from dscrf_jax import FrontEnd, metrics
from dscrf_jax.io.datasets import Split
from experiments._task_suite import Fold, Task, make_dev_fold

type Frames = Float[np.ndarray, "time dim"]
type Attributes = dict[str, float]

_MAX_SAMPLED_RADIUS = 8  # A wider window is summarized by means and standard deviations.
_TUNING_COST = 3e7  # The tokens of a tuning sample, times the weights that CRFsuite reads per token.
_MIN_TUNING_TOKENS = 8000
_MAX_TUNING_TOKENS = 40_000
_TUNING_SEQUENCE_COUNT = 400
_CRFSUITE_ITERATIONS = 100
_CRFSUITE_TUNING_ITERATIONS = 50
_TREE_COUNT = 1200  # Boosting adds one tree per label in each iteration.
_TUNING_TREE_COUNT = 300
_MAX_BOOSTING_ITERATIONS = 200
_RESAMPLED_LENGTH = 32
_MAX_KERNEL_COUNT = 10_000  # MiniRocket's default.
_MAX_KERNEL_EVALUATIONS = 3e7  # Kernels times the training sequences of all folds.


class Prediction(NamedTuple):
    """The output of a system on one fold.

    Attributes:
        labels: The label or labels of each test sequence.
        selection: The settings or the model that the system chose.
        confidences: The probability of each predicted label, over all sequences, if the system's are evaluated.
    """

    labels: list[Any]
    selection: str
    confidences: Sequence[float] = ()


def sample_sequences(split: Split, token_count: float, seed: int) -> Split:
    """Draws sequences without replacement until they have `token_count` tokens, or none is left."""
    indices = np.random.default_rng(seed).permutation(len(split))
    cumulative_lengths = np.cumsum([len(split.X[index]) for index in indices])
    return split.take(indices[: np.searchsorted(cumulative_lengths, token_count) + 1])


def _sample_dev_fold(task: Task, fold_index: int, token_count: float, seed: int) -> Fold:
    dev_fold = make_dev_fold(task, fold_index)
    token_count = min(max(token_count, _MIN_TUNING_TOKENS), _MAX_TUNING_TOKENS)
    return Fold(sample_sequences(dev_fold.train, token_count, seed), sample_sequences(dev_fold.test, token_count, seed))


def _count_labels(split: Split) -> int:
    return len(set(metrics.flatten(split.y)))


def _shift_frames(frames: Frames, offset: int) -> Frames:
    """Returns the frame at `time + offset` for each time. The first and last frames are repeated."""
    return frames[np.clip(np.arange(len(frames)) + offset, 0, len(frames) - 1)]


def compute_frame_windows(frames: Frames, radius: int) -> Float[np.ndarray, "time features"]:
    """Appends the context of each frame.

    That is the frames at a third, two thirds and all of `radius` on each side. A wide window has instead the mean and
    standard deviation before, around and after the frame, over `radius` frames and over a quarter as many.
    """
    if radius <= _MAX_SAMPLED_RADIUS:
        offsets = sorted({round(radius * third / 3) for third in range(-3, 4)})
        return np.hstack([_shift_frames(frames, offset) for offset in offsets])
    blocks = [frames]
    for width in (radius // 4, radius):
        means = uniform_filter1d(frames, width, axis=0, mode="nearest")
        variances = uniform_filter1d(frames**2, width, axis=0, mode="nearest") - means**2
        statistics = np.hstack([means, np.sqrt(np.maximum(variances, 0))])
        blocks += [_shift_frames(statistics, side * (width // 2)) for side in (-1, 0, 1)]
    return np.hstack(blocks)


def _describe_word(token: str | Sequence[str]) -> dict[str, str]:
    """Returns the attributes that the neighbors of a word also read: its text, its shape and any further columns."""
    word, *columns = [token] if isinstance(token, str) else token
    shape = re.sub(r"(.)\1+", r"\1", re.sub(r"\d", "0", re.sub("[a-z]", "a", re.sub("[A-Z]", "A", word))))
    return {"word": word.lower(), "shape": shape} | {f"column{index}": value for index, value in enumerate(columns)}


def compute_symbol_windows(tokens: Sequence[dict[str, Any]], radius: int, ngram_order: int) -> list[Attributes]:
    """Lists each attribute at each offset, and the n-grams of string attributes that contain or adjoin the token."""
    string_keys = sorted({key for token in tokens for key, value in token.items() if isinstance(value, str)})
    padded_tokens = [dict.fromkeys(string_keys, "<s>")] * radius
    padded_tokens = [*padded_tokens, *tokens, *padded_tokens]
    ngram_offsets = [
        range(start, start + order)
        for order in range(2, ngram_order + 1)
        for start in range(max(-radius, -order), min(radius - order + 1, 1) + 1)
    ]
    items = []
    for center in range(radius, radius + len(tokens)):
        attributes = {"bias": 1.0}
        for offset in range(-radius, radius + 1):
            for key, value in padded_tokens[center + offset].items():
                if isinstance(value, str):
                    attributes[f"{key}[{offset}]={value}"] = 1.0
                else:
                    attributes[f"{key}[{offset}]"] = float(value)
        for key in string_keys:
            for offsets in ngram_offsets:
                ngram = "|".join([padded_tokens[center + offset][key] for offset in offsets])
                attributes[f"{key}[{offsets.start}:{offsets.stop}]={ngram}"] = 1.0
        items.append(attributes)
    return items


def _compute_text_windows(tokens: Sequence[Any], radius: int, ngram_order: int) -> list[Attributes]:
    words = list(map(_describe_word, tokens))
    items = compute_symbol_windows(words, radius, ngram_order)
    for attributes, word in zip(items, words, strict=True):
        for length in range(1, 5):
            attributes[f"prefix={word['word'][:length]}"] = attributes[f"suffix={word['word'][-length:]}"] = 1.0
    return items


def _make_crfsuite_encoder(kind: str, train_split: Split, radius: int, ngram_order: int) -> Callable[[Any], Any]:
    """Returns the function from a sequence to CRFsuite's items. Frames are standardized, unless they are binary."""
    if kind != "frames":
        compute_windows = _compute_text_windows if kind == "text" else compute_symbol_windows
        return functools.partial(compute_windows, radius=radius, ngram_order=ngram_order)
    windows = np.vstack([compute_frame_windows(frames, radius) for frames in train_split.X])
    is_binary = bool(((windows == 0) | (windows == 1)).all())
    means, scales = (0, 1) if is_binary else (windows.mean(0), np.maximum(windows.std(0), 1e-6))
    names = list(map(str, range(windows.shape[1])))

    def encode_frames(frames: Frames) -> list[Attributes]:
        rows = ((compute_frame_windows(frames, radius) - means) / scales).tolist()
        return [{"bias": 1.0} | {name: value for name, value in zip(names, row, strict=True) if value} for row in rows]

    return encode_frames


def _fit_predict_crfsuite(
    task: Task, fold: Fold, iteration_count: int, radius: int, ngram_order: int, c2: float
) -> dict[str, list[list[str]]]:
    """Returns the labels by Viterbi decoding and, unless the measure is span F1, by posterior decoding."""
    import pycrfsuite

    encode = _make_crfsuite_encoder(task.kind, fold.train, radius, ngram_order)
    settings = {
        "c2": c2,
        "max_iterations": iteration_count,
        "feature.possible_transitions": True,
        "feature.minfreq": -1e30,  # The default of 0 drops each feature whose values have a negative sum.
    }
    trainer = pycrfsuite.Trainer(params=settings, verbose=False)
    for sequence, labels in zip(fold.train.X, fold.train.y, strict=True):
        trainer.append(encode(sequence), labels)
    labels_by_decoder = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as directory:
        trainer.train(f"{directory}/model")
        tagger = pycrfsuite.Tagger()
        with tagger.open(f"{directory}/model"):
            classes = tagger.labels()
            for sequence in fold.test.X:
                labels_by_decoder["viterbi"].append(tagger.tag(encode(sequence)))
                if task.measure == "accuracy":
                    marginals = [[tagger.marginal(label, index) for label in classes] for index in range(len(sequence))]
                    labels_by_decoder["posterior"].append([classes[index] for index in np.argmax(marginals, axis=1)])
    return labels_by_decoder


def search_penalty(compute_score: Callable[[float], float]) -> float:
    """Moves from 1 by factors of 10 while the score improves, to at most 1,000 and at least 0.01."""
    best_penalty = 1.0
    for penalties in ((0.1, 0.01), (10.0, 100.0, 1000.0)):
        for penalty in penalties:
            if compute_score(penalty) <= compute_score(best_penalty):
                break
            best_penalty = penalty
        if best_penalty != 1.0:
            break
    return best_penalty


def run_crfsuite(task: Task, fold_index: int, seed: int) -> Prediction:
    """Runs a linear CRF on windows. The radius, the n-gram order, `c2` and the decoder are chosen in turn."""
    fold = task.folds[fold_index]
    label_count = _count_labels(fold.train)
    dev_fold = _sample_dev_fold(task, fold_index, _TUNING_COST / (label_count * (label_count + 100)), seed)

    @functools.cache
    def score_decoders(radius: int, ngram_order: int, c2: float) -> dict[str, float]:
        predictions = _fit_predict_crfsuite(task, dev_fold, _CRFSUITE_TUNING_ITERATIONS, radius, ngram_order, c2)
        return {name: metrics.report(dev_fold.test.y, labels)[task.measure] for name, labels in predictions.items()}

    def compute_dev_score(radius: int, ngram_order: int, c2: float) -> float:
        return max(score_decoders(radius, ngram_order, c2).values())

    ngram_orders = {"text": (2, 3), "symbols": (1, 2, 3)}.get(task.kind, (1,))
    radius = max(task.window_radii, key=lambda radius: compute_dev_score(radius, ngram_orders[0], 1.0))
    ngram_order = max(ngram_orders, key=lambda order: compute_dev_score(radius, order, 1.0))
    c2 = search_penalty(lambda c2: compute_dev_score(radius, ngram_order, c2))
    score_by_decoder = score_decoders(radius, ngram_order, c2)
    decoder = max(score_by_decoder, key=score_by_decoder.__getitem__)
    predictions = _fit_predict_crfsuite(task, fold, _CRFSUITE_ITERATIONS, radius, ngram_order, c2)[decoder]
    return Prediction(predictions, f"radius={radius} ngram_order={ngram_order} c2={c2:g} decoder={decoder}")


def _encode_window_tables(kind: str, fold: Fold, radius: int) -> tuple[np.ndarray, np.ndarray, list[int] | None]:
    """Returns the training and test tables, with one row per token, and the indices of the categorical columns."""
    sequences = fold.train.X + fold.test.X
    train_token_count = sum(map(len, fold.train.X))
    categorical_indices = None
    if kind == "frames":
        table = np.vstack([compute_frame_windows(frames, radius) for frames in sequences])
    else:
        import pandas as pd

        tokens = pd.DataFrame(metrics.flatten(sequences))
        tokens_by_sequence = tokens.groupby(np.repeat(range(len(sequences)), list(map(len, sequences))))
        windows = pd.concat(
            [tokens_by_sequence.shift(offset).add_suffix(f"[{offset}]") for offset in range(-radius, radius + 1)],
            axis=1,
        )
        # An absent attribute, or one beyond the end of the sequence, is a missing value.
        select_strings = make_column_selector(dtype_include=["string", "object"])
        encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan)
        transformer = make_column_transformer((encoder, select_strings), remainder="passthrough")
        table = transformer.fit(windows[:train_token_count]).transform(windows)
        categorical_indices = list(range(len(select_strings(windows))))
    return table[:train_token_count], table[train_token_count:], categorical_indices


def _make_booster(label_count: int, tree_count: int, seed: int, **settings: Any) -> HistGradientBoostingClassifier:
    """The fewer iterations `tree_count` allows, the higher the learning rate."""
    iteration_count = min(max(tree_count // label_count, 10), _MAX_BOOSTING_ITERATIONS)
    return HistGradientBoostingClassifier(
        max_iter=iteration_count,
        learning_rate=min(10 / iteration_count, 0.3),
        l2_regularization=1.0,  # Without it, the leaves of rare labels diverge.
        max_features=0.3,
        max_bins=63,
        early_stopping=False,  # Its random validation tokens would be neighbors of training tokens.
        random_state=seed,
        **settings,
    )


def run_window_boosting(task: Task, fold_index: int, seed: int) -> Prediction:
    """Classifies each token from its window. The radius, and then the size of the trees, are chosen in turn."""
    fold = task.folds[fold_index]
    label_count = _count_labels(fold.train)
    dev_fold = _sample_dev_fold(task, fold_index, _TUNING_COST / (label_count * 150), seed)

    def fit_predict(fold: Fold, tree_count: int, radius: int, leaf_count: int) -> list[list[str]]:
        train_table, test_table, categorical_indices = _encode_window_tables(task.kind, fold, radius)
        booster = _make_booster(
            label_count, tree_count, seed, max_leaf_nodes=leaf_count, categorical_features=categorical_indices
        )
        labels = booster.fit(train_table, metrics.flatten(fold.train.y)).predict(test_table)
        return [part.tolist() for part in np.split(labels, np.cumsum(list(map(len, fold.test.X)))[:-1])]

    @functools.cache
    def compute_dev_score(radius: int, leaf_count: int) -> float:
        predictions = fit_predict(dev_fold, _TUNING_TREE_COUNT, radius, leaf_count)
        return metrics.report(dev_fold.test.y, predictions)[task.measure]

    radius = max(task.window_radii, key=lambda radius: compute_dev_score(radius, 31))
    leaf_count = max((31, 4), key=lambda leaf_count: compute_dev_score(radius, leaf_count))
    return Prediction(fit_predict(fold, _TREE_COUNT, radius, leaf_count), f"radius={radius} leaves={leaf_count}")


def _summarize_frames(frames: Frames) -> Float[np.ndarray, " features"]:
    """Returns the length, and each feature's statistics over the whole sequence and its mean over each third."""
    third_means = [part.mean(0) for part in np.array_split(_resample_frames(frames), 3)]
    return np.hstack([len(frames), frames.mean(0), frames.std(0), frames.min(0), frames.max(0), *third_means])


def _resample_frames(frames: Frames) -> Float[np.ndarray, "resampled_time dim"]:
    if len(frames) == 1:
        return np.repeat(frames, _RESAMPLED_LENGTH, axis=0)
    return make_interp_spline(np.linspace(0, 1, len(frames)), frames, k=1)(np.linspace(0, 1, _RESAMPLED_LENGTH))


def _classify_sequences(
    task: Task, fold_index: int, seed: int, encode: Callable[[Frames], np.ndarray], make_classifier: Callable[[], Any]
) -> Prediction:
    """Classifies encoded sequences. Audio is converted to MFCCs, with or without CMVN as development data decides."""

    def fit_predict(fold: Fold, front_end: FrontEnd | None) -> list[Any]:
        def encode_all(sequences: Iterable[Any]) -> np.ndarray:
            return np.array([encode(front_end(*sequence) if front_end else sequence) for sequence in sequences])

        classifier = make_classifier().fit(encode_all(fold.train.X), np.array(fold.train.y))
        return classifier.predict(encode_all(fold.test.X)).tolist()

    fold = task.folds[fold_index]
    if isinstance(fold.train.X[0], np.ndarray):
        return Prediction(fit_predict(fold, None), "")
    dev_fold = make_dev_fold(task, fold_index)
    rng = np.random.default_rng(seed)
    train_sample, dev_sample = (
        split.take(rng.permutation(len(split))[:_TUNING_SEQUENCE_COUNT]) for split in (dev_fold.train, dev_fold.test)
    )
    front_end = max(
        (FrontEnd(deltas=1, normalise=normalise) for normalise in (True, False)),
        key=lambda front_end: metrics.accuracy(
            [dev_sample.y], [fit_predict(Fold(train_sample, dev_sample), front_end)]
        ),
    )
    return Prediction(fit_predict(fold, front_end), f"normalise={front_end.normalise}")


def run_summary_boosting(task: Task, fold_index: int, seed: int) -> Prediction:
    """Classifies whole sequences by gradient boosting on summary statistics."""
    label_count = len(set(task.folds[fold_index].train.y))
    make_classifier = functools.partial(_make_booster, label_count, _TREE_COUNT // 2, seed, max_leaf_nodes=8)
    return _classify_sequences(task, fold_index, seed, _summarize_frames, make_classifier)


def run_minirocket(task: Task, fold_index: int, seed: int) -> Prediction:
    """Classifies whole sequences, resampled to one length, by aeon's MiniRocket and a cross-validated ridge model."""
    from aeon.transformations.collection.convolution_based import MiniRocket

    sequence_count = sum(len(fold.train) for fold in task.folds)
    kernel_count = min(int(_MAX_KERNEL_EVALUATIONS / sequence_count), _MAX_KERNEL_COUNT)

    def make_classifier() -> Any:
        transform = MiniRocket(n_kernels=kernel_count, random_state=seed)
        return make_pipeline(transform, StandardScaler(), RidgeClassifierCV(np.logspace(-1, 5, 13)))

    return _classify_sequences(task, fold_index, seed, lambda frames: _resample_frames(frames).T, make_classifier)
