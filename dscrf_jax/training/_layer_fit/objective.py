"""One layer's penalized objective and its gradient, summed over the microbatches."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from dscrf_jax import batching, chain, jit, model
from dscrf_jax._pytree import STATIC, PyTreeNode
from dscrf_jax.batching import devices
from dscrf_jax.model import Inputs, LayerParams, StackSpec
from dscrf_jax.training._layer_fit.microbatches import Microbatch, MicrobatchSet
from dscrf_jax.training._layer_fit.preconditioner import Preconditioner, WeightArrays
from dscrf_jax.training._layer_fit.sparse_blocks import BlockWeights

_MIN_BATCH_CAPACITY = 64

_Variables = WeightArrays | dict[str, np.ndarray]
_GatheredWeights = tuple[WeightArrays, dict[str, BlockWeights]]  # The dense fields, and the blocks of the tables.


class LayerStructure(PyTreeNode):
    """The properties of a layer that its objective depends on. Layers with other labels share compiled code.

    Attributes:
        is_state: False for the unused states that pad the labels. Sparse kernels are faster with a multiple of 8.
        allowed: The transitions, `start` and `end` scores that are allowed, by field. Only a top layer has any entries.
        has_bias: Whether the last row of the dense weights is a bias.
        is_top_layer: Whether the criterion is the likelihood of whole sequences, instead of single frames.
    """

    is_state: Bool[Array | np.ndarray, " states"]
    allowed: dict[str, Bool[Array | np.ndarray, "..."]]
    has_bias: bool = dataclasses.field(metadata=STATIC)
    is_top_layer: bool = dataclasses.field(metadata=STATIC)

    @classmethod
    def from_spec(cls, spec: StackSpec, layer_index: int) -> "LayerStructure":
        needs_state_padding = spec.sparse_height(layer_index) and spec.labels > 4 and not spec.move_height(layer_index)
        state_count = batching.round_up(spec.labels, 8) if needs_state_padding else spec.labels
        is_top_layer = layer_index == len(spec.layers) - 1
        allowed_by_field: dict[str, Any] = {}
        if is_top_layer and spec.constraints is not None:
            allowed = spec.constraints.allowed
            fields = {"transitions": allowed[:-1, :-1], "start": allowed[-1, :-1], "end": allowed[:-1, -1]}
            allowed_by_field = {name: np.pad(mask, (0, state_count - spec.labels)) for name, mask in fields.items()}
        return cls(np.arange(state_count) < spec.labels, allowed_by_field, spec.layers[layer_index].bias, is_top_layer)

    @property
    def state_count(self) -> int:
        """The number of states, including the unused ones."""
        return len(self.is_state)

    def build_params(self, weights: WeightArrays) -> LayerParams:
        """Returns the constrained layer without its sparse tables. A bias of minus infinity forbids unused states."""
        fields = {name: weights.get(name) for name in ("transitions", "start", "end")}
        for name, is_allowed in self.allowed.items():
            fields[name] = jnp.where(is_allowed, weights.get(name, 0.0), -jnp.inf)
        dense_weights = weights.get("dense")
        bias = jnp.where(self.is_state, 0.0, -jnp.inf)
        if dense_weights is not None and self.has_bias:
            bias += dense_weights[-1]
            dense_weights = dense_weights[:-1] if len(dense_weights) > 1 else None
        return LayerParams(dense=dense_weights, bias=bias, **fields)


class _Accumulator(NamedTuple):
    """One thread's sums. With a mesh, those of the devices are concatenated along the first axis.

    Attributes:
        log_likelihoods: The value of each batch. A long running sum would have too much rounding error.
        gradient: The gradient of the log-likelihood with respect to the weights.
    """

    log_likelihoods: Float[Array, " batches"]
    gradient: WeightArrays


class LayerObjective:
    """`c2 sum w^2 - log-likelihood` as a function of the variables. Creating it starts the compilation.

    Args:
        structure: The layer's properties.
        preconditioner: The map from variables to weights.
        microbatches: The training data.
        c2: The L2 penalty.
        dense_c2_offsets: What is added to `c2` for each row of the dense weights, if anything.

    Attributes:
        batch_count: The number of global batches.
    """

    def __init__(
        self,
        structure: LayerStructure,
        preconditioner: Preconditioner,
        microbatches: MicrobatchSet,
        c2: float,
        dense_c2_offsets: Float[np.ndarray, " rows"] | None = None,
    ) -> None:
        self.batch_count = microbatches.batch_count
        self._microbatches = microbatches
        self._mesh = microbatches.mesh
        self._structure, self._preconditioner = devices.replicate((structure, preconditioner), self._mesh)
        self._c2 = jnp.result_type(float).type(c2)
        self._dense_c2_offsets = dense_c2_offsets
        self._penalties = devices.replicate((self._c2, dense_c2_offsets), self._mesh)
        self._is_fallback_disabled = True
        self._unchecked_objectives = collections.deque[Array]()
        self._nan_check_lag = 0

        # The program that takes the longest to compile goes first, and the others are traced in the meantime.
        weights, accumulators = self._prepare_weights_and_accumulators(self._preconditioner.scales)
        first_batch = microbatches.get_batch(0)
        _accumulate_batch.in_background(self._mesh, True, self._structure, weights, accumulators[0], first_batch)
        _reduce_accumulators.in_background(self._mesh, self._preconditioner, *self._penalties, weights, accumulators)

    def __call__(self, variables: WeightArrays) -> tuple[Float[Array, ""], WeightArrays]:
        """Returns the objective and its gradient.

        Evaluates with the chain's log-domain fallback disabled. On the first NaN, enables it and evaluates again. On an
        accelerator, each value after the first is checked one call late so that the device never waits. The line
        search then sees one NaN, and treats it as a step that is too long.
        """
        objective_value, gradient = self._evaluate(variables, range(self.batch_count), self._penalties)
        if self._is_fallback_disabled:
            self._unchecked_objectives.append(objective_value)
            if len(self._unchecked_objectives) > self._nan_check_lag and np.isnan(self._unchecked_objectives.popleft()):
                self._is_fallback_disabled = False
                return self(variables)
            self._nan_check_lag = 0 if jax.default_backend() == "cpu" else 1
        return objective_value, gradient

    def evaluate_batches(
        self, variables: dict[str, np.ndarray], batch_indices: Sequence[int]
    ) -> tuple[Float[Array, ""], WeightArrays]:
        """Returns the terms of some batches with their share of the penalty. They are NaN if they need the fallback."""
        data_fraction = len(batch_indices) / self.batch_count
        penalties = jax.tree.map(lambda penalty: penalty * data_fraction, (self._c2, self._dense_c2_offsets))
        return self._evaluate(variables, batch_indices, devices.replicate(penalties, self._mesh))

    def compute_weights(self, variables: _Variables) -> WeightArrays:
        """Maps variables to weights, with a program that is already compiled."""
        weights, _ = self._prepare_weights_and_accumulators(variables)
        return weights

    def compile_sampler(self, path_count: int) -> None:
        """Starts compiling the program of `sample_paths` in the background."""
        weights = self._preconditioner.scales  # They have the shapes of the weights.
        _sample_paths.in_background(path_count, self._structure, weights, self._microbatches.get_batch(0), np.uint32(0))

    def sample_paths(self, variables: _Variables, path_count: int, seed: int) -> Int[np.ndarray, "paths cells"]:
        """Draws labels from a chain on one device, for the flattened cells of all microbatches."""
        weights = self.compute_weights(variables)

        def sample_batch(batch_index: int) -> np.ndarray:
            batch = self._microbatches.get_batch(batch_index)
            batch_seed = np.uint32(seed * self.batch_count + batch_index)
            return np.asarray(_sample_paths(path_count, self._structure, weights, batch, batch_seed))

        return np.concatenate(batching.map_threads(sample_batch, range(self.batch_count)), 1).reshape(path_count, -1)

    def _evaluate(
        self, variables: _Variables, batch_indices: Sequence[int], penalties: tuple[Array, Array | None]
    ) -> tuple[Float[Array, ""], WeightArrays]:
        weights, accumulators = self._prepare_weights_and_accumulators(variables)
        add_batch = functools.partial(
            _accumulate_batch, self._mesh, self._is_fallback_disabled, self._structure, weights
        )
        accumulators = self._microbatches.accumulate(add_batch, accumulators, batch_indices)
        return _reduce_accumulators(self._mesh, self._preconditioner, *penalties, weights, accumulators)

    def _prepare_weights_and_accumulators(self, variables: _Variables) -> tuple[WeightArrays, list[_Accumulator]]:
        batch_capacity = batching.round_up_to_bucket(self.batch_count, minimum=_MIN_BATCH_CAPACITY)
        return _prepare_evaluation(
            self._mesh, self._microbatches.thread_count, batch_capacity, self._preconditioner, variables
        )


@functools.partial(jit.quick_jit, static_argnums=(0, 1, 2))
def _prepare_evaluation(
    mesh: Mesh | None, thread_count: int, batch_capacity: int, preconditioner: Preconditioner, variables: WeightArrays
) -> tuple[WeightArrays, list[_Accumulator]]:
    """Returns the weights, and a zero accumulator for each thread."""
    device_count = 1 if mesh is None else mesh.size

    def create_zeros(template_array: Array) -> Array:
        return jnp.zeros((len(template_array) * device_count, *template_array.shape[1:]), template_array.dtype)

    accumulator = jax.tree.map(create_zeros, _Accumulator(jnp.zeros(batch_capacity), variables))
    accumulator = devices.constrain_row_sharding(accumulator, mesh)
    weights = devices.constrain_replicated(preconditioner.to_weights(variables), mesh)
    return weights, [accumulator] * thread_count


@functools.partial(jit.quick_jit, static_argnums=(0, 1), donate_argnums=4)
def _accumulate_batch(
    mesh: Mesh | None,
    is_fallback_disabled: bool,
    structure: LayerStructure,
    weights: WeightArrays,
    accumulator: _Accumulator,
    batch: Microbatch,
) -> _Accumulator:
    """Adds a global batch to an accumulator, with no communication between devices."""

    def accumulate_on_device(
        structure: LayerStructure, weights: WeightArrays, accumulator: _Accumulator, microbatch: Microbatch
    ) -> _Accumulator:
        compute_value_and_gradient = jax.value_and_grad(_compute_log_likelihood)
        with chain.optimistic(is_fallback_disabled):
            batch_log_likelihood, (dense_gradients, block_gradients) = compute_value_and_gradient(
                _gather_weights(weights, microbatch), structure, microbatch
            )
        gradient_sums = {name: accumulator.gradient[name] + gradient for name, gradient in dense_gradients.items()}
        for name, block in microbatch.sparse_blocks.items():
            gradient_sums[name] = block.add_gradient(accumulator.gradient[name], block_gradients[name])
        return _Accumulator(
            jax.lax.dynamic_update_slice(
                accumulator.log_likelihoods, batch_log_likelihood[None], (microbatch.batch_index[0],)
            ),
            gradient_sums,
        )

    if mesh is None:
        return accumulate_on_device(structure, weights, accumulator, batch)
    accumulate_on_mesh = jax.shard_map(
        accumulate_on_device,
        mesh=mesh,
        in_specs=(PartitionSpec(), PartitionSpec(), devices.ROW_PARTITION, devices.ROW_PARTITION),
        out_specs=devices.ROW_PARTITION,
        check_vma=False,
    )
    return accumulate_on_mesh(structure, weights, accumulator, batch)


def _gather_weights(weights: WeightArrays, microbatch: Microbatch) -> _GatheredWeights:
    blocks = microbatch.sparse_blocks
    dense_weights = {name: array for name, array in weights.items() if name not in blocks}
    return dense_weights, {name: block.gather_weights(weights[name]) for name, block in blocks.items()}


def _compute_scores(
    weights: _GatheredWeights, structure: LayerStructure, microbatch: Microbatch
) -> tuple[LayerParams, Inputs, Array]:
    """Returns the layer's parameters, inputs and emissions, for the criteria of `model`."""
    dense_weights, block_weights = weights
    params = structure.build_params(dense_weights)
    inputs = microbatch.inputs
    sparse_blocks = microbatch.sparse_blocks
    # The masked dense features are already zero, so the emissions need no mask.
    emissions = model.layer_emissions(params, inputs.replace(mask=jnp.ones_like(inputs.live)))
    if "sparse" in sparse_blocks:
        emissions += sparse_blocks["sparse"].compute_emissions(block_weights["sparse"], jnp.asarray(structure.is_state))
    if "moves" in sparse_blocks:
        params = params.replace(moves=sparse_blocks["moves"].build_table(block_weights["moves"]))
        inputs = inputs.replace(move_ids=sparse_blocks["moves"].inputs.ids)
    return params, inputs, emissions


