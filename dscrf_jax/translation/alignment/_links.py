"""Word links: symmetrisation heuristics, the alignment error rate, and file formats."""

import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from dscrf_jax.errors import InputError, locate_errors
from dscrf_jax.io import get_source_name, stream_lines
from dscrf_jax.serialization import PathLike
from dscrf_jax.validation import check_choice

Link = tuple[int, int]  # A source position and a target position, counted from 0.
Links = list[Link]

SYMMETRIZATION_HEURISTICS = (
    "forward",
    "reverse",
    "intersection",
    "union",
    "grow-diag",
    "grow-diag-final",
    "grow-diag-final-and",
)

_PHARAOH_LINK_PATTERN = re.compile(r"(\d{1,9})([-?pP])(\d{1,9})")
_NAACL_LINE_PATTERN = re.compile(r"(\d{1,9})\s+(\d{1,9})\s+(\d{1,9})(?:\s+([SP]))?(?:\s+[\d.]+)?")
_NEIGHBOR_OFFSETS = list(itertools.product((-1, 0, 1), repeat=2))


class Gold(NamedTuple):
    """Reference links, as `(source position, target position)` tuples counted from 0.

    Attributes:
        sure: The sure links of each sentence pair.
        possible: The possible links of each sentence pair, which include the sure links.
    """

    sure: list[Links]
    possible: list[Links]


class _ParsedLink(NamedTuple):
    """A link from a file, counted from 0. Position -1 is the NULL word."""

    pair_index: int
    source_position: int
    target_position: int
    is_sure: bool


def symmetrise(forward: Iterable[Link], reverse: Iterable[Link], heuristic: str) -> Links:
    """Combines the links that the two alignment directions give one sentence pair.

    `grow-diag` starts from the intersection. It repeatedly adds links of the union that are adjacent (also diagonally)
    to an existing link and have an unaligned word. `grow-diag-final` then adds any other link with an unaligned word,
    and `grow-diag-final-and` only those in which both words are unaligned.

    Reference: Koehn, Och and Marcu (2003), "Statistical Phrase-Based Translation".

    Args:
        forward: The `(source position, target position)` links of the forward model.
        reverse: The links of the reverse model, also with the source position first.
        heuristic: `forward`, `reverse`, `intersection`, `union`, `grow-diag`, `grow-diag-final` or
            `grow-diag-final-and`.

    Returns:
        The sorted links.

    Raises:
        InputError: `heuristic` is unknown.

    Examples:
        >>> symmetrise([(0, 0), (1, 1), (3, 3)], [(0, 0)], "grow-diag")
        [(0, 0), (1, 1)]
    """
    check_choice("heuristic", heuristic, SYMMETRIZATION_HEURISTICS)
    forward_links = set(forward)
    reverse_links = set(reverse)
    if heuristic == "forward":
        return sorted(forward_links)
    if heuristic == "reverse":
        return sorted(reverse_links)
    if heuristic == "intersection":
        return sorted(forward_links & reverse_links)
    if heuristic == "union":
        return sorted(forward_links | reverse_links)
    return sorted(_grow_intersection(forward_links, reverse_links, heuristic))


def _grow_intersection(forward_links: set[Link], reverse_links: set[Link], heuristic: str) -> set[Link]:
    """Applies one of the `grow-diag` heuristics."""
    links = forward_links & reverse_links
    aligned_source_positions = {source_position for source_position, _ in links}
    aligned_target_positions = {target_position for _, target_position in links}

    def add_links(candidate_links: set[Link], min_unaligned_words: int, requires_neighbor: bool) -> bool:
        """Adds the candidates that qualify, in order, and returns whether there were any."""
        previous_link_count = len(links)
        for source_position, target_position in sorted(candidate_links - links):
            unaligned_word_count = (source_position not in aligned_source_positions) + (
                target_position not in aligned_target_positions
            )
            if unaligned_word_count < min_unaligned_words:
                continue
            if requires_neighbor and not _has_neighbor(links, source_position, target_position):
                continue
            links.add((source_position, target_position))
            aligned_source_positions.add(source_position)
            aligned_target_positions.add(target_position)
        return len(links) > previous_link_count

    union_links = forward_links | reverse_links
    has_grown = True
    while has_grown:
        has_grown = add_links(union_links, min_unaligned_words=1, requires_neighbor=True)
    if heuristic != "grow-diag":
        min_unaligned_words = 2 if heuristic == "grow-diag-final-and" else 1
        add_links(forward_links, min_unaligned_words, requires_neighbor=False)
        add_links(reverse_links, min_unaligned_words, requires_neighbor=False)
    return links


