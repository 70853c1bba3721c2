"""Forced alignment: compiles transcripts to HMM state graphs, and runs Viterbi or forward-backward over them."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from dscrf_jax import batching, chain, limits
from dscrf_jax.speech._lexicon import SILENCE_STATES, Lexicon, StateContexts
from dscrf_jax.speech._state_tying import TyingTree

AcousticScores = Float[np.ndarray, "time senones"]
type Scorer = Callable[[Sequence[int]], list[AcousticScores]]  # Takes the indices of utterances.
# Maps a batch's emissions, graph and `mask=` to a tuple of arrays with one row per graph.
type _GraphAlgorithm = Callable[..., tuple]

_NO_WORD_POSITION = -1
_NO_NODE_INDEX = -1
_FRAMES_PER_CHUNK = 60_000
_CELLS_PER_BATCH = 2**18
_MAX_CONCURRENT_BATCH_CELLS = 2**26  # A larger batch runs alone, which bounds the memory.
_MIN_PADDED_FRAMES = 256
_MIN_PADDED_NODES = 64
_MAX_PADDING_LENGTH = 2048


class HmmTopology(NamedTuple):
    """The state tying and the transition model.

    Attributes:
        tree: Maps triphone states to senones.
        self_loop_probs: The probability of staying in each senone for another frame.
    """

    tree: TyingTree
    self_loop_probs: Float[np.ndarray, " senones"]


class TranscriptGraph(NamedTuple):
    """The HMM of one transcript: any pronunciation of each word, with optional silence before, between and after.

    Attributes:
        contexts: The triphone state of each node.
        word_positions: The position in the transcript of each node's word, or -1 for silence.
        predecessors: The source of each arc into a node. Arc 0 is the self-loop, and -1 is no arc.
        is_initial: Whether a path may start in each node.
        is_final: Whether a path may end in each node.
    """

    contexts: Int[np.ndarray, "nodes 4"]
    word_positions: Int[np.ndarray, " nodes"]
    predecessors: Int[np.ndarray, "arcs nodes"]
    is_initial: Bool[np.ndarray, " nodes"]
    is_final: Bool[np.ndarray, " nodes"]

    @property
    def node_count(self) -> int:
        """The number of HMM states."""
        return len(self.contexts)

    def open_end(self) -> "TranscriptGraph":
        """Returns the graph in which a path may end in any node, for audio that stops before the transcript does."""
        return self._replace(is_final=np.ones(self.node_count, bool))


class StatePath(NamedTuple):
    """The Viterbi path of an utterance. If it cannot be aligned, the path is empty and scores minus infinity.

    Attributes:
        nodes: The node of the transcript graph at each frame.
        senones: The senone at each frame.
        score: The sum of the acoustic scores and the log transition probabilities.
    """

    nodes: Int[np.ndarray, " time"]
    senones: Int[np.ndarray, " time"]
    score: float


class _AlignmentTask(NamedTuple):
    """One graph to run over one utterance."""

    graph_index: int
    graph: TranscriptGraph
    node_senones: Int[np.ndarray, " nodes"]
    scores: AcousticScores


class _BatchShape(NamedTuple):
    row_count: int
    frame_count: int
    arc_count: int
    node_count: int


class _Batch(NamedTuple):
    shape: _BatchShape
    tasks: list[_AlignmentTask]


def build_transcript_graph(words: Sequence[str], lexicon: Lexicon) -> TranscriptGraph:
    """Compiles a transcript, whose words must be entries of the lexicon."""
    state_chains: list[StateContexts] = []  # Each pronunciation and each silence is a left-to-right chain of nodes.
    word_positions: list[int] = []
    predecessors_by_entry_node: dict[
        int, list[int]
    ] = {}  # By the first node of a chain. _NO_NODE_INDEX is the start of the graph.

    def append_chain(states: StateContexts, word_position: int, predecessors: list[int]) -> int:
        """Returns the chain's last node."""
        predecessors_by_entry_node[len(word_positions)] = predecessors
        state_chains.append(states)
        word_positions.extend([word_position] * len(states))
        return len(word_positions) - 1

    def append_optional_silence(predecessors: list[int]) -> list[int]:
        """Returns the nodes that can precede the next word. Silence can follow itself."""
        exit_nodes = [*predecessors, len(word_positions) + len(SILENCE_STATES) - 1]
        append_chain(SILENCE_STATES, _NO_WORD_POSITION, exit_nodes)
        return exit_nodes

    exit_nodes = append_optional_silence([_NO_NODE_INDEX])
    for word_index, word in enumerate(words):
        word_end_nodes = [
            append_chain(states, word_index, exit_nodes) for states in lexicon.get_pronunciation_states(word)
        ]
        exit_nodes = append_optional_silence(word_end_nodes)

    nodes = np.arange(len(word_positions))
    predecessors = np.full((1 + max(map(len, predecessors_by_entry_node.values())), len(nodes)), _NO_NODE_INDEX)
    predecessors[0] = nodes
    predecessors[1] = nodes - 1
    for entry_node, source_nodes in predecessors_by_entry_node.items():
        predecessors[1 : 1 + len(source_nodes), entry_node] = source_nodes
    initial_nodes = [
        entry_node for entry_node, source_nodes in predecessors_by_entry_node.items() if _NO_NODE_INDEX in source_nodes
    ]
    return TranscriptGraph(
        contexts=np.concatenate(state_chains),
        word_positions=np.array(word_positions),
        predecessors=predecessors,
        is_initial=np.isin(nodes, initial_nodes),
        is_final=np.isin(nodes, exit_nodes),
    )


