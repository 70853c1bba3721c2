"""Training a linear CRF one row at a time: SGD, the averaged perceptron and passive-aggressive updates."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import ArrayLike

from dscrf_jax import batching, jit, limits, model, optim
from dscrf_jax.errors import InputError
from dscrf_jax.model import Inputs, LayerParams, Params, StackSpec
from dscrf_jax.training._checks import check_non_negative, check_size, prepare_labels
from dscrf_jax.training._layer_fit.feature_counts import FeatureCounts, Support
from dscrf_jax.training._online_data import TrainingData, TrainingDataBuilder, WeightLayout
from dscrf_jax.training._online_epochs import UpdateRule, UpdateSums, run_updates
from dscrf_jax.training._online_objective import compute_negative_log_likelihood
from dscrf_jax.validation import check_argument, check_choice, check_integer, check_positive

_LOSS_SHARD_COUNT = 4  # Each shard runs in a thread, on its own copy of the weights.
# The number of copies at the peak of training. That of the data includes the temporary arrays that list its entries.
_COPIES_PER_WEIGHT = 10
_COPIES_PER_ROW_SCORE = 8
_COPIES_OF_DATA = 7
_concatenate_windows = jit.quick_jit(model.layer_inputs, static_argnums=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Online:
    """Settings of online training. The update rules and stopping rules are CRFsuite's.

    Args:
        algorithm: `"l2sgd"` is SGD on the L2-penalized likelihood, `"ap"` the averaged perceptron, and `"pa"` the
            passive-aggressive algorithm.
        epochs: The maximum number of passes over the data.
        c2: SGD's L2 penalty.
        period: The number of epochs over which SGD measures the decrease of the loss.
        delta: SGD stops when that decrease is less than this fraction of the loss.
        rates: The candidates for SGD's initial learning rate. Calibration starts at the first, and moves to the next
            larger or smaller one while that lowers the loss.
        calibration_sequences: The approximate number of sequences used for calibration.
        epsilon: `"ap"` and `"pa"` stop when the mean loss per sequence is at most this.
        pa_type: The passive-aggressive variant: no slack (0), a step size of at most `c` (1), or a slack variable that
            costs `c` times its square (2).
        c: The aggressiveness of `pa_type` 1 and 2. A sequence's weight multiplies it.
        error_sensitive: Whether the margin of `"pa"` is the square root of the number of wrong labels, instead of 1.
        averaging: Whether `"ap"` and `"pa"` return the mean of the weights over all steps. SGD never does.

    Raises:
        InputError: A value is out of range.
    """

    algorithm: Literal["l2sgd", "ap", "pa"]
    epochs: int = 100
    c2: float = 1.0
    period: int = 10
    delta: float = 1e-6
    rates: tuple[float, ...] = (0.1,)
    calibration_sequences: int = 1000
    epsilon: float = 0.0
    pa_type: int = 1
    c: float = 1.0
    error_sensitive: bool = True
    averaging: bool = True

    def __post_init__(self) -> None:
        check_non_negative(c2=self.c2, delta=self.delta, epsilon=self.epsilon, epochs=self.epochs)
        check_choice("algorithm", self.algorithm, ("l2sgd", "ap", "pa"))
        check_integer("pa_type", self.pa_type, 0, 2)
        check_positive("period", self.period)
        check_positive("calibration_sequences", self.calibration_sequences)
        check_positive("c", self.c)
        are_rates_valid = bool(self.rates) and all(0 < rate < np.inf for rate in self.rates)
        check_argument(are_rates_valid, "the calibration rates", "one or more finite numbers > 0", self.rates)


def online(
    spec: StackSpec,
    inputs: Inputs,
    labels: ArrayLike,
    settings: Online,
    *,
    support: Support = Support(),
    start: Params | None = None,
    seed: int = 0,
    callbacks: Sequence[optim.Callback] = (),
) -> tuple[Params, optim.Result]:
    """Trains a single chain layer with online updates, on the CPU.

    The sequences are repacked into rows that are about as long as the longest one. SGD takes one step per row. The
    others decode a row at once, and take one step per sequence. In a small corpus, each sequence has its own row.

    References: Collins (2002), "Discriminative training methods for hidden Markov models"; Crammer, Dekel, Keshet,
    Shalev-Shwartz and Singer (2006), "Online passive-aggressive algorithms".

    Args:
        spec: A stack of one chain layer.
        inputs: The observations, with leading axes `(batch, time)`.
        labels: Integers of shape `(batch, time)`. SGD also accepts boolean candidates `(batch, time, labels)`.
        settings: The algorithm and its settings.
        support: The attribute-label pairs and transitions that get a weight.
        start: The initial weights, instead of zeros. Attributes that do not occur in the data keep these weights.
        seed: The seed for shuffling the rows.
        callbacks: Functions that receive each new history row.

    Returns:
        The weights and the `Result`. Its objective is the summed negative log-likelihood, plus SGD's penalty. Its
        history has a row per epoch with `epoch` and the algorithm's own `loss` (also as `objective`).

    Raises:
        InputError: An argument is invalid, or the algorithm does not support partial labels or class weights.
    """
    labels = prepare_labels(spec, inputs, labels)
    is_sgd = settings.algorithm == "l2sgd"
    if len(spec.layers) > 1 or not spec.layers[0].chain:
        raise InputError("online training needs a single chain layer; use finetune for a deep or pooled stack")
    if not is_sgd and (labels.dtype == bool or inputs.frame_weights is not None):
        raise InputError(f"partial labels and class weights need 'lbfgs' or 'l2sgd', not {settings.algorithm!r}")
    check_size(spec, inputs, None)
    if start:
        model.check_params(spec, start)

    with jax.default_device(_find_cpu_device()):
        trainer = _Trainer(spec, inputs, labels, settings, support, start)
        rng = np.random.default_rng(seed)
        update_rule = trainer.calibrate_sgd(rng) if is_sgd else _create_update_rule(settings)

        def run_epoch(update_sums: UpdateSums, epoch: int) -> tuple[UpdateSums, optim.Metrics]:
            update_sums, loss = trainer.train_on_rows(update_sums, update_rule, rng.permutation(trainer.row_count))
            return update_sums, {"objective": loss, "epoch": epoch, "loss": loss}

        update_sums, result = optim.run_loop(
            run_epoch,
            trainer.create_sums(update_rule),
            description=settings.algorithm,
            unit="epochs",
            max_iterations=settings.epochs,
            stopping_rule=functools.partial(_check_convergence, settings, trainer.sequence_count),
            callbacks=callbacks,
        )
        params, objective = trainer.compute_params_and_objective(update_sums, update_rule)
    status = result.status if np.isfinite(objective) else "failed"
    return (jax.device_put(params),), dataclasses.replace(result, objective=objective, status=status)


class _Trainer:
    """Holds the data of one fit, and calls the compiled epochs on it. The arguments are those of `online`."""

    def __init__(
        self,
        spec: StackSpec,
        inputs: Inputs,
        labels: np.ndarray,
        settings: Online,
        support: Support,
        start: Params | None,
    ) -> None:
        self._settings = settings
        self._is_sgd = settings.algorithm == "l2sgd"
        self._layout = WeightLayout(spec)
        inputs = jax.device_get(inputs.replace(mask=inputs.live))
        self._compute_negative_log_likelihood = functools.partial(
            compute_negative_log_likelihood, spec, inputs=inputs, labels=labels
        )
        if spec.dense_width(0) != spec.dense_dim:
            inputs = jax.device_get(_concatenate_windows(spec.layers[0], inputs, ()))
        data_builder = TrainingDataBuilder(spec, self._layout, inputs, labels)
        placeholder = data_builder.placeholder
        _check_memory(self._layout, placeholder)
        self._sequence_counts = np.count_nonzero(placeholder.rows.sequence_lengths, 1)
        self.sequence_count = int(self._sequence_counts.sum())
        self.row_count = int(np.count_nonzero(self._sequence_counts))
        self._initial_weights = self._layout.flatten(vars(start[0]) if start else {}, placeholder.values.dtype)

        # The program compiles while the features are listed and counted.
        example_mask = np.zeros(len(self._initial_weights), bool)
        example_order = self._pad_row_order(np.arange(0))
        example_args = (self.create_sums(UpdateRule()), example_mask, placeholder, UpdateRule(), example_order, 0)
        self._update_program = _UpdateProgram(settings.algorithm, example_args)
        self._data = jax.device_put(data_builder.build())
        table_masks = _build_table_masks(spec, inputs, labels, support, start)
        self._is_trained = self._layout.flatten(table_masks, np.dtype(bool))
        self._device_is_trained = jax.device_put(self._is_trained)

    def create_sums(self, update_rule: UpdateRule) -> UpdateSums:
        """Returns the state before the first update."""
        is_averaged = self._settings.averaging and not self._is_sgd
        step_weighted_total = np.zeros_like(self._initial_weights) if is_averaged else None
        return UpdateSums(self._initial_weights / update_rule.initial_rate, step_weighted_total, 0.0)

    def train_on_rows(
        self, update_sums: UpdateSums, update_rule: UpdateRule, row_order: np.ndarray, has_fallback: bool = True
    ) -> tuple[UpdateSums, float]:
        """Trains on some rows. Returns the sums and the loss, which for SGD includes their part of the penalty."""
        sequence_count = int(self._sequence_counts[row_order].sum())
        step_count = update_sums.previous_step_count + sequence_count
        program = self._update_program
        loss, update_sums = (program.run_with_fallback if has_fallback else program.run_optimistically)(
            update_sums,
            self._device_is_trained,
            self._data,
            update_rule,
            self._pad_row_order(row_order),
            len(row_order),
        )
        update_sums = update_sums._replace(previous_step_count=step_count)
        if not self._is_sgd:
            return update_sums, float(loss)
        penalty = self._compute_penalty(_compute_weights(update_sums, update_rule))
        return update_sums, float(loss) + sequence_count / self.sequence_count * penalty

    def calibrate_sgd(self, rng: np.random.Generator) -> UpdateRule:
        """Chooses the initial learning rate by its loss on a sample of the rows."""
        sample_size = batching.ceil_div(self.row_count * self._settings.calibration_sequences, self.sequence_count)
        sample_rows = rng.permutation(self.row_count)[:sample_size]
        create_rule = functools.partial(UpdateRule, weight_decay=float(2 * self._settings.c2 / self.sequence_count))

        def compute_sample_loss(has_fallback: bool, rate: float) -> float:
            rule = create_rule(rate)
            return self.train_on_rows(self.create_sums(rule), rule, sample_rows, has_fallback)[1]

        # Probabilities that underflow indicate too large a rate, unless they do so at every rate.
        rates = self._settings.rates
        rate = _search_rates(rates, functools.partial(compute_sample_loss, False))
        return create_rule(rate or _search_rates(rates, functools.partial(compute_sample_loss, True)) or min(rates))

    def compute_params_and_objective(
        self, update_sums: UpdateSums, update_rule: UpdateRule
    ) -> tuple[LayerParams, float]:
        """Returns the final weights and their objective."""
        weights = np.where(self._is_trained, _compute_weights(update_sums, update_rule), self._initial_weights)
        params = self._layout.unflatten(weights)
        if not self._is_sgd:
            return params, self._compute_negative_log_likelihood(params)
        # An epoch in which no weight is trained returns the loss of its initial weights.
        run_without_updates = functools.partial(
            self._update_program.run_with_fallback,
            *jax.device_put((UpdateSums(weights, None, 0.0), np.zeros_like(self._is_trained))),
            self._data,
            UpdateRule(),
        )
        losses = batching.map_threads(
            lambda rows: float(run_without_updates(self._pad_row_order(rows), len(rows))[0]),
            np.array_split(np.arange(self.row_count), _LOSS_SHARD_COUNT),
        )
        return params, sum(losses) + self._compute_penalty(weights)

    def _compute_penalty(self, weights: np.ndarray) -> float:
        return self._settings.c2 * float(np.square(weights[self._is_trained], dtype=float).sum())

    def _pad_row_order(self, row_order: np.ndarray) -> np.ndarray:
        return np.pad(row_order.astype(np.int32), (0, len(self._sequence_counts) - len(row_order)))


class _UpdateProgram:
    """Compiles `run_updates` under `chain.optimistic` in the background, and its exact version only if needed."""

    def __init__(self, algorithm: str, example_args: tuple[object, ...]) -> None:
        self.run_optimistically = run_updates.in_background(True, algorithm, *example_args)
        self._run_exactly = functools.partial(run_updates, False, algorithm)
        self._has_failed = False

    def run_with_fallback(self, *args: object) -> Any:
        """Returns the loss and the sums. After the first loss that is NaN, only the exact version runs."""
        if not self._has_failed:
            outputs = self.run_optimistically(*args)
            if not np.isnan(float(outputs[0])):
                return outputs
            self._has_failed = True
        return self._run_exactly(*args)


def _find_cpu_device() -> Any:
    """Returns the CPU device or, if `JAX_PLATFORMS` excludes it, the current default device."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.default_device.value


