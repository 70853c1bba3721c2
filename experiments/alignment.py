"""Word alignment of the Canadian Hansards: error rate, time and memory of each model, beside the peers.

    python -m experiments.alignment [--split trial] [--only PATTERN] [--fast_align PATH] [--eflomal PATH]

The text is the split and then the first 100,000 training pairs, lower-cased. Each row is a whole process that aligns
both ways, with nothing compiled beforehand. Our aligner makes no random choice, so --seed changes nothing.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from absl import flags

from dscrf_jax import io, limits, translation
from dscrf_jax.io import write_lines
from experiments import _common

_SPLIT_FLAG = flags.DEFINE_enum("split", "test", ["test", "trial"], "The pairs to score. Choose settings on trial.")
_PAIR_COUNT_FLAG = flags.DEFINE_integer("pairs", 100_000, "How many training pairs to use; past 100,000 they repeat.")
_ROW_PATTERN_FLAG = flags.DEFINE_string("only", "", "Run only the rows whose names match this regular expression.")
_FAST_ALIGN_PATH_FLAG = flags.DEFINE_string("fast_align", None, "The fast_align program.")
_EFLOMAL_PATH_FLAG = flags.DEFINE_string("eflomal", None, "The eflomal-align program.")

_PLOTTED_PAIR_INDEX = 3  # The pair that --plot shows.
_NO_AGREEMENT_FLAGS = "--noagreement --decoding=intersection --schedule="
_DSCRF_FLAGS_BY_SYSTEM = {
    "default": "",
    "default, whole words": "--prefix=0",
    "IBM-1": _NO_AGREEMENT_FLAGS + "ibm1:5",
    "IBM-2": _NO_AGREEMENT_FLAGS + "ibm1:5,ibm2:4",
    "HMM": _NO_AGREEMENT_FLAGS + "ibm1:5,hmm:4",
    "IBM-3": _NO_AGREEMENT_FLAGS + "ibm1:5,hmm:4,ibm3:2",
    "IBM-4": _NO_AGREEMENT_FLAGS + "ibm1:5,hmm:4,ibm4:2",
    "IBM-5": _NO_AGREEMENT_FLAGS + "ibm1:5,hmm:4,ibm4:2,ibm5:1",
}

Command = tuple[list[str], str]  # With the file for its standard output.


def _list_runs() -> Iterator[tuple[str, list[Command]]]:
    """Yields each row's commands, which run concurrently. They write `forward`, and a peer also `reverse`."""
    dscrf_command = [sys.executable, "-m", "dscrf_jax", "align", "--source=e", "--target=f"]
    for system_name, flag_text in _DSCRF_FLAGS_BY_SYSTEM.items():
        yield system_name, [(dscrf_command + flag_text.split(), "forward")]
    if _FAST_ALIGN_PATH_FLAG.value:
        peer_command = [str(Path(_FAST_ALIGN_PATH_FLAG.value).absolute()), "-i", "both", "-d", "-o", "-v"]
        yield "fast_align", [(peer_command, "forward"), ([*peer_command, "-r"], "reverse")]
    if _EFLOMAL_PATH_FLAG.value:
        for system_name, prefix_length in (("eflomal", 0), ("eflomal, prefixes", translation.Aligner.prefix)):
            flag_text = (
                f"-s e -t f -f forward -r reverse --source-prefix {prefix_length} --target-prefix {prefix_length}"
            )
            yield system_name, [([str(Path(_EFLOMAL_PATH_FLAG.value).absolute()), *flag_text.split()], "log")]


