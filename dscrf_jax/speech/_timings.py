"""Word and phone times: converts state paths to intervals, restores digital silence, and formats CTM and TextGrid."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from dscrf_jax.features import Timeline
from dscrf_jax.speech._alignment import StatePath, TranscriptGraph
from dscrf_jax.speech._lattice import Lattice
from dscrf_jax.speech._lexical_tree import SILENCE_WORD_ID
from dscrf_jax.speech._lexicon import PHONE_COLUMN, POSITION_COLUMN, Lexicon
from dscrf_jax.speech._utterances import FRAMES_PER_SECOND

_FRAME_SECONDS = 1 / FRAMES_PER_SECOND
_WINDOW_OVERHANG_SECONDS = 0.0075  # A 25 ms window extends this far beyond its 10 ms frame on each side.


class Interval(NamedTuple):
    """A labeled time span of a recording.

    Attributes:
        label: The word or phone.
        start: The start time in seconds.
        end: The end time in seconds.
    """

    label: str
    start: float
    end: float


class Alignment(NamedTuple):
    """The forced alignment of one recording, from `Recogniser.align`. The time between intervals is silence.

    Attributes:
        words: The interval of each word.
        phones: The interval of each phone.
        duration: The length of the recording in seconds.
    """

    words: list[Interval]
    phones: list[Interval]
    duration: float

    def ctm(self, name: str, tier: str = "words") -> list[str]:
        """Formats one tier in NIST's CTM format. Spaces in the name and the labels become underscores.

        Args:
            name: The name of the recording.
            tier: `"words"` or `"phones"`.

        Returns:
            One line per interval, with the name, the channel (always 1), the start, the duration and the label.

        Examples:
            >>> Alignment([Interval("yes", 0.25, 0.75)], [], 1.0).ctm("take1")
            ['take1 1 0.2500 0.5000 yes']
        """
        name = "_".join(name.split())
        return [
            f"{name} 1 {start:.4f} {end - start:.4f} {label.replace(' ', '_')}"
            for label, start, end in getattr(self, tier)
        ]

    def textgrid(self) -> list[str]:
        """Formats the alignment as a Praat TextGrid.

        Returns:
            The lines of a file with the interval tiers `words` and `phones`. Silence has an empty label.
        """
        time_range_lines = ["xmin = 0", f"xmax = {self.duration}"]
        lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", *time_range_lines]
        lines += ["tiers? <exists>", "size = 2", "item []:"]
        for tier_number, (tier, labeled_intervals) in enumerate((("words", self.words), ("phones", self.phones)), 1):
            intervals = _fill_gaps(labeled_intervals, self.duration)
            header_lines = [
                'class = "IntervalTier"',
                f'name = "{tier}"',
                *time_range_lines,
                f"intervals: size = {len(intervals)}",
            ]
            lines.append(f"    item [{tier_number}]:")
            lines += [f"        {line}" for line in header_lines]
            for interval_number, (label, start, end) in enumerate(intervals, 1):
                escaped_label = label.replace('"', '""')
                interval_lines = (f"xmin = {start}", f"xmax = {end}", f'text = "{escaped_label}"')
                lines.append(f"        intervals [{interval_number}]:")
                lines += [f"            {field}" for field in interval_lines]
        return lines


def convert_paths_to_alignment(
    words: list[str], graphs: Sequence[TranscriptGraph], paths: Sequence[StatePath], lexicon: Lexicon
) -> Alignment:
    """Returns the intervals of a recording's consecutive segments, in the time of the frames (no digital silence)."""
    frame_boundaries = np.arange(sum(len(path.nodes) for path in paths) + 1) * _FRAME_SECONDS + _WINDOW_OVERHANG_SECONDS
    frame_boundaries[0] = 0
    frame_boundaries[-1] += _WINDOW_OVERHANG_SECONDS
    boundary_seconds = frame_boundaries.round(4).tolist()

    word_intervals = []
    phone_intervals: list[Interval] = []
    for word, (phone_ids, phone_bounds) in zip(words, _iterate_words(graphs, paths), strict=True):
        phone_labels = lexicon.restore_stress(word, [lexicon.phones[phone_id] for phone_id in phone_ids])
        times = [boundary_seconds[frame_index] for frame_index in phone_bounds]
        word_intervals.append(Interval(word, times[0], times[-1]))
        phone_intervals += map(Interval, phone_labels, times, times[1:])
    return Alignment(word_intervals, phone_intervals, boundary_seconds[-1])


def restore_alignment_times(alignment: Alignment, timeline: Timeline | None) -> Alignment:
    """Converts to the time of the recording, so that the removed digital silence lies between the words."""
    if timeline is None or not timeline.has_gaps:
        return alignment
    word_intervals = []
    phone_intervals = []
    phone_starts = np.array([phone.start for phone in alignment.phones])
    for word in alignment.words:
        # A word that overhangs a gap by a few frames is trimmed to the gap, and its phones are scaled in proportion.
        snapped_start, snapped_end = timeline.snap_to_gaps([word.start, word.end])
        start = max(word.start, snapped_start)
        end = min(word.end, snapped_end)
        if end - start < (word.end - word.start) / 2:
            start, end = word.start, word.end
        word_intervals.append(_restore_interval(Interval(word.label, start, end), timeline))
        start_index, stop_index = np.searchsorted(phone_starts, [word.start, word.end])
        for phone in alignment.phones[start_index:stop_index]:
            phone_start, phone_end = np.interp([phone.start, phone.end], [word.start, word.end], [start, end])
            phone_intervals.append(_restore_interval(Interval(phone.label, phone_start, phone_end), timeline))
    return Alignment(word_intervals, phone_intervals, round(timeline.duration, 4))


