"""Fits Gaussian mixtures to frames of known classes, by EM with splitting (section 2.5 of Ney's lecture)."""

import dataclasses
import functools

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from dscrf_jax import batching, jit, limits, optim
from dscrf_jax.errors import InputError
from dscrf_jax.features import read_vectors, remove_outliers
from dscrf_jax.generative._estimation import (
    Form,
    compute_standardization,
    create_standard_normals,
    reestimate_mixtures,
    split,
    standardize_initial_mixtures,
)
from dscrf_jax.generative._mixtures import (
    GaussianFactors,
    Mixtures,
    SufficientStatistics,
    accumulate_statistics,
    compute_responsibilities,
    factorize_mixtures,
    select_class,
)
from dscrf_jax.validation import check_argument

DEFAULT_ROUNDS = optim.Rounds(max_iterations=100, delta=1e-3, period=1)

_ITERATIONS_AFTER_SPLIT = 8  # These always run, because the two halves of a component separate slowly at first.
_MAX_RUN_FRAMES = 1024
_VALUES_PER_BLOCK = 2**20
# With fewer multiplications in an iteration, compiling each size costs more than padding all to the final size.
_MIN_MULTIPLICATIONS_FOR_EXACT_SIZES = 5 * 10**8

type _FrameBlock = tuple[Int[Array, " runs"], Float[Array, "runs dim frames"], Float[Array, "runs frames"]]


def fit_mixtures(
    frames: Float[ArrayLike, "frames dim"],
    labels: Int[ArrayLike, " frames"] | None = None,
    *,
    components: int | Int[ArrayLike, " classes"] = 1,
    form: Form = Form(),
    start: Mixtures | None = None,
    weights: Float[ArrayLike, " frames"] | None = None,
    rounds: optim.Rounds = DEFAULT_ROUNDS,
    seed: int | None = 0,
) -> tuple[Mixtures, optim.Result]:
    """Fits one Gaussian mixture per class by EM, doubling the number of components until it reaches `components`.

    Rare outliers are imputed first. A class with no frames keeps its initial mixture.

    Args:
        frames: The feature vectors.
        labels: The class index of each frame, from 0. None puts all frames in one class.
        components: The final number of components, for all classes or for each.
        form: The covariance structure and variance floor.
        start: The initial mixtures. None means one Gaussian per class.
        weights: A non-negative weight per frame, which counts as repetitions.
        rounds: The stopping rule at the final size. Its `delta` is in nats per frame.
        seed: The seed for splitting.

    Returns:
        The mixtures, and a result with one stage per size. Its objective is `-log p(frames | labels)`.

    Raises:
        InputError: An argument is invalid or has the wrong shape, or the mixtures would not fit in memory.
    """
    frames = read_vectors(frames, None if start is None else start.means.shape[-1])
    labels = np.zeros(len(frames), int) if labels is None else np.asarray(labels)
    class_count = _count_classes(frames, labels, start)
    is_valid_component_count = np.asarray(components).dtype.kind in "iu" and np.min(components) >= 1
    check_argument(is_valid_component_count, "components", "an integer >= 1", components)
    max_components = int(np.max(components))
    dim = frames.shape[1]
    covariance_size = dim**2 if form.full else dim
    limits.check_memory(64 * class_count * max_components * covariance_size, "these mixtures", "use fewer components")
    weights = _read_weights(weights, len(frames))
    frames = remove_outliers(frames, labels, weights)

    mean, deviation = compute_standardization(frames, weights)
    if start is None:
        mixtures = create_standard_normals(class_count, dim, form.full)
    else:
        mixtures = standardize_initial_mixtures(start, mean, deviation, form)
    values_per_frame = max(max_components, mixtures.means.shape[1]) * (dim if form.full else 1)
    frame_blocks = _group_frames_by_class((frames - mean) / deviation, labels, weights, values_per_frame)
    total_weight = float(weights.sum())
    log_jacobian = total_weight * np.log(deviation).sum()

    def run_em_step(mixtures: Mixtures) -> tuple[float, Mixtures]:
        run_block = functools.partial(_run_expectation_step, _factorize_mixtures_jitted(mixtures))
        log_likelihood, statistics = batching.map_sum(run_block, frame_blocks)
        return float(log_jacobian - log_likelihood), reestimate_mixtures(mixtures, statistics, form)

    if start is None:
        _, mixtures = run_em_step(mixtures)
    rng = np.random.default_rng(seed)
    growth_factor = np.max(components / np.isfinite(mixtures.log_weights).sum(1))
    split_rounds = optim.Rounds(min(_ITERATIONS_AFTER_SPLIT, rounds.max_iterations), delta=0)
    use_exact_sizes = len(frames) * max_components * covariance_size >= _MIN_MULTIPLICATIONS_FOR_EXACT_SIZES
    stage_results = []
    split_count = int(np.ceil(np.log2(growth_factor)))
    for split_number in range(1, split_count + 1):
        doubled_counts = 2 * np.isfinite(mixtures.log_weights).sum(1)
        is_padded = not use_exact_sizes or split_number == split_count
        stage_components = components if is_padded else np.minimum(components, doubled_counts)
        mixtures = split(mixtures, stage_components, int(rng.integers(2**31)))
        mixtures, em_result = optim.iterate(
            run_em_step, mixtures, split_rounds, f"{mixtures.means.shape[1]} components"
        )
        stage_results.append(em_result)
    mixtures, em_result = optim.iterate(run_em_step, mixtures, rounds, "EM", total_weight)
    return mixtures.mapped(deviation, mean), dataclasses.replace(em_result, stages=(*stage_results, em_result))


