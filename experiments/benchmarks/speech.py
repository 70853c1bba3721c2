"""`dscrf speech` on AN4 as whole processes, beside Kaldi; and decoding with a large vocabulary."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
from absl import flags

from dscrf_jax import io, ngram, speech
from dscrf_jax.io import datasets, write_lines
from experiments import _common
from experiments.benchmarks._kaldi import KaldiRecipe

_KALDI_DIRECTORIES_FLAG = flags.DEFINE_list(
    "kaldi", None, "The directory of Kaldi's programs, and a directory with its steps/ and utils/."
)
_JOBS_FLAG = flags.DEFINE_list("jobs", ["default", "large"], "Our rows to run; large needs default.")

_LARGE_VOCABULARY_SIZE = 5000


def write_manifest(directory: Path, split_name: str, split: datasets.Split) -> Path:
    rows = ["path\ttext\tspeaker"]
    for index, ((samples, sample_rate), (text, speaker)) in enumerate(zip(split.X, split.y, strict=True)):
        soundfile.write(directory / f"{split_name}-{index}.wav", samples, sample_rate, "PCM_16")
        rows.append(f"{split_name}-{index}.wav\t{text}\t{speaker}")
    write_lines(directory / f"{split_name}.tsv", rows)
    return directory / f"{split_name}.tsv"


def repeat_split(split: datasets.Split, copy_count: int) -> datasets.Split:
    """Repeats the utterances, with new speaker names in each copy."""
    return datasets.Split(
        split.X * copy_count,
        [(text, f"{speaker}{copy_index}") for copy_index in range(copy_count) for text, speaker in split.y],
    )


def run_speech_command(cache_directory: Path, *arguments: object) -> tuple[float, int, list[str]]:
    """Returns the seconds, the peak MB, and what follows the tab in each line of output."""
    cache_variables = {
        "JAX_COMPILATION_CACHE_DIR": str(cache_directory / "jax"),
        "NUMBA_CACHE_DIR": str(cache_directory / "numba"),
    }
    environment = os.environ | cache_variables | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "dscrf_jax", "speech", *map(str, arguments)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        output_texts = [line.partition("\t")[2].strip() for line in process.stdout or ()]
        _, exit_status, resource_usage = os.wait4(process.pid, 0)
    if exit_status:
        raise SystemExit(f"{command} failed")
    return time.perf_counter() - start_time, resource_usage.ru_maxrss // 1024, output_texts


def write_large_vocabulary(directory: Path, lexicon_path: Path, transcripts: list[str]) -> list[object]:
    """Extends AN4's lexicon with spliced synthetic words, trains a trigram on 300,000 words, and returns the flags."""
    rng = np.random.default_rng(0)
    pronunciations_by_word = io.read_lexicon(lexicon_path)
    real_pronunciations = [variants[0] for variants in pronunciations_by_word.values()]
    while len(pronunciations_by_word) < _LARGE_VOCABULARY_SIZE:
        pronunciation_prefixes = [
            phones[: 1 + len(phones) // 2]
            for phones in map(real_pronunciations.__getitem__, rng.integers(len(real_pronunciations), size=2))
        ]
        pronunciations_by_word[f"W{len(pronunciations_by_word)}"] = [
            [
                *pronunciation_prefixes[0],
                *pronunciation_prefixes[1][::-1],
                *real_pronunciations[rng.integers(len(real_pronunciations))][-2:],
            ]
        ]
    words = rng.permutation(list(pronunciations_by_word))
    zipf_weights = 1 / np.arange(1, len(words) + 1)
    sampled_sentences = rng.choice(words, (30_000, 10), p=zipf_weights / zipf_weights.sum()).tolist()
    ngram.write_arpa(
        ngram.train([*sampled_sentences, *map(str.split, transcripts)], 3, vocabulary=pronunciations_by_word),
        directory / "large.arpa",
    )
    write_lines(
        directory / "large.dic",
        (" ".join([word, *phones]) for word, variants in pronunciations_by_word.items() for phones in variants),
    )
    return ["--lexicon", directory / "large.dic", "--lm", directory / "large.arpa"]


def main() -> None:
    splits = datasets.load("an4")
    resource_directory = datasets.folder("an4") / "etc"
    reference_texts = [text for text, _ in splits["test"].y]
    audio_seconds = sum(len(samples) / rate for samples, rate in splits["test"].X)

    def print_system_row(
        name: str,
        training_summary: str,
        cold_decoding_seconds: float | str,
        decoding_seconds: float,
        peak_megabytes: int | str,
        hypotheses: list[str],
    ) -> None:
        _common.print_row(
            name,
            training_summary,
            cold_decoding_seconds,
            decoding_seconds,
            f"{decoding_seconds / audio_seconds:.4f}",
            peak_megabytes,
            speech.word_errors(reference_texts, hypotheses).wer,
        )

    _common.print_header(
        "system", "seconds to train", "to decode at first", "again", "of real time", "peak MB", "word error"
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        train_manifest, test_manifest = (write_manifest(directory, name, splits[name]) for name in ("train", "test"))
        training_flags = [
            "--manifest",
            train_manifest,
            "--lexicon",
            resource_directory / "an4.dic",
            "--lm",
            resource_directory / "an4.lm",
        ]
        for job_name in _JOBS_FLAG.value:
            job_directory = directory / "default"
            training_summary = ""
            vocabulary_flags: list[object] = []
            if job_name == "large":
                vocabulary_flags = write_large_vocabulary(
                    directory, resource_directory / "an4.dic", [text for text, _ in splits["train"].y]
                )
            else:
                training_summary = "{:.0f} ({} MB)".format(
                    *run_speech_command(job_directory, "train", *training_flags, "--model", job_directory / "model")
                )
            decoding_runs = [
                run_speech_command(
                    job_directory,
                    "decode",
                    "--model",
                    job_directory / "model",
                    "--manifest",
                    test_manifest,
                    *vocabulary_flags,
                )
                for _ in range(2)
            ]
            print_system_row(job_name, training_summary, decoding_runs[0][0], *decoding_runs[1])
            if job_name == "default":
                tenfold_manifest = write_manifest(directory, "tenfold", repeat_split(splits["test"], 10))
                seconds, peak_megabytes, hypotheses = run_speech_command(
                    job_directory, "decode", "--model", job_directory / "model", "--manifest", tenfold_manifest
                )
                _common.print_row(
                    "the same on ten times the audio",
                    "",
                    "",
                    seconds,
                    f"{seconds / audio_seconds / 10:.4f}",
                    peak_megabytes,
                    speech.word_errors(reference_texts * 10, hypotheses).wer,
                )
        if _KALDI_DIRECTORIES_FLAG.value:
            program_directory, script_directory = map(Path, _KALDI_DIRECTORIES_FLAG.value)
            kaldi = KaldiRecipe(program_directory, script_directory, directory / "kaldi")
            _, training_seconds = _common.time_call(
                kaldi.train, train_manifest, resource_directory / "an4.dic", resource_directory / "an4.lm"
            )
            _, decoding_seconds = _common.time_call(kaldi.decode, test_manifest)
            candidate_hypotheses = [
                kaldi.find_best_sentences(*weights) for weights in itertools.product(range(7, 18), (0, 0.5, 1))
            ]
            best_hypotheses = min(
                candidate_hypotheses, key=lambda hypotheses: speech.word_errors(reference_texts, hypotheses).wer
            )
            print_system_row(
                "Kaldi, its weights chosen on the test set",
                f"{training_seconds:.0f}",
                "",
                decoding_seconds,
                "",
                best_hypotheses,
            )


if __name__ == "__main__":
    _common.run_main(main)
