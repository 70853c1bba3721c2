"""System combination by ROVER: aligns the outputs of several recognizers, and votes on each word."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dscrf_jax.errors import InputError
from dscrf_jax.speech._lexicon import Sentence, fold_word, split_words

type _WordVotes = list[str | None]  # One position of the word transition network: each system's word, or None.


class _Edit(NamedTuple):
    """The last step of an alignment: its total cost, and the numbers of slots and words that the step consumes."""

    cost: int
    slot_step: int
    word_step: int


def vote(systems: Sequence[Sequence[Sentence]]) -> list[str]:
    """Combines the outputs of several recognizers by word-level majority voting (ROVER).

    Args:
        systems: For each system, its hypothesis for each utterance, as a string or a list of words. A tie goes to the
            system that is listed first, so list the best first.

    Returns:
        The combined sentence of each utterance.

    Raises:
        InputError: There is no system, or the systems have different numbers of utterances.

    References:
        Fiscus (1997), "A Post-Processing System to Yield Reduced Word Error Rates: Recognizer Output Voting Error
        Reduction (ROVER)".

    Examples:
        >>> vote([["a b c"], ["a x c d"], ["b c d"]])
        ['a b c d']
    """
    utterance_counts = list(map(len, systems))
    if len(set(utterance_counts)) != 1:
        raise InputError(f"systems must all have one sentence per utterance, got the lengths {utterance_counts}")
    return [_combine_hypotheses(_unify_spellings(hypotheses)) for hypotheses in zip(*systems, strict=True)]


def _unify_spellings(sentences: Sequence[Sentence]) -> list[list[str]]:
    """Gives words that differ only in letter case or Unicode normal form the spelling that occurs first."""
    spellings_by_folded_word: dict[str, str] = {}
    return [
        [spellings_by_folded_word.setdefault(fold_word(word), word) for word in split_words(sentence)]
        for sentence in sentences
    ]


def _combine_hypotheses(hypotheses: list[list[str]]) -> str:
    word_slots: list[_WordVotes] = []
    for system_count, words in enumerate(hypotheses):
        word_slots = _merge_hypothesis(word_slots, words, system_count)
    majority_words = [collections.Counter(slot).most_common(1)[0][0] for slot in word_slots]
    return " ".join(filter(None, majority_words))


def _merge_hypothesis(word_slots: list[_WordVotes], words: list[str], system_count: int) -> list[_WordVotes]:
    """Adds one vote to each slot, by the alignment with the least total edit distance to the earlier hypotheses."""
    edit_costs = np.zeros((len(word_slots) + 1, len(words) + 1), int)

    def find_best_edit(slot_count: int, word_count: int) -> _Edit:
        """Prefers a match or substitution to a deletion, and a deletion to an insertion."""
        candidate_edits = []
        if slot_count and word_count:
            mismatch_count = system_count - word_slots[slot_count - 1].count(words[word_count - 1])
            candidate_edits.append(_Edit(edit_costs[slot_count - 1, word_count - 1] + mismatch_count, 1, 1))
        if slot_count:
            mismatch_count = system_count - word_slots[slot_count - 1].count(None)
            candidate_edits.append(_Edit(edit_costs[slot_count - 1, word_count] + mismatch_count, 1, 0))
        if word_count:
            candidate_edits.append(_Edit(edit_costs[slot_count, word_count - 1] + system_count, 0, 1))
        return min(candidate_edits, key=lambda edit: edit.cost)

    for slot_count, word_count in np.ndindex(edit_costs.shape):
        if slot_count or word_count:
            edit_costs[slot_count, word_count] = find_best_edit(slot_count, word_count).cost

    reversed_slots = []
    slot_count = len(word_slots)
    word_count = len(words)
    while slot_count or word_count:
        edit = find_best_edit(slot_count, word_count)
        slot_count -= edit.slot_step
        word_count -= edit.word_step
        earlier_votes: _WordVotes = word_slots[slot_count] if edit.slot_step else [None] * system_count
        reversed_slots.append([*earlier_votes, words[word_count] if edit.word_step else None])
    return reversed_slots[::-1]
