"""Parsing of the command line. No command is run."""

import dataclasses
import pkgutil
import re
import shlex
import typing

import pytest

from dscrf_jax import Aligner, ImageClassifier, InputError, Recogniser, Translator, io, speech, translation, vision
from dscrf_jax.cli import _options, _system_options
from dscrf_jax.cli._parser import CommandGroup, list_options, parse_arguments
from dscrf_jax.cli.main import COMMANDS
from dscrf_jax.estimators import PRESETS
from tests.cli.runner import get_error, get_output, start_python, wait_for_exit

COMMANDS_BY_FULL_NAME = {
    f"{name} {action_name}".strip(): action
    for name, command in COMMANDS.items()
    for action_name, action in (command.actions if isinstance(command, CommandGroup) else {"": command}).items()
}

DEVICE_FLAGS = "--devices all --distributed --coordinator host:29500 --processes 2 --process_id 1"
SEARCH_FLAGS = "--reordering itg --limit 4 --beam 50 --options 5 --rescore 3"
COMMON_FLAGS = "--encoding latin-1 --json"
PLOT_FLAG = "--plot plot.svg"

# Every flag of the released manual, with a value. A command has several lines if its flags exclude each other.
RELEASED_COMMAND_LINES = {
    "demo": [f"--model m {PLOT_FLAG}"],
    "train": [
        "--train t --model m --preset stacked --dev d --template p --gazetteer g --c1 0.5 --c2 2.0 --pairs seen "
        "--min_freq 2 --algorithm l2sgd --max_iterations 9 --label_column 0 --constraints BIO --partial "
        "--class_weight balanced --checkpoint c --stream --scratch s --hash_bits 20 --seed 3 --format crfsuite "
        f"{DEVICE_FLAGS} {COMMON_FLAGS} {PLOT_FLAG}",
        "--train t --model m --warm_start w",
    ],
    "tag": [
        "file --model m --confidence --marginals --spans --probability --entropy --nbest 2 --samples 3 --seed 4 "
        f"--posterior --pinned --format text {COMMON_FLAGS}",
        f"--model m {PLOT_FLAG}",
    ],
    "eval": [f"file --model m --format conllu {COMMON_FLAGS} {PLOT_FLAG}"],
    "crossval": [
        "--train t --folds 3 --group_column g --sequence_columns a,b --categorical_columns c --label_names n "
        f"--skip_malformed --errors --html errors.html {COMMON_FLAGS} {PLOT_FLAG}"
    ],
    "score": [f"file --format table {COMMON_FLAGS} {PLOT_FLAG}", "--format jsonl"],
    "inspect": [f"--model m --top 5 --dump --json {PLOT_FLAG}"],
    "convert": ["--crfsuite f --model m --encoding latin-1", "--crfpp f --model m", "--wapiti f --model m"],
    "export": ["--model m --format crfsuite --output o --boundary_attributes"],
    "classify train": [f"--train t --model m {DEVICE_FLAGS} {COMMON_FLAGS} {PLOT_FLAG}"],
    "classify predict": [f"file --model m {COMMON_FLAGS}"],
    "classify eval": [f"file --model m {COMMON_FLAGS} {PLOT_FLAG}"],
    "classify export": ["file --model m --output o --encoding latin-1"],
    "image train": [
        "--train t --model m --labels l --method gaussians --features grey --warp 1 --side 16 --window 1 "
        f"--components 3 --tying moved --criterion mce --epochs 2 {COMMON_FLAGS} {PLOT_FLAG}"
    ],
    "image predict": [f"file --model m --labels l {COMMON_FLAGS}"],
    "image eval": [f"file --model m --labels l {COMMON_FLAGS} {PLOT_FLAG}"],
    "image show": ["--model m --output o", "file --model m --output o"],
    "speech train": [
        "--manifest f --lexicon l --model m --lm a --stages sat --untranscribed u --held_out 0.2 --beam 9.0 "
        f"{COMMON_FLAGS} {PLOT_FLAG}"
    ],
    "speech decode": [f"--model m --manifest f --lexicon l --lm a --beam 9.0 --nbest 2 {COMMON_FLAGS}"],
    "speech align": [f"--model m --manifest f --lexicon l --tier phones --textgrids g {COMMON_FLAGS}"],
    "speech eval": [f"--model m --manifest f --lexicon l --lm a --beam 9.0 {COMMON_FLAGS}"],
    "align": [
        "--source s --target t --model m --train --schedule ibm1:3 --agreement --lowercase --prefix 0 --decoding union "
        f"--threshold 0.5 --max_length 99 --gold g --plot_line 3 {COMMON_FLAGS} {PLOT_FLAG}",
        "file --model m",
    ],
    "translate train": [
        "--source s --target t --dev_source d --dev_target e --model m --symmetrisation union --longest 3 --order 2 "
        f"--rounds 1 --links l --lm a {SEARCH_FLAGS} {COMMON_FLAGS} {PLOT_FLAG}",
        "--source s --target t --model m --phrase_table p --orientations o",
    ],
    "translate run": [f"file --model m --keyed --nbest 2 {SEARCH_FLAGS} --encoding latin-1"],
    "translate eval": [f"--model m --source s --target t {SEARCH_FLAGS} {COMMON_FLAGS}"],
    "translate export": ["--model m --phrase_table p --orientations o --lm a"],
}


