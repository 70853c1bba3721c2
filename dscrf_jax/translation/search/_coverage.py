"""Coverage vectors, reordering constraints and future costs.

A coverage vector marks the source words that a hypothesis has translated. It is stored as `first_gap`, the first
uncovered position, and `coverage_bits`, in which bit `n` stands for position `first_gap + n`. No phrase may end more
than `COVERAGE_WINDOW_SIZE` positions after the first gap, so the bits fit in an int64.

For the inversion transduction grammar (ITG) constraint, a hypothesis also has a stack of covered blocks, as in
shift-reduce parsing: the top two blocks merge whenever they are adjacent in the source.

Spans are half-open. Future costs are log-linear scores, so higher is better.
"""

import numpy as np
from jaxtyping import Float, Int

from dscrf_jax.ngram.stepping import compile_with_numba

COVERAGE_WINDOW_SIZE = 62
MONOTONE, DISTANCE, IBM, ITG = range(4)  # The indices in `REORDERING_CONSTRAINTS`.

# The first columns of `NodeTable`. The top block of the ITG stack is the span from BLOCK_START_COLUMN to
# BLOCK_STOP_COLUMN, and the remainder of the stack is that of the node in STACK_PARENT_COLUMN, or empty if that is -1.
FIRST_GAP_COLUMN, COVERAGE_COLUMN, BLOCK_START_COLUMN, BLOCK_STOP_COLUMN, STACK_PARENT_COLUMN = range(5)

NodeTable = Int[np.ndarray, "nodes columns"]
FutureCostTable = Float[np.ndarray, "positions positions"]  # Indexed by the start and the stop of a span.


@compile_with_numba
def _count_covered_positions(first_gap: int, coverage_bits: int, span_start: int, span_stop: int) -> int:
    """Counts the covered positions in a span."""
    covered_count = 0
    for position in range(span_start, min(span_stop, first_gap + COVERAGE_WINDOW_SIZE)):
        covered_count += 1 if position < first_gap else (coverage_bits >> (position - first_gap)) & 1
    return covered_count


@compile_with_numba
def is_span_allowed(
    constraint: int, distortion_limit: int, nodes: NodeTable, node: int, previous_stop: int, start: int, stop: int
) -> bool:
    """Returns whether a span may be translated next. Every coverage that this allows can be completed."""
    first_gap = nodes[node, FIRST_GAP_COLUMN]
    coverage_bits = nodes[node, COVERAGE_COLUMN]
    if stop - first_gap > COVERAGE_WINDOW_SIZE:
        return False
    span_mask = (1 << (stop - start)) - 1
    if (coverage_bits >> (start - first_gap)) & span_mask:
        return False
    if constraint == MONOTONE:
        return start == first_gap
    if constraint == IBM:
        skipped_count = start - first_gap - _count_covered_positions(first_gap, coverage_bits, first_gap, start)
        return skipped_count < distortion_limit
    if abs(start - previous_stop) > distortion_limit:
        return False
    # The jump back to the first gap would exceed the limit.
    if start > first_gap and stop - first_gap > distortion_limit:
        return False
    if constraint != ITG:
        return True
    # A span could never merge with the top block if a covered word lies between the two.
    interval_start = min(stop, nodes[node, BLOCK_STOP_COLUMN])
    interval_stop = max(start, nodes[node, BLOCK_START_COLUMN])
    return _count_covered_positions(first_gap, coverage_bits, interval_start, interval_stop) == 0


@compile_with_numba
def write_coverage(constraint: int, nodes: NodeTable, node: int, new_node: int, start: int, stop: int) -> None:
    """Writes the coverage vector and the ITG stack of `new_node`, which extends `node` by a span."""
    first_gap, coverage_bits = cover_span(nodes[node, FIRST_GAP_COLUMN], nodes[node, COVERAGE_COLUMN], start, stop)
    nodes[new_node, FIRST_GAP_COLUMN] = first_gap
    nodes[new_node, COVERAGE_COLUMN] = coverage_bits
    if constraint != ITG:  # A constant stack does not prevent recombination.
        nodes[new_node, BLOCK_START_COLUMN] = 0
        nodes[new_node, BLOCK_STOP_COLUMN] = 0
        nodes[new_node, STACK_PARENT_COLUMN] = -1
        return
    parent_node = node
    while parent_node >= 0 and (
        start == nodes[parent_node, BLOCK_STOP_COLUMN] or stop == nodes[parent_node, BLOCK_START_COLUMN]
    ):
        start = min(start, nodes[parent_node, BLOCK_START_COLUMN])
        stop = max(stop, nodes[parent_node, BLOCK_STOP_COLUMN])
        parent_node = nodes[parent_node, STACK_PARENT_COLUMN]
    nodes[new_node, BLOCK_START_COLUMN] = start
    nodes[new_node, BLOCK_STOP_COLUMN] = stop
    nodes[new_node, STACK_PARENT_COLUMN] = parent_node


@compile_with_numba
def cover_span(first_gap: int, coverage_bits: int, start: int, stop: int) -> tuple[int, int]:
    """Returns the first gap and the coverage bits after a span has been translated."""
    span_mask = (1 << (stop - start)) - 1
    coverage_bits |= span_mask << (start - first_gap)
    while coverage_bits & 1:
        first_gap += 1
        coverage_bits >>= 1
    return first_gap, coverage_bits


@compile_with_numba
def build_future_cost_table(phrase_scores: Float[np.ndarray, "words max_length"]) -> FutureCostTable:
    """Computes the best score of segmenting each span into phrases.

    `phrase_scores[start, length - 1]` is the best score of translating a span as one phrase.
    """
    source_length, max_phrase_length = phrase_scores.shape
    future_costs = np.zeros((source_length + 1, source_length + 1))
    for span_start in range(source_length - 1, -1, -1):
        for span_stop in range(span_start + 1, source_length + 1):
            best_score = -np.inf
            for phrase_length in range(1, min(max_phrase_length, span_stop - span_start) + 1):
                best_score = max(
                    best_score,
                    phrase_scores[span_start, phrase_length - 1] + future_costs[span_start + phrase_length, span_stop],
                )
            future_costs[span_start, span_stop] = best_score
    return future_costs


@compile_with_numba
def compute_future_cost(future_costs: FutureCostTable, first_gap: int, coverage_bits: int) -> float:
    """Sums the future costs of the uncovered spans of a coverage vector."""
    total_cost = 0.0
    gap_start = first_gap
    position = first_gap
    while coverage_bits:
        if coverage_bits & 1:
            total_cost += future_costs[gap_start, position]
            gap_start = position + 1
        coverage_bits >>= 1
        position += 1
    return total_cost + future_costs[gap_start, len(future_costs) - 1]