def restore_lattice_times(lattice: Lattice, timeline: Timeline | None) -> Lattice:
    """Converts to the frames of the recording. A junction at a gap becomes two, joined by a silence arc."""
    if timeline is None or not timeline.has_gaps:
        return lattice
    arrival_frames, departure_frames = _restore_junction_frames(lattice.junctions["time"], timeline)
    is_split = departure_frames > arrival_frames

    departure_indices = np.cumsum(1 + is_split) - 1
    arrival_indices = departure_indices - is_split
    junctions = np.repeat(lattice.junctions, 1 + is_split)
    junctions["time"][arrival_indices] = arrival_frames
    junctions["time"][departure_indices] = departure_frames
    junctions["final"][arrival_indices[is_split]] = -np.inf

    arcs = lattice.arcs.copy()
    is_within_gap = (
        departure_frames[arcs["source"]] > arrival_frames[arcs["target"]]
    )  # Both ends were snapped to one gap.
    arcs["source"] = departure_indices[arcs["source"]]
    arcs["target"] = np.where(is_within_gap, departure_indices[arcs["target"]], arrival_indices[arcs["target"]])
    silence_arcs = np.zeros(is_split.sum(), lattice.arcs.dtype)
    silence_arcs["source"] = arrival_indices[is_split]
    silence_arcs["target"] = departure_indices[is_split]
    silence_arcs["word"] = SILENCE_WORD_ID
    arcs = np.concatenate([arcs, silence_arcs])

    junction_order = np.argsort(junctions["time"], kind="stable")
    new_junction_indices = np.argsort(junction_order)
    arcs["source"] = new_junction_indices[arcs["source"]]
    arcs["target"] = new_junction_indices[arcs["target"]]
    arc_order = np.argsort(arcs["target"], kind="stable")
    return dataclasses.replace(lattice, junctions=junctions[junction_order], arcs=arcs[arc_order])


def _restore_junction_frames(
    frames: Int[np.ndarray, " junctions"], timeline: Timeline
) -> tuple[Float[np.ndarray, " junctions"], Float[np.ndarray, " junctions"]]:
    """Returns the frames of the recording at which arcs arrive at and depart from each junction."""
    is_initial = frames == 0
    is_final = frames == frames[-1]
    compact_times = frames * _FRAME_SECONDS
    snapped_times = np.minimum(timeline.snap_to_gaps(compact_times), compact_times[-1])
    compact_times = np.where(is_initial | is_final, compact_times, snapped_times)
    arrival_times = np.where(is_initial, 0, timeline.restore_ends(compact_times))
    departure_times = timeline.restore_starts(compact_times)
    departure_times[is_final] += timeline.duration - timeline.segments[-1, 1]
    return np.round(arrival_times / _FRAME_SECONDS), np.round(departure_times / _FRAME_SECONDS)


def _restore_interval(interval: Interval, timeline: Timeline) -> Interval:
    start = float(timeline.restore_starts(interval.start))
    end = min(float(timeline.restore_ends(interval.end)), timeline.duration)
    return Interval(interval.label, round(start, 4), round(end, 4))


def _iterate_words(
    graphs: Sequence[TranscriptGraph], paths: Sequence[StatePath]
) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the phone ids of each word, and the frame indices of their boundaries in the concatenated paths."""
    frame_offset = 0
    for graph, path in zip(graphs, paths, strict=True):
        word_positions = graph.word_positions[path.nodes]
        for start, stop in find_runs(word_positions):
            if word_positions[start] >= 0:
                nodes = path.nodes[start:stop]
                phone_entry_nodes = nodes - graph.contexts[nodes, POSITION_COLUMN]  # This separates repeated phones.
                phone_starts = [phone_start for phone_start, _ in find_runs(phone_entry_nodes)]
                phone_bounds = [frame_offset + start + index for index in (*phone_starts, len(nodes))]
                yield graph.contexts[nodes[phone_starts], PHONE_COLUMN].tolist(), phone_bounds
        frame_offset += len(path.nodes)


def find_runs(values: Int[np.ndarray, " time"]) -> list[tuple[int, int]]:
    """Returns the start and stop index of each run of equal values."""
    run_boundaries = [0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)]
    return list(itertools.pairwise(run_boundaries))


def _fill_gaps(intervals: list[Interval], duration: float) -> list[Interval]:
    """Covers the time between intervals with unlabeled ones, and drops intervals of zero length."""
    contiguous_intervals = []
    previous_end = 0.0
    for interval in intervals:
        contiguous_intervals += [Interval("", previous_end, interval.start), interval]
        previous_end = interval.end
    contiguous_intervals.append(Interval("", previous_end, duration))
    return [interval for interval in contiguous_intervals if interval.end > interval.start]
