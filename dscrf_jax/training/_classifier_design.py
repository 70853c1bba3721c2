"""Chooses the features and the size of the default `DeepCRFClassifier` by cross-validation.

Each candidate is scored by a small copy of the stack on a sample of the data. That runs on the host, because every
candidate has its own shapes, and compiling them would take far longer than the arithmetic.
"""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from dscrf_jax import batching
from dscrf_jax.features import Frames, FrontEnd, TemporalFeatures, fit_temporal_features
from dscrf_jax.model import LayerSpec, StackSpec
from dscrf_jax.training._classifier_presets import CONTEXT_SPANS, choose_classifier_layers, list_state_counts
from dscrf_jax.training._least_squares import LabeledFolds, compute_gram_matrix, cross_validate
from dscrf_jax.training._pooled import fit_normalizer

POSTERIOR_SHARPNESS = 1.5  # The factor of the k-means scores. Sharper states make the statistics more local.

_MIN_MEDIAN_LENGTH = 3
_MAX_WHITENED_DIM = 128
_WHITENING_SHRINKAGE = 0.3
_MAX_COVARIANCE_FRAMES = 100_000
_MAX_PROXY_GROUPS = 4
_MAX_PROXY_WIDTH = 12_000
_MAX_K_MEANS_FRAMES = 4000
_K_MEANS_ITERATIONS = 8
_MAX_PROXY_SEQUENCE_FRAMES = 1000
_MIN_LOSS_GAIN = 0.001  # If every candidate separates the classes, the simplest one is used.
# The folds may share speakers and channels, or hold out only a few. Whitening and another audio normalization can then
# look better than they are for new ones, so each has to win by a margin.
_MIN_WHITENING_LOSS_GAIN = 0.01
_MAX_NORMALIZATION_LOSS_RATIO = 0.75
_MIN_MEDIAN_CMVN_FRAMES = 100
_NO_TEMPORAL_FEATURES = TemporalFeatures(columns=[], spans=[], scales=[], time_amplitude=0.0)


class _OrderModel(NamedTuple):
    """The arguments of `fit_temporal_features`."""

    spans: tuple[int, ...] = ()
    max_columns: int = 0
    time_variance_ratio: float = 0.0


# With relative time among the features, k-means finds states that are local in time, like left-to-right states.
_ORDER_MODELS = {
    "unordered": _OrderModel(),
    "time": _OrderModel(time_variance_ratio=0.3),
    "deltas+time": _OrderModel((2,), 64, 0.05),
    "context": _OrderModel(CONTEXT_SPANS, 8),
    "context+time": _OrderModel(CONTEXT_SPANS, 8, 0.03),
}


@dataclasses.dataclass(frozen=True)
class ClassifierDesign:
    """A candidate for the default stack.

    Attributes:
        order_model: A key of `_ORDER_MODELS`.
        state_count: The number of states in each group of the hidden layer.
        has_context: Whether the frames already have the front end's context differences, which are not added again.
        is_whitened: Whether k-means and the top layer's penalty see decorrelated features.
    """

    order_model: str
    state_count: int
    has_context: bool
    is_whitened: bool = False

    @property
    def name(self) -> str:
        """The value of `Result.selected_model`."""
        return f"{self.order_model}+whitening" if self.is_whitened else self.order_model

    def get_feature_fraction(self, default_fraction: float) -> float:
        """Returns the fraction of the features that a group reads. Whitened features have no redundancy to drop."""
        return 1.0 if self.is_whitened else default_fraction

    def fit_temporal_features(self, frames: Frames) -> TemporalFeatures | None:
        """Returns the features to append to standardized frames, or None if there are none."""
        spans, max_columns, time_variance_ratio = _ORDER_MODELS[self.order_model]
        median_length = np.median(frames.lengths)
        usable_spans = [] if self.has_context else [span for span in spans if span < median_length]
        if not usable_spans and not time_variance_ratio:
            return None
        temporal_features = fit_temporal_features(frames, usable_spans, max_columns, time_variance_ratio)
        return temporal_features if temporal_features.feature_count else None


def get_initial_design(frames: Frames, has_context: bool) -> ClassifierDesign:
    """Returns the design that is used if cross-validation is impossible, and from which the search starts."""
    order_model = "deltas+time" if np.median(frames.lengths) >= _MIN_MEDIAN_LENGTH else "unordered"
    return ClassifierDesign(
        "context" if has_context else order_model, list_state_counts(frames.lengths)[0], has_context
    )