def _check_memory(layout: WeightLayout, data: TrainingData) -> None:
    """Raises `InputError` if the padded weights, the data with the shapes of `data`, and one row exceed the memory."""
    _, row_length, pair_source_count, _ = data.rows.pair_ranges.shape
    row_score_count = row_length * layout.label_count ** (2 if pair_source_count > 1 else 1)
    float_count = _COPIES_PER_WEIGHT * layout.size + _COPIES_PER_ROW_SCORE * row_score_count
    data_bytes = sum(array.nbytes for array in jax.tree.leaves(data))
    limits.check_memory(
        float_count * data.values.itemsize + _COPIES_OF_DATA * data_bytes,
        "online training",
        "raise min_freq, use less data, or use algorithm='lbfgs'",
    )


@np.errstate(over="ignore", invalid="ignore")  # Divergence is reported as the status "failed".
def _compute_weights(update_sums: UpdateSums, update_rule: UpdateRule) -> np.ndarray:
    """Returns the current weights or, with averaging, their mean over all steps."""
    update_total, step_count = np.asarray(update_sums.update_total), float(update_sums.previous_step_count)
    if update_sums.step_weighted_total is None:
        return update_rule.compute_rate(step_count) * update_total
    return update_total - np.asarray(update_sums.step_weighted_total) / max(1, step_count)


