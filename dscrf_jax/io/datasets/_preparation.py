"""Converts the published files of each data set to the files of its directory, which `docs/data.md` lists."""

import collections
import io
import re
import tarfile
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

from dscrf_jax import progress
from dscrf_jax.errors import import_optional

type FileContents = Mapping[str, bytes]  # The contents of each file, by relative path.

COMMONVOICE_LANGUAGES = ("en", "de", "es", "fr", "it", "ru", "zh-CN")
CV3_LANGUAGE_BY_DIRECTORY = {language.partition("-")[0]: language for language in COMMONVOICE_LANGUAGES}
_COMMONVOICE_FOLD_COUNT = 5
_SPEAKER_ID_LENGTH = 12
_HANSARDS_PAIR_COUNT = 100_000


class _Clip(NamedTuple):
    path: str
    language: str
    speaker: str


def keep_files(files: FileContents) -> FileContents:
    """Returns the files unchanged, without reading them.

    Args:
        files: The downloaded files.

    Returns:
        `files`.
    """
    return files


def prepare_an4(files: FileContents) -> FileContents:
    """Packs the recordings as FLAC into one tar file."""
    recordings, other_files = _partition_files(files, r"wav/.*")
    return other_files | {"an4_flac.tar": _pack_tar(_convert_to_flac(recordings))}


def prepare_commonvoice_lid(files: FileContents) -> FileContents:
    """Packs the clips into one tar file, and writes an index that assigns each speaker to a fold."""
    clips = []
    for language in COMMONVOICE_LANGUAGES:
        for line in _decode_lines(files[f"{language}/validated.tsv"])[1:]:
            speaker, file_name, *_ = line.split("\t")
            clips.append(_Clip(f"{language}/clips/{file_name}", language, speaker[:_SPEAKER_ID_LENGTH]))
    fold_by_speaker = _assign_speaker_folds(clips)
    index_rows = "".join(
        f"{path}\t{language}\t{speaker}\t{fold_by_speaker[speaker]}\n" for path, language, speaker in clips
    )
    return {
        "index.tsv": f"path\tlanguage\tspeaker\tfold\n{index_rows}".encode(),
        "commonvoice_mp3.tar": _pack_tar(files),
    }


def prepare_conll2000(files: FileContents) -> FileContents:
    """Marks the files for compression."""
    return {f"{name}.gz": file_bytes for name, file_bytes in files.items()}


def prepare_fsdd(files: FileContents) -> FileContents:
    """Packs the recordings as FLAC into one tar file."""
    return {"fsdd_flac.tar.gz": _pack_tar(_convert_to_flac(files))}


def prepare_hansards(files: FileContents) -> FileContents:
    """Renames the source's `dev` pairs to `trial`, and joins its Latin-1 debates into one UTF-8 file per language."""
    training_files, evaluation_files = _partition_files(files, r"data4/.*")
    prepared_files = {
        PurePosixPath(name).name.replace("dev", "trial"): file_bytes for name, file_bytes in evaluation_files.items()
    }
    for language in ("e", "f"):
        debate_files, _ = _partition_files(training_files, rf".*\.{language}")
        debate_bytes = b"".join(debate_files[name] for name in sorted(debate_files))
        lines = _decode_lines(debate_bytes, "latin-1")[:_HANSARDS_PAIR_COUNT]
        prepared_files[f"train.first100k.{language}.gz"] = "".join(f"{line}\n" for line in lines).encode()
    return prepared_files


def prepare_mit_movie_eng(files: FileContents) -> FileContents:
    """Converts lines of the form `word:tag word:tag <=> intent` to column files."""
    return {
        f"{name}.bio.gz": "".join(map(_format_query, _decode_lines(file_bytes))).encode()
        for name, file_bytes in files.items()
    }


def prepare_mit_restaurant(files: FileContents) -> FileContents:
    """Rejoins MIT's test file, which the source splits in two, and restores the line terminator lost at the split."""
    return {
        "restauranttrain.bio.gz": files["restauranttrain.bio"],
        "restauranttest.bio.gz": files["restauranttest.bio"] + b"\n" + files["restaurantvalid.bio"],
    }


def prepare_timit_sample(files: FileContents) -> FileContents:
    """Packs the recordings, as FLAC, and their phone labels into one tar file."""
    readme_files, corpus_files = _partition_files(files, "README")
    return readme_files | {"timit_sample_flac.tar.gz": _pack_tar(_convert_to_flac(corpus_files))}


def _format_query(query: str) -> str:
    """Returns the lines `tag<TAB>word` of one query, and a blank line."""
    tagged_words, _, _ = query.partition(" <=> ")
    tokens = (token.rpartition(":") for token in tagged_words.split())
    return "".join(f"{tag}\t{word}\n" for word, _, tag in tokens) + "\n"


def _assign_speaker_folds(clips: list[_Clip]) -> dict[str, int]:
    """Assigns speakers greedily, largest first, to the fold that has the fewest clips of their languages."""
    languages_by_speaker = collections.defaultdict(list)
    for clip in clips:
        languages_by_speaker[clip.speaker].append(clip.language)
    language_counts_by_fold: list[collections.Counter[str]] = [
        collections.Counter() for _ in range(_COMMONVOICE_FOLD_COUNT)
    ]
    fold_by_speaker = {}
    for speaker in sorted(languages_by_speaker, key=lambda speaker: (-len(languages_by_speaker[speaker]), speaker)):
        languages = languages_by_speaker[speaker]
        fold_sizes = [
            sum(language_counts[language] for language in languages) for language_counts in language_counts_by_fold
        ]
        fold = fold_sizes.index(min(fold_sizes))
        fold_by_speaker[speaker] = fold
        language_counts_by_fold[fold].update(languages)
    return fold_by_speaker


def _partition_files(files: FileContents, name_pattern: str) -> tuple[dict[str, bytes], dict[str, bytes]]:
    """Returns the files whose names match the pattern, and the others."""
    matching_files = {name: file_bytes for name, file_bytes in files.items() if re.fullmatch(name_pattern, name)}
    other_files = {name: file_bytes for name, file_bytes in files.items() if name not in matching_files}
    return matching_files, other_files


def _decode_lines(file_bytes: bytes, encoding: str = "utf-8") -> list[str]:
    """Splits the bytes, because `str.splitlines` also splits at characters that a sentence may contain."""
    return [line.decode(encoding) for line in file_bytes.splitlines()]


def _convert_to_flac(files: FileContents) -> FileContents:
    """Converts the 16-bit WAV files losslessly, and keeps the other files."""
    soundfile = import_optional("soundfile", "audio")
    recordings, output_files = _partition_files(files, r".*\.wav")
    with progress.create_bar("converting", "files", len(recordings)) as progress_bar:
        for file_name, file_bytes in recordings.items():
            samples, sample_rate = soundfile.read(io.BytesIO(file_bytes), dtype="int16")
            flac_buffer = io.BytesIO()
            soundfile.write(flac_buffer, samples, sample_rate, format="FLAC")
            output_files[file_name.removesuffix(".wav") + ".flac"] = flac_buffer.getvalue()
            progress_bar.update()
    return output_files


def _pack_tar(files: FileContents) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for file_name, file_bytes in sorted(files.items()):
            member = tarfile.TarInfo(file_name)
            member.size = len(file_bytes)
            archive.addfile(member, io.BytesIO(file_bytes))
    return buffer.getvalue()
