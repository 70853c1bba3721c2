"""The entry point of `dscrf`: the table of commands, and the conversion of errors to messages and exit statuses."""

import atexit
import contextlib
import dataclasses
import gc
import io
import os
import pkgutil
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from dscrf_jax.cli import _export_options, _options, _system_options
from dscrf_jax.cli._parser import Command, CommandGroup, parse_arguments
from dscrf_jax.errors import DscrfError, DscrfWarning

_DEVICE_FLAGS = tuple(field.name for field in dataclasses.fields(_options.DeviceOptions))
# The commands that import JAX only if their model needs it, or never.
_OPTIONS_WITHOUT_JAX = (_options.ScoreOptions, _options.TagOptions, _options.EvalOptions)

COMMANDS: dict[str, Command | CommandGroup] = {
    "demo": Command("train a linear and a deep CRF on handwritten dates", _options.DemoOptions, "demo:run_demo"),
    "train": Command(
        "train a tagger on labelled text, a time series or frames", _options.TrainOptions, "train:train_tagger"
    ),
    "tag": Command("label a file with a saved tagger", _options.TagOptions, "tag:tag_file"),
    "eval": Command("score a saved tagger on a labelled file", _options.EvalOptions, "eval:evaluate_tagger"),
    "crossval": Command(
        "estimate a tagger's scores by cross-validation", _options.CrossvalOptions, "crossval:cross_validate"
    ),
    "score": Command("score a file of gold and predicted labels", _options.ScoreOptions, "score:score_file"),
    "inspect": Command("print a saved model's layers and weights", _options.InspectOptions, "inspect:inspect_model"),
    "convert": Command("import a CRFsuite, CRF++ or Wapiti model", _options.ConvertOptions, "convert:convert_model"),
    "export": Command(
        "write a tagger as a portable or a CRFsuite model", _export_options.ExportOptions, "export:export_model"
    ),
    "classify": CommandGroup(
        "classify recordings or arrays: train, predict, eval, export",
        {
            "train": Command("train a classifier", _system_options.ClassifyTrainOptions, "classify:train_classifier"),
            "predict": Command(
                "print each file's label",
                _system_options.ClassifyPredictOptions,
                "classify:predict_labels",
                ignored_flags=_DEVICE_FLAGS,
            ),
            "eval": Command(
                "print the accuracy",
                _system_options.ClassifyEvalOptions,
                "classify:evaluate_classifier",
                ignored_flags=_DEVICE_FLAGS,
            ),
            "export": Command(
                "write each file's hidden posteriors",
                _system_options.ClassifyExportOptions,
                "classify:export_posteriors",
                ignored_flags=(*_DEVICE_FLAGS, "json"),
            ),
        },
    ),
    "image": CommandGroup(
        "classify small images, such as digits: train, predict, eval, show",
        {
            "train": Command("train a classifier", _system_options.ImageTrainOptions, "image:train_classifier"),
            "predict": Command("print each image's label", _system_options.ImagePredictOptions, "image:predict_labels"),
            "eval": Command("print the accuracy", _system_options.ImageEvalOptions, "image:evaluate_classifier"),
            "show": Command(
                "plot the prototypes, or one image's alignment",
                _system_options.ImageShowOptions,
                "image:plot_model",
                ignored_flags=("labels", "encoding", "json"),
            ),
        },
    ),
    "speech": CommandGroup(
        "recognise and force-align speech: train, decode, align, eval",
        {
            "train": Command("train a recogniser", _system_options.SpeechTrainOptions, "speech:train_recognizer"),
            "decode": Command("transcribe recordings", _system_options.SpeechDecodeOptions, "speech:decode_recordings"),
            "align": Command(
                "print word or phone times", _system_options.SpeechAlignOptions, "speech:align_recordings"
            ),
            "eval": Command(
                "print the word error rate", _system_options.SpeechEvalOptions, "speech:evaluate_recognizer"
            ),
        },
    ),
    "align": Command("align the words of parallel sentences", _system_options.AlignOptions, "align:align_sentences"),
    "translate": CommandGroup(
        "phrase-based translation: train, run, eval, export",
        {
            "train": Command("train a translator", _system_options.TranslateTrainOptions, "translate:train_translator"),
            "run": Command("translate text", _system_options.TranslateRunOptions, "translate:translate_file"),
            "eval": Command(
                "print BLEU and TER", _system_options.TranslateEvalOptions, "translate:evaluate_translator"
            ),
            "export": Command(
                "write the phrase table and the language model",
                _system_options.TranslateExportOptions,
                "translate:export_tables",
                ignored_flags=("encoding",),
            ),
        },
    ),
}