def _compute_log_likelihood(
    weights: _GatheredWeights, structure: LayerStructure, microbatch: Microbatch
) -> Float[Array, ""]:
    log_likelihood = model.total_log_likelihood if structure.is_top_layer else model.frame_log_likelihood
    return log_likelihood(*_compute_scores(weights, structure, microbatch), jnp.asarray(microbatch.labels)).sum()


@functools.partial(jit.quick_jit, static_argnums=0)
def _sample_paths(
    path_count: int, structure: LayerStructure, weights: WeightArrays, microbatch: Microbatch, seed: Array
) -> Int[Array, "paths rows time"]:
    params, inputs, emissions = _compute_scores(_gather_weights(weights, microbatch), structure, microbatch)
    transitions = model.layer_transitions(params, inputs)
    keys = jax.random.split(jax.random.key(seed), path_count)
    return jax.vmap(lambda key: chain.sample(key, emissions, transitions, **model.chain_keywords(params, inputs)))(keys)


@functools.partial(jit.quick_jit, static_argnums=0)
def _reduce_accumulators(
    mesh: Mesh | None,
    preconditioner: Preconditioner,
    c2: Array,
    dense_c2_offsets: Array | None,
    weights: WeightArrays,
    accumulators: list[_Accumulator],
) -> tuple[Array, WeightArrays]:
    """Sums over threads and devices, adds the penalty, and maps the gradient back to the variables."""
    device_count = 1 if mesh is None else mesh.size
    summed_accumulator = jax.tree.map(lambda first, *others: sum(others, first), *accumulators)
    weight_gradient = {
        field_name: 2 * c2 * array - summed_accumulator.gradient[field_name].reshape(device_count, *array.shape).sum(0)
        for field_name, array in weights.items()
    }
    penalty = c2 * sum(jnp.square(array).sum() for array in weights.values())
    if dense_c2_offsets is not None:
        weight_gradient["dense"] += 2 * dense_c2_offsets[:, None] * weights["dense"]
        penalty += (dense_c2_offsets[:, None] * jnp.square(weights["dense"])).sum()
    # If a microbatch's sample weights are all 0, only its gradient shows that it needed the log-domain fallback.
    needs_fallback = jnp.isnan(weight_gradient.get("transitions", 0.0)).any()
    objective_value = jnp.where(needs_fallback, jnp.nan, penalty - summed_accumulator.log_likelihoods.sum())
    [variable_gradient] = jax.linear_transpose(preconditioner.to_weights, weights)(weight_gradient)
    return devices.constrain_replicated((objective_value, variable_gradient), mesh)
