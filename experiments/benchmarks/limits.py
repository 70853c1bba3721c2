"""Times the refusal of an input past each limit, as a whole process, with its peak memory. It needs no data."""

import gzip
import io
import struct
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

from dscrf_jax import CRF, Template, Translator, limits
from experiments import _common
from experiments.benchmarks._process import run_python

_MAX_SECONDS, _MAX_MEGABYTES = 5, 1000
_BLOCK_BYTES, _BOMB_BLOCKS = 2**24, 200

Arguments = list[str | Path]
Case = tuple[str, Arguments, str]  # The input, Python's arguments, and a part of the expected message.


def write_file(path: Path, blocks: Iterable[bytes]) -> Path:
    with path.open("wb") as file:
        file.writelines(blocks)
    return path


def write_gzip_bomb(path: Path, header: bytes, repeated_bytes: bytes) -> Path:
    """Concatenated gzip members that expand to over 3 GB."""
    return write_file(
        path,
        [
            gzip.compress(header),
            *[gzip.compress(repeated_bytes * (_BLOCK_BYTES // len(repeated_bytes)))] * _BOMB_BLOCKS,
        ],
    )


def write_archive(path: Path, row_count: int, block_count: int) -> Path:
    """A `.npz` file whose header declares `row_count` frames, with `block_count` blocks of zeros."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        with archive.open("frames.npy", "w") as member_file:
            np.lib.format.write_array_header_1_0(
                member_file, {"descr": "<f4", "fortran_order": False, "shape": (row_count, 1)}
            )
            for _ in range(block_count):
                member_file.write(bytes(_BLOCK_BYTES))
        with archive.open("lengths.npy", "w") as member_file:
            np.save(member_file, [row_count])
    return path


def write_recording(path: Path, duration_seconds: int) -> Path:
    """A manifest of one FLAC file of a square wave."""
    one_second_samples = np.repeat(np.array([1000, -1000], np.int16), 4000)
    with soundfile.SoundFile(path.with_suffix(".flac"), "w", 8000, 1) as sound_file:
        for _ in range(duration_seconds):
            sound_file.write(one_second_samples)
    return write_file(path, [f"path,label,text\n{path.stem}.flac,a,a\n{path.stem}.flac,b,a\n".encode()])


def generate_cases(directory: Path) -> Iterator[Case]:
    base_command: Arguments = ["-m", "dscrf_jax"]
    model_flags: Arguments = ["--model", directory / "model"]

    def build_train_command(*arguments: str | Path) -> Arguments:
        return [*base_command, "train", *model_flags, "--train", *arguments]

    def write_text(file_name: str, lines: Iterable[str]) -> Path:
        return write_file(directory / file_name, map(str.encode, lines))

    labelled_path = write_text("labelled", ["a X\nb Y\n"])
    many_labels_path = write_text("labels", (f"w{index} L{index}\n\n" for index in range(limits.MAX_LABELS + 1)))
    yield "1,001 labels", build_train_command(many_labels_path), "different labels"
    long_sequence_path = write_text("sequence", ["a X\nb Y\n" * limits.MAX_SEQUENCE_TOKENS])
    yield "A sequence of 2²¹ tokens", build_train_command(long_sequence_path), "over the limit"
    yield (
        "A line of 2²⁷ characters",
        build_train_command(write_text("line", ["a" * limits.MAX_LINE_CHARACTERS] * 8)),
        "over the limit",
    )
    many_feature_lines = (
        f"w{index} L{index % limits.MAX_LABELS}\n" + "\n" * (index % 10 == 9) for index in range(110_000)
    )
    template_path = write_text("template", (f"U{line}:%x[0,0]\n" for line in range(10)))
    yield (
        "1.1 million features with 1,000 labels",
        build_train_command(write_text("wide", many_feature_lines), "--template", template_path),
        "weights",
    )
    yield (
        "3 GB of gzipped text",
        build_train_command(write_gzip_bomb(directory / "text.gz", b"", b"a X\n\n")),
        "compressed size",
    )
    nested_json_path = write_text("nested.jsonl", ['{"tokens": [' + '{"a":' * 10**5 + "1" + "}" * 10**5 + "]}"])
    yield "JSON nested 100,000 deep", build_train_command(nested_json_path), "line 1"
    large_offset_template_path = write_text("far", ["U:%x[1000,0]\n"])
    yield (
        "A template that reaches 1,000 tokens",
        build_train_command(labelled_path, "--template", large_offset_template_path),
        "at most 100",
    )
    yield (
        "A `.npz` header of 10¹² frames",
        build_train_command(write_archive(directory / "header.npz", 10**12, 0)),
        "header.npz",
    )
    zip_bomb_path = write_archive(directory / "bomb.npz", 64 * _BLOCK_BYTES // 4, 64)
    yield "1 GB of zeros in a `.npz` file", build_train_command(zip_bomb_path), "compression ratio"

    CRF(features=Template("U:%x[0,0]")).fit([["a", "b"]], [["X", "Y"]]).save(directory / "tagger")
    yield (
        "1,001 best paths",
        [*base_command, "tag", "--model", directory / "tagger", "--nbest=1001", labelled_path],
        "1,000",
    )
    fit_script = "import dscrf_jax as d, numpy as n; d.LogLinearClassifier(degree=9).fit(n.eye(100), n.arange(100) % 2)"
    yield "A polynomial of 10¹² terms", ["-c", fit_script], "terms"

    recording_manifest = write_recording(directory / "hours.csv", limits.MAX_AUDIO_SECONDS + 60)
    yield (
        "A recording of over 4 hours",
        [*base_command, "classify", "train", *model_flags, "--train", recording_manifest],
        "4 hours",
    )
    speech_arguments: Arguments = [
        "speech",
        "train",
        *model_flags,
        "--lexicon",
        write_text("lexicon", ["a AH\n"]),
        "--manifest",
    ]
    yield (
        "An utterance of 3 hours",
        [*base_command, *speech_arguments, write_recording(directory / "long.csv", 3 * 3600)],
        "limit",
    )

    idx_header = b"\0\0\x08\x03" + struct.pack(">3I", _BOMB_BLOCKS * _BLOCK_BYTES // 1024, 32, 32)
    idx_images_path = write_gzip_bomb(directory / "images-idx3-ubyte.gz", idx_header, b"\0")
    yield (
        "3 GB of gzipped IDX images",
        [*base_command, "image", "train", *model_flags, "--train", idx_images_path],
        "compressed",
    )
    png_buffer = io.BytesIO()
    Image.new("1", (13_000, 13_000)).save(png_buffer, "PNG")
    write_file(directory / "large.png", [png_buffer.getvalue()])
    image_manifest = write_text("images.csv", ["path,label\nlarge.png,a\nlarge.png,b\n"])
    yield (
        "A PNG of 13,000 x 13,000 pixels",
        [*base_command, "image", "train", *model_flags, "--train", image_manifest],
        "pixels",
    )

    Translator().fit(["das haus", "das buch"], ["the house", "the book"]).save(directory / "translator")
    translate_command: Arguments = [*base_command, "translate", "run", "--model", directory / "translator"]
    yield "A line of 10,000 words to translate", [*translate_command, write_text("words", ["das " * 10_000])], "words"


def main() -> None:
    _common.print_header("input", "seconds", "peak MB")
    failures = []
    with tempfile.TemporaryDirectory() as directory:
        for case_name, arguments, expected_message in generate_cases(Path(directory)):
            measurement = run_python(*arguments, must_fail=True)
            _common.print_row(case_name, measurement.seconds, measurement.peak_megabytes)
            error_output = measurement.output or ""
            if (
                expected_message not in error_output
                or measurement.seconds > _MAX_SECONDS
                or measurement.peak_megabytes > _MAX_MEGABYTES
            ):
                failures.append(f"{case_name}: {error_output[-400:]}")
    if failures:
        raise SystemExit("\n".join(["Too slow, too large, or with another message:", *failures]))


if __name__ == "__main__":
    _common.run_main(main)