def list_normalizations(front_end: FrontEnd, median_length: float) -> list[FrontEnd]:
    """Lists the candidates for `normalise="auto"`, in order of preference.

    The mean of a clip of under a second depends on the word in it, so CMVN would remove much of the content.
    """
    with_cmvn = dataclasses.replace(front_end, normalise=True)
    without_cmvn = dataclasses.replace(front_end, normalise=False)
    with_relative_energy = dataclasses.replace(without_cmvn, relative_energy=True)
    is_short = median_length < _MIN_MEDIAN_CMVN_FRAMES
    candidates = [with_relative_energy, with_cmvn] if is_short else [with_cmvn, with_relative_energy]
    return candidates if front_end.relative_energy else [*candidates, without_cmvn]


def fit_whitening(frames: Float[np.ndarray, "frames dim"]) -> Float[np.ndarray, "dim dim"]:
    """Returns a regularized ZCA whitening matrix, whose outputs have a mean variance of 1."""
    sample_frames = frames[:: 1 + len(frames) // _MAX_COVARIANCE_FRAMES]
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(sample_frames, rowvar=False, bias=True)))
    gains = (variances.clip(0) + _WHITENING_SHRINKAGE) ** -0.5
    gains /= np.sqrt(np.mean(variances.clip(0) * gains**2)) or 1.0
    return ((axes * gains) @ axes.T).astype(frames.dtype)


def is_significantly_lower(
    losses: Float[np.ndarray, " clips"],
    baseline_losses: Float[np.ndarray, " clips"],
    weights: Float[np.ndarray, " clips"],
    standard_errors: float = 2,
    clusters: Int[np.ndarray, " clips"] | None = None,
) -> bool:
    """Returns whether the weighted mean loss is below the baseline's by `standard_errors` of the difference.

    The losses within one of `clusters` are summed first, because they are not independent. NaN losses are ignored.
    """
    is_scored = ~np.isnan(losses) & (weights > 0)
    loss_gains = (weights * (baseline_losses - losses))[is_scored]
    if clusters is not None:
        loss_gains = np.bincount(np.unique(clusters[is_scored], return_inverse=True)[1], loss_gains)
    if len(loss_gains) < 2:
        return False
    return bool(loss_gains.mean() > standard_errors * loss_gains.std(ddof=1) / np.sqrt(len(loss_gains)))