def _has_neighbor(links: set[Link], source_position: int, target_position: int) -> bool:
    return any(
        (source_position + source_offset, target_position + target_offset) in links
        for source_offset, target_offset in _NEIGHBOR_OFFSETS
    )


def alignment_error(links: Sequence[Collection[Link]], gold: Gold) -> dict[str, float]:
    """Computes the alignment error rate (AER), precision and recall.

    For the predicted links `A`, the sure links `S` and the possible links `P`, the precision is `|A & P| / |A|`, the
    recall is `|A & S| / |S|`, and the AER is `1 - (|A & S| + |A & P|) / (|A| + |S|)`.

    Reference: Och and Ney (2003), "A Systematic Comparison of Various Statistical Alignment Models".

    Args:
        links: The predicted links of each sentence pair.
        gold: The reference links. If it has fewer pairs than `links`, only the first pairs are scored.

    Returns:
        `aer`, `precision` and `recall`, in percent.

    Raises:
        InputError: `gold` has more pairs than `links`.

    Examples:
        >>> alignment_error([[(0, 0), (1, 0)]], Gold(sure=[[(0, 0), (1, 1)]], possible=[[(0, 0), (1, 1)]]))
        {'aer': 50.0, 'precision': 50.0, 'recall': 50.0}
    """
    pair_count = len(gold.sure)
    if pair_count > len(links):
        raise InputError(f"there are gold links for {pair_count:,} pairs, but only {len(links):,} were aligned")
    predicted_links = _flatten_links(links[:pair_count])
    sure_links = _flatten_links(gold.sure)
    possible_links = _flatten_links(gold.possible[:pair_count]) | sure_links
    sure_match_count = len(predicted_links & sure_links)
    possible_match_count = len(predicted_links & possible_links)
    return {
        "aer": 100 - 100 * (sure_match_count + possible_match_count) / max(1, len(predicted_links) + len(sure_links)),
        "precision": 100 * possible_match_count / max(1, len(predicted_links)),
        "recall": 100 * sure_match_count / max(1, len(sure_links)),
    }


def _flatten_links(links: Sequence[Collection[Link]]) -> set[tuple[int, int, int]]:
    """Returns the links of all pairs, each with the index of its pair first."""
    return {(pair_index, *link) for pair_index, pair_links in enumerate(links) for link in pair_links}


def format_links(links: Iterable[Link]) -> str:
    """Formats the links of one sentence pair in the Pharaoh format, which Moses and fast_align use.

    Args:
        links: `(source position, target position)` tuples.

    Returns:
        Space-separated `i-j` fields, without a line ending.

    Examples:
        >>> format_links([(0, 0), (1, 2)])
        '0-0 1-2'
    """
    return " ".join([f"{source_position}-{target_position}" for source_position, target_position in links])


