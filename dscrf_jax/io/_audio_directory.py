"""Lists the recordings of a directory tree, and pairs them with their transcript files."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from dscrf_jax.errors import InputError, Location
from dscrf_jax.io._manifest import ManifestEntry, read_manifest
from dscrf_jax.io._text import read_lines
from dscrf_jax.serialization import PathLike
from dscrf_jax.unicode import normalize_nfc

_AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff", ".sph")
_RECORDING_SUFFIXES = (*_AUDIO_SUFFIXES, ".npy")
_UNSUPPORTED_AUDIO_SUFFIXES = (".m4a", ".aac", ".mp4", ".webm", ".wma", ".amr")
_TRANSCRIPT_SUFFIXES = (".lab", ".txt")  # In order of precedence.
_TIMED_LINE_PATTERN = re.compile(r"\s*(?P<start>\d+([.,]\d+)?)(?P<separator>\s+)(\d{4,}|\d+[.,]\d+)(?P<text>\s.*|)")


class TranscribedDirectory(NamedTuple):
    """The contents of a corpus directory.

    Attributes:
        entries: The transcribed recordings. `label` is the transcript, and `listed_path` is relative to the directory.
        skipped_files: The cause for each recording or transcript that is not in `entries`.
    """

    entries: list[ManifestEntry]
    skipped_files: dict[Path, str]


def list_recordings(source: str, encoding: str = "utf-8", label: str = "label") -> list[ManifestEntry]:
    """Lists the recordings that a path stands for.

    Args:
        source: An audio or `.npy` file, a directory that is searched recursively, or a manifest.
        encoding: The text encoding of a manifest.
        label: The name of a manifest's optional label column.

    Returns:
        The recordings. Those of a directory are sorted by path. Only a manifest gives speakers.

    Raises:
        InputError: A directory has no recordings, the audio format is unsupported, or a manifest is invalid.
    """
    path = Path(source)
    if path.is_dir():
        paths = sorted(_walk_files(path))
    elif path.suffix.lower() in (*_RECORDING_SUFFIXES, *_UNSUPPORTED_AUDIO_SUFFIXES):
        paths = [path]
    else:
        return read_manifest(source, encoding, is_labeled=False, label=label)
    recording_paths = _select_recordings(source, paths, _RECORDING_SUFFIXES)
    return [ManifestEntry(path, str(path), None, None, Location()) for path in recording_paths]


def read_transcribed_directory(
    directory: PathLike, encoding: str = "utf-8", speaker_characters: int | None = None
) -> TranscribedDirectory:
    """Pairs each audio file below a directory with the `.lab` or `.txt` file of the same name.

    Args:
        directory: The corpus, which is searched recursively. Hidden files and directories are ignored.
        encoding: The text encoding of the transcripts.
        speaker_characters: The length of the prefix of a file name that identifies the speaker. With None, each
            subdirectory is a speaker, and a recording directly in `directory` has no speaker.

    Returns:
        The transcribed recordings, sorted by path, and the files that have no counterpart.

    Raises:
        InputError: No recording has a transcript, two recordings differ only in their extension, or a transcript is
            unreadable.
    """
    root = Path(directory)
    if not root.is_dir():
        raise InputError("expected a directory of audio files with .lab or .txt transcripts", file=directory)
    paths = sorted(_walk_files(root))
    transcript_by_key = {
        _get_pairing_key(path): path
        for suffix in reversed(_TRANSCRIPT_SUFFIXES)
        for path in paths
        if path.suffix.lower() == suffix
    }
    audio_by_key: dict[str, Path] = {}
    entries = []
    skipped_files = {}
    for audio_path in _select_recordings(directory, paths, _AUDIO_SUFFIXES):
        key = _get_pairing_key(audio_path)
        if audio_by_key.setdefault(key, audio_path) != audio_path:
            raise InputError(f"{audio_by_key[key].name} would have the same transcript and TextGrid", file=audio_path)
        transcript_path = transcript_by_key.pop(key, None)
        if transcript_path is None:
            skipped_files[audio_path] = "there is no .lab or .txt file with this name"
        elif any(map(str.isalnum, transcript := _read_transcript(transcript_path, encoding))):
            relative_path = audio_path.relative_to(root)
            speaker = _get_speaker(relative_path, speaker_characters)
            location = Location(file=str(transcript_path))
            entries.append(ManifestEntry(audio_path, relative_path.as_posix(), transcript, speaker, location))
        else:
            skipped_files[audio_path] = f"{transcript_path.name} has no words"
    if not entries:
        raise InputError("no audio file has a non-empty .lab or .txt file with the same name", file=directory)
    skipped_files |= dict.fromkeys(transcript_by_key.values(), "there is no audio file with this name")
    return TranscribedDirectory(entries, skipped_files)


def _walk_files(root: Path) -> Iterator[Path]:
    """Yields the files that are not hidden. Symbolic links are followed, except to a directory that contains them."""

    def raise_input_error(error: OSError) -> NoReturn:
        raise InputError(error.strerror or str(error), file=error.filename)

    for directory, subdirectory_names, file_names in root.walk(on_error=raise_input_error, follow_symlinks=True):
        ancestors = {ancestor.resolve() for ancestor in (directory, *directory.absolute().parents)}
        subdirectory_names[:] = [
            name
            for name in subdirectory_names
            if not name.startswith(".") and (directory / name).resolve() not in ancestors
        ]
        yield from (directory / name for name in file_names if not name.startswith("."))


def _select_recordings(directory: PathLike, paths: Sequence[Path], suffixes: Sequence[str]) -> list[Path]:
    """Returns the paths with one of `suffixes`. Audio that cannot be decoded is an error unless it was converted."""
    recording_paths = [path for path in paths if path.suffix.lower() in suffixes]
    recording_keys = set(map(_get_pairing_key, recording_paths))
    for path in paths:
        if path.suffix.lower() in _UNSUPPORTED_AUDIO_SUFFIXES and _get_pairing_key(path) not in recording_keys:
            raise InputError("this audio format is not supported; convert it to WAV or FLAC", file=path)
    if not recording_paths:
        raise InputError(f"the directory has no file that ends in {', '.join(suffixes)}", file=directory)
    return recording_paths


def _get_pairing_key(path: Path) -> str:
    """Returns the path without its extension. macOS stores some names in NFD and others in NFC."""
    return normalize_nfc(str(path.with_suffix("")))


def _get_speaker(relative_path: Path, speaker_characters: int | None) -> str | None:
    if speaker_characters is not None:
        return normalize_nfc(relative_path.stem)[:speaker_characters]
    return relative_path.parent.as_posix() if relative_path.parent.name else None


def _read_transcript(path: Path, encoding: str) -> str:
    """Joins the lines, and drops the start and the end times if every line begins with them.

    Two numbers are times if the first is 0, as in TIMIT and HTK, or if a tab separates them, as in Audacity's labels.
    """
    lines = [line for line in read_lines(path, encoding, split_at_cr=True) if line.strip()]
    timed_lines = [match for line in lines if (match := _TIMED_LINE_PATTERN.fullmatch(line))]
    if timed_lines and len(timed_lines) == len(lines):
        starts_at_zero = not timed_lines[0]["start"].strip("0.,")
        if starts_at_zero or timed_lines[0]["separator"] == "\t":
            lines = [match["text"] for match in timed_lines]
    return normalize_nfc(" ".join(" ".join(lines).split()))