def _build_table_masks(
    spec: StackSpec, inputs: Inputs, labels: np.ndarray, support: Support, start: Params | None
) -> dict[str, np.ndarray]:
    """Returns, for each table of the layer, a boolean array that is true for the trained weights."""
    feature_counts = FeatureCounts(
        [(inputs, labels)], spec.labels, spec.sparse_height(0), spec.move_height(0), support.counts_zero_values
    )
    table_masks = support.of_layer(feature_counts, start[0] if start else None)
    shapes = spec.get_weight_shapes(0)
    return {name: np.ones(shape, bool) for name, shape in shapes.items() if shape is not None} | table_masks


def _search_rates(rates: Sequence[float], compute_sample_loss: Callable[[float], float]) -> float | None:
    """Descends from the first rate to a local minimum of the loss. Returns None if it finds no finite loss."""
    sorted_rates = sorted(set(rates))

    @functools.cache
    def get_loss(index: int) -> float:
        loss = compute_sample_loss(float(sorted_rates[index]))
        return loss if np.isfinite(loss) else np.inf

    index = sorted_rates.index(rates[0])
    while index + 1 < len(sorted_rates) and get_loss(index + 1) < get_loss(index):
        index += 1
    while index > 0 and get_loss(index - 1) <= get_loss(index):
        index -= 1
    return float(sorted_rates[index]) if get_loss(index) < np.inf else None


def _create_update_rule(settings: Online) -> UpdateRule:
    """Returns the rule of `"ap"` or `"pa"`, which needs no calibration."""
    return UpdateRule(
        max_step_size=float(settings.c) if settings.pa_type == 1 else np.inf,
        slack=0.5 / settings.c if settings.pa_type == 2 else 0.0,
        error_sensitive=bool(settings.error_sensitive),
    )


def _check_convergence(settings: Online, sequence_count: int, history: optim.History) -> optim.Status | None:
    """Applies CRFsuite's stopping rule. Unlike `optim.Rounds`, SGD's compares two losses, not running minima."""
    if not history:
        return None
    loss = history[-1]["loss"]
    if settings.algorithm != "l2sgd":
        return "converged" if loss / sequence_count <= settings.epsilon else None
    if len(history) > settings.period and history[-1 - settings.period]["loss"] - loss < settings.delta * loss:
        return "converged"
    return None
