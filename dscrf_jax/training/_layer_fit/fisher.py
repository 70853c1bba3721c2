"""The initial matrix of L-BFGS for a chain on sparse features, from a sampled estimate of the Fisher information.

The Hessian of the negative log-likelihood is the covariance of the feature counts under the model. Two paths that are
drawn from the model agree in most positions, and each run of positions in which they disagree contributes independently
to the difference of their counts. With one sparse row `F[i]` for each such difference, `F'F / 2` estimates the Hessian,
including the coupling between labels, between attributes that occur together, and between neighboring frames.
The true labels count as one more path. Otherwise a rare label that the model does not predict yet would have a gradient
but no curvature, and its weights would overshoot.

The block of the variables with the highest curvature is inverted exactly, and only the diagonal for the others. If
the paths disagree so often that `F` would exceed a size limit, the block is built from a random sample of its rows.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int

from dscrf_jax import batching, limits, optim
from dscrf_jax.training._layer_fit.feature_counts import Shard, find_sequence_starts, list_sparse_entries
from dscrf_jax.training._layer_fit.heap import release_free_memory
from dscrf_jax.training._layer_fit.magnitudes import Magnitudes
from dscrf_jax.training._layer_fit.objective import LayerObjective
from dscrf_jax.training._layer_fit.sparse_blocks import CsrPattern

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_PATH_COUNT = 3
_SMALL_BLOCK_SIZE = 1024
_LARGE_BLOCK_SIZE = 2048
_MIN_SCORES_FOR_LARGE_BLOCK = 2_500_000  # With fewer frames times labels, its inversion costs more than it saves.
_ESTIMATE_ITERATIONS = (0, 6, 18, 54, 162, 486)
_OVERLAP_FACTOR = 2.0  # Rare features occur together, so a step in all of them has more curvature than the diagonal.
_MIN_RIDGE = 0.1  # A feature that is in none of the sampled runs still has this curvature, in units of `Magnitudes`.
_RIDGE_PER_L1_PENALTY = 4.0  # It shortens the steps of rare weights, which would otherwise keep crossing zero.
_DIAGONAL_JITTER = 1e-5  # Relative. It exceeds the rounding error of the block.
_SLOTS_PER_TASK = 2**17  # A task's temporary arrays have up to 8 entries per slot.
_MAX_ENTRIES_PER_SLOT = 0.5  # The factor then fits in the memory that `check_size` counts for the slots.
_MIN_ENTRY_LIMIT = 2**22
_MAX_PRODUCTS_PER_ENTRY = 256  # A row with n entries costs n^2 products in the Gram matrix.


class FisherEstimator:
    """Implements `optim.InitialMatrixEstimator` for a chain without dense features or feature-dependent transitions.

    Args:
        objective: The objective, which draws the paths.
        shard: The data of its microbatches, in the same layout.
        pattern: The trained cells of the sparse table.
        scales: The diagonal map from variables to weights.
        magnitudes: The typical feature value and sequence weight of each variable.
        c1: The L1 penalty.
        c2: The L2 penalty.
    """

    def __init__(
        self,
        objective: LayerObjective,
        shard: Shard,
        pattern: CsrPattern,
        scales: dict[str, np.ndarray],
        magnitudes: Magnitudes,
        c1: float,
        c2: float,
    ) -> None:
        self.iterations: Sequence[int] = _ESTIMATE_ITERATIONS
        self._objective = objective
        inputs, labels = shard
        self._inputs = inputs
        self._pattern = pattern
        self._state_count = len(scales["transitions"])
        self._scales_by_field = scales
        self._scales = optim.flatten_pytree(scales)
        indices_by_field = optim.unflatten_pytree(np.arange(len(self._scales)), scales)
        self._offset_by_field = {name: int(indices.flat[0]) for name, indices in indices_by_field.items()}
        self._has_l1_penalty = c1 > 0
        ridge_by_field = {}
        for name, scale in scales.items():
            feature_values = magnitudes.feature_values[name]
            penalty_ridge = 2 * float(c2) + _RIDGE_PER_L1_PENALTY * float(c1) * feature_values
            min_ridge = _MIN_RIDGE * magnitudes.sequence_weights[name] * np.square(feature_values * scale)
            ridge_by_field[name] = np.maximum(penalty_ridge * np.square(scale), min_ridge)
        self._ridge = optim.flatten_pytree(ridge_by_field)
        self._frame_indices = np.flatnonzero(np.asarray(inputs.mask))
        self._is_sequence_start = find_sequence_starts(inputs, self._frame_indices)
        self._labels = labels.ravel()[self._frame_indices].astype(np.int32)
        is_large = len(self._frame_indices) * pattern.column_count >= _MIN_SCORES_FOR_LARGE_BLOCK
        self.block_size = _LARGE_BLOCK_SIZE if is_large else _SMALL_BLOCK_SIZE

    def compile_sampler(self) -> None:
        """Starts compiling in the background what the first `estimate` would otherwise wait for."""
        self._objective.compile_sampler(_PATH_COUNT)

    def estimate(self, flat_variables: Float[np.ndarray, " size"], iteration: int) -> optim.InitialMatrix:
        variables = optim.unflatten_pytree(flat_variables, self._scales_by_field)
        paths = self._objective.sample_paths(variables, _PATH_COUNT, seed=iteration)[:, self._frame_indices]
        release_free_memory()
        is_free = self._scales > 0
        if self._has_l1_penalty:
            is_free &= flat_variables != 0
        factor, diagonal_correction = self._build_factor(np.vstack([paths, self._labels]))
        release_free_memory()
        return _invert_approximately(factor, diagonal_correction, self._ridge, is_free, self.block_size)

    def _build_factor(self, paths: Int[np.ndarray, "paths frames"]) -> tuple["csr_array", Float[np.ndarray, " size"]]:
        """Returns a matrix whose Gram matrix estimates the Hessian, and what row sampling took from that diagonal."""
        import scipy.sparse

        pattern = self._pattern
        # A trained cell's offset within its CSR row needs fewer bytes than its variable index.
        offset_by_cell = np.full(pattern.shape, -1, np.min_scalar_type(-pattern.column_count))
        attribute_ids, labels = pattern.to_coordinates()
        offset_by_cell[attribute_ids, labels] = np.arange(len(labels)) - pattern.row_offsets[attribute_ids]
        slot_count = max(1, np.asarray(self._inputs.ids).shape[-1])
        frames_per_task = batching.ceil_div(_SLOTS_PER_TASK, slot_count)
        task_starts = range(0, len(self._frame_indices), frames_per_task)
        max_task_entries = max(_MAX_ENTRIES_PER_SLOT * _SLOTS_PER_TASK, _MIN_ENTRY_LIMIT / len(task_starts))
        thread_count = min(limits.get_core_count(), len(task_starts))
        diagonal_corrections = np.zeros((thread_count, len(self._scales)), self._scales.dtype)

        def build_in_thread(thread_index: int) -> list["csr_array"]:
            row_groups = []
            for start in task_starts[thread_index::thread_count]:
                rows = self._build_rows(paths, offset_by_cell, slice(start, start + frames_per_task))
                correction = diagonal_corrections[thread_index]
                row_groups.append(_sample_rows(rows, max_task_entries, self.block_size, correction, seed=start))
            return row_groups

        row_groups = [rows for groups in batching.map_threads(build_in_thread, range(thread_count)) for rows in groups]
        return scipy.sparse.vstack(row_groups, "csr"), diagonal_corrections.sum(0)

    def _build_rows(self, paths: np.ndarray, offset_by_cell: np.ndarray, frame_slice: slice) -> "csr_array":
        """Returns a row for each run, comparing each path with the next. The ends of the slice end sequences too."""
        import scipy.sparse

        path_pair = (paths[:, frame_slice].ravel(), np.roll(paths[:, frame_slice], 1, 0).ravel())
        frame_indices = np.tile(self._frame_indices[frame_slice], len(paths))
        is_start = np.tile(np.append(True, self._is_sequence_start[frame_slice][1:]), len(paths))
        differs = path_pair[0] != path_pair[1]
        follows_difference = np.roll(differs, 1) & ~is_start
        is_run_start = differs & ~follows_difference
        run_indices = np.cumsum(is_run_start, dtype=np.int32) - 1

        positions = np.flatnonzero(differs)
        entries = list_sparse_entries(self._inputs, frame_indices[positions], len(offset_by_cell))
        entry_positions = positions[entries.frames]
        transition_positions = np.flatnonzero((differs | follows_difference) & ~is_start)
        positions_by_field = {
            "dense": positions,  # The bias.
            "start": positions[is_start[positions]],
            "end": positions[np.roll(is_start, -1)[positions]],
        }
        row_starts = self._offset_by_field["sparse"] + self._pattern.row_offsets[entries.ids]
        terms = []
        for sign, path in zip((1, -1), path_pair, strict=True):
            cell_offsets = offset_by_cell[entries.ids, path[entry_positions]]
            is_trained = cell_offsets >= 0
            columns = row_starts + cell_offsets
            terms.append((entry_positions[is_trained], columns[is_trained], sign * entries.values[is_trained]))
            label_pairs = path[transition_positions - 1] * self._state_count + path[transition_positions]
            terms.append((transition_positions, self._offset_by_field["transitions"] + label_pairs, sign))
            for name in sorted(positions_by_field.keys() & self._offset_by_field.keys()):
                field_positions = positions_by_field[name]
                terms.append((field_positions, self._offset_by_field[name] + path[field_positions], sign))
        term_positions, columns, values = map(
            np.concatenate, zip(*(np.broadcast_arrays(*term) for term in terms), strict=True)
        )

        values = values * self._scales[columns] * (2 * len(paths)) ** -0.5
        if self._inputs.weights is not None:
            values *= np.sqrt(np.ravel(self._inputs.weights)[frame_indices[term_positions]])
        return scipy.sparse.csr_array(
            (values.astype(self._scales.dtype), (run_indices[term_positions], columns.astype(np.int32))),
            shape=(np.count_nonzero(is_run_start), len(self._scales)),
        )


def _sample_rows(
    rows: "csr_array", max_entry_count: float, block_size: int, diagonal_correction: np.ndarray, seed: int
) -> "csr_array":
    """Returns a reweighted sample within the limits, and adds the error of its Gram diagonal to the correction."""
    product_count = np.square(np.minimum(np.diff(rows.indptr), block_size), dtype=float).sum()
    relative_size = max(rows.nnz, product_count / _MAX_PRODUCTS_PER_ENTRY) / max_entry_count
    if relative_size <= 1:
        return rows
    is_sampled = np.random.default_rng(seed).random(rows.shape[0]) < 1 / relative_size
    sampled_rows = rows[np.flatnonzero(is_sampled)]
    sampled_rows.data *= float(relative_size) ** 0.5
    np.add.at(diagonal_correction, rows.indices, np.square(rows.data))
    np.add.at(diagonal_correction, sampled_rows.indices, -np.square(sampled_rows.data))
    return sampled_rows


def _invert_approximately(
    factor: "csr_array",
    diagonal_correction: Float[np.ndarray, " size"],
    ridge: Float[np.ndarray, " size"],
    is_free: np.ndarray,
    block_size: int,
) -> optim.InitialMatrix:
    """Approximates the inverse of `factor' factor + diag(ridge)`, with a block of variables that are free."""
    import scipy.linalg
    import scipy.sparse

    squared_factor = scipy.sparse.csr_array((np.square(factor.data), factor.indices, factor.indptr), factor.shape)
    curvatures = np.maximum(0, squared_factor.sum(0) + diagonal_correction)
    inverse_diagonal = 1 / np.where(ridge > 0, ridge + _OVERLAP_FACTOR * curvatures, np.inf)
    candidates = np.flatnonzero(is_free & (curvatures > 0))
    block_indices = np.sort(candidates[np.argsort(-curvatures[candidates] / ridge[candidates])[:block_size]])
    matrix = optim.InitialMatrix.create_identity(ridge, block_size)._replace(diagonal=inverse_diagonal)
    if not len(block_indices):
        return matrix

    # The other variables absorb part of each row. Scaling the rows approximates their Schur complement.
    outside_inverse_diagonal = inverse_diagonal * is_free
    outside_inverse_diagonal[block_indices] = 0
    row_scales = (1 + squared_factor @ outside_inverse_diagonal) ** -0.5
    del squared_factor
    # In float32, the rounding error of the Gram matrix's long sums would exceed the ridge.
    block_factor = factor[:, block_indices].astype(np.float64)
    block_factor.data *= np.repeat(row_scales, np.diff(block_factor.indptr))
    hessian = (block_factor.T @ block_factor).astype(ridge.dtype).toarray(order="F")
    del block_factor
    release_free_memory()
    added_diagonal = ridge[block_indices] + np.maximum(0, diagonal_correction[block_indices])
    np.fill_diagonal(hessian, hessian.diagonal() * (1 + _DIAGONAL_JITTER) + added_diagonal)
    # `scipy.linalg.inv` would warn about the condition number, which matters little in a preconditioner.
    factorize, invert = scipy.linalg.get_lapack_funcs(("potrf", "potri"), (hessian,))
    cholesky_factor, error_code = factorize(hessian, overwrite_a=True)
    if error_code:
        return matrix
    upper_inverse, _ = invert(cholesky_factor, overwrite_c=True)
    used_size = len(block_indices)
    inverse_diagonal[block_indices] = 0
    np.asarray(matrix.block_indices)[:used_size] = block_indices
    block = np.asarray(matrix.block)[:used_size, :used_size]
    np.add(upper_inverse, upper_inverse.T, out=block)
    np.fill_diagonal(block, upper_inverse.diagonal())
    return matrix
