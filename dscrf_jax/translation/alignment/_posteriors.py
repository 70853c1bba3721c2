"""Computes the link posteriors of both directions over a corpus, and decodes them into links."""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from dscrf_jax import batching, jit, limits
from dscrf_jax.translation.alignment._corpus import BlockedCorpus, SentenceBlock
from dscrf_jax.translation.alignment._lexicon import LexiconWeights
from dscrf_jax.translation.alignment._links import Links, symmetrise
from dscrf_jax.translation.alignment._models import AlignmentModel, LinkScores, ModelCounts, SentenceBatch

_MAX_SHARDS = 8  # Each shard has a separate copy of the counts.

PairPosteriors = Float[np.ndarray, "2 _source _target"]
_BlockPosteriors = Float[np.ndarray, "source target rows"]  # For either direction. Position 0 is the NULL word.


def split_into_shards(corpus: BlockedCorpus) -> list[list[SentenceBlock]]:
    """Distributes the blocks among threads. Odd shards are reversed, so that different shapes compile concurrently."""
    shard_count = max(1, min(limits.get_core_count(), _MAX_SHARDS, len(corpus.blocks)))
    shards = [corpus.blocks[index::shard_count] for index in range(shard_count)]
    for shard in shards[1::2]:
        shard.reverse()
    return shards


def run_block_e_step(
    block: SentenceBlock,
    lexicon_weights: LexiconWeights,
    models: Sequence[AlignmentModel],
    model_counts: list[ModelCounts],
) -> tuple[LinkScores, LinkScores, list[ModelCounts]]:
    """Returns the forward and the reverse posteriors, and the updated counts. The generated side is the first axis."""
    word_scales = np.stack([lexicon_weights.scales[side][block.word_ids[side]] for side in (0, 1)])
    forward_emissions, reverse_emissions = _gather_emissions(
        lexicon_weights.tables, block.entry_ids, word_scales, block.lengths
    )
    forward_batch = SentenceBatch(block.word_ids, block.lengths)
    reverse_batch = SentenceBatch(block.word_ids[::-1], block.lengths[::-1])
    forward_posteriors, forward_counts = models[0].run_e_step(forward_emissions, forward_batch, model_counts[0])
    reverse_posteriors, reverse_counts = models[1].run_e_step(reverse_emissions, reverse_batch, model_counts[1])
    return forward_posteriors, reverse_posteriors, [forward_counts, reverse_counts]


@jit.quick_jit
def _gather_emissions(
    count_tables: tuple[Array, ...],
    entry_ids: Int[Array, "rows size size"],
    word_scales: Float[Array, "2 size rows"],
    lengths: Int[Array, "2 rows"],
) -> tuple[LinkScores, LinkScores]:
    """Looks up the translation probability of each cell, for the forward and for the reverse direction."""
    cell_counts = [
        table.at[entry_ids].get(mode="promise_in_bounds", wrap_negative_indices=False) for table in count_tables
    ]
    cell_counts = jax.lax.optimization_barrier(cell_counts)
    positions = jnp.arange(entry_ids.shape[1])[:, None]
    position_mask = positions <= lengths[:, None]
    conditioning_scales = word_scales * position_mask
    generated_word_mask = (position_mask & (positions > 0))[:, :, None]
    forward_emissions = cell_counts[0].transpose(2, 1, 0) * conditioning_scales[0] * generated_word_mask[1]
    reverse_emissions = cell_counts[-1].transpose(1, 2, 0) * conditioning_scales[1] * generated_word_mask[0]
    return forward_emissions, reverse_emissions


