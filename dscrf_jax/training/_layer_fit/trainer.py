"""The fit of one layer: its set-up, the choice of accelerations, and the run of L-BFGS."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from dscrf_jax import batching, optim
from dscrf_jax.batching import devices
from dscrf_jax.errors import ModelError
from dscrf_jax.model import LayerParams, StackSpec
from dscrf_jax.serialization import PathLike, storage
from dscrf_jax.serialization.checkpoint import Checkpoint, check_same_run
from dscrf_jax.training._layer_fit.bucketing import PaddingRule
from dscrf_jax.training._layer_fit.feature_counts import FeatureCounts, Shard, Support
from dscrf_jax.training._layer_fit.fisher import FisherEstimator
from dscrf_jax.training._layer_fit.heap import release_free_memory
from dscrf_jax.training._layer_fit.magnitudes import compute_magnitudes, compute_mean_sequence_weight
from dscrf_jax.training._layer_fit.microbatches import MicrobatchSet
from dscrf_jax.training._layer_fit.objective import LayerObjective, LayerStructure
from dscrf_jax.training._layer_fit.preconditioner import Preconditioner, WeightArrays, build_preconditioner
from dscrf_jax.training._layer_fit.sparse_blocks import CsrPattern
from dscrf_jax.training._layer_fit.stochastic_start import run_adagrad_epoch

# The AdaGrad epoch and the Fisher matrix cost as much as 20 iterations, and the sampler must be compiled. They are
# used from these numbers of frames times labels. With a loose `delta`, there are fewer iterations to save.
_MIN_ACCELERATED_SCORES = 1_000_000
_MIN_ACCELERATED_SCORES_WITH_LOOSE_DELTA = 3_000_000
_MAX_TIGHT_DELTA = 0.01
_MIN_ACCELERATED_ITERATIONS = 30
_MAX_ACCELERATED_ATTRIBUTES_PER_FRAME = 64  # The mean. The cost of the Fisher matrix grows with its square.
_MIN_ACCELERATED_PENALTY = 0.05  # `c1 + c2` per sequence weight. At 0.001, plain L-BFGS makes faster progress.
_MIN_SCORES_TO_RELEASE_MEMORY = 1_000_000


class _Layout(NamedTuple):
    """What the fit to all the data builds, and its folds reuse."""

    padding_rule: PaddingRule
    csr_patterns: dict[str, CsrPattern]
    microbatches: MicrobatchSet
    frame_count: int


class _FoldData(NamedTuple):
    """The data of one fit. `shard` is None if it stays on disk.

    For a sparse table, the counts and the mask have only the cells of its `CsrPattern`, in that order.
    """

    description: str
    shard: Shard | None
    feature_counts: FeatureCounts
    trained_masks: dict[str, np.ndarray]
    layout: _Layout


@dataclasses.dataclass(kw_only=True)
class LayerTrainer:
    """Fits one layer: first to all the data, and then to each fold with the same shapes and compiled programs."""

    spec: StackSpec
    layer_index: int
    c1: float
    c2: float
    support: Support
    settings: optim.Lbfgs
    start: LayerParams | None
    mesh: Mesh | None
    checkpoint_directory: PathLike | None
    callbacks: Sequence[optim.Callback]
    dense_c2: float | None = None
    partition_mesh: Mesh | None = None  # The processes that each have other shards. `mesh` is then local.
    _layout: _Layout | None = dataclasses.field(default=None, init=False)

    def fit(self, shards: Sequence[Shard] | batching.Spool, fold_number: int = 0) -> tuple[LayerParams, optim.Result]:
        """Fits the layer. Fold 0 is all the data, and must come first; other folds differ from it only in the mask."""
        spec, layer_index = self.spec, self.layer_index
        description = f"layer {layer_index + 1} of {len(spec.layers)}"
        if fold_number:
            description += f", fold {fold_number}"
        checkpoint, is_resumed = self._open_checkpoint(shards, description)
        feature_counts = FeatureCounts(
            shards,
            spec.labels,
            spec.sparse_height(layer_index),
            spec.move_height(layer_index),
            self.support.counts_zero_values,
        )
        if self.partition_mesh is not None:
            feature_counts.merge_processes(self.partition_mesh)
        trained_masks = self.support.of_layer(feature_counts, self.start)
        shard, layout = self._build_layout(shards, trained_masks, feature_counts, fold_number)
        for table_name, pattern in layout.csr_patterns.items():  # The full tables are many times larger.
            feature_counts.counts[table_name] = feature_counts.counts[table_name][pattern.to_coordinates()]
            trained_masks[table_name] = trained_masks[table_name][pattern.to_coordinates()]
        data = _FoldData(description, shard, feature_counts, trained_masks, layout)

        params, result = self._run_lbfgs(data, self.start, checkpoint, is_resumed)
        # A corrupt frame dominates the curvature only until it is classified. It must then be removed from the
        # preconditioner, or the weights of its features stay near zero. The objective is the same in both runs.
        if result.status == "converged" and feature_counts.drop_corrupt_frames():
            refined_params, refined_result = self._run_lbfgs(data, params)
            if refined_result.status != "failed" and refined_result.objective < result.objective:
                return refined_params, refined_result
        return params, result

    def release_layout(self) -> None:
        """Frees the microbatches, after the last fold."""
        assert self._layout is not None
        frame_count = self._layout.frame_count
        self._layout = None
        self._release_memory_if_large(frame_count)

    def _build_layout(
        self,
        shards: Sequence[Shard] | batching.Spool,
        trained_masks: dict[str, np.ndarray],
        feature_counts: FeatureCounts,
        fold_number: int,
    ) -> tuple[Shard | None, _Layout]:
        """Returns the repacked shard, or None if the data is on disk, and its layout. A fold only replaces the mask."""
        if fold_number:
            assert self._layout is not None
            fold_shard = self._layout.padding_rule.repack(shards[0])
            microbatches = self._layout.microbatches.replace_mask(np.asarray(fold_shard[0].mask))
            return fold_shard, self._layout._replace(microbatches=microbatches)

        shard = None
        if isinstance(shards, batching.Spool):
            padding_rule = PaddingRule.create_for_large_fit()
        else:
            padding_rule = PaddingRule.choose(shards[0][0])
            shard = padding_rule.repack(shards[0])
            shards = [shard]
        has_full_rows = self.support.pairs != "seen" or self.start is not None
        csr_patterns = {
            name: CsrPattern.from_mask(trained_masks[name], has_full_rows) for name in feature_counts.occurrences
        }
        state_count = LayerStructure.from_spec(self.spec, self.layer_index).state_count
        microbatches = MicrobatchSet(shards, csr_patterns, state_count, padding_rule, self.mesh)
        self._layout = _Layout(padding_rule, csr_patterns, microbatches, feature_counts.frame_count)
        self._release_memory_if_large(feature_counts.frame_count)
        return shard, self._layout

    def _run_lbfgs(
        self, data: _FoldData, start: LayerParams | None, checkpoint: Checkpoint | None = None, is_resumed: bool = False
    ) -> tuple[LayerParams, optim.Result]:
        """Minimizes the objective from `start`, or from the state in `checkpoint` if `is_resumed`."""
        description, shard, feature_counts, trained_masks, layout = data
        csr_patterns = layout.csr_patterns
        structure = LayerStructure.from_spec(self.spec, self.layer_index)
        dense_c2_offsets = self._compute_dense_c2_offsets()
        preconditioner = build_preconditioner(
            self.spec,
            self.layer_index,
            feature_counts,
            trained_masks,
            csr_patterns,
            self.c2,
            dense_c2_offsets,
            whiten=self.c1 == 0,
        )
        preconditioner = _pad_variables(preconditioner, layout, structure.state_count)
        scales = preconditioner.scales
        process_count = devices.get_process_count(self.partition_mesh)  # Each adds its share of the penalty.
        penalties = jax.tree.map(lambda penalty: penalty / process_count, (self.c2, dense_c2_offsets))
        objective = LayerObjective(structure, preconditioner, layout.microbatches, *penalties)
        variables = preconditioner.to_variables(start, csr_patterns)
        estimator = None
        if shard is not None and self._should_accelerate(shard, feature_counts):
            pattern = csr_patterns["sparse"]
            magnitudes = compute_magnitudes(shard[0], feature_counts, pattern, scales, self.c1 + self.c2)
            estimator = FisherEstimator(objective, shard, pattern, scales, magnitudes, self.c1, self.c2)
            if not is_resumed:
                estimator.compile_sampler()
                if start is None:
                    variables = run_adagrad_epoch(objective, scales, magnitudes, self.c1)
        self._release_memory_if_large(feature_counts.frame_count)
        variables, result = optim.minimize_evaluated(
            objective if self.partition_mesh is None else functools.partial(self._sum_objectives, objective),
            variables,
            l1={name: self.c1 * scale for name, scale in scales.items()},
            settings=self.settings,
            description=description,
            place=functools.partial(devices.replicate, mesh=self.mesh),
            store=checkpoint,
            callbacks=self.callbacks,
            estimator=estimator,
        )
        weights = objective.compute_weights(variables)
        return _build_layer_params(weights, csr_patterns, feature_counts, structure.has_bias, start), result

    def _sum_objectives(self, objective: LayerObjective, variables: WeightArrays) -> tuple[jax.Array, WeightArrays]:
        """Returns the objective and the gradient of the data of all processes."""
        return devices.replicate(devices.sum_over_processes(objective(variables), self.partition_mesh), self.mesh)

    def _should_accelerate(self, shard: Shard, feature_counts: FeatureCounts) -> bool:
        """Returns whether this is a long fit of a chain's convex objective, on sparse features and one CPU device."""
        inputs, labels = shard
        is_delta_tight = self.settings.delta <= _MAX_TIGHT_DELTA
        min_score_count = _MIN_ACCELERATED_SCORES if is_delta_tight else _MIN_ACCELERATED_SCORES_WITH_LOOSE_DELTA
        max_occurrence_count = _MAX_ACCELERATED_ATTRIBUTES_PER_FRAME * feature_counts.frame_count
        return (
            feature_counts.frame_count * self.spec.labels >= min_score_count
            and self.settings.max_iterations >= _MIN_ACCELERATED_ITERATIONS
            and self.layer_index == len(self.spec.layers) - 1
            and self.spec.layers[self.layer_index].chain
            and feature_counts.occurrences.keys() == {"sparse"}
            and int(feature_counts.occurrences["sparse"].sum()) <= max_occurrence_count
            and self.c1 + self.c2 >= _MIN_ACCELERATED_PENALTY * compute_mean_sequence_weight(inputs)
            and inputs.dense is None
            and inputs.frame_weights is None
            and labels.dtype != bool
            and self.mesh is None
            and self.partition_mesh is None
            and jax.default_backend() == "cpu"
        )

    def _release_memory_if_large(self, frame_count: int) -> None:
        if frame_count * self.spec.labels >= _MIN_SCORES_TO_RELEASE_MEMORY:
            release_free_memory()

    def _compute_dense_c2_offsets(self) -> Float[np.ndarray, " rows"] | None:
        """Returns the penalty of each dense row and of the bias minus `c2`, or None if all are `c2`."""
        layer = self.spec.layers[self.layer_index]
        observation_count = layer.observations * self.spec.dense_dim * layer.context_size
        if self.dense_c2 is None or not observation_count:
            return None
        is_observation = np.arange(self.spec.dense_width(self.layer_index) + layer.bias) < observation_count
        return (is_observation * (self.dense_c2 - self.c2)).astype(jnp.result_type(float))

    def _open_checkpoint(
        self, shards: Sequence[Shard] | batching.Spool, description: str
    ) -> tuple[Checkpoint | None, bool]:
        """Checks that all processes run the same fit. Returns its checkpoint, if any, and whether that has a state."""
        checkpoint_directory = self.checkpoint_directory
        job_mesh = self.mesh if self.partition_mesh is None else self.partition_mesh
        if checkpoint_directory is None and devices.get_process_count(job_mesh) == 1:
            return None, False
        if checkpoint_directory is not None and storage.exists(checkpoint_directory):
            raise ModelError(
                f"{checkpoint_directory} holds a model, or a checkpoint of joint training; choose another directory"
            )
        training_settings = (
            dataclasses.astuple(self.spec),
            self.c1,
            self.c2,
            self.dense_c2,
            self.support,
            self.settings,
            self.start,
        )
        shard_fingerprints = list(map(devices.compute_fingerprint, shards))
        run_identity = (training_settings, list(devices.exchange_values(shard_fingerprints, self.partition_mesh)))
        check_same_run(run_identity, job_mesh)
        if checkpoint_directory is None:
            return None, False
        subdirectory = description.replace(",", "").replace(" ", "-")
        if self.start is not None:  # Each warm start is a separate run.
            subdirectory += f"-from-{devices.compute_fingerprint(self.start)[:8]}"
        path = Path(checkpoint_directory) / subdirectory
        return Checkpoint(path, run_identity, job_mesh), storage.exists(path)


