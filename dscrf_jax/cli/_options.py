"""The options of the tagging commands, and the flags that several commands share.

The docstring of a command's dataclass is its description in `--help`. Its `__post_init__` checks the rules that involve
several flags and no file. A default of None leaves the choice to the library. This module must not import JAX or NumPy,
so it repeats a few of the library's choices and defaults; `tests/cli/test_flags.py` compares them.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from dscrf_jax.cli._parser import Flag, UsageError
from dscrf_jax.errors import InputError


def _check_plot_path(path: str) -> None:
    from dscrf_jax import plots

    plots.check_target(path)


def _check_page_path(path: str) -> None:
    """The suffix keeps a mistyped command from replacing a data file."""
    if Path(path).suffix.lower() not in (".html", ".htm") or not Path(path).parent.is_dir():
        raise InputError(f"--html must be a .html file in an existing directory, got {path}")


def create_plot_flag(plot_description: str) -> Flag:
    """Returns a `--plot` flag, which rejects an unusable path before the command starts."""
    return Flag(f"plot {plot_description} to a .png, .svg or .pdf file", "FILE", check_value=_check_plot_path)


def collect_settings(options: object, settings_class: type) -> dict[str, Any]:
    """Returns the fields of `settings_class`, a base class of `options`, that the command line sets."""
    values_by_field = {field.name: getattr(options, field.name) for field in dataclasses.fields(settings_class)}
    return {field_name: value for field_name, value in values_by_field.items() if value is not None}


def find_set_flag(options: object, flag_names: Sequence[str]) -> str | None:
    """Returns the first of these flags whose value differs from its default, if any."""
    return next(
        (flag_name for flag_name in flag_names if getattr(options, flag_name) != getattr(type(options), flag_name)),
        None,
    )


InputModel = Annotated[str, Flag("the directory of a saved model", "DIR")]
InputTagger = Annotated[str, Flag("the directory of a saved tagger, or its portable file", "DIR")]
OutputModel = Annotated[str, Flag("the directory to save the model to; a model in it is replaced", "DIR")]
Encoding = Annotated[str, Flag("the encoding of text files (default: utf-8)")]
JsonOutput = Annotated[bool, Flag("print one JSON object")]
ConfusionPlot = Annotated[str | None, create_plot_flag("the confusion matrix")]
TrainingFile = Annotated[str, Flag("labelled text, a time series, .npz frames, or - for standard input", "FILE")]
LabelColumn = Annotated[str | None, Flag("the label column, by name or by index from 0, or its JSON key", "COLUMN")]
PartialLabels = Annotated[bool, Flag("accept partial labels: ? is unknown, and A|B is either A or B")]
FileFormat = Annotated[
    Literal["columns", "conllu", "crfsuite", "jsonl", "series", "table", "text"] | None,
    Flag("the file format; by default it is detected from the first lines and the file name"),
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    """The flags that distribute training over devices and processes."""

    devices: Annotated[str | None, Flag("the number of devices that share the data (default: one)", "N|all")] = None
    distributed: Annotated[bool, Flag("join the other processes of a Slurm, Open MPI or Cloud TPU job")] = False
    coordinator: Annotated[str | None, Flag("join other processes; process 0 listens here", "HOST:PORT")] = None
    bind_address: Annotated[str | None, Flag("with --coordinator, the address that process 0 binds to", "IP")] = None
    processes: Annotated[int | None, Flag("with --coordinator, the number of processes", minimum=1)] = None
    process_id: Annotated[int | None, Flag("with --coordinator, the index of this process, from 0", minimum=0)] = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaggerSettings:
    """The flags of `dscrf train` that are passed to the estimator under their own names."""

    c1: Annotated[float | None, Flag("the coefficient of the L1 penalty (default: 0)", minimum=0)] = None
    c2: Annotated[
        float | None,
        Flag("the coefficient of the L2 penalty (default: 0.25 for presets on text, else 1)", minimum=0),
    ] = None
    min_freq: Annotated[int | None, Flag("drop features that occur fewer than N times", minimum=0)] = None
    max_iterations: Annotated[int | None, Flag("the iteration limit of L-BFGS or --algorithm", minimum=1)] = None
    class_weight: Annotated[Literal["balanced"] | None, Flag("give every label the same total weight")] = None
    hash_bits: Annotated[int | None, Flag("hash the features into 2^N buckets", minimum=1, maximum=30)] = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputOptions:
    """The flags that say how a data file is read."""

    format: FileFormat = None
    encoding: Encoding = "utf-8"
    label_names: Annotated[
        str | None, Flag("the names of integer labels: a JSON or text file, or a list", "FILE|A,B")
    ] = None
    skip_malformed: Annotated[bool, Flag("skip and count a few malformed lines or bytes")] = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class ColumnOptions:
    """The flags that give the columns of a training file their roles."""

    label_column: LabelColumn = None
    feature_columns: Annotated[
        tuple[str, ...] | None, Flag("the columns that the default features read; for text, with the word first")
    ] = None
    group_column: Annotated[
        str | None, Flag("the column or JSON key of groups, which validation never splits", "COLUMN")
    ] = None
    sequence_columns: Annotated[tuple[str, ...], Flag("in a time series, the columns that identify a sequence")] = ()
    categorical_columns: Annotated[tuple[str, ...], Flag("in a time series, the columns whose numbers are codes")] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaggerJobOptions(InputOptions, ColumnOptions, TaggerSettings):
    """The flags that select the training data and the model, in `dscrf train` and `dscrf crossval`."""

    train: TrainingFile
    preset: Annotated[
        Literal["linear", "stacked", "deep"] | None,
        Flag("the architecture (default: deep, or linear with --template, --algorithm or --stream)"),
    ] = None
    template: Annotated[str | None, Flag("a CRF++ or Wapiti template that replaces the default features", "FILE")] = (
        None
    )
    gazetteer: Annotated[
        tuple[str, ...], Flag("a file with one word or phrase per line; repeatable", "FILE", is_repeatable=True)
    ] = ()
    pairs: Annotated[
        Literal["seen", "all"] | None, Flag("which attribute-label pairs and transitions get a weight")
    ] = None
    algorithm: Annotated[
        Literal["lbfgs", "l2sgd", "ap", "pa"] | None, Flag("train a linear CRF with this algorithm")
    ] = None
    constraints: Annotated[
        str | None, Flag("auto, none, BIO, BIOES, BILOU, or a file of allowed label pairs (default: auto)", "NAME|FILE")
    ] = None
    partial: PartialLabels = False
    seed: Annotated[int, Flag("the random seed (default: 0)", minimum=0)] = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodingOptions:
    """The flag that overrides the model's own choice of decoding."""

    posterior: Annotated[
        bool | None,
        Flag("minimise the expected number of label errors; --noposterior uses Viterbi (default: the model's)"),
    ] = None

    def get_decoding(self) -> Literal["viterbi", "posterior"] | None:
        """Returns the `decode` argument of the tagger."""
        if self.posterior is None:
            return None
        return "posterior" if self.posterior else "viterbi"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReportOptions:
    """The flags that select the outputs of an evaluation."""

    errors: Annotated[bool, Flag("list each wrong span in context: missed, spurious, boundary or type")] = False
    html: Annotated[
        str | None, Flag("write the scores and the errors to one HTML page", "FILE", check_value=_check_page_path)
    ] = None
    plot: ConfusionPlot = None
    json: JsonOutput = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainOptions(DeviceOptions, TaggerJobOptions):
    """Trains a tagger on labelled text, on a time series or on .npz frames, and saves it."""

    train: TrainingFile
    model: OutputModel
    dev: Annotated[
        str | None, Flag("labelled validation data, for the deep preset's early stopping; it is scored", "FILE")
    ] = None
    warm_start: Annotated[str | None, Flag("start from the weights and settings of this model", "DIR")] = None
    checkpoint: Annotated[str | None, Flag("save checkpoints here, and resume from them", "DIR")] = None
    stream: Annotated[bool, Flag("keep the corpus on disk instead of in memory; for a linear CRF or --preset deep")] = (
        False
    )
    scratch: Annotated[
        str | None, Flag("where --stream keeps the corpus (default: the temporary directory)", "DIR")
    ] = None
    plot: Annotated[str | None, create_plot_flag("the training curves, the states and the confusions on --dev")] = None
    json: JsonOutput = False

    def __post_init__(self) -> None:
        if self.scratch and not self.stream:
            raise InputError("--scratch requires --stream")
        if self.stream and self.preset == "deep" and self.group_column:
            raise InputError(
                "--stream does not hold out groups; replace --group_column by a --dev file of other groups"
            )
        column_flags = [field.name for field in dataclasses.fields(ColumnOptions)]
        warm_start_conflicting_flags = ("preset", "pairs", "algorithm", "hash_bits", *column_flags)
        if self.warm_start and (flag_name := find_set_flag(self, warm_start_conflicting_flags)):
            raise InputError(f"--warm_start keeps the saved model's settings, so it takes no --{flag_name}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TagOptions(InputOptions, DecodingOptions):
    """Prints each line of FILE with its predicted label, in the file's format and in batches as it is read.

    The flags from --confidence to --samples add columns after the label, or keys to a JSON line.
    For .npz frames, it prints one label per line. For raw text in JSON, it adds the spans with character offsets.
    """

    model: InputTagger
    file: Annotated[str, Flag("a text file or .npz frames (default: standard input)", "FILE", is_positional=True)] = "-"
    confidence: Annotated[bool, Flag("add the probability of each predicted label")] = False
    marginals: Annotated[bool, Flag("add the probability of every label")] = False
    spans: Annotated[bool, Flag("add the probability of each predicted span")] = False
    probability: Annotated[bool, Flag("add the probability of the predicted path")] = False
    entropy: Annotated[bool, Flag("add the entropy of the sequence's paths, in nats")] = False
    nbest: Annotated[int, Flag("add the N most probable paths, with their probabilities", minimum=0)] = 0
    samples: Annotated[int, Flag("add N paths sampled from the posterior", minimum=0)] = 0
    seed: Annotated[int, Flag("the random seed of --samples (default: 0)", minimum=0)] = 0
    segments: Annotated[bool, Flag("print the runs of one label: for a time series as a table, else as JSON")] = False
    pinned: Annotated[bool, Flag("keep the file's labels, and predict only where it has ? or A|B")] = False
    plot: Annotated[str | None, create_plot_flag("each layer's posteriors for the first sequence")] = None
    json: Annotated[bool, Flag("print one JSON object per sequence")] = False

    def __post_init__(self) -> None:
        if self.plot and self.pinned:
            raise InputError("--plot cannot be combined with --pinned, since it draws the posteriors without pins")

    @property
    def has_extra_outputs(self) -> bool:
        """Whether anything is requested besides the predicted labels."""
        output_flag_names = ("confidence", "marginals", "spans", "probability", "entropy", "nbest", "samples")
        return find_set_flag(self, output_flag_names) is not None


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalOptions(ReportOptions, InputOptions, DecodingOptions):
    """Scores a saved tagger on a labelled file, overall and for each label."""

    model: InputTagger
    file: Annotated[str, Flag("a labelled text file or .npz frames", "FILE", is_positional=True)]
    label_column: LabelColumn = None
    partial: PartialLabels = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class CrossvalOptions(ReportOptions, TaggerJobOptions):
    """Trains a tagger on all folds but one, in turn, and scores the held-out predictions. It saves no model.

    It prints the scores of eval, their 95% confidence intervals, and the scores of each fold.
    """

    train: TrainingFile
    folds: Annotated[int, Flag("the number of folds (default: 5)", minimum=2)] = 5


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoreOptions(InputOptions):
    """Scores a file whose last two columns are the gold and the predicted label, as conlleval does.

    It also reads the output of dscrf tag for any labelled file, and finds the gold column itself.
    For CoNLL-U and frames, use dscrf tag --json.
    """

    file: Annotated[str, Flag("the tagged file (default: standard input)", "FILE", is_positional=True)] = "-"
    label_column: Annotated[str | None, Flag("the gold column, by name or by index from 0", "COLUMN")] = None
    plot: ConfusionPlot = None
    json: JsonOutput = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class InspectOptions:
    """Describes a saved model: its layers, their sizes, and the largest and smallest weights of each."""

    model: InputModel
    top: Annotated[int, Flag("print the N largest and N smallest weights of each kind (default: 10)", minimum=0)] = 10
    dump: Annotated[bool, Flag("print every non-zero weight: layer, kind, feature, label, value")] = False
    plot: Annotated[str | None, create_plot_flag("the training curves and the transitions")] = None
    json: JsonOutput = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvertOptions:
    """Converts a model of CRFsuite, CRF++ or Wapiti to a dscrf model with the same predictions."""

    model: OutputModel
    crfsuite: Annotated[str | None, Flag("a CRFsuite model file", "FILE")] = None
    crfpp: Annotated[str | None, Flag("a CRF++ text model, as written by crf_learn -t", "FILE")] = None
    wapiti: Annotated[str | None, Flag("a Wapiti model file", "FILE")] = None
    encoding: Encoding = "utf-8"

    def __post_init__(self) -> None:
        if sum(map(bool, [self.crfsuite, self.crfpp, self.wapiti])) != 1:
            raise UsageError("exactly one of --crfsuite, --crfpp and --wapiti is required")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DemoOptions:
    """Trains a linear and a deep CRF on handwritten dates, prints their test errors, and saves and reloads one."""

    model: Annotated[str | None, Flag("keep the deep model in this directory", "DIR")] = None
    plot: Annotated[str | None, create_plot_flag("the deep model's training curves, states and confusions")] = None
