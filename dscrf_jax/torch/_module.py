"""The layer, which validates its arguments and pads them to a few shapes."""

import functools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
import torch
from jaxtyping import ArrayLike, Float, Int, Shaped
from torch import Tensor

from dscrf_jax.batching import Lanes, ceil_div, one_a_row, pack, round_up, round_up_to_bucket
from dscrf_jax.errors import InputError
from dscrf_jax.torch._autograd import apply_kernel, compute_total_log_likelihood
from dscrf_jax.torch._kernels import KernelName, Positions

_IGNORE_INDEX = -100
_REDUCTIONS = ("none", "sum", "mean", "token_mean")
# A compilation costs as much as a thousand small steps, so one shape serves all small batches.
_MIN_LANE_LENGTH = 128
_MIN_ROW_COUNT = 16
_MAX_CELLS_OF_MIN_ROWS = 2**14  # Very long lanes have a lower minimum number of rows.
_MAX_TAG_PAIRS_OF_MIN_SHAPE = 2**10  # A position costs `num_tags**2`, so more tags get a smaller minimum shape.
_MAX_BLOCK_COUNT = 4


class _Tokens(NamedTuple):
    """The unmasked positions of a batch, with the sequences concatenated.

    Attributes:
        indices: The index of each position in the first two axes of the emissions, flattened.
        labels: The tag of each position, or 0 if no tags are given.
        lengths: The number of positions of each sequence.
    """

    indices: Int[np.ndarray, " tokens"]
    labels: Int[np.ndarray, " tokens"]
    lengths: Int[np.ndarray, " batch"]