def _pad_variables(preconditioner: Preconditioner, layout: _Layout, state_count: int) -> Preconditioner:
    """Pads the label axes to `state_count`, and each sparse vector by at least one row of its local table."""
    shape_by_field: dict[str, tuple[int, ...]] = {}
    for name, scale in preconditioner.scales.items():
        if name in layout.csr_patterns:
            row_size = max(state_count, layout.csr_patterns[name].column_count)
            shape_by_field[name] = (layout.padding_rule.round_up_weight_count(scale.size + row_size),)
        else:
            shape_by_field[name] = (len(scale), state_count) if name == "dense" else (state_count,) * scale.ndim
    return preconditioner.pad_to(shape_by_field)


def _build_layer_params(
    weights: WeightArrays,
    csr_patterns: dict[str, CsrPattern],
    feature_counts: FeatureCounts,
    has_bias: bool,
    start: LayerParams | None,
) -> LayerParams:
    """Expands the trained weights to full tables. Attributes that do not occur in the data keep those of `start`."""
    weights_by_field = jax.device_get(weights)
    label_count = len(feature_counts.counts["start"])
    for name in weights_by_field.keys() - csr_patterns.keys():
        row_count = label_count if name == "transitions" else None
        weights_by_field[name] = weights_by_field[name][:row_count][..., :label_count]
    for table_name, pattern in csr_patterns.items():
        weight_table = np.zeros(pattern.shape, weights_by_field[table_name].dtype)
        weight_table[pattern.to_coordinates()] = weights_by_field[table_name][: len(pattern.columns)]
        if start is not None:
            is_attribute_absent = feature_counts.occurrences[table_name] == 0
            weight_table[is_attribute_absent] = np.asarray(getattr(start, table_name))[is_attribute_absent]
        weights_by_field[table_name] = weight_table
    if has_bias:
        dense_with_bias = weights_by_field["dense"]
        weights_by_field["bias"] = dense_with_bias[-1]
        weights_by_field["dense"] = dense_with_bias[:-1] if len(dense_with_bias) > 1 else None
    return jax.device_put(LayerParams(**weights_by_field))
