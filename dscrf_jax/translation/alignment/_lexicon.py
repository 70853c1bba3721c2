"""The sparse lexicon: expected link counts of word pairs, and the translation probabilities estimated from them.

Direction 0 (forward) generates target words from source words, and direction 1 (reverse) does the opposite. The index
of a direction is therefore also that of its conditioning side.
"""

import itertools
import unicodedata
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dscrf_jax.batching import round_up, round_up_to_bucket
from dscrf_jax.features import known_as
from dscrf_jax.translation.alignment._corpus import BlockedCorpus, Vocabularies, WordPairEntries

_MIN_PSEUDO_COUNT = 1e-12  # Ensures that every word has a positive probability at some position.
_TABLE_SIZE_MULTIPLE = 2**16

# For each direction, the summed counts of each conditioning word.
_WordCountTotals = list[Float[np.ndarray, " _words"]]


class LexiconPrior(NamedTuple):
    """Pseudo-counts.

    Attributes:
        smoothing: Added to the count of every word pair.
        identical_bonus: Added to the count of two words whose spellings are equal after removing accents.
    """

    smoothing: float
    identical_bonus: float


class LexiconWeights(NamedTuple):
    """The translation probabilities for one corpus.

    The probability of an entry is `tables[direction][entry] * scales[direction][conditioning word]`.

    Attributes:
        tables: The smoothed counts of each entry. With agreement training, both directions share one table.
        scales: The reciprocal of the total count of each conditioning word.
    """

    tables: tuple[Float[Array, " padded_entries"], ...]
    scales: tuple[Float[np.ndarray, " _words"], ...]


class Lexicon(NamedTuple):
    """Expected link counts.

    Attributes:
        vocabularies: The source and the target words.
        entries: The word pairs.
        counts: One row per direction, or one shared row. In a shared row, an entry with the NULL word belongs to the
            direction that conditions on that NULL word.
    """

    vocabularies: Vocabularies
    entries: WordPairEntries
    counts: Float[np.ndarray, "tables entries"]

    def prune_entries(self, min_count: float) -> "Lexicon":
        """Returns a copy without the entries whose counts are all below `min_count`."""
        is_retained = self.counts.max(0) >= min_count
        is_retained[0] = True  # Lookups require at least one entry.
        source_ids, target_ids = self.entries
        retained_entries = (source_ids[is_retained], target_ids[is_retained])
        return Lexicon(self.vocabularies, retained_entries, self.counts[:, is_retained])


def create_uniform_weights(corpus: BlockedCorpus, table_count: int) -> LexiconWeights:
    """Returns the uniform translation probabilities with which EM starts."""
    source_word_count, target_word_count = map(len, corpus.vocabularies)
    uniform_table = jnp.asarray(np.ones(_get_table_size(corpus), np.float32))
    forward_scales = np.full(source_word_count, 1 / target_word_count, np.float32)
    reverse_scales = np.full(target_word_count, 1 / source_word_count, np.float32)
    return LexiconWeights((uniform_table,) * table_count, (forward_scales, reverse_scales))


def estimate_weights(lexicon: Lexicon, corpus: BlockedCorpus, prior: LexiconPrior) -> LexiconWeights:
    """Estimates the translation probabilities of the entries of a corpus. The lexicon may come from another corpus."""
    entry_counts = lexicon.counts
    totals_by_direction = _sum_counts(lexicon)
    if lexicon.entries is not corpus.entries:
        entry_counts, totals_by_direction = _transfer_counts(lexicon, totals_by_direction, corpus)
    table_count, entry_count = entry_counts.shape
    count_tables = np.zeros((table_count, _get_table_size(corpus)), np.float32)
    np.add(entry_counts, np.float32(prior.smoothing + _MIN_PSEUDO_COUNT), out=count_tables[:, :entry_count])
    if prior.identical_bonus:
        count_tables[:, _find_identical_entries(corpus.vocabularies, corpus.entries)] += np.float32(
            prior.identical_bonus
        )
    return LexiconWeights(
        tuple(map(jax.device_put, count_tables)), _compute_scales(totals_by_direction, lexicon.vocabularies, prior)
    )


def estimate_probabilities(lexicon: Lexicon, prior: LexiconPrior) -> Float[np.ndarray, "2 entries"]:
    """Estimates `p(target | source)` and `p(source | target)` of each entry. The NULL word is never generated."""
    smoothed_counts = lexicon.counts + prior.smoothing
    smoothed_counts[:, _find_identical_entries(lexicon.vocabularies, lexicon.entries)] += prior.identical_bonus
    forward_scales, reverse_scales = _compute_scales(_sum_counts(lexicon), lexicon.vocabularies, prior)
    source_ids, target_ids = lexicon.entries
    entry_scales = np.stack([forward_scales[source_ids], reverse_scales[target_ids]])
    return smoothed_counts * entry_scales * np.stack([target_ids > 0, source_ids > 0])