def read_links(
    path: PathLike, lengths: Sequence[tuple[int, int]], encoding: str = "utf-8", from_one: bool = False
) -> Gold:
    """Reads the links of a parallel text, or of its first sentence pairs.

    The first non-empty line determines the format:

    - Pharaoh: one line per sentence pair, with positions counted from 0. A sure link is `i-j`, and a possible link is
      `i?j` or `ipj`.
    - HLT-NAACL 2003: one link per line, as `pair i j S` (sure) or `pair i j P` (possible). Everything is counted from
      1. Position 0 is the NULL word, and links to it are ignored.

    Args:
        path: The file, plain or gzipped.
        lengths: The numbers of source and target words of each sentence pair, against which links are checked.
        encoding: The text encoding of the file.
        from_one: Whether the positions of a Pharaoh file are counted from 1. Links to position 0 are then ignored.

    Returns:
        The links of each pair, up to the last pair that the file covers.

    Raises:
        InputError: A line is malformed, a link is out of range, the file has no links, or a Pharaoh file has no
            position 0 and therefore appears to be counted from 1.
    """
    with locate_errors(file=get_source_name(path)):
        lines = [line.strip() for line in stream_lines(path, encoding)]
        first_nonempty_line = next(filter(None, lines), "")
        is_naacl = bool(_NAACL_LINE_PATTERN.fullmatch(first_nonempty_line))
        links_by_line = []
        for line_index, line in enumerate(lines):
            with locate_errors(line=line_index + 1):
                links = _parse_naacl_line(line) if is_naacl else _parse_pharaoh_line(line, line_index, int(from_one))
                links_by_line.append(links)
        if is_naacl:
            return _collect_links(links_by_line, lengths, min_pair_count=0)
        if not from_one:
            _check_zero_based(list(itertools.chain.from_iterable(links_by_line)))
        return _collect_links(links_by_line, lengths, min_pair_count=len(lines))


def _parse_naacl_line(line: str) -> list[_ParsedLink]:
    if not line:
        return []
    match = _NAACL_LINE_PATTERN.fullmatch(line)
    if match is None:
        raise InputError("expected 'pair i j S' or 'pair i j P', as on the first line")
    pair_number, source_number, target_number = map(int, match.group(1, 2, 3))
    if source_number == target_number == 0:
        raise InputError("both positions are 0, the NULL word; positions in this format are counted from 1")
    return [_ParsedLink(pair_number - 1, source_number - 1, target_number - 1, is_sure=match[4] != "P")]


def _parse_pharaoh_line(line: str, pair_index: int, first_position: int) -> list[_ParsedLink]:
    links = []
    for link_text in line.split():
        match = _PHARAOH_LINK_PATTERN.fullmatch(link_text)
        if match is None:
            raise InputError(f"expected a link such as 3-4 or 3?4, got {link_text[:40]!r}")
        links.append(
            _ParsedLink(pair_index, int(match[1]) - first_position, int(match[3]) - first_position, match[2] == "-")
        )
    return links


def _check_zero_based(links: Sequence[_ParsedLink]) -> None:
    has_position_zero = any(link.source_position == 0 or link.target_position == 0 for link in links)
    if len(links) > 1 and not has_position_zero:
        raise InputError(
            f"none of its {len(links):,} links has position 0, so they are counted from 1. Pass --links_from_one "
            "(in Python, from_one=True)"
        )


def _collect_links(
    links_by_line: list[list[_ParsedLink]], pair_lengths: Sequence[tuple[int, int]], min_pair_count: int
) -> Gold:
    """Checks the links against the sentence lengths, and groups them by sentence pair."""
    sure_links: list[Links] = [[] for _ in pair_lengths]
    possible_links: list[Links] = [[] for _ in pair_lengths]
    pair_count = min_pair_count
    for line_number, links in enumerate(links_by_line, 1):
        for link in links:
            _check_link_range(link, pair_lengths, line_number)
            pair_index, source_position, target_position, is_sure = link
            pair_count = max(pair_count, pair_index + 1)
            if source_position < 0 or target_position < 0:
                continue
            possible_links[pair_index].append((source_position, target_position))
            if is_sure:
                sure_links[pair_index].append((source_position, target_position))
    if not any(possible_links):
        raise InputError("the file has no links")
    return Gold(sure_links[:pair_count], possible_links[:pair_count])


def _check_link_range(link: _ParsedLink, pair_lengths: Sequence[tuple[int, int]], line_number: int) -> None:
    if not 0 <= link.pair_index < len(pair_lengths):
        raise InputError(
            f"there is no pair {link.pair_index + 1}; the text has {len(pair_lengths):,}", line=line_number
        )
    source_length, target_length = pair_lengths[link.pair_index]
    if link.source_position < source_length and link.target_position < target_length:
        return
    is_valid_if_swapped = link.target_position < source_length and link.source_position < target_length
    advice = "the source position comes first" if is_valid_if_swapped else "the file may be for another text"
    message = f"a link lies outside its pair of {source_length} and {target_length} words; {advice}"
    raise InputError(message, line=line_number)