def parse_options(command_line):
    _, options = parse_arguments(COMMANDS, shlex.split(command_line))
    return options


def get_flag_names(help_text):
    return set(re.findall(r"^  --(\w+)", help_text, re.MULTILINE))


def get_help_texts(options_class):
    return {option.name: option.flag.help for option in list_options(options_class)}


def get_choices(options_class, flag_name):
    [value_type] = [option.value_type for option in list_options(options_class) if option.name == flag_name]
    return set(typing.get_args(value_type))


@pytest.mark.parametrize("command_name", RELEASED_COMMAND_LINES)
def test_released_flags_are_parsed_and_listed_in_help(command_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    listed_flags = get_flag_names(get_output(*command_name.split(), "--help"))
    for arguments in RELEASED_COMMAND_LINES[command_name]:
        options = parse_options(f"{command_name} {arguments}")
        assert ("file" in dataclasses.astuple(options)) == arguments.startswith("file")
        for flag_name, expected_text in re.findall(r"--(\w+)(?: ([^-]\S*))?", arguments):
            parsed_value = getattr(options, flag_name)
            assert (",".join(parsed_value) if isinstance(parsed_value, tuple) else str(parsed_value)) == (
                expected_text or "True"
            )
            assert flag_name in listed_flags


def test_every_command_has_pinned_flags_and_an_entry_point_of_its_options():
    assert COMMANDS_BY_FULL_NAME.keys() == RELEASED_COMMAND_LINES.keys()
    for action in COMMANDS_BY_FULL_NAME.values():
        entry_point = pkgutil.resolve_name(f"dscrf_jax.cli.{action.entry_point}")
        assert typing.get_type_hints(entry_point)["options"] is action.options_class


def test_action_help_lists_only_its_own_flags():
    expected_flags = {"model", "phrase_table", "orientations", "lm"}
    assert get_flag_names(get_output("translate", "export", "--help")) == expected_flags


@pytest.mark.parametrize("command_line", ["", "help", "-h", "--help"])
def test_top_level_help_lists_the_commands(command_line):
    assert set(re.findall(r"^    (\w+)", get_output(*command_line.split()), re.MULTILINE)) == COMMANDS.keys()


def test_help_is_printed_despite_invalid_flags():
    assert get_output("train", "--c3", "-h").startswith("usage: dscrf train --train FILE --model DIR")
    assert get_output("speech", "--help").startswith("usage: dscrf speech train|decode|align|eval")


def test_help_imports_neither_jax_nor_numpy():
    python_code = (
        "import sys; from dscrf_jax.cli.main import main\n"
        "for command_name in sys.argv[1:]: main([*command_name.split(), '--help'])\n"
        "print({'jax', 'numpy'} & sys.modules.keys())"
    )
    help_output = wait_for_exit(start_python("-c", python_code, "", "speech", *COMMANDS_BY_FULL_NAME)).stdout
    assert help_output.count("usage: ") == len(COMMANDS_BY_FULL_NAME) + 2
    assert help_output.endswith("set()\n")


@pytest.mark.parametrize(
    ("command_line", "flag_name", "expected_value"),
    [
        ("tag --model=a=b", "model", "a=b"),
        ("tag -model m", "model", "m"),
        ("tag --model -m", "model", "-m"),
        ("tag --model a --model b", "model", "b"),
        ("tag --model m --json=false", "json", False),
        ("tag --model m --json=True", "json", True),
        ("tag --model m --json=1 --nojson", "json", False),
        ("tag --json false --model m", "file", "false"),
        ("tag --model m -", "file", "-"),
        ("tag --model m -- --file", "file", "--file"),
        ("score --label_column -1", "label_column", "-1"),
        ("train --train - --model m --gazetteer a,b --gazetteer=c", "gazetteer", ("a,b", "c")),
        (
            """train --train t --model m --feature_columns 'word,"a,b", pos'""",
            "feature_columns",
            ("word", "a,b", "pos"),
        ),
        ("speech train --manifest f --lexicon l --model m --stages=", "stages", ()),
        ("align f", "agreement", None),
        ("align f --noagreement", "agreement", False),
        ("align f --lowercase=f", "lowercase", False),
        ("translate --model train --keyed run --beam 5 f", "file", "f"),
        ("classify predict --devices 2 f --distributed --model m", "manifest", "f"),
        ("image show --json --model m --output o", "image", None),
    ],
)
def test_absl_flag_syntax_is_accepted(command_line, flag_name, expected_value):
    assert getattr(parse_options(command_line), flag_name) == expected_value


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("trian", "there is no command 'trian'"),
        ("train --train t", "required: --model; usage: dscrf train --train FILE --model DIR"),
        ("train --train t --model m --c3 1", "unknown flag --c3"),
        ("train --train t --mod m", "unknown flag --mod; did you mean --model"),
        ("train --train t --model", "--model requires a value"),
        ("train --train t --model m --c2 -1", "--c2 must be a finite number >= 0, got -1"),
        ("train --train t --model m --hash_bits 31", "--hash_bits must be an integer from 1 to 30"),
        ("train --train t --model m --seed x", "--seed: invalid int value"),
        ("train --train t --model m --preset shallow", "--preset: invalid choice"),
        ("train --train t --model m --json=maybe", "--json must be true or false"),
        ("train --train t --model m --nomodel", "unknown flag --nomodel"),
        ("train --train t --model m --scratch .", "--scratch requires --stream"),
        ("train --train t --model m --warm_start w --pairs all", "takes no --pairs"),
        ("tag --model m --pinned --plot a.png", "--plot cannot be combined with --pinned"),
        ("eval --model m", "usage: dscrf eval --model DIR FILE"),
        ("eval --model m a b", "unrecognized arguments: b"),
        ("convert --model m", "exactly one of --crfsuite, --crfpp and --wapiti"),
        ("speech --model m", "the action is missing"),
        ("speech decod", "there is no action 'decod'"),
        (
            "speech align --model m --manifest f --lm a",
            "align does not take --lm, which is for train or decode or eval",
        ),
        ("translate export --model m", "--phrase_table or --lm is required"),
    ],
)
def test_invalid_command_line_gives_one_message_and_status_1(command_line, expected_message):
    [line] = get_error(*shlex.split(command_line)).splitlines()
    assert line.startswith("dscrf: ")
    assert expected_message in line
    with pytest.raises(InputError):
        parse_options(command_line)


