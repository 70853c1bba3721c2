"""The scores of IBM Models 3, 4 and 5, and the hill climbing that approximates their sum over alignments.

"Source" is the conditioning side and "target" the generated side, as in `_models`. An alignment maps each target
position, from 1, to a source position, or to 0 for the NULL word. The target words of one source position form its
cept, and their number is its fertility. The models differ only in their distortion, which positions a cept's words:

- Model 3: each word by its distance from the diagonal.
- Model 4: the first word (the head) by its distance from the centre of the previous cept, given the classes of both
  words. Each other word by its distance from the previous word of the cept, given its class.
- Model 5: as Model 4, but counting only vacant positions, and normalised over those that leave enough vacancies for
  the rest of the cept.

A neighbour of an alignment differs by a move, which changes one link, or by a swap of the links of two target words.

Importing this module requires numba.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from dscrf_jax.ngram.stepping import compile_with_numba

WORD_CLASS_COUNT = 32
FERTILITY_COUNT = 10  # Fertilities range from 0 to 9.
MAX_DISTORTION = 40  # All longer distances in one direction share the probability of this one.
# A head has one context per pair of classes. The contexts of the other words follow, one per class.
HEAD_CONTEXT_COUNT = WORD_CLASS_COUNT * WORD_CLASS_COUNT
CONTEXT_COUNT = HEAD_CONTEXT_COUNT + WORD_CLASS_COUNT

# The log probability of each excess word in a cept. It is finite, so that hill climbing can repair such an alignment.
_EXCESS_WORD_PENALTY = -50.0
# A neighbour is pruned, before its distortion is computed, unless its lexical and fertility gain exceeds this.
_PRUNING_GAIN_THRESHOLD = -7.0
_MIN_SCORE_GAIN = 1e-6
_MIN_NEIGHBOR_WEIGHT = 1e-6

# The rows of a `CeptWorkspace`. The first two hold each cept as a linked list of target positions.
_CEPT_HEAD_ROW, _NEXT_IN_CEPT_ROW, _FERTILITY_ROW, _OCCUPANCY_ROW = range(4)
# The columns of a neighbour, which are the arguments of `_apply_link_change`.
_TARGET_COLUMN, _SOURCE_COLUMN, _SWAP_COLUMN = range(3)

Alignment = Int[np.ndarray, " target"]
CeptWorkspace = Int[np.ndarray, "4 positions"]
DistortionTable = Float[np.ndarray, "contexts distances"]  # Distance `d` is in column `MAX_DISTORTION + d`.


class ScoreTables(NamedTuple):
    """The parameters of a fertility model, other than the lexicon.

    Attributes:
        model_number: 3, 4 or 5.
        log_fertilities: `log p(fertility | source word)`.
        distortions: `p(distance | context)`.
        cumulative_distortions: The cumulative sums of `distortions` over the distances.
        null_insertion_probability: The probability that a generated word is accompanied by one from the NULL word.
    """

    model_number: int
    log_fertilities: Float[np.ndarray, "words fertilities"]
    distortions: DistortionTable
    cumulative_distortions: DistortionTable
    null_insertion_probability: float


class SentencePair(NamedTuple):
    """One sentence pair. Position 0 of each array belongs to the NULL word."""

    log_emissions: Float[np.ndarray, "padded_target padded_source"]
    source_ids: Int[np.ndarray, " source"]
    source_classes: Int[np.ndarray, " source"]
    target_classes: Int[np.ndarray, " target"]


@compile_with_numba
def score_fertility(tables: ScoreTables, pair: SentencePair, source_position: int, fertility: int) -> float:
    """Returns the log probability of a fertility. For the NULL word, the distribution is binomial."""
    if source_position == 0:
        linked_word_count = len(pair.target_classes) - 1 - fertility
        if fertility > linked_word_count:
            return _EXCESS_WORD_PENALTY * (fertility - linked_word_count)
        non_insertion_count = linked_word_count - fertility
        log_binomial = (
            math.lgamma(linked_word_count + 1) - math.lgamma(fertility + 1) - math.lgamma(non_insertion_count + 1)
        )
        insertion_probability = tables.null_insertion_probability
        return (
            log_binomial
            + fertility * math.log(insertion_probability)
            + non_insertion_count * math.log1p(-insertion_probability)
        )
    if fertility >= FERTILITY_COUNT:
        return _EXCESS_WORD_PENALTY * (fertility - FERTILITY_COUNT + 2)
    # Model 3 can generate the words of a cept in any order.
    log_permutation_count = math.lgamma(fertility + 1) if tables.model_number == 3 else 0.0
    return tables.log_fertilities[pair.source_ids[source_position], fertility] + log_permutation_count


@compile_with_numba
def _get_distance_column(distance: int) -> int:
    return MAX_DISTORTION + max(-MAX_DISTORTION, min(MAX_DISTORTION, distance))


@compile_with_numba
def _count_vacancies(is_occupied: Int[np.ndarray, " positions"], origin: int, destination: int) -> int:
    """Returns the number of vacant positions up to `destination`, minus the number up to `origin`."""
    vacancy_count = 0
    for position in range(min(origin, destination) + 1, max(origin, destination) + 1):
        vacancy_count += 1 - is_occupied[position]
    return vacancy_count if origin < destination else -vacancy_count


@compile_with_numba
def _sum_distortions(tables: ScoreTables, context_index: int, lower_distance: int, upper_distance: int) -> float:
    """Returns the total probability of the distances with `lower < distance <= upper`."""
    upper_cumulative_mass = tables.cumulative_distortions[context_index, _get_distance_column(upper_distance)]
    lower_cumulative_mass = tables.cumulative_distortions[context_index, _get_distance_column(lower_distance)]
    count_below_table = min(upper_distance, -MAX_DISTORTION) - min(lower_distance, -MAX_DISTORTION)
    count_above_table = max(upper_distance, MAX_DISTORTION) - max(lower_distance, MAX_DISTORTION)
    mass_below_table = count_below_table * tables.distortions[context_index, 0]
    mass_above_table = count_above_table * tables.distortions[context_index, -1]
    return upper_cumulative_mass - lower_cumulative_mass + mass_below_table + mass_above_table


@compile_with_numba
def score_distortion(
    tables: ScoreTables,
    pair: SentencePair,
    alignment: Alignment,
    workspace: CeptWorkspace,
    distortion_counts: DistortionTable,
    count_weight: float,
) -> float:
    """Returns the log distortion probability of an alignment, and leaves its cepts and fertilities in `workspace`.

    It adds `count_weight` to `distortion_counts` for each distance. With a weight of 0, that array is not accessed.
    """
    target_length = len(alignment) - 1
    source_length = len(pair.source_ids) - 1
    for position in range(max(target_length, source_length) + 1):
        workspace[_CEPT_HEAD_ROW, position] = 0
        workspace[_FERTILITY_ROW, position] = 0
        workspace[_OCCUPANCY_ROW, position] = 0
    for position in range(target_length, 0, -1):
        source_position = alignment[position]
        workspace[_NEXT_IN_CEPT_ROW, position] = workspace[_CEPT_HEAD_ROW, source_position]
        workspace[_CEPT_HEAD_ROW, source_position] = position
        workspace[_FERTILITY_ROW, source_position] += 1

    log_prob = 0.0
    pending_probability = 1.0  # The factors that are not yet in `log_prob`. One logarithm covers many words.
    previous_center = 0
    previous_class = 0
    vacancy_count = target_length
    last_position = np.int64(0)  # The most recently occupied position. The cast avoids a numba specialisation for 0.
    vacancies_to_last_position = 0
    for source_position in range(1, source_length + 1):
        fertility = workspace[_FERTILITY_ROW, source_position]
        position = workspace[_CEPT_HEAD_ROW, source_position]
        previous_position = 0
        position_sum = 0
        for remaining_word_count in range(fertility - 1, -1, -1):
            is_head = previous_position == 0
            if tables.model_number == 3:
                origin_position = (2 * source_position * target_length + source_length) // (2 * source_length)
                context_index = 0
            elif is_head:
                origin_position = previous_center
                context_index = WORD_CLASS_COUNT * previous_class + pair.target_classes[position]
            else:
                origin_position = previous_position
                context_index = HEAD_CONTEXT_COUNT + pair.target_classes[position]
            distance = position - origin_position
            if tables.model_number == 5:
                vacancies_to_origin = vacancies_to_last_position + _count_vacancies(
                    workspace[_OCCUPANCY_ROW], last_position, origin_position
                )
                distance = _count_vacancies(workspace[_OCCUPANCY_ROW], origin_position, position)
                distance_lower_bound = -vacancies_to_origin if is_head else 0
                max_distance = vacancy_count - remaining_word_count - vacancies_to_origin
                pending_probability /= _sum_distortions(tables, context_index, distance_lower_bound, max_distance)
                workspace[_OCCUPANCY_ROW, position] = 1
                vacancy_count -= 1
                last_position = position
                vacancies_to_last_position = vacancies_to_origin + distance - 1
            pending_probability *= tables.distortions[context_index, _get_distance_column(distance)]
            if count_weight:
                distortion_counts[context_index, _get_distance_column(distance)] += count_weight
            if pending_probability < 1e-200:
                log_prob += math.log(pending_probability)
                pending_probability = 1.0
            position_sum += position
            previous_position = position
            position = workspace[_NEXT_IN_CEPT_ROW, position]
        if fertility > 0:
            previous_center = -(-position_sum // fertility)  # The ceiling of the mean position.
            previous_class = pair.source_classes[source_position]
    return log_prob + math.log(pending_probability)


@compile_with_numba
def _apply_link_change(alignment: Alignment, target_position: int, source_position: int, swap_position: int) -> int:
    """Links `target_position` to `source_position`, and gives its old link to `swap_position` unless that is 0.

    Returns the old source position. Calling the function again with it undoes the change.
    """
    old_source_position = alignment[target_position]
    if swap_position != 0:
        alignment[swap_position] = old_source_position
    alignment[target_position] = source_position
    return old_source_position


@compile_with_numba
def _improve_alignment(
    tables: ScoreTables,
    pair: SentencePair,
    alignment: Alignment,
    workspace: CeptWorkspace,
    neighbors: Int[np.ndarray, "neighbors 3"],
    neighbor_gains: Float[np.ndarray, " neighbors"],
) -> int:
    """Applies the best move or swap of each target position in turn, if it increases the probability.

    Returns 0 if the alignment changed. Otherwise it is a local maximum, and the result is the number of rows that were
    written to `neighbors` and `neighbor_gains`. Row 0 is the alignment itself, and pruned neighbours are omitted.
    """
    source_position_count = len(pair.source_ids)
    log_emissions = pair.log_emissions
    removal_gains = np.empty(source_position_count)
    insertion_gains = np.empty(source_position_count)
    neighbors[0, _TARGET_COLUMN] = 1
    neighbors[0, _SOURCE_COLUMN] = alignment[1]
    neighbors[0, _SWAP_COLUMN] = 0
    neighbor_gains[0] = 0.0
    neighbor_count = 1
    distortion_score = 0.0
    needs_rescoring = True
    is_local_maximum = True
    for target_position in range(1, len(alignment)):
        if needs_rescoring:
            distortion_score = score_distortion(tables, pair, alignment, workspace, tables.distortions, 0.0)
            for position in range(source_position_count):
                fertility = workspace[_FERTILITY_ROW, position]
                fertility_score = score_fertility(tables, pair, position, fertility)
                removal_gains[position] = (
                    score_fertility(tables, pair, position, max(0, fertility - 1)) - fertility_score
                )
                insertion_gains[position] = score_fertility(tables, pair, position, fertility + 1) - fertility_score

        old_source_position = alignment[target_position]
        best_neighbor_index = 0
        # The candidates are a move to each source position, and then a swap with each earlier target position.
        for candidate_index in range(source_position_count + target_position - 1):
            swap_position = max(0, candidate_index - source_position_count + 1)
            new_source_position = alignment[swap_position] if swap_position != 0 else candidate_index
            score_gain = (
                log_emissions[target_position, new_source_position]
                - log_emissions[target_position, old_source_position]
            )
            if swap_position != 0:
                score_gain += (
                    log_emissions[swap_position, old_source_position]
                    - log_emissions[swap_position, new_source_position]
                )
            else:
                score_gain += removal_gains[old_source_position] + insertion_gains[new_source_position]
            if new_source_position != old_source_position and score_gain > _PRUNING_GAIN_THRESHOLD:
                _apply_link_change(alignment, target_position, new_source_position, swap_position)
                score_gain += score_distortion(tables, pair, alignment, workspace, tables.distortions, 0.0)
                _apply_link_change(alignment, target_position, old_source_position, swap_position)
                neighbor_gains[neighbor_count] = score_gain - distortion_score
                neighbors[neighbor_count, _TARGET_COLUMN] = target_position
                neighbors[neighbor_count, _SOURCE_COLUMN] = new_source_position
                neighbors[neighbor_count, _SWAP_COLUMN] = swap_position
                if neighbor_gains[neighbor_count] > neighbor_gains[best_neighbor_index] + _MIN_SCORE_GAIN:
                    best_neighbor_index = neighbor_count
                neighbor_count += 1

        needs_rescoring = best_neighbor_index != 0
        if best_neighbor_index != 0:
            new_source_position = neighbors[best_neighbor_index, _SOURCE_COLUMN]
            _apply_link_change(
                alignment, target_position, new_source_position, neighbors[best_neighbor_index, _SWAP_COLUMN]
            )
            is_local_maximum = False
    return neighbor_count if is_local_maximum else 0


@compile_with_numba
def run_hill_climbing(
    tables: ScoreTables,
    pair: SentencePair,
    alignment: Alignment,
    posteriors: Float[np.ndarray, "padded_target padded_source"],
    fertility_counts: Float[np.ndarray, "words fertilities"],
    distortion_counts: DistortionTable,
) -> None:
    """Improves `alignment` in place up to a local maximum, and adds the expected counts over it and its neighbours."""
    target_position_count = len(alignment)
    source_position_count = len(pair.source_ids)
    max_neighbors = target_position_count * (target_position_count + source_position_count)
    workspace = np.empty((4, max(target_position_count, source_position_count)), np.int64)
    neighbors = np.empty((max_neighbors, 3), np.int64)
    neighbor_gains = np.empty(max_neighbors)
    neighbor_count = 0
    while neighbor_count == 0:
        neighbor_count = _improve_alignment(tables, pair, alignment, workspace, neighbors, neighbor_gains)

    total_weight = 0.0
    for neighbor_index in range(neighbor_count):
        total_weight += math.exp(neighbor_gains[neighbor_index])
    for neighbor_index in range(neighbor_count):
        neighbor_weight = math.exp(neighbor_gains[neighbor_index]) / total_weight
        if neighbor_weight > _MIN_NEIGHBOR_WEIGHT:
            target_position = neighbors[neighbor_index, _TARGET_COLUMN]
            new_source_position = neighbors[neighbor_index, _SOURCE_COLUMN]
            swap_position = neighbors[neighbor_index, _SWAP_COLUMN]
            old_source_position = _apply_link_change(alignment, target_position, new_source_position, swap_position)
            score_distortion(tables, pair, alignment, workspace, distortion_counts, neighbor_weight)
            for position in range(1, target_position_count):
                posteriors[position, alignment[position]] += neighbor_weight
            for position in range(1, source_position_count):
                fertility = min(workspace[_FERTILITY_ROW, position], FERTILITY_COUNT - 1)
                fertility_counts[pair.source_ids[position], fertility] += neighbor_weight
            _apply_link_change(alignment, target_position, old_source_position, swap_position)