# A corpus is millions of small lists without cycles, which the garbage collector would otherwise scan repeatedly.
_GC_ALLOCATION_THRESHOLD = 1_000_000

_ERROR_STATUS = 1
_INTERRUPT_STATUS = 130  # 128 + SIGINT
_BROKEN_PIPE_STATUS = 141  # 128 + SIGPIPE


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the `dscrf` command.

    Args:
        arguments: The command line without the program's name. The default is `sys.argv[1:]`.

    Raises:
        SystemExit: With status 1 after an error, whose message is printed on standard error; with 130 after an
            interrupt; and with 141 if the reader of standard output has closed the pipe.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        with _print_warnings():
            _run_command(sys.argv[1:] if arguments is None else arguments)
        sys.stdout.flush()
    except DscrfError as error:
        _exit_with_error(str(error))
    except KeyboardInterrupt:
        raise SystemExit(_INTERRUPT_STATUS) from None
    except BrokenPipeError:
        _discard_output()
        raise SystemExit(_BROKEN_PIPE_STATUS) from None
    except ModuleNotFoundError as error:
        _exit_with_error(
            f"this needs the package {error.name}, which is not installed; install dscrf-jax with its dependencies. "
            "An installation without JAX runs only dscrf tag and dscrf eval with a portable file, and dscrf score"
        )
    except MemoryError as error:
        _exit_with_error(f"out of memory: {error}".removesuffix(": "))
    except OSError as error:  # Readers and model storage report their own errors, so this is usually a full disk.
        try:
            sys.stdout.flush()
        except OSError:
            _discard_output()
        _exit_with_error(f"{error.filename or 'input or output failed'}: {error.strerror or error}")


def _run_command(arguments: Sequence[str]) -> None:
    if list(arguments) == ["--version"]:
        from importlib import metadata  # It is slow to import.

        print(f"dscrf {metadata.version('dscrf-jax')}")
        return
    parse_result = parse_arguments(COMMANDS, arguments)
    if parse_result is None:
        return
    command, options = parse_result
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    atexit.register(gc.freeze)  # This skips the final collection at exit.
    if not isinstance(options, _OPTIONS_WITHOUT_JAX):
        from dscrf_jax.cache import enable_compilation_cache

        enable_compilation_cache()
    run_command = pkgutil.resolve_name(f"dscrf_jax.cli.{command.entry_point}")
    run_command(options)


def _exit_with_error(message: str) -> NoReturn:
    print(f"dscrf: {message}", file=sys.stderr)
    raise SystemExit(_ERROR_STATUS) from None


def _discard_output() -> None:
    """Redirects standard output to the null device, so that the flush at exit does not fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextlib.contextmanager
def _print_warnings() -> Iterator[None]:
    """Prints each `DscrfWarning` as one line, without its source location."""

    def show_warning(message: Warning | str, *arguments: Any, **keyword_arguments: Any) -> None:
        if isinstance(message, DscrfWarning):
            print(f"dscrf: warning: {message}", file=sys.stderr)
        else:
            show_other_warning(message, *arguments, **keyword_arguments)

    with warnings.catch_warnings(action="always", category=DscrfWarning):
        show_other_warning = warnings.showwarning
        warnings.showwarning = show_warning
        yield