def _count_classes(frames: np.ndarray, labels: np.ndarray, initial_mixtures: Mixtures | None) -> int:
    if not len(frames) or labels.shape != (len(frames),) or labels.dtype.kind not in "iu" or labels.min() < 0:
        raise InputError(
            f"each of the {len(frames)} frames needs a class index from 0, got labels of {labels.dtype} {labels.shape}"
        )
    if initial_mixtures is None:
        return int(labels.max()) + 1
    if labels.max() >= len(initial_mixtures.means):
        raise InputError(f"the start has {len(initial_mixtures.means)} classes, but a label is {labels.max()}")
    return len(initial_mixtures.means)


def _read_weights(weights: Float[ArrayLike, " frames"] | None, frame_count: int) -> Float[np.ndarray, " frames"]:
    weights = np.ones(frame_count) if weights is None else np.asarray(weights, float)
    if weights.shape != (frame_count,) or not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
        raise InputError("weights must be a finite number of at least 0 for each frame, and not all 0")
    return weights


def _group_frames_by_class(
    frames: np.ndarray, labels: np.ndarray, weights: np.ndarray, values_per_frame: int
) -> list[_FrameBlock]:
    """Lays out the frames in runs of one class, so that each is scored only by its own class's components."""
    frames_per_class = int(len(frames) // np.count_nonzero(np.bincount(labels)))
    run_length = batching.choose_block_size(frames_per_class // 4, _MAX_RUN_FRAMES)
    frames_per_block = _VALUES_PER_BLOCK // (values_per_frame + frames.shape[1])
    return [
        jax.device_put((labels[lanes.source[:, 0]], lanes.gather(frames).swapaxes(1, 2), lanes.gather(weights)))
        for lanes in batching.by_class(labels, run_length).batches(frames_per_block)
    ]


_factorize_mixtures_jitted = jit.quick_jit(factorize_mixtures)


@jit.quick_jit
def _run_expectation_step(factors: GaussianFactors, block: _FrameBlock) -> tuple[Array, SufficientStatistics]:
    """Returns the block's weighted log-likelihood, and the statistics of each class."""

    def accumulate_run_statistics(
        class_index: Array, frames: Array, weights: Array
    ) -> tuple[Array, SufficientStatistics]:
        class_factors = select_class(factors, class_index)
        log_likelihoods, responsibilities = compute_responsibilities(class_factors, frames)
        has_full_covariance = class_factors.precision_roots.ndim > 2
        return log_likelihoods @ weights, accumulate_statistics(responsibilities * weights, frames, has_full_covariance)

    def sum_by_class(run_values: Array) -> Array:
        return jax.ops.segment_sum(run_values, block[0], len(factors.means))

    log_likelihoods, run_statistics = jax.vmap(accumulate_run_statistics)(*block)
    return log_likelihoods.sum(), jax.tree.map(sum_by_class, run_statistics)
