"""The settings and the pure minibatch step of entropy pre-training: section 4 of Yu, Deng and Wang."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from dscrf_jax import model, optim
from dscrf_jax.model import Inputs, LayerParams, Params, StackSpec
from dscrf_jax.serialization import saved_as
from dscrf_jax.training._checks import check_non_negative
from dscrf_jax.training._entropies import compute_occupation, frame_entropy, occupation_entropy
from dscrf_jax.validation import check_argument, check_choice

if TYPE_CHECKING:
    import optax

type PretrainingObjective = Literal["alternating", "mutual_information"] | Callable[..., Array]

MIN_STEPS_PER_PHASE = 100
# The running means cover about this many frames per state, but only a few minibatches. With a decay of 0.9 they lag
# behind the weights, and the occupation oscillates until many states are unused.
_RUNNING_FRAMES_PER_STATE = 16
_MAX_RUNNING_MEAN_DECAY = 0.5


@saved_as("Pretraining")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Pretraining:
    """Settings of entropy pre-training.

    Args:
        objective: `"alternating"` is the paper's method. It first raises the occupation entropy. Each epoch then has
            one phase that lowers the frame entropy and one that raises the occupation entropy, during which the other
            entropy may worsen by the slack. `"mutual_information"` maximizes their difference directly. A function is
            called like `frame_entropy`, as `objective(posteriors, mask=mask, groups=groups)` with the posteriors
            `(rows, time, units)` of a minibatch, and returns the scalar to minimize. A saved model keeps only its name.
        epochs: The number of epochs, each of two phases.
        steps: The number of optimizer steps in a phase. None means 100, or as many more as one pass over the data in
            all phases needs.
        batch_frames: The approximate number of frames in a minibatch.
        slack: The slack of the first epoch, in nats.
        tightening: The factor by which the slack is multiplied after each epoch, in (0, 1].
        c2: The penalty on the mean squared norm of a unit's weights. Without it, scaling up the weights would lower
            the frame entropy without changing the partition. A larger value gives softer posteriors.
        k_means: Whether to initialize the dense weights by k-means, instead of using the given weights.
        subset: In a layer with several groups, the fraction of the features that each group reads, so that the groups
            learn different partitions.
        frames: The approximate maximum number of frames to use, from rows that are sampled at random. None uses all.

    Raises:
        InputError: A value is out of range.
    """

    objective: PretrainingObjective = "alternating"
    epochs: int = 8
    steps: int | None = None
    batch_frames: int = 1024
    slack: float = 0.2
    tightening: float = 0.7
    c2: float = 0.01
    k_means: bool = True
    subset: float = 0.5
    frames: int | None = None

    def __post_init__(self) -> None:
        # `objective` is checked when it is used, because a loaded model may have the name of a function there.
        check_non_negative(c2=self.c2, slack=self.slack, epochs=self.epochs)
        check_argument(0 < self.subset <= 1, "subset", "in (0, 1]", self.subset)
        check_argument(0 < self.tightening <= 1, "tightening", "in (0, 1]", self.tightening)
        check_argument(self.steps is None or self.steps > 0, "steps", "None or > 0", self.steps)
        check_argument(self.batch_frames > 0, "batch_frames", "> 0", self.batch_frames)
        check_argument(self.frames is None or self.frames > 0, "frames", "None or > 0", self.frames)

    def count_phases(self) -> int:
        """Counts the phases of the schedule.

        Returns:
            Two per epoch, plus the first phase of the alternating schedule.

        Raises:
            InputError: `objective` is unknown.
        """
        _check_objective(self.objective)
        return 2 * self.epochs + (self.objective == "alternating" and self.epochs > 0)


class _Schedule(NamedTuple):
    """The settings that are traced, so that other values need no compilation."""

    steps_per_phase: Int[ArrayLike, "*sweep"]
    slack: Float[ArrayLike, "*sweep"]
    tightening: Float[ArrayLike, "*sweep"]
    c2: Float[ArrayLike, "*sweep"]


class PretrainingState(NamedTuple):
    """The pytree that `run_pretraining_step` updates.

    Attributes:
        params: The weights of the layer that is trained, after those of the frozen layers below it.
        optimizer_state: The optimizer's state for that layer.
        weight_mask: Like that layer's weights, with 1 where a weight may be nonzero.
        occupation: The running mean of the posteriors, `(units,)`.
        frame_entropy: The running mean of the frame entropy.
        phase_start_entropies: The running occupation entropy and frame entropy at the start of the current phase.
        step_count: The number of steps so far.
        schedule: The numeric fields of the `Pretraining` settings.
    """

    params: Params
    optimizer_state: PyTree
    weight_mask: LayerParams
    occupation: Array
    frame_entropy: Array
    phase_start_entropies: Array
    step_count: Array
    schedule: _Schedule


def init_pretraining(
    params: Params,
    optimizer: "optax.GradientTransformation",
    settings: Pretraining = Pretraining(),
    weight_mask: LayerParams | None = None,
) -> PretrainingState:
    """Creates the state for pre-training the last layer of `params`. It is pure, and works under `jax.vmap`.

    Args:
        params: The initial weights of a hidden layer, after those of the layers below it, such as `params[:1]`.
        optimizer: An optax optimizer.
        settings: Its `steps`, `slack`, `tightening` and `c2` are read. Pass its `objective` to each step.
        weight_mask: Like the layer's weights, with 0 for each weight that stays 0. None trains all of them.

    Returns:
        The state before the first step.
    """
    layer_params = params[-1]
    if weight_mask is None:
        weight_mask = jax.tree.map(jnp.ones_like, layer_params)
    layer_params = jax.tree.map(jnp.multiply, layer_params, weight_mask)
    weight_table = layer_params.sparse if layer_params.dense is None else layer_params.dense
    assert weight_table is not None
    to_float = functools.partial(jnp.asarray, dtype=jnp.result_type(float))
    return PretrainingState(
        params=(*params[:-1], layer_params),
        optimizer_state=optimizer.init(layer_params),
        weight_mask=weight_mask,
        occupation=jnp.zeros(weight_table.shape[1]),
        frame_entropy=jnp.zeros(()),
        phase_start_entropies=jnp.zeros(2),
        step_count=jnp.int32(0),
        schedule=_Schedule(
            jnp.int32(settings.steps or MIN_STEPS_PER_PHASE),
            to_float(settings.slack),
            to_float(settings.tightening),
            to_float(settings.c2),
        ),
    )


@functools.partial(jax.jit, static_argnames=("spec", "optimizer", "objective"))
def run_pretraining_step(
    spec: StackSpec,
    optimizer: "optax.GradientTransformation",
    state: PretrainingState,
    inputs: Inputs,
    objective: PretrainingObjective = "alternating",
) -> tuple[PretrainingState, dict[str, Array]]:
    """Takes one optimizer step on a minibatch. It is pure, and works under `jax.vmap` and `jax.lax.scan`.

    The occupation entropy is a function of the mean posterior of all the data, so its gradient is evaluated at a
    running mean of the minibatches. The phase of the alternating schedule follows from `state.step_count`. Its
    constraint is a penalty: the other entropy's weight in the loss rises from 0 to 1 as it uses up the slack.

    Args:
        spec: The stack.
        optimizer: The optimizer of `init_pretraining`.
        state: The result of `init_pretraining` or of the previous step.
        inputs: The minibatch, with leading axes `(rows, time)`.
        objective: As in `Pretraining`.

    Returns:
        The next state, and a dict of the running `occupation_entropy` and `frame_entropy`.

    Raises:
        InputError: `objective` is unknown, or the last layer of `state.params` is not hidden.
    """
    _check_objective(objective)
    *lower_params, layer_params = state.params
    layer_index = len(lower_params)
    is_hidden = layer_index < len(spec.layers) - 1 and bool(spec.layers[layer_index].states)
    check_argument(is_hidden, "the last layer of params", "a hidden layer", spec.layers[layer_index])
    group_count = spec.layers[layer_index].groups
    frames_per_state = inputs.live.sum() * group_count / spec.units(layer_index)
    decay = jnp.clip(1 - frames_per_state / _RUNNING_FRAMES_PER_STATE, 0, _MAX_RUNNING_MEAN_DECAY)
    decay *= state.step_count > 0

    def compute_loss(layer_params: LayerParams) -> tuple[Array, PretrainingState]:
        masked_params = jax.tree.map(jnp.multiply, layer_params, state.weight_mask)
        posteriors = compute_last_posteriors(spec, (*lower_params, masked_params), inputs)
        batch_occupation = compute_occupation(posteriors, inputs.live)
        batch_frame_entropy = frame_entropy(posteriors, mask=inputs.live, groups=group_count)
        next_state = state._replace(
            occupation=lax.stop_gradient(decay * state.occupation + (1 - decay) * batch_occupation),
            frame_entropy=lax.stop_gradient(decay * state.frame_entropy + (1 - decay) * batch_frame_entropy),
        )
        penalty = state.schedule.c2 * _compute_mean_squared_norm(masked_params)
        if callable(objective):
            return objective(posteriors, mask=inputs.live, groups=group_count) + penalty, next_state
        # This cross-entropy has the gradient that the occupation entropy has at the running mean.
        log_occupation = jnp.log(next_state.occupation + jnp.finfo(posteriors.dtype).tiny)
        occupation_loss = batch_occupation @ log_occupation / group_count
        if objective == "mutual_information":
            return occupation_loss + batch_frame_entropy + penalty, next_state
        next_state, frame_weight = _advance_schedule(next_state, group_count)
        return (1 - frame_weight) * occupation_loss + frame_weight * (batch_frame_entropy + penalty), next_state

    (loss, next_state), gradient = jax.value_and_grad(compute_loss, has_aux=True)(layer_params)
    layer_params, optimizer_state = optim.optax_step(
        optimizer, layer_params, state.optimizer_state, lambda weights: compute_loss(weights)[0], loss, gradient
    )
    next_state = next_state._replace(
        params=(*lower_params, jax.tree.map(jnp.multiply, layer_params, state.weight_mask)),
        optimizer_state=optimizer_state,
        step_count=state.step_count + 1,
    )
    running_entropies = _get_running_entropies(next_state, group_count)
    return next_state, {"occupation_entropy": running_entropies[0], "frame_entropy": running_entropies[1]}


def compute_last_posteriors(spec: StackSpec, params: Params, inputs: Inputs) -> Float[Array, "*batch time units"]:
    """Returns the posteriors of the last layer of `params`, as probabilities."""
    emissions = model.activations(spec, params, inputs).emissions[-1]
    return model.layer_posteriors(params[-1], inputs, emissions, spec.layers[len(params) - 1].groups)


def _check_objective(objective: PretrainingObjective) -> None:
    if not callable(objective):
        check_choice("objective", objective, ("alternating", "mutual_information"))


def _get_running_entropies(state: PretrainingState, group_count: int) -> Float[Array, "2"]:
    return jnp.stack([occupation_entropy(state.occupation, groups=group_count), state.frame_entropy])


def _advance_schedule(state: PretrainingState, group_count: int) -> tuple[PretrainingState, Float[Array, ""]]:
    """Returns the state with its phase's starting entropies, and the weight of the frame entropy in the loss."""
    phase_index, step_in_phase = jnp.divmod(state.step_count, state.schedule.steps_per_phase)
    entropies = _get_running_entropies(state, group_count)
    phase_start_entropies = jnp.where(step_in_phase == 0, entropies, state.phase_start_entropies)
    slack = state.schedule.slack * state.schedule.tightening ** (jnp.maximum(phase_index - 1, 0) // 2)
    occupation_change, frame_change = entropies - phase_start_entropies
    is_frame_phase = phase_index % 2 == 1
    worsening = jnp.where(is_frame_phase, -occupation_change, frame_change)
    used_slack_fraction = jnp.clip(worsening / jnp.maximum(slack, 1e-12), 0, 1)
    frame_weight = jnp.where(is_frame_phase, 1 - used_slack_fraction, used_slack_fraction)
    return state._replace(phase_start_entropies=phase_start_entropies), frame_weight


def _compute_mean_squared_norm(params: LayerParams) -> Float[Array, ""]:
    weight_tables = [table for table in (params.dense, params.sparse) if table is not None]
    return jnp.stack([jnp.square(table).sum() / table.shape[1] for table in weight_tables]).sum()
