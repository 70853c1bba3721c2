"""Word lattices: the best path, N-best lists and pruning."""

import dataclasses
import heapq
import types
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from dscrf_jax.errors import import_optional
from dscrf_jax.speech._lexical_tree import SILENCE_WORD_ID


def import_beam_search() -> types.ModuleType:
    """Imports the compiled search on first use, so that the package can be imported without numba."""
    import_optional("numba", "speech")
    from dscrf_jax.speech import _beam_search

    return _beam_search


class Weights(NamedTuple):
    """The decoding weights. A sentence scores `acoustic score + scale * LM log probability - penalty * word count`.

    Attributes:
        scale: The language model scale.
        penalty: The word insertion penalty.
    """

    scale: float = 12.0
    penalty: float = 0.0


class Hypothesis(NamedTuple):
    """One entry of an N-best list.

    Attributes:
        words: The words, without silence.
        score: The score of the best lattice path with these words, as `Weights` defines it.
    """

    words: tuple[str, ...]
    score: float


class _ViterbiPass(NamedTuple):
    """The weighted scores of a lattice, and the best path from the start into each junction."""

    arc_scores: Float[np.ndarray, " arcs"]
    final_scores: Float[np.ndarray, " junctions"]
    forward_scores: Float[np.ndarray, " junctions"]
    best_arc_by_junction: Int[np.ndarray, " junctions"]


@dataclasses.dataclass(frozen=True)
class Lattice:
    """The word lattice of one recording, from `Recogniser.lattices`.

    A path starts at junction 0, and ends at a junction whose `final` is finite.

    Attributes:
        junctions: The lattice nodes in order of time, as a structured array. `time` is in frames of 10 ms, and `final`
            is the LM log probability of ending the sentence there.
        arcs: A structured array. `source` and `target` index `junctions`, `word` indexes `words` or is -1 for silence,
            `acoustic` is the acoustic log score, and `language` is the unscaled LM log probability.
        words: The vocabulary of the language model, in the lexicon's spelling. A word that cannot be output is None.
        weights: The weights with which the recording was decoded.
    """

    junctions: np.ndarray
    arcs: np.ndarray
    words: Sequence[str | None] = dataclasses.field(repr=False)
    weights: Weights

    def best(self, weights: Weights | None = None) -> list[str]:
        """Finds the best sentence.

        Args:
            weights: The weights with which to rescore the lattice. None means `self.weights`.

        Returns:
            The words of the best path, without silence.
        """
        viterbi_pass = self._run_viterbi(weights or self.weights)
        arc_word_ids = self.arcs["word"]
        arc_sources = self.arcs["source"]
        junction_index = (viterbi_pass.forward_scores + viterbi_pass.final_scores).argmax()
        reversed_word_ids = []
        while junction_index != 0:
            arc_index = viterbi_pass.best_arc_by_junction[junction_index]
            reversed_word_ids.append(arc_word_ids[arc_index])
            junction_index = arc_sources[arc_index]
        return [str(self.words[word_id]) for word_id in reversed(reversed_word_ids) if word_id != SILENCE_WORD_ID]

    def nbest(self, n: int, weights: Weights | None = None) -> list[Hypothesis]:
        """Extracts an N-best list by backward A* search, with the Viterbi forward scores as the exact heuristic.

        Args:
            n: The maximum number of hypotheses.
            weights: The weights with which to rescore the lattice. None means `self.weights`.

        Returns:
            Hypotheses with distinct word sequences, best first.
        """
        viterbi_pass = self._run_viterbi(weights or self.weights)
        arc_order = np.argsort(self.arcs["target"], kind="stable")
        incoming_offsets = np.searchsorted(self.arcs["target"][arc_order], np.arange(len(self.junctions) + 1)).tolist()
        arc_sources = self.arcs["source"][arc_order].tolist()
        arc_word_ids = self.arcs["word"][arc_order].tolist()
        arc_scores = viterbi_pass.arc_scores[arc_order].tolist()
        forward_scores = viterbi_pass.forward_scores.tolist()

        # An item is a path suffix: its negated best total score, its first junction, its word ids and its own score.
        suffix_heap: list[tuple[float, int, tuple[int, ...], float]] = sorted(
            (-forward_scores[junction_index] - final_score, junction_index, (), final_score)
            for junction_index, final_score in enumerate(viterbi_pass.final_scores.tolist())
            if final_score > -np.inf
        )
        visited_suffixes = set()
        hypotheses: list[Hypothesis] = []
        while suffix_heap and len(hypotheses) < n:
            _, junction_index, suffix_word_ids, suffix_score = heapq.heappop(suffix_heap)
            if (junction_index, suffix_word_ids) in visited_suffixes:
                continue
            visited_suffixes.add((junction_index, suffix_word_ids))
            if junction_index == 0:
                hypotheses.append(
                    Hypothesis(tuple(str(self.words[word_id]) for word_id in suffix_word_ids), suffix_score)
                )
            for arc_index in range(incoming_offsets[junction_index], incoming_offsets[junction_index + 1]):
                source_junction = arc_sources[arc_index]
                new_suffix = (
                    suffix_word_ids
                    if arc_word_ids[arc_index] == SILENCE_WORD_ID
                    else (arc_word_ids[arc_index], *suffix_word_ids)
                )
                new_score = suffix_score + arc_scores[arc_index]
                heapq.heappush(
                    suffix_heap,
                    (-round(forward_scores[source_junction] + new_score, 6), source_junction, new_suffix, new_score),
                )
        return hypotheses

    def pruned(self, beam: float) -> "Lattice":
        """Applies forward-backward pruning.

        Args:
            beam: The largest allowed difference between the score of a path and that of the best path.

        Returns:
            A lattice of only the arcs that lie on such a path.
        """
        viterbi_pass = self._run_viterbi(self.weights)
        source_junctions = self.arcs["source"]
        target_junctions = self.arcs["target"]
        backward_scores = viterbi_pass.final_scores.copy()
        import_beam_search().relax_arcs(
            target_junctions[::-1].copy(),
            source_junctions[::-1].copy(),
            viterbi_pass.arc_scores[::-1].copy(),
            backward_scores,
        )
        path_scores = (
            viterbi_pass.forward_scores[source_junctions] + viterbi_pass.arc_scores + backward_scores[target_junctions]
        )
        arcs = self.arcs[(path_scores >= backward_scores[0] - beam) & (path_scores > -np.inf)]
        used_junction_indices = np.unique(np.r_[0, arcs["target"], arcs["source"]])
        arcs["source"] = np.searchsorted(used_junction_indices, arcs["source"])
        arcs["target"] = np.searchsorted(used_junction_indices, arcs["target"])
        return dataclasses.replace(self, junctions=self.junctions[used_junction_indices], arcs=arcs)

    def _run_viterbi(self, weights: Weights) -> _ViterbiPass:
        arcs = self.arcs
        is_word = arcs["word"] != SILENCE_WORD_ID
        arc_scores = arcs["acoustic"] + weights.scale * arcs["language"] - weights.penalty * is_word
        final_scores = self.junctions["final"].copy()
        final_scores[final_scores > -np.inf] *= weights.scale  # A scale of 0 must not turn minus infinity into NaN.
        forward_scores = np.full(len(self.junctions), -np.inf)
        forward_scores[0] = 0
        relax_arcs = import_beam_search().relax_arcs
        best_arc_by_junction = relax_arcs(arcs["source"].copy(), arcs["target"].copy(), arc_scores, forward_scores)
        return _ViterbiPass(arc_scores, final_scores, forward_scores, best_arc_by_junction)
