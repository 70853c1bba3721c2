"""Shared by the runners: flags, saving and restoring models, development splits, Markdown tables and plots."""

import re
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Protocol

from absl import app, flags, logging

import dscrf_jax
from dscrf_jax import plots
from dscrf_jax.io.datasets import Split

_SEED_FLAG = flags.DEFINE_integer("seed", 0, "The seed of every random choice.", lower_bound=0)

# `run_main` adds these to the global flags, for the runners that take them.
_MODEL_FLAGS = flags.FlagValues()
_MODELS_FLAG = flags.DEFINE_string("models", None, "The directory in which each trained model is saved.", _MODEL_FLAGS)
_RESTORE_FLAG = flags.DEFINE_bool("restore", False, "Evaluate the models in --models, without training.", _MODEL_FLAGS)
_PLOT_FLAG = flags.DEFINE_string("plot", None, "The directory for an overview figure of each model.", _MODEL_FLAGS)
_MODEL_FLAGS.mark_as_parsed()


class _Trainable(Protocol):
    random_state: int | None

    @property
    def fit(self) -> Callable[..., object]: ...
    def save(self, path: Path) -> None: ...


def get_seed() -> int:
    """Returns the value of `--seed`."""
    return _SEED_FLAG.value


def select_names(flag: flags.FlagHolder, valid_names: Iterable[object]) -> list[str]:
    """Returns the rows, systems or folds that a flag selects. An unknown one ends the process with the valid names.

    Args:
        flag: A list flag of names, where None selects all, or a string flag with a regular expression.
        valid_names: The names to select from. They are compared as strings.

    Returns:
        The names in the list's order, or the matching names in the order of `valid_names`.
    """
    names = list(map(str, valid_names))
    if flag.value is None:
        return names
    if isinstance(flag.value, str):
        try:
            selected_names = list(filter(re.compile(flag.value).search, names))
        except re.error as error:
            raise SystemExit(f"--{flag.name}: {flag.value!r} is not a regular expression: {error}") from None
    else:
        selected_names = flag.value
    unknown_names = [name for name in selected_names if name not in names]
    if unknown_names or not selected_names:
        cause = f"unknown name {unknown_names[0]!r}" if unknown_names else f"{flag.value!r} selects nothing"
        raise SystemExit(f"--{flag.name}: {cause}; the valid names are {', '.join(map(repr, names))}")
    return selected_names


def _append_seed(name: str, seed: int | None) -> str:
    return f"{name}-seed{seed}" if seed else name


def fit_or_restore[E: _Trainable](
    model_name: str, estimator: E, train_split: Split, test_split: Split | None = None, **fit_arguments: Any
) -> tuple[E, float]:
    """Trains an estimator or, with `--restore`, loads the model that an earlier run saved.

    Args:
        model_name: The model's directory name under `--models`, and the name of its plot. A `random_state` other
            than 0 is appended, as in `ocr-deep-0-seed2`.
        estimator: The unfitted estimator.
        train_split: The training data.
        test_split: The data for `--plot`.
        **fit_arguments: Further arguments of `fit`.

    Returns:
        The fitted estimator, and the seconds spent in `fit`.
    """
    model_name = _append_seed(model_name, estimator.random_state)
    model_path = Path(_MODELS_FLAG.value) / model_name if _MODELS_FLAG.value else None
    training_seconds = 0.0
    if _RESTORE_FLAG.value:
        if model_path is None:
            raise app.UsageError("--restore needs --models")
        estimator = dscrf_jax.load(model_path)
    else:
        _, training_seconds = time_call(lambda: estimator.fit(train_split.X, train_split.y, **fit_arguments))
        if model_path is not None:
            estimator.save(model_path)
    plot_data = (test_split.X, test_split.y) if test_split else (train_split.X,)
    _save_figure(model_name, plots.overview, estimator, *plot_data)
    return estimator, training_seconds


def time_call[T](function: Callable[..., T], *arguments: object) -> tuple[T, float]:
    """Returns the function's output and its wall-clock seconds."""
    start_time = time.perf_counter()
    return_value = function(*arguments)
    return return_value, time.perf_counter() - start_time


def save_plot(plot_name: str, create_figure: Callable[..., Any], *arguments: object) -> None:
    """Saves `create_figure(*arguments)` as a PNG file if `--plot` is given. A `--seed` other than 0 is appended."""
    _save_figure(_append_seed(plot_name, get_seed()), create_figure, *arguments)


def _save_figure(plot_name: str, create_figure: Callable[..., Any], *arguments: object) -> None:
    if _PLOT_FLAG.value:
        file_stem = "-".join(re.findall(r"[a-z0-9_]+", plot_name.lower()))
        plots.save(create_figure(*arguments), Path(_PLOT_FLAG.value) / f"{file_stem}.png")


def split_train_dev(split: Split) -> tuple[Split, Split]:
    """Holds out the last fifth of a training set that has no development split."""
    train_size = len(split) * 4 // 5
    return split.take(range(train_size)), split.take(range(train_size, len(split)))


def format_confidence_interval(proportion: float, sample_count: int) -> str:
    """Formats the half-width of a proportion's 95% normal interval, in percentage points."""
    return f"±{196 * (proportion * (1 - proportion) / sample_count) ** 0.5:.1f}"


def format_header(*column_names: str) -> str:
    """Formats the two header lines of a Markdown table."""
    return f"{format_row(*column_names)}\n{format_row(*['---'] * len(column_names))}"


def format_row(*cells: object) -> str:
    """Formats a row of a Markdown table, with two decimals for a float."""
    cell_texts = [f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells]
    return f"| {' | '.join(cell_texts)} |"


def print_header(*column_names: str) -> None:
    """Prints `format_header`."""
    print(format_header(*column_names), flush=True)


def print_row(*cells: object) -> None:
    """Prints `format_row`."""
    print(format_row(*cells), flush=True)


def _add_shared_flags_to_help(has_model_flags: bool) -> None:
    """Declares the flags of this package's modules as key flags of the main module, since `--help` lists only those."""
    shared_flags = [_MODEL_FLAGS[name] for name in _MODEL_FLAGS] if has_model_flags else []
    for module_name, module_flags in flags.FLAGS.flags_by_module_dict().items():
        if module_name.startswith(f"{__package__}."):
            shared_flags += module_flags
    for flag in shared_flags:
        flags.FLAGS.register_key_flag_for_module(sys.argv[0], flag)


def run_main(main: Callable[[], None], *, has_model_flags: bool = True) -> None:
    """Parses the flags and calls `main`. A `DscrfError` ends the process with its message and no traceback.

    Args:
        main: The runner's entry point.
        has_model_flags: Whether the runner takes `--models`, `--restore` and `--plot`.
    """
    if has_model_flags:
        flags.FLAGS.append_flag_values(_MODEL_FLAGS)
    _add_shared_flags_to_help(has_model_flags)

    def configure_and_run(arguments: list[str]) -> None:
        if len(arguments) > 1:
            raise SystemExit(f"unexpected argument {arguments[1]!r}; this runner takes only flags, which --help lists")
        if not flags.FLAGS["verbosity"].present:
            logging.set_verbosity(logging.WARNING)  # Orbax logs every step of a save.
        if _PLOT_FLAG.value:
            Path(_PLOT_FLAG.value).mkdir(parents=True, exist_ok=True)
            plots.check_target(Path(_PLOT_FLAG.value) / "any.png")
        main()

    try:
        app.run(configure_and_run)
    except dscrf_jax.DscrfError as error:
        raise SystemExit(str(error)) from None