def _get_table_size(corpus: BlockedCorpus) -> int:
    """Pads the number of entries, so that corpora of similar size share compiled code."""
    return round_up(round_up_to_bucket(len(corpus.entries[0]), subdivisions=2), _TABLE_SIZE_MULTIPLE)


def _sum_counts(lexicon: Lexicon) -> _WordCountTotals:
    totals_by_direction = []
    for direction in (0, 1):
        entry_counts = lexicon.counts[direction % len(lexicon.counts)]
        conditioning_ids = lexicon.entries[direction]
        generated_ids = lexicon.entries[1 - direction]
        vocabulary_size = len(lexicon.vocabularies[direction])
        totals_by_direction.append(np.bincount(conditioning_ids, entry_counts * (generated_ids > 0), vocabulary_size))
    return totals_by_direction


def _compute_scales(
    totals_by_direction: _WordCountTotals, vocabularies: Vocabularies, prior: LexiconPrior
) -> tuple[Float[np.ndarray, " _words"], ...]:
    """Inverts the smoothed totals. Each includes `identical_bonus`, since new text may have an identical word."""
    scales_by_direction = []
    for direction in (0, 1):
        generated_word_count = len(vocabularies[1 - direction]) - 1
        smoothing_total = (prior.smoothing + _MIN_PSEUDO_COUNT) * generated_word_count
        scales_by_direction.append(
            1 / (totals_by_direction[direction] + smoothing_total + prior.identical_bonus).astype(np.float32)
        )
    return tuple(scales_by_direction)


def _transfer_counts(
    lexicon: Lexicon, totals_by_direction: _WordCountTotals, corpus: BlockedCorpus
) -> tuple[Float[np.ndarray, "tables entries"], _WordCountTotals]:
    """Reindexes the counts and the totals of a lexicon by the entries and the words of another corpus."""
    word_id_maps = [known_as(lexicon.vocabularies[side], corpus.vocabularies[side]) for side in (0, 1)]
    entry_ids = _find_entries(corpus.entries, word_id_maps[0][lexicon.entries[0]], word_id_maps[1][lexicon.entries[1]])
    is_shared_entry = entry_ids >= 0
    corpus_counts = np.zeros((len(lexicon.counts), len(corpus.entries[0])), np.float32)
    corpus_counts[:, entry_ids[is_shared_entry]] = lexicon.counts[:, is_shared_entry]
    corpus_totals = []
    for word_id_map, word_totals, vocabulary in zip(
        word_id_maps, totals_by_direction, corpus.vocabularies, strict=True
    ):
        is_shared_word = word_id_map >= 0
        corpus_totals.append(np.bincount(word_id_map[is_shared_word], word_totals[is_shared_word], len(vocabulary)))
    return corpus_counts, corpus_totals


def _find_entries(
    entries: WordPairEntries, source_ids: Int[np.ndarray, " queries"], target_ids: Int[np.ndarray, " queries"]
) -> Int[np.ndarray, " queries"]:
    """Returns the entry ID of each word pair, or -1."""
    entry_keys = entries[0].astype(np.int64) << 32 | entries[1]
    query_keys = source_ids << 32 | target_ids
    entry_ids = np.minimum(np.searchsorted(entry_keys, query_keys), len(entry_keys) - 1)
    return np.where(entry_keys[entry_ids] == query_keys, entry_ids, -1)


def _find_identical_entries(
    vocabularies: Vocabularies, entries: WordPairEntries
) -> Int[np.ndarray, " identical_entries"]:
    """Returns the IDs of the entries whose two words are equal after removing accents."""
    source_vocabulary, target_vocabulary = vocabularies
    target_ids_by_spelling: dict[str, list[int]] = {}
    for target_id, word in enumerate(target_vocabulary):
        target_ids_by_spelling.setdefault(_strip_accents(word), []).append(target_id)
    identical_pairs = [
        (source_id, target_id)
        for source_id, word in enumerate(source_vocabulary)
        for target_id in target_ids_by_spelling.get(_strip_accents(word), ())
    ]
    source_ids, target_ids = np.array(identical_pairs).T
    entry_ids = _find_entries(entries, source_ids, target_ids)
    return entry_ids[entry_ids > 0]  # Entry 0 pairs the two NULL words.


def _strip_accents(word: str) -> str:
    """Removes combining marks, unless the word has no other characters."""
    if word.isascii():
        return word
    base_characters = "".join(itertools.filterfalse(unicodedata.combining, unicodedata.normalize("NFD", word)))
    return base_characters or word