def is_too_long_to_align(frame_count: int, graph: TranscriptGraph) -> bool:
    """Returns whether the trellis exceeds the memory limit."""
    return frame_count * graph.node_count > limits.MAX_ALIGNMENT_CELLS


def find_viterbi_paths(
    graphs: Sequence[TranscriptGraph],
    lengths: Int[np.ndarray, " utterances"],
    scorer: Scorer,
    topology: HmmTopology,
    utterance_indices: Int[np.ndarray, " graphs"] | None = None,
) -> list[StatePath]:
    """Finds the best path through each graph.

    Args:
        graphs: The transcripts.
        lengths: The frame count of each utterance.
        scorer: Computes the acoustic scores of the utterances.
        topology: The state tying and the transitions.
        utterance_indices: The utterance to align with each graph. None means utterance `i` for graph `i`.

    Returns:
        One path per graph.
    """
    paths = [StatePath(np.zeros(0, int), np.zeros(0, int), -np.inf)] * len(graphs)
    task_outputs = _run_in_batches(chain.graph_viterbi, graphs, lengths, scorer, topology, utterance_indices)
    for task, (padded_nodes, score) in task_outputs:
        if score > -np.inf:
            nodes = padded_nodes[: len(task.scores)]
            paths[task.graph_index] = StatePath(nodes, task.node_senones[nodes], float(score))
    return paths


def compute_occupancies(
    graphs: Sequence[TranscriptGraph],
    lengths: Int[np.ndarray, " utterances"],
    scorer: Scorer,
    topology: HmmTopology,
    min_posterior: float,
) -> tuple[Int[np.ndarray, " entries"], Int[np.ndarray, " entries"], Float[np.ndarray, " entries"]]:
    """Computes sparse state posteriors by forward-backward, with graph `i` for utterance `i`.

    Returns:
        For each pair of a frame and a node whose posterior is at least `min_posterior`: the frame's index in the
        concatenated utterances, the node's senone, and the posterior.
    """
    frame_offsets = batching.segment_offsets(lengths)
    frame_indices, senones, posteriors = [], [], []
    for task, (marginals,) in _run_in_batches(_compute_marginals, graphs, lengths, scorer, topology):
        time_indices, nodes = np.nonzero(marginals >= min_posterior)
        frame_indices.append(frame_offsets[task.graph_index] + time_indices)
        senones.append(task.node_senones[nodes])
        posteriors.append(marginals[time_indices, nodes])
    return np.concatenate(frame_indices), np.concatenate(senones), np.concatenate(posteriors)


def split_into_chunks(
    utterance_order: Int[np.ndarray, " utterances"], lengths: Int[np.ndarray, " utterances"]
) -> list[list[int]]:
    """Splits the utterance indices in `utterance_order` into consecutive groups whose acoustic scores fit in memory."""
    if not len(utterance_order):
        return []
    chunk_indices = np.cumsum(lengths[utterance_order]) // _FRAMES_PER_CHUNK
    return [chunk.tolist() for chunk in np.split(utterance_order, np.flatnonzero(np.diff(chunk_indices)) + 1)]


def _compute_marginals(emissions: np.ndarray, graph: chain.Graph, mask: np.ndarray) -> tuple:
    return (chain.graph_marginals(emissions, graph, mask=mask),)


