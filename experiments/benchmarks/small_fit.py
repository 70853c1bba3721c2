"""Times a whole script that reads 1,000 sentences, makes feature dicts and fits a CRF, beside sklearn-crfsuite.

Each timed run starts from a copy of a cache that the same script has filled on other corpora.
"""

import compileall
import shutil
import statistics
import tempfile
from pathlib import Path

from absl import flags

import dscrf_jax
from dscrf_jax.io import datasets
from experiments import _common
from experiments.benchmarks import _small_fit_job
from experiments.benchmarks._process import MAX_RELATIVE_OBJECTIVE_EXCESS, Measurement, run_python

CORPUS_NAMES = ("conll2000", "mit_movie_eng")
WARM_UP_CORPUS_NAMES = ("ud_english_partut", "mit_restaurant")
_CORPORA_FLAG = flags.DEFINE_list("corpora", list(CORPUS_NAMES), "The corpora to time.")
_RUN_COUNT_FLAG = flags.DEFINE_integer("runs", 1, "The number of runs of each library, whose median time is printed.")
_SENTENCE_COUNT = 1000


def write_sentences(corpus_name: str, directory: Path) -> Path:
    """Writes a corpus's first training sentences as tab-separated columns, with the label in the last one."""
    split = datasets.load(corpus_name)["train"].take(range(_SENTENCE_COUNT))
    blocks = [
        "".join("\t".join([*columns, label]) + "\n" for columns, label in zip(sentence, labels, strict=True))
        for sentence, labels in zip(split.X, split.y, strict=True)
    ]
    path = directory / f"{corpus_name}.tsv"
    path.write_text("\n".join(blocks), encoding="utf-8")
    return path


def run_script(module_name: str, path: Path, cache_directory: Path | None = None) -> Measurement:
    return run_python(_small_fit_job.__file__, module_name, path, cache_directory=cache_directory)


def run_with_cache_copy(path: Path, warm_directory: Path) -> tuple[Measurement, int]:
    """Returns our run, and the number of programs that it had to compile."""
    with tempfile.TemporaryDirectory() as directory_name:
        cache_directory = shutil.copytree(warm_directory, Path(directory_name, "cache"))
        measurement = run_script("dscrf_jax", path, cache_directory)
        return measurement, _count_entries(cache_directory) - _count_entries(warm_directory)


def _count_entries(cache_directory: Path) -> int:
    return len(list(cache_directory.rglob("*-cache")))


def print_comparison(corpus_name: str, path: Path, warm_directory: Path) -> None:
    runs, peer_runs = [], []
    for _ in range(_RUN_COUNT_FLAG.value):
        measurement, compiled_count = run_with_cache_copy(path, warm_directory)
        runs.append(measurement)
        peer_runs.append(run_script("sklearn_crfsuite", path))
    seconds, peer_seconds = (statistics.median(run.seconds for run in side) for side in (runs, peer_runs))
    objective, peer_objective = (float(side[0].output or "") for side in (runs, peer_runs))
    if not objective <= peer_objective * (1 + MAX_RELATIVE_OBJECTIVE_EXCESS):
        raise SystemExit(f"our objective {objective} on {corpus_name} is above the peer's {peer_objective}")
    _common.print_row(
        corpus_name,
        compiled_count,
        *(f"{seconds:.2f}", f"{peer_seconds:.2f}", f"{peer_seconds / seconds:.1f}x"),
        *(runs[0].peak_megabytes, peer_runs[0].peak_megabytes),
        *(f"{objective:.2f}", f"{peer_objective:.2f}"),
    )


def main() -> None:
    compileall.compile_dir(dscrf_jax.__path__[0], quiet=2)  # An installed package has bytecode, as the peer does.
    _common.print_header(
        "1,000 sentences of", "programs compiled", "s", "peer's", "ratio", "peak MB", "peer's", "objective", "peer's"
    )
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        warm_directory = directory / "cache"
        for corpus_name in WARM_UP_CORPUS_NAMES:
            run_script("dscrf_jax", write_sentences(corpus_name, directory), warm_directory)
        for corpus_name in _common.select_names(_CORPORA_FLAG, CORPUS_NAMES):
            print_comparison(corpus_name, write_sentences(corpus_name, directory), warm_directory)


if __name__ == "__main__":
    _common.run_main(main, has_model_flags=False)
