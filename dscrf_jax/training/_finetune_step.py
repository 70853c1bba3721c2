"""The pure minibatch step of joint training: section 4.3 of Yu, Deng and Wang."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree, ScalarLike

from dscrf_jax import model, optim
from dscrf_jax.model import Inputs, Params, StackSpec

if TYPE_CHECKING:
    import optax


class FinetuningState(NamedTuple):
    """The pytree that `run_finetuning_step` updates.

    Attributes:
        params: The current weights.
        optimizer_state: The optimizer's state.
        averaged_params: The exponential moving average of the weights.
        step_count: The number of steps so far.
    """

    params: Params
    optimizer_state: PyTree
    averaged_params: Params
    step_count: Array


def init_finetuning(params: Params, optimizer: "optax.GradientTransformation") -> FinetuningState:
    """Creates the state for joint training. It is pure, and works under `jax.vmap`.

    Args:
        params: The initial weights of all layers.
        optimizer: An optax optimizer.

    Returns:
        The state before the first step.
    """
    return FinetuningState(params, optimizer.init(params), params, jnp.int32(0))


@functools.partial(jax.jit, static_argnames=("spec", "optimizer"))
def run_finetuning_step(
    spec: StackSpec,
    optimizer: "optax.GradientTransformation",
    state: FinetuningState,
    inputs: Inputs,
    labels: Array,
    *,
    dropout: model.Dropout | None = None,
    c2: ScalarLike = 0.0,
    supervision: ScalarLike = 0.0,
    averaging: ScalarLike = 0.0,
    label_count: ScalarLike | None = None,
    to_weights: Callable[[Params], Params] | None = None,
) -> tuple[FinetuningState, Float[Array, ""]]:
    """Takes one optimizer step on a minibatch. It is pure, and works under `jax.vmap` and `jax.lax.scan`.

    The loss is `-sum log p(y | x) / label_count + c2 sum w^2`.

    Args:
        spec: The stack.
        optimizer: The optimizer of `init_finetuning`.
        state: The result of `init_finetuning` or of the previous step.
        inputs: The minibatch, with leading axes `(rows, time)`.
        labels: Its labels, as for `model.log_likelihood`.
        dropout: The dropout rates and their key. The step folds `state.step_count` into the key.
        c2: The L2 penalty per label.
        supervision: The weight of the frame-level log-likelihood (eq. 6) of each lower layer with one state per label.
        averaging: The decay of `state.averaged_params`.
        label_count: The divisor of the log-likelihood. None counts the labels of the minibatch.
        to_weights: A `jax.tree_util.Partial` that maps `state.params` to the model's weights, so that the optimizer can
            work in better scaled coordinates. None is the identity.

    Returns:
        The next state, and the loss before the step.
    """
    if dropout is not None:
        dropout = dropout.replace(key=jax.random.fold_in(dropout.key, state.step_count))
    if label_count is None:
        label_count = jnp.maximum((inputs.live.any(-1) if spec.pooled else inputs.live).sum(), 1)

    def compute_loss(params: Params) -> Array:
        weights = params if to_weights is None else to_weights(params)
        log_likelihood = _compute_log_likelihood(spec, weights, inputs, labels, dropout, supervision)
        return c2 * compute_squared_norm(weights) - log_likelihood / label_count

    loss, gradient = jax.value_and_grad(compute_loss)(state.params)
    params, optimizer_state = optim.optax_step(
        optimizer, state.params, state.optimizer_state, compute_loss, loss, gradient
    )
    # The decay starts small, so that the average quickly forgets the random initial weights.
    decay = jnp.minimum(averaging, state.step_count / (state.step_count + 9))
    averaged_params = jax.tree.map(lambda old, new: decay * old + (1 - decay) * new, state.averaged_params, params)
    return FinetuningState(params, optimizer_state, averaged_params, state.step_count + 1), loss


def compute_squared_norm(params: Params) -> Float[Array, ""]:
    """Returns the sum of the squares of all weights."""
    return jnp.stack([jnp.square(array).sum() for array in jax.tree.leaves(params)]).sum()


def _compute_log_likelihood(
    spec: StackSpec,
    params: Params,
    inputs: Inputs,
    labels: Array,
    dropout: model.Dropout | None,
    supervision: ScalarLike,
) -> Float[Array, ""]:
    """Returns the top layer's log-likelihood, plus `supervision` times that of each supervised lower layer."""
    emissions, _, top_inputs, top_params = model.activations(spec, params, inputs, dropout)
    labels = labels[:, None] if spec.pooled else labels
    total_log_likelihood = model.total_log_likelihood(top_params, top_inputs, emissions[-1], labels)
    for layer, layer_params, layer_emissions in zip(spec.layers[:-1], params, emissions, strict=False):
        if layer.states is None:
            total_log_likelihood += (
                supervision * model.frame_log_likelihood(layer_params, inputs, layer_emissions, labels).sum()
            )
    return total_log_likelihood