def _measure_commands(commands: list[Command], directory: Path) -> tuple[float, float]:
    """Returns the seconds until all commands have ended, and the sum of their peak memory in GB."""
    cache_variables = {name: str(directory / "compiled") for name in ("JAX_COMPILATION_CACHE_DIR", "NUMBA_CACHE_DIR")}
    environment = (
        os.environ | cache_variables | {"OMP_NUM_THREADS": str(max(1, limits.get_core_count() // len(commands)))}
    )
    start_time = time.perf_counter()
    peak_gigabytes = 0.0
    with contextlib.ExitStack() as exit_stack:
        log_file = exit_stack.enter_context((directory / "messages").open("w"))
        output_files = [exit_stack.enter_context((directory / name).open("w")) for _, name in commands]
        processes = [
            exit_stack.enter_context(
                subprocess.Popen(command, stdout=output_file, stderr=log_file, cwd=directory, env=environment)
            )
            for (command, _), output_file in zip(commands, output_files, strict=True)
        ]
        for process in processes:
            _, exit_status, resource_usage = os.wait4(process.pid, 0)
            if exit_status:
                raise SystemExit(f"{process.args!r} failed:\n{(directory / 'messages').read_text()[-2000:]}")
            peak_gigabytes += resource_usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    return time.perf_counter() - start_time, peak_gigabytes


def _read_first_links(path: Path, pair_lengths: list[tuple[int, int]]) -> list[list[tuple[int, int]]]:
    write_lines(path, io.read_lines(path)[: len(pair_lengths)])
    return translation.read_links(path, pair_lengths).sure


def main() -> None:
    commands_by_system = dict(_list_runs())
    system_names = _common.select_names(_ROW_PATTERN_FLAG, commands_by_system)
    data_directory = io.datasets.folder("hansards")
    split_name = _SPLIT_FLAG.value
    scored_pairs = translation.read_parallel(data_directory / f"{split_name}.e", data_directory / f"{split_name}.f")
    pair_lengths = [(len(source), len(target)) for source, target in zip(*scored_pairs, strict=True)]
    gold_links = translation.read_links(data_directory / f"{split_name}.wa.nonullalign", pair_lengths)
    lines_by_file_name = {}
    for language in "ef":
        train_lines = io.read_lines(data_directory / f"train.first100k.{language}.gz")
        lines = io.read_lines(data_directory / f"{split_name}.{language}") + [
            train_lines[index % len(train_lines)] for index in range(_PAIR_COUNT_FLAG.value)
        ]
        lines_by_file_name[language] = [line.lower() for line in lines]
    lines_by_file_name["both"] = [
        f"{source} ||| {target}"
        for source, target in zip(lines_by_file_name["e"], lines_by_file_name["f"], strict=True)
    ]
    _common.print_header("Aligner", "AER", "Precision", "Recall", "Seconds", "GB")
    for system_name in system_names:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            for file_name, lines in lines_by_file_name.items():
                write_lines(directory / file_name, lines)
            seconds_and_gigabytes = _measure_commands(commands_by_system[system_name], directory)
            links_by_row = {system_name: _read_first_links(directory / "forward", pair_lengths)}
            if system_name not in _DSCRF_FLAGS_BY_SYSTEM:  # A peer gets its best heuristic.
                link_pairs = list(
                    zip(links_by_row[system_name], _read_first_links(directory / "reverse", pair_lengths), strict=True)
                )
                links_by_row = {
                    f"{system_name}, {heuristic}": [
                        translation.symmetrise(forward_links, reverse_links, heuristic)
                        for forward_links, reverse_links in link_pairs
                    ]
                    for heuristic in translation.SYMMETRIZATION_HEURISTICS
                }
        scores_by_row = {
            row_name: translation.alignment_error(links, gold_links) for row_name, links in links_by_row.items()
        }
        best_row_name = min(scores_by_row, key=lambda row_name: scores_by_row[row_name]["aer"])
        _common.print_row(best_row_name, *scores_by_row[best_row_name].values(), *seconds_and_gigabytes)
        _common.save_plot(
            system_name,
            translation.plot_alignment,
            *(
                sentences[_PLOTTED_PAIR_INDEX]
                for sentences in (*scored_pairs, links_by_row[best_row_name], *gold_links)
            ),
        )


if __name__ == "__main__":
    _common.run_main(main)
