"""The output of `dscrf speech align`: CTM lines, JSON, TextGrids, the scores and the guessed pronunciations."""

import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from dscrf_jax import io
from dscrf_jax.cli._output import format_cell, print_message, print_results
from dscrf_jax.cli._system_options import SpeechAlignOptions
from dscrf_jax.errors import InputError
from dscrf_jax.serialization import check_output_file, storage
from dscrf_jax.speech import ScoredAlignment

_SCORES_FILE_NAME = "scores.tsv"
_GUESSES_FILE_NAME = "guessed_words.dic"
_MAX_LISTED_GUESSES = 10
_MAX_LISTED_SCORES = 3


class _AlignedRecording(NamedTuple):
    entry: io.ManifestEntry
    recording_id: str
    result: ScoredAlignment


def check_output_paths(options: SpeechAlignOptions) -> None:
    """Fails before training if an output cannot be written, or would replace a file."""
    if options.save_model:
        storage.check_target(options.save_model)
    for path in filter(None, (options.scores, options.guessed_words)):
        check_output_file(path)
        if Path(path).is_file():
            raise InputError("writing it would replace a file; choose another name", file=path)
    if options.textgrids:
        directory = Path(options.textgrids)
        if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
            raise InputError(
                f"--textgrids {directory} is not an empty directory; TextGrids in it may have been corrected"
            )
        storage.check_directory(options.textgrids)


def write_alignments(
    options: SpeechAlignOptions, entries: Sequence[io.ManifestEntry], results: Sequence[ScoredAlignment | str]
) -> None:
    """Writes every output that `options` selects, for the recordings that were aligned."""
    recording_ids = _get_relative_stems(entries) if options.corpus else _create_recording_ids(entries)
    recordings = [
        _AlignedRecording(entry, recording_id, result)
        for entry, recording_id, result in zip(entries, recording_ids, results, strict=True)
        if isinstance(result, ScoredAlignment)
    ]
    if options.textgrids:
        for _, recording_id, result in recordings:
            _write_file(Path(options.textgrids, f"{recording_id}.TextGrid"), result.alignment.textgrid())
        print_message(f"wrote {len(recordings):,} TextGrid(s) to {options.textgrids}")
    if options.json:
        records = list(map(_to_json_record, recordings))
        print_results({"alignments": records, "unaligned": len(entries) - len(recordings)}, as_json=True)
    elif not options.textgrids:
        for _, recording_id, result in recordings:
            sys.stdout.writelines(f"{line}\n" for line in result.alignment.ctm(recording_id, options.tier))
    if not recordings:
        raise InputError("no recording could be aligned")
    _report_guesses(recordings, options.guessed_words or _get_default_path(options, _GUESSES_FILE_NAME))
    _report_scores(recordings, options.scores or _get_default_path(options, _SCORES_FILE_NAME))


def _get_default_path(options: SpeechAlignOptions, file_name: str) -> str | None:
    return str(Path(options.textgrids, file_name)) if options.corpus and options.textgrids else None


def _to_json_record(recording: _AlignedRecording) -> dict[str, object]:
    fields = recording.result._asdict()
    return {"path": recording.entry.listed_path, **fields.pop("alignment")._asdict(), **fields}


def _report_guesses(recordings: Sequence[_AlignedRecording], path: str | None) -> None:
    """Prints the first guessed pronunciations, and writes all of them as a lexicon."""
    guesses = {word: phones for _, _, result in recordings for word, phones in result.guessed_pronunciations.items()}
    if not guesses:
        return
    for word in sorted(guesses)[:_MAX_LISTED_GUESSES]:
        print_message(f"guessed {format_cell(word)}: {' '.join(guesses[word])}")
    if path:
        _write_file(Path(path), (f"{word}\t{' '.join(guesses[word])}" for word in sorted(guesses)))
        print_message(f"wrote {len(guesses):,} guessed pronunciation(s) to {path}")


def _report_scores(recordings: Sequence[_AlignedRecording], path: str | None) -> None:
    """Writes the scores in ascending order, and prints the lowest."""
    if not path:
        return
    recordings = sorted(recordings, key=lambda recording: recording.result.score)
    rows = [
        f"{format_cell(entry.listed_path)}\t{result.score:.3f}\t{result.worst_score:.3f}\t{result.worst_time:.2f}"
        for entry, _, result in recordings
    ]
    _write_file(Path(path), ["path\tscore\tworst_score\tworst_time", *rows])
    lowest_scores = ", ".join(
        f"{format_cell(entry.listed_path)} {result.score:.2f}" for entry, _, result in recordings[:_MAX_LISTED_SCORES]
    )
    median_score = recordings[len(recordings) // 2].result.score
    print_message(f"wrote {path}: the median score is {median_score:.2f}, and the lowest are {lowest_scores}")


def _write_file(path: Path, lines: Iterable[str]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {path.parent}: {error.strerror}") from None
    io.write_lines(path, lines)


def _get_relative_stems(entries: Sequence[io.ManifestEntry]) -> list[str]:
    return [entry.listed_path.removesuffix(entry.path.suffix) for entry in entries]


def _create_recording_ids(entries: Sequence[io.ManifestEntry]) -> list[str]:
    """Returns the file names without their extensions. If any repeat, all get their row number as a suffix."""
    stems = [re.sub(r"[^\w.-]", "_", entry.path.stem) for entry in entries]
    if len(set(map(str.casefold, stems))) == len(stems):
        return stems
    return [f"{stem}-{row_number}" for row_number, stem in enumerate(stems, 1)]
