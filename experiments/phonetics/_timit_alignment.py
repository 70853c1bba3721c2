"""Shared by the runners that align the TIMIT sample from raw transcripts: the inputs, the command and the errors."""

import difflib
import os
import resource
import subprocess
import sys
import tarfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from praatio import textgrid

from dscrf_jax import io
from dscrf_jax.io import datasets
from dscrf_jax.speech import Interval
from experiments._timit_phones import CLASS_OF_PHONE
from experiments.phonetics._cmudict import read_cmudict

_SAMPLE_RATE = 16_000
_REGIONS_BY_SPLIT = {"dev": "1234", "test": "5678", "all": "12345678"}
_RELEASES_BY_CLOSURE = {"bcl": "b", "dcl": "d jh", "gcl": "g", "pcl": "p", "tcl": "t ch", "kcl": "k"}


def prepare_inputs(workdir: Path) -> None:
    """Unpacks the sample to `reference`, and writes `lexicon.dict`."""
    with tarfile.open(datasets.folder("timit_sample") / "timit_sample_flac.tar.gz") as archive:
        archive.extractall(workdir / "reference", filter="data")
    lexicon = read_cmudict()  # MFA needs tabs, and no variant numbers.
    lexicon_lines = (f"{word}\t{' '.join(phones)}" for word, variants in lexicon.items() for phones in variants)
    io.write_lines(workdir / "lexicon.dict", lexicon_lines)


def read_sentence(workdir: Path, name: str) -> str:
    """Returns the text of a recording, with its case and punctuation."""
    _, _, sentence = (workdir / "reference" / f"{name}.txt").read_text().split(maxsplit=2)
    return sentence


def list_recordings(workdir: Path, split_name: str) -> list[str]:
    """Returns names such as `dr1-fvmh0/sa1`."""
    paths = workdir.glob(f"reference/dr[{_REGIONS_BY_SPLIT[split_name]}]*/*.flac")
    return sorted(f"{path.parent.name}/{path.stem}" for path in paths)


def read_reference(workdir: Path, name: str, tier: str) -> list[Interval]:
    """Reads TIMIT's labels. A closure is merged with its release, since the dictionary has one phone for both."""
    intervals: list[Interval] = []
    previous_label = ""
    for line in (workdir / "reference" / f"{name}.{'wrd' if tier == 'words' else 'phn'}").read_text().splitlines():
        start, end, label = line.split()
        interval = Interval(label, int(start) / _SAMPLE_RATE, int(end) / _SAMPLE_RATE)
        if tier == "phones" and label in _RELEASES_BY_CLOSURE.get(previous_label, "").split():
            interval = interval._replace(start=intervals.pop().start)
        elif tier == "phones" and label in _RELEASES_BY_CLOSURE:
            interval = interval._replace(label=label[0])
        intervals.append(interval)
        previous_label = label
    return intervals


def read_tier(directory: Path, name: str, tier: str) -> list[Interval]:
    """Reads one tier of a system's TextGrid, which is empty if the system wrote none."""
    path = directory / f"{name}.TextGrid"
    entries = textgrid.openTextgrid(str(path), False).getTier(tier).entries if path.exists() else []
    return [Interval(label, start, end) for start, end, label in entries]


def measure_errors(reference: Sequence[Interval], hypothesis: Sequence[Interval]) -> np.ndarray:
    """Returns the error of each reference interval's start and end, or NaN if no aligned label matches its label."""

    def normalize_label(interval: Interval) -> str:
        label = interval.label.lower().rstrip("012")
        return CLASS_OF_PHONE.get(label, label)

    matcher = difflib.SequenceMatcher(
        a=list(map(normalize_label, reference)), b=list(map(normalize_label, hypothesis)), autojunk=False
    )
    errors = np.full((len(reference), 2), np.nan)
    for reference_start, hypothesis_start, length in matcher.get_matching_blocks():
        for offset in range(length):
            index = reference_start + offset
            errors[index] = np.subtract(hypothesis[hypothesis_start + offset][1:], reference[index][1:])
    return np.abs(errors).ravel()


def run_command(command: Sequence[object], log_path: Path, **environment: str) -> tuple[float, float]:
    """Returns the wall seconds, and the CPU seconds of the command and its child processes."""
    usage_before = resource.getrusage(resource.RUSAGE_CHILDREN)
    start_time = time.perf_counter()
    with log_path.open("w") as stdout, log_path.with_suffix(".stderr").open("w") as stderr:
        subprocess.run(list(map(str, command)), stdout=stdout, stderr=stderr, env=os.environ | environment, check=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = usage.ru_utime + usage.ru_stime - usage_before.ru_utime - usage_before.ru_stime
    return time.perf_counter() - start_time, cpu_seconds


def run_dscrf(workdir: Path, corpus_name: str, output_name: str) -> tuple[float, float]:
    command = [sys.executable, "-m", "dscrf_jax", "speech", "align", "--json", "--corpus", workdir / corpus_name]
    command += ["--lexicon", workdir / "lexicon.dict", "--textgrids", workdir / output_name]
    return run_command(command, workdir / f"{output_name}.stdout", JAX_COMPILATION_CACHE_DIR=str(workdir / "jax_cache"))
