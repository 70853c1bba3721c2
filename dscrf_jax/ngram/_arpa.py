"""Reads and writes the ARPA text format of back-off language models."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from dscrf_jax import io
from dscrf_jax.errors import InputError, locate_errors
from dscrf_jax.ngram._model import END, NEVER, START, UNKNOWN, UNKNOWN_UPPERCASE, Model, build_trie
from dscrf_jax.serialization import PathLike

_LOG_10 = math.log(10)
_FIELD_SEPARATOR_PATTERN = re.compile("[ \t\r]+")  # As in KenLM, any other white space is part of a word.
_UNWRITABLE_CHARACTER_PATTERN = re.compile("[ \t\r\n\0\ud800-\udfff]")
_COUNT_LINE_PATTERN = re.compile(r"ngram\s+(\d+)\s*=\s*(\d+)")
_SECTION_HEADING_PATTERN = re.compile(r"\\(\d+)-grams:")
_VALUES_PER_ENTRY = 4


class _NgramSection(NamedTuple):
    """The entries of one n-gram length, in flat lists.

    Attributes:
        word_ids: The words of each entry.
        entry_values: For each entry: its line number, log probability, back-off weight, and a bit mask of the words
            that are spelled `<UNK>`.
    """

    word_ids: list[int]
    entry_values: list[float]


def write_arpa(model: Model, path: PathLike) -> None:
    """Writes a model as an ARPA file.

    Args:
        model: The model.
        path: The output file. It is gzipped if its name ends in `.gz`.

    Raises:
        InputError: A word cannot be represented in the format, or the file cannot be written.
    """
    for word in model.words:
        if not word or _UNWRITABLE_CHARACTER_PATTERN.search(word):
            requirement_text = "a word in an ARPA file must not be empty or contain a space, a NUL or a surrogate"
            raise InputError(f"cannot write {word!r}: {requirement_text}", file=path)
    io.write_lines(path, _format_lines(model))


def _format_lines(model: Model) -> Iterator[str]:
    levels = list(model.levels)
    if model.order == 1:  # KenLM rejects a file that has no bigram section.
        levels.append(slice(0, 0))
    yield "\\data\\"
    for ngram_length, level in enumerate(levels, 1):
        yield f"ngram {ngram_length}={level.stop - level.start}"
    for ngram_length, level in enumerate(levels, 1):
        yield f"\n\\{ngram_length}-grams:"
        ngrams = np.array(model.words, object)[model.grams(ngram_length)] if ngram_length <= model.order else ()
        for words, log_prob, backoff in zip(ngrams, model.log_probs[level], model.backoffs[level], strict=True):
            line = f"{min(log_prob, 0) / _LOG_10:.7g}\t{' '.join(words)}"
            yield f"{line}\t{backoff / _LOG_10:.7g}" if backoff else line
    yield "\n\\end\\"


def read_arpa(path: PathLike, encoding: str = "utf-8") -> Model:
    """Reads an ARPA file.

    Text before the line `\\data\\` is ignored, `<UNK>` is read as `<unk>`, and prefixes that pruning removed are
    restored.

    Args:
        path: The file, plain or gzipped.
        encoding: Its text encoding.

    Returns:
        The model, with its scores converted to natural logarithms.

    Raises:
        InputError: The file is unreadable, malformed or truncated, or it lacks `<s>` or `</s>`.
    """
    with locate_errors(file=io.get_source_name(path)):
        ids_by_word, sections = _parse_sections(path, encoding)
        return _build_model(ids_by_word, sections)


def _parse_sections(path: PathLike, encoding: str) -> tuple[dict[str, int], list[_NgramSection]]:
    """Returns the vocabulary, and one section per n-gram length."""
    numbered_lines = enumerate(io.stream_lines(path, encoding), 1)
    if not any(line.strip() == "\\data\\" for _, line in numbered_lines):  # This consumes the header.
        raise InputError("not an ARPA file: the line \\data\\ is missing")
    ids_by_word: dict[str, int] = {}
    declared_counts: dict[int, int] = {}
    sections: list[_NgramSection] = []
    for line_number, raw_line in numbered_lines:
        line = raw_line.strip(" \t\r")
        if line == "\\end\\":
            _check_counts(declared_counts, sections)
            return ids_by_word, sections
        if (heading_match := _SECTION_HEADING_PATTERN.fullmatch(line)) and int(heading_match[1]) == len(sections) + 1:
            sections.append(_NgramSection([], []))
        elif not sections and (count_match := _COUNT_LINE_PATTERN.fullmatch(line)):
            declared_counts[int(count_match[1])] = int(count_match[2])
        elif line:
            try:
                word_ids, entry_values = _parse_entry(line, len(sections), ids_by_word)
            except ValueError as error:
                raise InputError(str(error), line=line_number) from None
            sections[-1].word_ids.extend(word_ids)
            sections[-1].entry_values.extend((line_number, *entry_values))
    raise InputError("the file is truncated: the line \\end\\ is missing")


def _parse_entry(
    line: str, ngram_length: int, ids_by_word: dict[str, int]
) -> tuple[list[int], tuple[float, float, int]]:
    """Returns an entry's word ids, and its log probability, back-off weight and `<UNK>` mask.

    A unigram is added to `ids_by_word`. A malformed line raises `ValueError`.
    """
    if not ngram_length:
        raise ValueError("expected 'ngram N=COUNT' or '\\1-grams:'")
    fields = _FIELD_SEPARATOR_PATTERN.split(line)
    if len(fields) - ngram_length not in (1, 2):
        raise ValueError(f"expected a log probability, {ngram_length} word(s) and an optional back-off weight")
    log_prob = float(fields[0])
    backoff = float(fields[-1]) if len(fields) > ngram_length + 1 else 0.0
    if not (log_prob <= 0 and backoff < math.inf):
        raise ValueError(f"a log probability must be <= 0 and a back-off weight finite, got {log_prob} and {backoff}")
    words = fields[1 : ngram_length + 1]
    uppercase_mask = 0
    if UNKNOWN_UPPERCASE in words:
        uppercase_mask = sum(1 << position for position, word in enumerate(words) if word == UNKNOWN_UPPERCASE)
        words = [UNKNOWN if word == UNKNOWN_UPPERCASE else word for word in words]
    if ngram_length == 1:
        ids_by_word.setdefault(words[0], len(ids_by_word))
    try:
        return [ids_by_word[word] for word in words], (log_prob, backoff, uppercase_mask)
    except KeyError as error:
        raise ValueError(f"{error} is not among the unigrams") from None


def _check_counts(declared_counts: dict[int, int], sections: list[_NgramSection]) -> None:
    actual_counts = {
        ngram_length: len(section.entry_values) // _VALUES_PER_ENTRY for ngram_length, section in enumerate(sections, 1)
    }
    for ngram_length in sorted(declared_counts | actual_counts):
        declared_count = declared_counts.get(ngram_length, 0)
        actual_count = actual_counts.get(ngram_length, 0)
        if declared_count != actual_count:
            raise InputError(
                f"the header declares {declared_count} {ngram_length}-grams, but the file has {actual_count}"
            )


def _build_model(ids_by_word: dict[str, int], sections: list[_NgramSection]) -> Model:
    for boundary_token in (START, END):
        if boundary_token not in ids_by_word:
            raise InputError(f"the unigram {boundary_token} is missing")
    ngram_tables = [
        np.array(section.word_ids, np.int64).reshape(-1, ngram_length)
        for ngram_length, section in enumerate(sections, 1)
    ]
    trie_keys, section_nodes = build_trie(len(ids_by_word), ngram_tables)
    log_probs = np.append(0, np.full(len(trie_keys) - 1, np.nan))  # NaN marks a node that has no entry.
    model = Model(tuple(ids_by_word), trie_keys, log_probs, np.zeros(len(trie_keys)))
    for ngram_length, (section, nodes) in enumerate(zip(sections, section_nodes, strict=True), 1):
        _store_section(model, section, nodes, ngram_length)
    _restore_pruned_prefixes(model)
    if len(sections) == model.order:  # The longest n-grams are never histories, unless an empty section follows.
        model.backoffs[model.levels[-1]] = 0
    return model


def _store_section(model: Model, section: _NgramSection, nodes: Int[np.ndarray, " entries"], ngram_length: int) -> None:
    """Copies a section's values to the model's `nodes`, and rejects duplicate entries."""
    line_numbers, log_probs, backoffs, uppercase_masks = np.array(section.entry_values).reshape(-1, _VALUES_PER_ENTRY).T
    _, spelling_ids = np.unique(uppercase_masks, return_inverse=True)
    _, first_occurrences = np.unique(spelling_ids * len(model.keys) + nodes, return_index=True)
    duplicate_line_numbers = np.delete(line_numbers, first_occurrences)
    if len(duplicate_line_numbers):
        raise InputError("this n-gram is listed twice", line=int(duplicate_line_numbers[0]))
    # Of entries that differ only in <unk> and <UNK>, KenLM keeps the last unigram and the first longer n-gram.
    priority_slice = slice(None, None, -1 if ngram_length == 1 else 1)
    unique_nodes, entry_indices = np.unique(nodes[priority_slice], return_index=True)
    model.log_probs[unique_nodes] = np.maximum(_LOG_10 * log_probs[priority_slice][entry_indices], NEVER)
    model.backoffs[unique_nodes] = np.maximum(_LOG_10 * backoffs[priority_slice][entry_indices], NEVER)


def _restore_pruned_prefixes(model: Model) -> None:
    """Gives each node without an entry its backed-off probability. Pruning can remove the prefix of a listed n-gram."""
    for level in model.levels[1:]:
        pruned_nodes = level.start + np.flatnonzero(np.isnan(model.log_probs[level]))
        history_nodes = model.history_nodes[pruned_nodes]
        lower_order_log_probs, _ = model.advance(model.suffix_nodes[history_nodes], model.last_word_ids[pruned_nodes])
        model.log_probs[pruned_nodes] = model.backoffs[history_nodes] + lower_order_log_probs
