"""Forced alignment of the TIMIT sample from a flat start: the fraction of phone boundaries near the reference.

Each phone is given as a word. Neither the times nor the positions of the pauses are given.
"""

import numpy as np

from dscrf_jax import Recogniser, plots
from dscrf_jax.io import datasets
from dscrf_jax.io.datasets import Split
from dscrf_jax.speech import Alignment
from experiments import _common
from experiments._timit_phones import CLASS_OF_PHONE

_PAUSE_PHONES = ("h#", "pau", "epi")
_SAMPLE_RATE = 16_000
_UTTERANCES_PER_SPEAKER = 8
_TOLERANCES_SECONDS = (0.02, 0.01)

type _PhoneIntervals = list[tuple[float, float, str]]  # The start and end in seconds, and the phone.


def convert_to_intervals(sample_intervals: list[tuple[int, int, str]]) -> _PhoneIntervals:
    """Converts sample indices to seconds, and drops the pauses."""
    return [
        (start / _SAMPLE_RATE, end / _SAMPLE_RATE, phone)
        for start, end, phone in sample_intervals
        if phone not in _PAUSE_PHONES
    ]


def get_phone_class(phone: str) -> str:
    """Merges phones as for frame labelling, except closures and the glottal stop, which have boundaries to find."""
    return phone if phone.endswith("cl") or phone == "q" else CLASS_OF_PHONE.get(phone, phone)


def measure_boundary_errors(reference_intervals: _PhoneIntervals, alignment: object) -> list[float]:
    """Returns the error of each start, and of each end before a pause. A failed alignment has infinite errors."""
    reference_starts = {start for start, _, _ in reference_intervals}
    boundary_errors = []
    for index, (start, end, _) in enumerate(reference_intervals):
        aligned_start, aligned_end = (
            alignment.words[index][1:] if isinstance(alignment, Alignment) else (np.inf, np.inf)
        )
        boundary_errors.append(abs(aligned_start - start))
        if end not in reference_starts:
            boundary_errors.append(abs(aligned_end - end))
    return boundary_errors


def main() -> None:
    corpus = sum(datasets.load("timit_sample").values(), Split([], []))
    reference_intervals = [convert_to_intervals(intervals) for intervals in corpus.y]
    transcripts = [[get_phone_class(phone) for _, _, phone in reference] for reference in reference_intervals]
    lexicon = {phone: phone for transcript in transcripts for phone in transcript}
    speakers = [index // _UTTERANCES_PER_SPEAKER for index in range(len(corpus))]
    _common.print_header("stages", "boundaries", "within 20 ms", "within 10 ms", "not aligned")
    for stages in (["monophones"], ["monophones", "sat"]):
        recognizer = Recogniser(stages=stages, held_out=0, random_state=_common.get_seed())
        recognizer.fit(corpus.X, transcripts, lexicon, speakers)
        alignments = recognizer.align(corpus.X, transcripts, speakers)
        boundary_errors = np.concatenate(list(map(measure_boundary_errors, reference_intervals, alignments)))
        within_tolerance_percentages = [
            100 * float(np.mean(boundary_errors <= tolerance)) for tolerance in _TOLERANCES_SECONDS
        ]
        failure_count = sum(not isinstance(alignment, Alignment) for alignment in alignments)
        _common.print_row(", ".join(stages), len(boundary_errors), *within_tolerance_percentages, failure_count)
        _common.save_plot(" ".join(stages), plots.overview, recognizer)


if __name__ == "__main__":
    _common.run_main(main)