def compute_posteriors(
    corpus: BlockedCorpus, lexicon_weights: LexiconWeights, models: Sequence[AlignmentModel]
) -> list[PairPosteriors]:
    """Returns the link posteriors of each sentence pair, without the NULL word. They are 0 for a skipped pair."""

    def remove_padding(
        block: SentenceBlock, forward_posteriors: _BlockPosteriors, reverse_posteriors: _BlockPosteriors
    ) -> list[PairPosteriors]:
        posteriors = np.stack([forward_posteriors, reverse_posteriors])[:, 1:, 1:]
        return [
            posteriors[:, :source_length, :target_length, row].copy()
            for row, (source_length, target_length) in enumerate(block.lengths.T)
        ]

    posteriors_by_pair = _map_posteriors(remove_padding, corpus, lexicon_weights, models)
    source_text, target_text = corpus.texts
    return [
        posteriors_by_pair[pair_index] if pair_index in posteriors_by_pair else np.zeros((2, *lengths), np.float32)
        for pair_index, lengths in enumerate(zip(source_text.lengths, target_text.lengths, strict=True))
    ]


def decode_links(
    corpus: BlockedCorpus,
    lexicon_weights: LexiconWeights,
    models: Sequence[AlignmentModel],
    decoding: str,
    threshold: float,
) -> list[Links]:
    """Returns the sorted links of each sentence pair. `decoding` and `threshold` are those of `Aligner`."""
    max_padded_length = max((block.entry_ids.shape[1] for block in corpus.blocks), default=0)
    # Millions of links share a few thousand tuple objects, which saves memory.
    all_links = itertools.product(range(max_padded_length), repeat=2)
    link_tuples = np.fromiter(all_links, object, max_padded_length**2).reshape(max_padded_length, max_padded_length)

    def decode_block(
        block: SentenceBlock, forward_posteriors: _BlockPosteriors, reverse_posteriors: _BlockPosteriors
    ) -> list[Links]:
        if decoding == "posterior":
            return _list_links(forward_posteriors * reverse_posteriors > threshold**2, link_tuples)
        positions = np.arange(len(forward_posteriors))[:, None]
        forward_links = _list_links(forward_posteriors.argmax(0) == positions[:, None], link_tuples)
        reverse_links = _list_links(reverse_posteriors.argmax(1)[:, None] == positions, link_tuples)
        return list(map(symmetrise, forward_links, reverse_links, itertools.repeat(decoding)))

    links_by_pair = _map_posteriors(decode_block, corpus, lexicon_weights, models)
    return [links_by_pair.get(index, []) for index in range(len(corpus.texts[0].lengths))]


def _list_links(is_linked: Bool[np.ndarray, "source target rows"], link_tuples: np.ndarray) -> list[Links]:
    """Converts a mask to the links of each row, without those to the NULL word."""
    is_word_link = is_linked[1:, 1:].transpose(2, 0, 1)
    rows, source_positions, target_positions = np.unravel_index(np.flatnonzero(is_word_link), is_word_link.shape)
    links = link_tuples[source_positions, target_positions].tolist()
    row_offsets = np.searchsorted(rows, np.arange(len(is_word_link) + 1)).tolist()
    return [links[start:stop] for start, stop in itertools.pairwise(row_offsets)]


def _map_posteriors[Output](
    process_block: Callable[[SentenceBlock, _BlockPosteriors, _BlockPosteriors], list[Output]],
    corpus: BlockedCorpus,
    lexicon_weights: LexiconWeights,
    models: Sequence[AlignmentModel],
) -> dict[int, Output]:
    """Calls `function(block, forward, reverse)`, which returns one output per row. Returns them by pair index."""

    def process_shard(blocks: list[SentenceBlock]) -> list[tuple[int, Output]]:
        model_counts = [model.create_counts() for model in models]
        indexed_outputs: list[tuple[int, Output]] = []
        for block in blocks:
            forward_posteriors, reverse_posteriors, model_counts = run_block_e_step(
                block, lexicon_weights, models, model_counts
            )
            row_outputs = process_block(
                block, np.asarray(forward_posteriors).swapaxes(0, 1), np.asarray(reverse_posteriors)
            )
            # Drops the padding rows.
            indexed_outputs.extend(zip(block.pair_indices.tolist(), row_outputs, strict=False))
        return indexed_outputs

    return dict(itertools.chain.from_iterable(batching.map_threads(process_shard, split_into_shards(corpus))))