@pytest.mark.parametrize(
    ("settings_class", "estimator_class"),
    [
        (_system_options.AlignerSettings, Aligner),
        (_system_options.TranslatorSettings, Translator),
        (_system_options.RecognizerSettings, Recogniser),
        (_system_options.ImageClassifierSettings, ImageClassifier),
    ],
)
def test_help_states_the_estimator_defaults(settings_class, estimator_class):
    for flag_name, help_text in get_help_texts(settings_class).items():
        default_value = getattr(estimator_class(), flag_name)
        if default_value is not None:
            assert help_text.endswith(
                f"(default: {','.join(default_value) if isinstance(default_value, tuple) else default_value})"
            )


def test_help_states_the_library_choices():
    assert get_choices(_options.TrainOptions, "format") == set(io.FORMATS)
    assert get_choices(_options.TrainOptions, "preset") == set(PRESETS)
    for settings_class, flag_name, choices in [
        (_system_options.AlignerSettings, "decoding", translation.DECODING_METHODS),
        (_system_options.TranslatorSettings, "symmetrisation", translation.DECODING_METHODS),
        (_system_options.TranslatorSettings, "reordering", translation.REORDERING_CONSTRAINTS),
        (_system_options.RecognizerSettings, "stages", speech.STAGES),
        (_system_options.ImageClassifierSettings, "method", vision.METHODS),
    ]:
        assert set(choices) <= set(re.findall(r"[\w-]+", get_help_texts(settings_class)[flag_name]))


def test_flag_without_a_value_does_not_consume_the_next_flag(dscrf):
    exit_status, _, messages = dscrf("train", "--train", "train.txt", "--model", "--json")
    assert exit_status == 1
    assert "--model requires a value, but --json follows it" in messages


def test_hyphenated_negation_suggests_the_negated_flag(dscrf):
    assert "did you mean --noconfidence?" in dscrf("tag", "--no-confidence")[2]
