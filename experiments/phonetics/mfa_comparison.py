"""Forced alignment of the TIMIT sample from raw transcripts, beside the Montreal Forced Aligner (MFA).

Each system trains from a flat start on all 160 recordings, as one command with its default settings and an empty cache.
The speakers of dialect regions 1 to 4 are for development, and those of regions 5 to 8 for the reported errors.
"""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from absl import flags

from experiments import _common
from experiments.phonetics._timit_alignment import (
    list_recordings,
    measure_errors,
    prepare_inputs,
    read_reference,
    read_sentence,
    read_tier,
    run_command,
    run_dscrf,
)

_SWAPPED_PAIR_COUNT = 10
_TOLERANCE_SECONDS = 0.02

_WORKDIR_FLAG = flags.DEFINE_string("workdir", None, "A new directory for the corpus and each system's output.")
_MFA_FLAG = flags.DEFINE_string("mfa", None, "The program mfa, in its conda environment. Without it, MFA is not run.")
_SPLIT_FLAG = flags.DEFINE_enum("split", "test", ["dev", "test"], "The speakers to score.")


def write_corpus(workdir: Path, names: Sequence[str]) -> None:
    """Copies the audio, and writes each sentence to a `.lab` file."""
    for name in names:
        audio_path = workdir / "corpus" / f"{name}.flac"
        audio_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(workdir / "reference" / f"{name}.flac", audio_path)
        audio_path.with_suffix(".lab").write_text(read_sentence(workdir, name))


def run_mfa(workdir: Path, program: Path) -> tuple[float, float]:
    command = [program, "train", workdir / "corpus", workdir / "lexicon.dict", workdir / "mfa.zip"]
    command += ["--output_directory", workdir / "mfa", f"--num_jobs={os.process_cpu_count()}"]
    search_path = f"{program.parent}{os.pathsep}{os.environ['PATH']}"
    return run_command(
        command, workdir / "mfa.stdout", MFA_ROOT_DIR=str(workdir / "mfa_root"), PATH=search_path, PYTHONPATH=""
    )


def print_boundary_errors(workdir: Path, names: Sequence[str], systems: Sequence[str]) -> None:
    """Scores the reference boundaries that every system has a matching label for."""
    _common.print_header("system", "tier", "boundaries", "mean error, ms", "median, ms", "within 20 ms")
    for tier in ("words", "phones"):
        references = [read_reference(workdir, name, tier) for name in names]
        errors = np.array(
            [
                np.concatenate(
                    [
                        measure_errors(reference, read_tier(workdir / system, name, tier))
                        for name, reference in zip(names, references, strict=True)
                    ]
                )
                for system in systems
            ]
        )
        for system, system_errors in zip(systems, errors[:, ~np.isnan(errors).any(0)], strict=True):
            statistics = 1000 * system_errors.mean(), 1000 * np.median(system_errors)
            within_tolerance = 100 * np.mean(system_errors <= _TOLERANCE_SECONDS)
            _common.print_row(system, tier, f"{len(system_errors)} of {errors.shape[1]}", *statistics, within_tolerance)


def swap_transcripts(corpus_directory: Path, names: Sequence[str]) -> set[str]:
    """Exchanges the transcripts of random pairs of recordings with different sentences, and returns their names."""
    name_by_sentence = {(corpus_directory / f"{name}.lab").read_text(): name for name in names}
    sentence_pairs: np.ndarray = np.random.default_rng(_common.get_seed()).choice(
        list(name_by_sentence), (_SWAPPED_PAIR_COUNT, 2), replace=False
    )
    for sentence, other_sentence in [*sentence_pairs.tolist(), *sentence_pairs[:, ::-1].tolist()]:
        (corpus_directory / f"{name_by_sentence[sentence]}.lab").write_text(other_sentence)
    return {name_by_sentence[sentence] for sentence in sentence_pairs.ravel().tolist()}


def print_swap_detection(workdir: Path, names: Sequence[str]) -> None:
    """Trains and aligns with swapped transcripts. A recording that cannot be aligned ranks lowest."""
    shutil.copytree(workdir / "corpus", workdir / "swapped_corpus")
    swapped_names = swap_transcripts(workdir / "swapped_corpus", names)
    run_dscrf(workdir, "swapped_corpus", "swapped")
    records = json.loads((workdir / "swapped.stdout").read_text())["alignments"]
    score_by_name = {record["path"].removesuffix(".flac"): record["score"] for record in records}
    all_names = list_recordings(workdir, "all")
    lowest_names = sorted(all_names, key=lambda name: score_by_name.get(name, -np.inf))[: len(swapped_names)]
    _common.print_header("recordings", "swapped", "swapped among as many lowest scores", "not aligned")
    detected_count = len(swapped_names.intersection(lowest_names))
    _common.print_row(len(all_names), len(swapped_names), detected_count, len(all_names) - len(records))


def main() -> None:
    workdir = Path(str(_WORKDIR_FLAG.value)).resolve()
    workdir.mkdir(parents=True)
    prepare_inputs(workdir)
    write_corpus(workdir, list_recordings(workdir, "all"))

    seconds_by_system = {"dscrf": run_dscrf(workdir, "corpus", "dscrf")}
    if _MFA_FLAG.value:
        seconds_by_system["mfa"] = run_mfa(workdir, Path(_MFA_FLAG.value))
    _common.print_header("system", "wall seconds", "CPU seconds", "TextGrids")
    for system, seconds in seconds_by_system.items():
        _common.print_row(system, *seconds, len(list((workdir / system).glob("*/*.TextGrid"))))
    names = list_recordings(workdir, _SPLIT_FLAG.value)
    print()
    print_boundary_errors(workdir, names, list(seconds_by_system))
    print()
    print_swap_detection(workdir, names)


if __name__ == "__main__":
    flags.mark_flags_as_required(["workdir", "cmudict"])
    _common.run_main(main, has_model_flags=False)
