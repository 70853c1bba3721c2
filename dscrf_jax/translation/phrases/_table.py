"""The phrase table, and its text format in Moses."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from jaxtyping import Float, Int, Shaped

from dscrf_jax.errors import DataWarning, InputError, warn
from dscrf_jax.io import get_source_name, stream_lines, write_lines
from dscrf_jax.ngram import normalize_word
from dscrf_jax.serialization import Arrays, Description, PathLike
from dscrf_jax.translation._text import FIELD_SEPARATOR, EncodedText, encode_text, split

SCORES = (
    "source_phrase",
    "source_lexical",
    "target_phrase",
    "target_lexical",
    "source_noisy_or",
    "target_noisy_or",
    "rare_1",
    "rare_2",
    "rare_3",
)
"""The columns of `PhraseTable.scores`. The first four are the standard scores of Moses, in its order."""

ORIENTATIONS = ("before_monotone", "before_swap", "before_apart", "after_monotone", "after_swap", "after_apart")
"""The columns of `PhraseTable.orientations`. `apart` is the discontinuous orientation."""

MAX_PHRASE_LENGTH = 20

Phrases = Int[np.ndarray, "rows max_length"]  # Word IDs, padded with zeros.
_PhrasePair = tuple[tuple[str, ...], ...]  # The source words and the target words.
_ProbabilitiesByPair = dict[_PhrasePair, list[float]]

_MIN_PROBABILITY = 1e-30


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PhraseTable:
    """Scored phrase pairs, one per row, sorted by source phrase.

    Create one with `phrase_table` or `read_table`. `len(table)` is the number of rows, and iteration yields the source
    phrase and the target phrase of each row as strings.

    Attributes:
        source_words: The source vocabulary. ID 0 is padding.
        target_words: The target vocabulary. ID 0 is padding.
        sources: The word IDs of the source phrases, of shape `(rows, max_source_length)`.
        targets: The word IDs of the target phrases, of shape `(rows, max_target_length)`.
        scores: Natural logarithms of shape `(rows, 9)`. The columns (`SCORES`) are `source_phrase`, `source_lexical`,
            `target_phrase`, `target_lexical`, `source_noisy_or`, `target_noisy_or`, `rare_1`, `rare_2` and `rare_3`.
        orientations: Natural logarithms of the lexicalised reordering probabilities, of shape `(rows, 6)`. The columns
            (`ORIENTATIONS`) are monotone, swap and discontinuous relative to the preceding phrase, and then relative
            to the following phrase.
    """

    source_words: list[str]
    target_words: list[str]
    sources: Int[np.ndarray, "rows max_source_length"]
    targets: Int[np.ndarray, "rows max_target_length"]
    scores: Float[np.ndarray, "rows 9"]
    orientations: Float[np.ndarray, "rows 6"]

    def __len__(self) -> int:
        return len(self.sources)

    def __iter__(self) -> Iterator[tuple[str, str]]:
        for source_ids, target_ids in zip(self.sources, self.targets, strict=True):
            yield _format_phrase(source_ids, self.source_words), _format_phrase(target_ids, self.target_words)

    @functools.cached_property
    def source_index(self) -> dict[str, int]:
        """The ID of each source word."""
        return {word: word_id for word_id, word in enumerate(self.source_words)}

    @functools.cached_property
    def target_index(self) -> dict[str, int]:
        """The ID of each target word."""
        return {word: word_id for word_id, word in enumerate(self.target_words)}

    def take(self, rows: Int[np.ndarray, " selected_rows"]) -> Self:
        """Selects rows.

        Args:
            rows: The row indices. `find` requires that the result is still sorted by source phrase.

        Returns:
            A table with copies of those rows and the same vocabularies.
        """
        return dataclasses.replace(
            self,
            sources=self.sources[rows],
            targets=self.targets[rows],
            scores=self.scores[rows],
            orientations=self.orientations[rows],
        )

    def find(self, phrases: Phrases) -> tuple[Int[np.ndarray, " rows"], Int[np.ndarray, " rows"]]:
        """Looks up source phrases by binary search.

        Args:
            phrases: Zero-padded source word IDs, of shape `(queries, max_source_length)`.

        Returns:
            The start row and the exclusive stop row of the translations of each phrase. The two are equal for a phrase
            that is not in the table.
        """
        table_keys = to_sort_keys(self.sources)
        query_keys = to_sort_keys(phrases)
        return table_keys.searchsorted(query_keys, "left"), table_keys.searchsorted(query_keys, "right")

    def stored(self) -> tuple[Description, Arrays]:
        """Serializes the table for a saved model.

        Returns:
            The vocabularies as a JSON object, and the arrays by key.
        """
        description = {"source_words": self.source_words, "target_words": self.target_words}
        arrays = {
            "sources": self.sources,
            "targets": self.targets,
            "scores": self.scores,
            "orientations": self.orientations,
        }
        return description, arrays

    @classmethod
    def restored(cls, description: Description, arrays: Arrays) -> Self:
        """Deserializes a table.

        Args:
            description: The JSON object from `stored`. Other keys are ignored.
            arrays: The arrays from `stored`. Other keys are ignored.

        Returns:
            The table.
        """
        return cls(
            source_words=description["source_words"],
            target_words=description["target_words"],
            sources=np.asarray(arrays["sources"]),
            targets=np.asarray(arrays["targets"]),
            scores=np.asarray(arrays["scores"]),
            orientations=np.asarray(arrays["orientations"]),
        )


def to_sort_keys(phrases: Phrases) -> Shaped[np.ndarray, " rows"]:
    """Views each phrase as one byte string, which NumPy can sort and search."""
    return np.ascontiguousarray(phrases, "<i4").view(f"S{4 * phrases.shape[1]}")[:, 0]


def gather_phrases(
    tokens: Int[np.ndarray, " tokens"],
    starts: Int[np.ndarray, " rows"],
    stops: Int[np.ndarray, " rows"],
    max_length: int,
) -> Phrases:
    """Returns `tokens[start:stop]` for each span, padded with zeros to `max_length`."""
    token_windows = np.lib.stride_tricks.sliding_window_view(np.pad(tokens, (0, max_length)), max_length)
    phrase_mask = np.arange(max_length) < (stops - starts)[:, None]
    return token_windows[starts] * phrase_mask


def _format_phrase(word_ids: np.ndarray, vocabulary: list[str]) -> str:
    return " ".join([vocabulary[word_id] for word_id in word_ids.tolist() if word_id != 0])


def write_table(table: PhraseTable, path: PathLike, reordering: PathLike | None = None) -> None:
    """Writes a phrase table in the Moses format, as sorted lines of `source ||| target ||| probabilities`.

    Args:
        table: The phrase table.
        path: The file for the scores. It is gzipped if its name ends in `.gz`.
        reordering: The file for the orientations (`msd-bidirectional-fe`), or None to omit them.

    Raises:
        InputError: A word contains `|||` or a word separator, which the format cannot represent.
    """
    for word in table.source_words[1:] + table.target_words[1:]:
        if FIELD_SEPARATOR in word or split(word) != [word]:
            raise InputError(f"the Moses format cannot represent the word {word!r}", file=path)
    line_prefixes = [f"{source} {FIELD_SEPARATOR} {target} {FIELD_SEPARATOR}" for source, target in table]
    sorted_rows = sorted(range(len(table)), key=line_prefixes.__getitem__)  # The tools of Moses expect sorted lines.

    def write_probabilities(output_path: PathLike, log_probs: np.ndarray) -> None:
        probabilities = np.exp(log_probs)
        row_format = " %.6g" * probabilities.shape[1]
        lines = (line_prefixes[row] + row_format % tuple(probabilities[row].tolist()) for row in sorted_rows)
        write_lines(output_path, lines)

    write_probabilities(path, table.scores)
    if reordering is not None:
        write_probabilities(reordering, table.orientations)


def read_table(path: PathLike, reordering: PathLike | None = None, encoding: str = "utf-8") -> PhraseTable:
    """Reads a phrase table in the Moses format. Words are converted to NFC.

    Args:
        path: A file with lines of `source ||| target ||| probabilities`, plain or gzipped. A line has 1 to 9
            probabilities, in the order of `PhraseTable.scores`. Missing columns are 1, and further fields are ignored.
        reordering: The matching `msd-bidirectional-fe` reordering table. A phrase pair that it lacks gets the mean
            orientation probabilities, with a `DataWarning`. With None, all orientation probabilities are 1.
        encoding: The text encoding of both files.

    Returns:
        The table.

    Raises:
        InputError: A file is empty or has a malformed or duplicate line, or the two files share no phrase pair.
    """
    scores_by_pair = _read_probabilities(path, range(1, len(SCORES) + 1), encoding)
    orientations_by_pair: _ProbabilitiesByPair = {}
    default_orientations = [1.0] * len(ORIENTATIONS)
    if reordering is not None:
        orientations_by_pair = _read_probabilities(reordering, [len(ORIENTATIONS)], encoding)
        default_orientations = np.mean(list(orientations_by_pair.values()), 0).tolist()
        missing_pair_count = len(scores_by_pair.keys() - orientations_by_pair.keys())
        if missing_pair_count == len(scores_by_pair):
            raise InputError(f"the file has none of the phrase pairs in {get_source_name(path)}", file=reordering)
        if missing_pair_count > 0:
            message = f"{missing_pair_count:,} phrase pair(s) are not in {reordering}, and get its mean orientations"
            warn(message, DataWarning)

    source_text, target_text = map(encode_text, zip(*scores_by_pair, strict=True))
    log_scores = _to_log_probabilities(list(scores_by_pair.values()))
    table = PhraseTable(
        source_words=source_text.vocabulary,
        target_words=target_text.vocabulary,
        sources=_to_phrases(source_text),
        targets=_to_phrases(target_text),
        scores=np.pad(log_scores, ((0, 0), (0, len(SCORES) - log_scores.shape[1]))),
        orientations=_to_log_probabilities(
            [orientations_by_pair.get(pair, default_orientations) for pair in scores_by_pair]
        ),
    )
    return table.take(np.argsort(to_sort_keys(table.sources), kind="stable"))


def _to_phrases(text: EncodedText) -> Phrases:
    """Returns each sentence of a text as one padded row."""
    return gather_phrases(text.word_ids, text.offsets[:-1], text.offsets[1:], text.lengths.max())


def _to_log_probabilities(probabilities: list[list[float]]) -> Float[np.ndarray, "rows columns"]:
    return np.log(np.maximum(probabilities, _MIN_PROBABILITY)).astype(np.float32)


def _read_probabilities(path: PathLike, allowed_column_counts: Sequence[int], encoding: str) -> _ProbabilitiesByPair:
    """Reads a Moses table. All its lines must have the same number of scores, one of `allowed_column_counts`."""
    probabilities_by_pair: _ProbabilitiesByPair = {}
    for line_number, line in enumerate(stream_lines(path, encoding), 1):
        if not line.strip():
            continue
        try:
            phrase_pair, probabilities = _parse_table_line(line, allowed_column_counts)
        except ValueError as error:
            raise InputError(str(error), file=get_source_name(path), line=line_number) from None
        if phrase_pair in probabilities_by_pair:
            raise InputError("this phrase pair is listed twice", file=get_source_name(path), line=line_number)
        probabilities_by_pair[phrase_pair] = probabilities
        allowed_column_counts = [len(probabilities)]
    if not probabilities_by_pair:
        raise InputError("the file has no phrases", file=get_source_name(path))
    return _normalize_pairs(probabilities_by_pair)


def _parse_table_line(line: str, allowed_column_counts: Sequence[int]) -> tuple[_PhrasePair, list[float]]:
    """Returns the phrase pair and the probabilities of a line. Raises `ValueError` if it is malformed."""
    fields = [tuple(split(field)) for field in line.split(FIELD_SEPARATOR)]
    phrase_pair = tuple(fields[:2])
    if len(fields) < 3 or not all(0 < len(phrase) <= MAX_PHRASE_LENGTH for phrase in phrase_pair):
        raise ValueError(f"expected source ||| target ||| scores, with 1 to {MAX_PHRASE_LENGTH} words per phrase")
    probabilities = list(map(float, fields[2]))
    if len(probabilities) not in allowed_column_counts:
        expected_count_text = (
            f"{allowed_column_counts[0]} to {allowed_column_counts[-1]}"
            if len(allowed_column_counts) > 1
            else allowed_column_counts[0]
        )
        raise ValueError(f"expected {expected_count_text} scores, found {len(probabilities)}")
    for probability in probabilities:
        if not 0 <= probability < math.inf:
            raise ValueError(f"scores must be finite and >= 0 (probabilities, not logs), got {probability}")
    return phrase_pair, probabilities


def _normalize_pairs(probabilities_by_pair: _ProbabilitiesByPair) -> _ProbabilitiesByPair:
    """Converts the words to NFC. Of pairs that differ only in Unicode form, keeps the one with the highest scores."""
    words = (word for pair in probabilities_by_pair for phrase in pair for word in phrase)
    if all(word.isascii() or word == normalize_word(word) for word in words):
        return probabilities_by_pair
    probabilities_by_nfc_pair: _ProbabilitiesByPair = {}
    for pair, probabilities in probabilities_by_pair.items():
        nfc_pair = tuple(tuple(map(normalize_word, phrase)) for phrase in pair)
        previous_probabilities = probabilities_by_nfc_pair.get(nfc_pair, probabilities)
        probabilities_by_nfc_pair[nfc_pair] = max(previous_probabilities, probabilities, key=sum)
    return probabilities_by_nfc_pair