def _run_in_batches(
    graph_algorithm: _GraphAlgorithm,
    graphs: Sequence[TranscriptGraph],
    lengths: Int[np.ndarray, " utterances"],
    scorer: Scorer,
    topology: HmmTopology,
    utterance_indices: Int[np.ndarray, " graphs"] | None = None,
) -> Iterator[tuple[_AlignmentTask, tuple]]:
    """Yields each graph's task with its padded outputs. Graphs that are too long to align are skipped."""
    if utterance_indices is None:
        utterance_indices = np.arange(len(graphs))
    run_batch = functools.partial(_run_batch, graph_algorithm, topology)
    for chunk_utterance_indices in split_into_chunks(np.argsort(lengths, kind="stable"), lengths):
        scores_by_utterance = dict(zip(chunk_utterance_indices, scorer(chunk_utterance_indices), strict=True))
        tasks = []
        for graph_index in np.flatnonzero(np.isin(utterance_indices, chunk_utterance_indices)).tolist():
            graph = graphs[graph_index]
            scores = scores_by_utterance[utterance_indices[graph_index]]
            if not is_too_long_to_align(len(scores), graph):
                tasks.append(_AlignmentTask(graph_index, graph, topology.tree.find_senones(graph.contexts), scores))
        for batches in _schedule_batches(tasks):
            for batch, batch_outputs in zip(batches, batching.map_blocks(run_batch, batches), strict=True):
                for row, task in enumerate(batch.tasks):
                    yield task, tuple(output_array[row] for output_array in batch_outputs)


def _schedule_batches(tasks: list[_AlignmentTask]) -> list[list[_Batch]]:
    """Batches tasks by padded shape, and returns groups of batches that may run concurrently."""
    tasks_by_shape: dict[_BatchShape, list[_AlignmentTask]] = {}
    for task in tasks:
        tasks_by_shape.setdefault(_choose_batch_shape(len(task.scores), task.graph), []).append(task)
    batches = [
        _Batch(shape, shape_tasks[start : start + shape.row_count])
        for shape, shape_tasks in tasks_by_shape.items()
        for start in range(0, len(shape_tasks), shape.row_count)
    ]
    small_batches = [batch for batch in batches if math.prod(batch.shape) <= _MAX_CONCURRENT_BATCH_CELLS]
    large_batches = [batch for batch in batches if math.prod(batch.shape) > _MAX_CONCURRENT_BATCH_CELLS]
    return [small_batches, *([batch] for batch in large_batches)]


def _choose_batch_shape(frame_count: int, graph: TranscriptGraph) -> _BatchShape:
    """Pads short utterances generously, because each distinct shape is compiled."""
    padded_frame_count = _compute_padded_size(max(frame_count, _MIN_PADDED_FRAMES))
    padded_node_count = _compute_padded_size(max(graph.node_count, _MIN_PADDED_NODES))
    padded_arc_count = batching.round_up(len(graph.predecessors), 4)
    return _BatchShape(
        max(1, _CELLS_PER_BATCH // (padded_frame_count * padded_node_count)),
        padded_frame_count,
        padded_arc_count,
        padded_node_count,
    )


def _compute_padded_size(size: int) -> int:
    return min(batching.round_up_to_bucket(size), batching.round_up(size, _MAX_PADDING_LENGTH))


def _run_batch(graph_algorithm: _GraphAlgorithm, topology: HmmTopology, batch: _Batch) -> tuple:
    """Pads the tasks of a batch into arrays, and runs the algorithm on them."""
    row_count, frame_count, arc_count, node_count = batch.shape
    emissions = np.zeros((row_count, frame_count, node_count), np.float32)
    frame_mask = np.zeros((row_count, frame_count), bool)
    arc_source_nodes = np.zeros((row_count, arc_count, node_count), np.int32)
    arc_scores = np.full((row_count, arc_count, node_count), -np.inf, np.float32)
    start_scores = np.full((row_count, node_count), -np.inf, np.float32)
    end_scores = np.full((row_count, node_count), -np.inf, np.float32)
    with np.errstate(divide="ignore"):
        self_loop_log_probs = np.log(topology.self_loop_probs)
        exit_log_probs = np.log1p(-topology.self_loop_probs)
    for row, (_, graph, senones, scores) in enumerate(batch.tasks):
        frame_slice = slice(len(scores))
        arc_slice = slice(len(graph.predecessors))
        node_slice = slice(graph.node_count)
        emissions[row, frame_slice, node_slice] = scores[:, senones]
        frame_mask[row, frame_slice] = True
        node_exit_scores = exit_log_probs[senones]
        arc_source_nodes[row, arc_slice, node_slice] = np.maximum(graph.predecessors, 0)
        arc_scores[row, arc_slice, node_slice] = np.where(
            graph.predecessors < 0, -np.inf, node_exit_scores[graph.predecessors]
        )
        arc_scores[row, 0, node_slice] = self_loop_log_probs[senones]
        start_scores[row, node_slice] = np.where(graph.is_initial, 0, -np.inf)
        end_scores[row, node_slice] = np.where(graph.is_final, node_exit_scores, -np.inf)
    return graph_algorithm(
        emissions, chain.Graph(arc_source_nodes, arc_scores, start_scores, end_scores), mask=frame_mask
    )