class DesignSearch:
    """Cross-validates designs on one set of frames.

    Args:
        frames: The standardized frames of a sample of the sequences.
        targets: Their labels and folds, with at least one split.
        sequence_groups: The group index of each sequence, such as its speaker.
        feature_fraction: The fraction of the features that each group of states reads.
        seed: Seeds k-means and the features of each group.
    """

    def __init__(
        self,
        frames: Frames,
        targets: LabeledFolds,
        sequence_groups: Int[np.ndarray, " sequences"],
        feature_fraction: float,
        seed: int,
    ) -> None:
        self._frames = frames
        self._targets = targets
        self._feature_fraction = feature_fraction
        self._seed = seed
        # A class's only group is spread over the folds, and is then one cluster per fold.
        self._clusters = sequence_groups * (targets.folds.max() + 1) + targets.folds
        self._losses_by_design: dict[ClassifierDesign, np.ndarray] = {}

    def select_design(self, initial_design: ClassifierDesign, state_counts: Sequence[int]) -> ClassifierDesign:
        """Chooses the order model, then the number of states, and then whether to whiten."""
        design = initial_design
        if np.median(self._frames.lengths) >= _MIN_MEDIAN_LENGTH:
            order_models = [
                name
                for name, order_model in _ORDER_MODELS.items()
                if order_model.spans == CONTEXT_SPANS or not design.has_context
            ]
            designs = [dataclasses.replace(design, order_model=name) for name in order_models]
            # The front end's context already models order, so relative time has to be significantly better.
            design = self._select_best(designs, standard_errors=1 if design.has_context else 0)
        design = self._select_best([dataclasses.replace(design, state_count=count) for count in state_counts])
        assert self._frames.dense is not None
        if self._frames.dense.shape[1] > _MAX_WHITENED_DIM:
            return design
        return self._select_best(
            [design, dataclasses.replace(design, is_whitened=True)], min_loss_gain=_MIN_WHITENING_LOSS_GAIN
        )

    def is_clearly_better(self, other_search: "DesignSearch", design: ClassifierDesign) -> bool:
        """Returns whether a design does clearly better on these frames than on another normalization of them."""
        losses, other_losses = self._get_losses(design), other_search._get_losses(design)
        weights = self._targets.weights
        has_margin = np.nansum(weights * losses) < _MAX_NORMALIZATION_LOSS_RATIO * np.nansum(weights * other_losses)
        return has_margin and is_significantly_lower(losses, other_losses, weights)

    def _select_best(
        self, designs: Sequence[ClassifierDesign], standard_errors: float = 1, min_loss_gain: float = _MIN_LOSS_GAIN
    ) -> ClassifierDesign:
        """Returns the first design, unless the best one beats it by `standard_errors` and by `min_loss_gain`."""
        if len(designs) == 1:
            return designs[0]
        weights = self._targets.weights
        best_design = min(designs, key=lambda design: np.nansum(weights * self._get_losses(design)))
        best_losses, first_losses = self._get_losses(best_design), self._get_losses(designs[0])
        has_margin = np.nansum(weights * (first_losses - best_losses - min_loss_gain)) > 0
        is_significant = is_significantly_lower(best_losses, first_losses, weights, standard_errors, self._clusters)
        return best_design if has_margin and is_significant else designs[0]

    def _get_losses(self, design: ClassifierDesign) -> Float[np.ndarray, " sequences"]:
        if design not in self._losses_by_design:
            self._losses_by_design[design] = self._compute_losses(design)
        return self._losses_by_design[design]

    def _compute_losses(self, design: ClassifierDesign) -> Float[np.ndarray, " sequences"]:
        """Returns each sequence's held-out Brier score, or NaN if it is not scored."""
        temporal_features = design.fit_temporal_features(self._frames) or _NO_TEMPORAL_FEATURES
        frames = temporal_features(self._frames, max_length=_MAX_PROXY_SEQUENCE_FRAMES)
        assert frames.dense is not None
        dense = frames.dense @ fit_whitening(frames.dense) if design.is_whitened else frames.dense
        dim = dense.shape[1]
        state_count = choose_classifier_layers(frames, design.state_count)[0].states
        assert state_count is not None
        group_count = int(np.clip(_MAX_PROXY_WIDTH // (state_count * dim), 1, _MAX_PROXY_GROUPS))
        feature_fraction = design.get_feature_fraction(self._feature_fraction) if group_count > 1 else 1.0
        weights, bias = _fit_states(dense, state_count, group_count, feature_fraction, self._seed)
        features = np.stack(
            [_pool_sequence(sequence, weights, bias) for sequence in batching.split_sequences(dense, frames.lengths)]
        )
        layers = (LayerSpec(states=state_count, groups=group_count), LayerSpec(pooled=True, statistics=True))
        spec = StackSpec(labels=self._targets.class_count, layers=layers, dense_dim=dim)
        _, normalized_features = fit_normalizer(spec, features, smooths_occupations=True)
        return cross_validate(compute_gram_matrix(normalized_features), self._targets).losses


def _fit_states(
    frames: Float[np.ndarray, "frames dim"], state_count: int, group_count: int, feature_fraction: float, seed: int
) -> tuple[Float[np.ndarray, "states groups dim"], Float[np.ndarray, "states groups"]]:
    """Returns the weights and the bias that `init_from_k_means` would give, by scikit-learn's k-means."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    rng = np.random.default_rng(seed)
    frame_count, dim = frames.shape
    sample_frames = frames[
        np.resize(rng.permutation(frame_count), np.clip(frame_count, state_count, _MAX_K_MEANS_FRAMES))
    ]
    weights = np.zeros((state_count, group_count, dim), frames.dtype)
    bias = np.zeros((state_count, group_count), frames.dtype)
    for group in range(group_count):
        columns = rng.permutation(dim)[: max(1, round(feature_fraction * dim))]
        group_frames = sample_frames[:, columns]
        k_means = KMeans(state_count, n_init=1, max_iter=_K_MEANS_ITERATIONS, random_state=rng.integers(2**31))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # There may be fewer distinct frames than states.
            centroids = k_means.fit(group_frames).cluster_centers_
        squared_distance = max(k_means.inertia_ / len(group_frames), 0.05 * group_frames.var(0).sum() + 1e-6)
        precision = POSTERIOR_SHARPNESS * len(columns) / squared_distance
        weights[:, group, columns] = precision * centroids
        bias[:, group] = -precision * np.square(centroids).sum(1) / 2
    return weights, bias


def _pool_sequence(
    frames: Float[np.ndarray, "frames dim"],
    weights: Float[np.ndarray, "states groups dim"],
    bias: Float[np.ndarray, "states groups"],
) -> Float[np.ndarray, " width"]:
    """Computes a row of `pool_features`."""
    scores = (weights.reshape(bias.size, -1) @ frames.T).reshape(*bias.shape, -1) + bias[..., None]
    posteriors = np.exp(np.maximum(scores - scores.max(0), -30))  # Subnormal numbers would slow the product below.
    posteriors = (posteriors / posteriors.sum(0)).reshape(bias.size, -1)
    return np.concatenate([frames.sum(0), posteriors.sum(1), (posteriors @ frames).ravel()]) / len(frames)