def _exclude_from_compilation[**Parameters, Result](
    method: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Applies `torch.compiler.disable` only under `torch.compile`, since it imports the compiler, which is slow."""

    @functools.wraps(method)
    def call_method(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(method)(*args, **kwargs)
        return method(*args, **kwargs)

    return call_method


class CRF(torch.nn.Module):
    """A linear-chain CRF layer, with the constructor, the methods and the `state_dict` of pytorch-crf.

    Emissions have the shape `(time, batch, num_tags)`, and tags and masks `(time, batch)`. With `batch_first`, the
    first two axes are swapped. A mask may be off at any position, which is then skipped as if it had been deleted.

    The computation and its results are float64 if the emissions or the parameters are, and otherwise float32.

    Args:
        num_tags: The number of tags.
        batch_first: Whether the batch axis precedes the time axis.
        allowed: The allowed transitions as a boolean matrix of shape `(num_tags + 1, num_tags + 1)`, such as the result
            of `metrics.scheme_moves`. The last row and column are the sequence boundary. None allows all transitions.
            It is not part of the `state_dict`.

    Attributes:
        start_transitions: The score of each tag at the start of a sequence, `(num_tags,)`.
        end_transitions: The score of each tag at the end of a sequence, `(num_tags,)`.
        transitions: `transitions[i, j]` is the score of tag `i` followed by tag `j`, `(num_tags, num_tags)`.

    Raises:
        InputError: `num_tags` is not positive, or `allowed` has the wrong shape. It is a `ValueError`.
    """

    def __init__(self, num_tags: int, batch_first: bool = False, *, allowed: ArrayLike | None = None) -> None:
        if num_tags <= 0:
            raise InputError(f"invalid number of tags: {num_tags}")
        super().__init__()
        self.num_tags = num_tags
        self.batch_first = batch_first
        # It is not a buffer, since a module that is created on the meta device would lose the values.
        self.allowed = None if allowed is None else np.asarray(allowed).astype(bool)
        if self.allowed is not None and self.allowed.shape != (num_tags + 1, num_tags + 1):
            raise InputError(
                f"allowed must have shape {(num_tags + 1, num_tags + 1)}, for the tags and the sequence boundary, "
                f"got {self.allowed.shape}"
            )
        self.start_transitions = torch.nn.Parameter(torch.empty(num_tags))
        self.end_transitions = torch.nn.Parameter(torch.empty(num_tags))
        self.transitions = torch.nn.Parameter(torch.empty(num_tags, num_tags))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the parameters uniformly from -0.1 to 0.1. A seed gives the same values as in pytorch-crf."""
        for parameter in (self.start_transitions, self.end_transitions, self.transitions):
            torch.nn.init.uniform_(parameter, -0.1, 0.1)

    def extra_repr(self) -> str:
        """Describes the layer for `repr`.

        Returns:
            The number of tags, as a keyword argument.
        """
        return f"num_tags={self.num_tags}"

    @_exclude_from_compilation
    def forward(
        self,
        emissions: Float[Tensor, "_ _ tags"],
        tags: Int[Tensor, "_ _"],
        mask: Shaped[Tensor, "_ _"] | None = None,
        reduction: Literal["none", "sum", "mean", "token_mean"] = "sum",
    ) -> Tensor:
        """Computes the log-likelihood of the tags. Negate it for a loss.

        Args:
            emissions: The score of each tag at each position.
            tags: The integer tag of each position. The tag -100 masks its position.
            mask: False or 0 at positions to skip.
            reduction: `"sum"` adds the values of the sequences. `"mean"` divides that sum by the number of sequences,
                and `"token_mean"` by the number of positions that are not skipped. `"none"` applies no reduction.

        Returns:
            A scalar, or for `"none"` a tensor of shape `(batch,)`. A sequence whose tags are not allowed has the value
            minus infinity and no gradient.

        Raises:
            InputError: A shape, a tag or `reduction` is invalid, or `mask` is off for a whole sequence.
        """
        tokens = self._select_tokens(emissions, tags, mask)
        if reduction not in _REDUCTIONS:
            raise InputError(f"invalid reduction: {reduction}")
        if reduction == "none":
            return self._apply_by_row("log_likelihoods", emissions, tokens).clone()
        total = self._sum_log_likelihoods(emissions, tokens)
        if total.item() == -math.inf:  # A forbidden sequence zeroes the gradient of all sequences in its lane.
            total = self._apply_by_row("log_likelihoods", emissions, tokens).sum()
        if reduction == "sum":
            return total
        return total / max(1, len(tokens.lengths if reduction == "mean" else tokens.indices))

    @_exclude_from_compilation
    def decode(
        self, emissions: Float[Tensor, "_ _ tags"], mask: Shaped[Tensor, "_ _"] | None = None
    ) -> list[list[int]]:
        """Finds the most probable tags with the Viterbi algorithm.

        Args:
            emissions: The score of each tag at each position.
            mask: False or 0 at positions to skip. Mask the kind of positions that had the tag -100 in training.

        Returns:
            For each sequence, the tags of its unmasked positions.

        Raises:
            InputError: A shape is invalid, `mask` is off for a whole sequence, a score is NaN, or a sequence has no
                allowed tags.
        """
        tokens = self._select_tokens(emissions, None, mask)
        with torch.no_grad():
            paths = self._apply_by_row("best_paths", emissions, tokens).cpu().numpy()
        tag_lists = [path[:length].tolist() for path, length in zip(paths, tokens.lengths, strict=True)]
        for row, row_tags in enumerate(tag_lists):
            if row_tags[0] < 0:
                raise InputError("a score is NaN, or no tag sequence has a finite score", sequence_index=row)
        return tag_lists

    @_exclude_from_compilation
    def marginals(
        self, emissions: Float[Tensor, "_ _ tags"], mask: Shaped[Tensor, "_ _"] | None = None
    ) -> Float[Tensor, "_ _ tags"]:
        """Computes the posterior probability of each tag at each position. The result is differentiable.

        Args:
            emissions: The score of each tag at each position.
            mask: False or 0 at positions to skip.

        Returns:
            Probabilities with the shape of `emissions`. They are 0 at masked positions, and in a sequence that has no
            allowed tags.

        Raises:
            InputError: A shape is invalid, or `mask` is off for a whole sequence.
        """
        tokens = self._select_tokens(emissions, None, mask)
        row_marginals = self._apply_by_row("marginals", emissions, tokens)
        is_token = np.arange(row_marginals.shape[1]) < tokens.lengths[:, None]
        token_marginals = row_marginals[torch.as_tensor(is_token, device=emissions.device)]
        token_indices = torch.as_tensor(tokens.indices, device=emissions.device)
        zeros = row_marginals.new_zeros(emissions.shape).flatten(0, 1)
        return zeros.index_copy(0, token_indices, token_marginals).view(emissions.shape)

    def _check_shapes(self, emissions: Tensor, tags: Tensor | None, mask: Tensor | None) -> None:
        """Raises `InputError` with the messages of pytorch-crf."""
        if emissions.dim() != 3:
            raise InputError(f"emissions must have dimension of 3, got {emissions.dim()}")
        if emissions.shape[2] != self.num_tags:
            raise InputError(f"expected last dimension of emissions is {self.num_tags}, got {emissions.shape[2]}")
        for argument_name, tensor in (("tags", tags), ("mask", mask)):
            if tensor is not None and tensor.shape != emissions.shape[:2]:
                raise InputError(
                    f"the first two dimensions of emissions and {argument_name} must match, "
                    f"got {tuple(emissions.shape[:2])} and {tuple(tensor.shape)}"
                )
        if not emissions.numel():
            raise InputError(f"emissions must not be empty, got shape {tuple(emissions.shape)}")

    def _select_tokens(self, emissions: Tensor, tags: Tensor | None, mask: Tensor | None) -> _Tokens:
        """Validates the arguments, and lists the positions that are not skipped."""
        self._check_shapes(emissions, tags, mask)
        if tags is not None and tags.is_floating_point():
            raise InputError(f"tags must be integers, got {tags.dtype}")
        shape = tuple(emissions.shape[:2])
        indices = np.arange(math.prod(shape)).reshape(shape)
        labels = np.zeros(shape, int) if tags is None else tags.long().numpy(force=True)
        is_token = np.ones(shape, bool) if mask is None else mask.bool().numpy(force=True)
        if not self.batch_first:
            indices, labels, is_token = indices.T, labels.T, is_token.T
        has_token = is_token.any(1)
        if not has_token.all():
            raise InputError(
                "no position is unmasked (pytorch-crf's error: mask of the first timestep must all be on)",
                sequence_index=int(has_token.argmin()),
            )
        is_token = is_token & (labels != _IGNORE_INDEX)
        is_invalid = is_token & ((labels < 0) | (labels >= self.num_tags))
        if is_invalid.any():
            row, position = np.argwhere(is_invalid)[0]
            raise InputError(
                f"a tag must be from 0 to {self.num_tags - 1}, or {_IGNORE_INDEX}, got {labels[row, position]}",
                sequence_index=row,
                token_index=position,
            )
        return _Tokens(indices[is_token], labels[is_token].astype(np.int32), is_token.sum(1))

    def _sum_log_likelihoods(self, emissions: Tensor, tokens: _Tokens) -> Float[Tensor, ""]:
        """Packs the sequences end to end into lanes, and sums over a few blocks of lanes that have one shape."""
        lanes = pack(tokens.lengths, longest=_choose_min_lane_length(self.num_tags))
        row_count, lane_length = lanes.source.shape
        block_row_count = round_up_to_bucket(
            ceil_div(row_count, _MAX_BLOCK_COUNT),
            minimum=_choose_min_row_count(lane_length, self.num_tags),
            factor=_MAX_BLOCK_COUNT,
        )
        lanes = _pad_lanes(lanes, round_up(max(1, row_count), block_row_count), lane_length)
        positions, (lane_emissions, *chain_scores) = self._build_arguments(emissions, tokens, lanes)
        block_totals = []
        for block_index, block_emissions in enumerate(lane_emissions.split(block_row_count)):
            rows = slice(block_index * block_row_count, (block_index + 1) * block_row_count)
            block_positions = Positions._make(None if array is None else array[rows] for array in positions)
            block_totals.append(compute_total_log_likelihood(block_positions, [block_emissions, *chain_scores]))
        return functools.reduce(torch.add, block_totals)

    def _apply_by_row(self, kernel_name: KernelName, emissions: Tensor, tokens: _Tokens) -> Tensor:
        """Applies a kernel to one sequence per row, with the unmasked positions first. The time axis stays padded."""
        batch_size = len(tokens.lengths)
        lanes = one_a_row(tokens.lengths, np.arange(batch_size))
        lane_length = max(_choose_min_lane_length(self.num_tags), lanes.source.shape[1])
        row_count = round_up_to_bucket(batch_size, minimum=_choose_min_row_count(lane_length, self.num_tags))
        positions, scores = self._build_arguments(emissions, tokens, _pad_lanes(lanes, row_count, lane_length))
        return apply_kernel(kernel_name, positions, scores)[:batch_size]

    def _build_arguments(self, emissions: Tensor, tokens: _Tokens, lanes: Lanes) -> tuple[Positions, list[Tensor]]:
        """Returns the arguments of a kernel. The scores are the emissions, transitions, start scores and end scores."""
        device = emissions.device
        dtype = torch.float64 if torch.float64 in (emissions.dtype, self.transitions.dtype) else torch.float32
        chain_scores = [
            parameter.to(device, dtype)
            for parameter in (self.transitions, self.start_transitions, self.end_transitions)
        ]
        if self.allowed is not None:
            is_forbidden = torch.as_tensor(~self.allowed, device=device)
            forbidden_masks = (is_forbidden[:-1, :-1], is_forbidden[-1, :-1], is_forbidden[:-1, -1])
            chain_scores = [
                scores.masked_fill(forbidden_mask, -math.inf)
                for scores, forbidden_mask in zip(chain_scores, forbidden_masks, strict=True)
            ]
        cell_indices = torch.as_tensor(lanes.gather(tokens.indices).ravel(), device=device)
        lane_emissions = emissions.flatten(0, 1).index_select(0, cell_indices).to(dtype)
        positions = Positions(lanes.gather(tokens.labels), lanes.mask, lanes.resets)
        return positions, [lane_emissions.view(*lanes.source.shape, self.num_tags), *chain_scores]


def _choose_min_shape_divisor(tag_count: int) -> int:
    """Returns the power of 2 that divides the size of the minimum shape: first its rows, and then its lane length."""
    return round_up_to_bucket(ceil_div(tag_count**2, _MAX_TAG_PAIRS_OF_MIN_SHAPE))


def _choose_min_lane_length(tag_count: int) -> int:
    return min(_MIN_LANE_LENGTH, ceil_div(_MIN_ROW_COUNT * _MIN_LANE_LENGTH, _choose_min_shape_divisor(tag_count)))


def _choose_min_row_count(lane_length: int, tag_count: int) -> int:
    row_count = min(_MIN_ROW_COUNT, ceil_div(_MAX_CELLS_OF_MIN_ROWS, lane_length))
    return ceil_div(row_count, _choose_min_shape_divisor(tag_count))


def _pad_lanes(lanes: Lanes, row_count: int, lane_length: int) -> Lanes:
    def pad_array(array: np.ndarray, fill_value: int) -> np.ndarray:
        padded_array = np.full((row_count, lane_length), fill_value, array.dtype)
        padded_array[: array.shape[0], : array.shape[1]] = array
        return padded_array

    return Lanes(pad_array(lanes.source, -1), None if lanes.resets is None else pad_array(lanes.resets, False))
