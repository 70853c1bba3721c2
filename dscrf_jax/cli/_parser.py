"""Builds the argparse subcommands from dataclasses of options, and parses a command line into one such dataclass.

A field is declared as `name: Annotated[type, Flag(...)] = default`, and becomes `--name`. Without a default it is
required. The type is `bool`, `int`, `float`, `str`, a `Literal` of choices, or `tuple[str, ...]` for a list.

The command also accepts the flag syntax of absl, which `_split_arguments` translates for argparse: `--noflag` and
`--flag=false`, one leading dash, values that start with one dash, and flags before the action.
"""

import argparse
import csv
import dataclasses
import inspect
import math
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, NoReturn

from dscrf_jax.errors import InputError

_PROGRAM_NAME = "dscrf"
_HELP_FLAGS = {"-h", "--help"}
_BOOLEANS_BY_TEXT = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_DEFAULT_METAVARS: dict[object, str] = {int: "N", float: "X", str: "NAME", tuple[str, ...]: "A,B"}


class UsageError(InputError):
    """The arguments do not match the command's synopsis, which `parse_arguments` appends to the message."""


class Flag(NamedTuple):
    """How a field of an options dataclass appears on the command line.

    Attributes:
        help: The text for `--help`.
        metavar: The name of the value in `--help`.
        minimum: The smallest valid number.
        maximum: The largest valid number.
        is_positional: The value is given without a flag.
        is_repeatable: A list is given by repeating the flag instead of with commas.
        check_value: Called with the value, if one is given, before the command starts. It raises to reject the value.
    """

    help: str
    metavar: str | None = None
    minimum: float = -math.inf
    maximum: float = math.inf
    is_positional: bool = False
    is_repeatable: bool = False
    check_value: Callable[[str], None] | None = None


class Command(NamedTuple):
    """A subcommand, such as `dscrf tag`, or an action of one, such as `dscrf speech train`.

    Attributes:
        summary: One line for the list of commands.
        options_class: The dataclass of its options, whose docstring is the description in `--help`.
        entry_point: The function in `dscrf_jax.cli` that takes those options, as `module:function`.
        ignored_flags: Flags of the other actions that this action accepts without effect and does not list.
    """

    summary: str
    options_class: type
    entry_point: str
    ignored_flags: tuple[str, ...] = ()


class CommandGroup(NamedTuple):
    """A subcommand whose first positional argument selects an action."""

    summary: str
    actions: Mapping[str, Command]


class Option(NamedTuple):
    """A field of an options dataclass. `value_type` is its annotation without `None`."""

    name: str
    value_type: Any
    flag: Flag
    is_required: bool


class _Parser(argparse.ArgumentParser):
    """Raises `UsageError` where argparse would print the usage and exit with status 2."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,  # The defaults are those of the dataclass.
            formatter_class=argparse.RawDescriptionHelpFormatter,
            **settings,
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def parse_arguments(
    commands: Mapping[str, Command | CommandGroup], arguments: Sequence[str]
) -> tuple[Command, object] | None:
    """Parses a command line.

    Args:
        commands: The subcommands, by name.
        arguments: The command line without the program's name.

    Returns:
        The selected command and an instance of its `options_class`, or None if help was requested and printed.

    Raises:
        InputError: The command, a flag or a value is invalid, or a required argument is missing.
    """
    root_parser = _Parser(
        prog=_PROGRAM_NAME,
        usage="dscrf COMMAND [flags]",
        epilog="dscrf COMMAND --help lists its flags. dscrf --version prints the version.",
    )
    command_parsers = _add_subparsers(root_parser, "COMMAND", commands)
    if not arguments or arguments[0] in (*_HELP_FLAGS, "help"):
        root_parser.print_help()
        return None
    command_name = arguments[0]
    if command_name not in commands:
        raise InputError(f"there is no command {command_name!r}; the commands are {', '.join(commands)}")

    command = commands[command_name]
    parser = command_parsers[command_name]
    is_help_requested = not _HELP_FLAGS.isdisjoint(arguments)
    flags, positionals = _split_arguments(
        [argument for argument in arguments[1:] if argument not in _HELP_FLAGS], command, is_help_requested
    )
    subcommand_names = [command_name]
    if isinstance(command, CommandGroup):
        parser.usage = f"{parser.prog} {'|'.join(command.actions)} [flags]"
        parser.epilog = f"{parser.prog} ACTION --help lists its flags."
        action_parsers = _add_subparsers(parser, "ACTION", command.actions)
        action_name = positionals.pop(0) if positionals else ""
        if action_name not in command.actions:
            if not is_help_requested:
                error_message = f"there is no action {action_name!r}" if action_name else "the action is missing"
                raise InputError(f"{error_message}; usage: {parser.usage}")
            parser.print_help()
            return None
        if not is_help_requested:
            flags = list(_select_action_flags(command, action_name, flags))
        subcommand_names.append(action_name)
        parser = action_parsers[action_name]
        command = command.actions[action_name]

    # Only the selected parser gets its flags, which keeps start-up short.
    _add_options(parser, command.options_class)
    if is_help_requested:
        parser.print_help()
        return None
    argparse_arguments = [*subcommand_names, *(argparse_flag for _, argparse_flag in flags)]
    if positionals:
        argparse_arguments += ["--", *positionals]
    try:
        namespace = root_parser.parse_args(argparse_arguments)
        option_values = {
            name: tuple(value) if isinstance(value, list) else value for name, value in vars(namespace).items()
        }
        _check_values(command.options_class, option_values)
        return command, command.options_class(**option_values)
    except UsageError as error:
        raise InputError(f"{error}; usage: {parser.usage}") from None


def list_options(options_class: type) -> list[Option]:
    """Returns the fields of an options dataclass, with the inherited ones last."""
    annotations = typing.get_type_hints(options_class, include_extras=True)
    options = []
    for field in dataclasses.fields(options_class):
        value_type, flag = typing.get_args(annotations[field.name])
        if typing.get_origin(value_type) in (typing.Union, types.UnionType):
            [value_type] = set(typing.get_args(value_type)) - {types.NoneType}
        options.append(Option(field.name, value_type, flag, is_required=field.default is dataclasses.MISSING))
    own_field_names = inspect.get_annotations(options_class)
    return sorted(options, key=lambda option: option.name not in own_field_names)


def _add_subparsers(
    parser: _Parser, metavar: str, commands: Mapping[str, Command | CommandGroup]
) -> dict[str, _Parser]:
    subparsers = parser.add_subparsers(title=f"{metavar.lower()}s", metavar=metavar, prog=parser.prog)
    return {name: subparsers.add_parser(name, help=command.summary) for name, command in commands.items()}


def _add_options(parser: _Parser, options_class: type) -> None:
    """Adds the arguments, the description and the synopsis of an options dataclass to `parser`."""
    synopsis_parts = [parser.prog]
    for option in list_options(options_class):
        _add_argument(parser, option)
        if option.flag.is_positional:
            synopsis_parts.append(str(option.flag.metavar) if option.is_required else f"[{option.flag.metavar}]")
        elif option.is_required:
            synopsis_parts.append(f"--{option.name} {option.flag.metavar}")
    parser.usage = " ".join([*synopsis_parts, "[flags]"])
    parser.description = inspect.getdoc(options_class)


def _add_argument(parser: _Parser, option: Option) -> None:
    flag_name, value_type, flag, is_required = option
    if flag.is_positional:
        parser.add_argument(flag_name, nargs=None if is_required else "?", metavar=flag.metavar, help=flag.help)
        return
    if value_type is bool:
        parser.add_argument(f"--{flag_name}", action="store_true", help=flag.help)
        parser.add_argument(f"--no{flag_name}", action="store_false", dest=flag_name, help=argparse.SUPPRESS)
        return
    conversion_arguments: dict[str, Any]
    if typing.get_origin(value_type) is Literal:
        conversion_arguments = {"choices": typing.get_args(value_type)}
    elif flag.is_repeatable:
        conversion_arguments = {"action": "append"}
    elif value_type == tuple[str, ...]:
        conversion_arguments = {"type": _parse_list}
    else:
        conversion_arguments = {"type": value_type}
    metavar = flag.metavar or _DEFAULT_METAVARS.get(value_type)
    parser.add_argument(f"--{flag_name}", required=is_required, metavar=metavar, help=flag.help, **conversion_arguments)


def _parse_list(text: str) -> tuple[str, ...]:
    """Splits a comma-separated list. An item that contains a comma is quoted as in CSV."""
    try:
        return tuple(item.strip() for item in next(csv.reader([text], strict=True)))
    except csv.Error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a comma-separated list: {error}") from None


def _get_flag_types(command: Command | CommandGroup) -> dict[str, object]:
    """Maps each flag of a command, or of any of its actions, to the type of its value."""
    actions = command.actions.values() if isinstance(command, CommandGroup) else [command]
    options = [option for action in actions for option in list_options(action.options_class)]
    return {option.name: option.value_type for option in options if not option.flag.is_positional}


def _split_arguments(
    arguments: Sequence[str], command: Command | CommandGroup, ignore_errors: bool
) -> tuple[list[tuple[str, str]], list[str]]:
    """Separates the flags from the positional arguments.

    Returns:
        The flags, each as its name and its spelling for argparse (`--name=value`, `--name` or `--noname`), and the
        positional arguments.
    """
    flag_types = _get_flag_types(command)
    flags: list[tuple[str, str]] = []
    positionals: list[str] = []
    remaining_arguments = iter(arguments)
    for argument in remaining_arguments:
        if argument == "--":
            positionals.extend(remaining_arguments)
        elif argument == "-" or not argument.startswith("-"):
            positionals.append(argument)
        else:
            try:
                flags.append(_read_flag(argument, remaining_arguments, flag_types))
            except InputError:
                if not ignore_errors:
                    raise
    return flags, positionals


def _read_flag(argument: str, remaining_arguments: Iterator[str], flag_types: Mapping[str, object]) -> tuple[str, str]:
    """Returns a flag's name and its spelling for argparse. Its value may be the next of `remaining_arguments`."""
    flag_name, separator, value_text = argument.removeprefix("-").removeprefix("-").partition("=")
    if flag_name not in flag_types:
        if not separator and flag_types.get(flag_name.removeprefix("no")) is bool:
            return flag_name.removeprefix("no"), f"--{flag_name}"
        raise InputError(_describe_unknown_flag(argument.partition("=")[0], flag_types))
    if flag_types[flag_name] is bool:
        is_enabled = _BOOLEANS_BY_TEXT.get(value_text.lower()) if separator else True
        if is_enabled is None:
            raise InputError(f"--{flag_name} must be true or false, got {value_text!r}")
        return flag_name, f"--{flag_name}" if is_enabled else f"--no{flag_name}"
    if separator:
        return flag_name, f"--{flag_name}={value_text}"
    next_argument = next(remaining_arguments, None)
    if next_argument is None:
        raise InputError(f"--{flag_name} requires a value")
    if next_argument.startswith("--"):
        raise InputError(
            f"--{flag_name} requires a value, but {next_argument} follows it; "
            f"if that is the value, write --{flag_name}={next_argument}"
        )
    return flag_name, f"--{flag_name}={next_argument}"


def _describe_unknown_flag(flag_spelling: str, flag_types: Mapping[str, object]) -> str:
    import difflib

    flag_name = flag_spelling.lstrip("-")
    if flag_types.get(flag_name.removeprefix("no-")) is bool:
        return f"unknown flag {flag_spelling}; did you mean --no{flag_name.removeprefix('no-')}?"
    similar_flags = [f"--{similar_name}" for similar_name in difflib.get_close_matches(flag_name, flag_types)]
    suggestion = f"did you mean {' or '.join(similar_flags)}?" if similar_flags else "--help lists the flags"
    return f"unknown flag {flag_spelling}; {suggestion}"


def _select_action_flags(
    group: CommandGroup, action_name: str, flags: Sequence[tuple[str, str]]
) -> Iterator[tuple[str, str]]:
    """Drops the flags that the action ignores, and rejects those that belong only to other actions."""
    flags_by_action = {name: _get_flag_types(action) for name, action in group.actions.items()}
    for name, argparse_flag in flags:
        if name in flags_by_action[action_name]:
            yield name, argparse_flag
        elif name not in group.actions[action_name].ignored_flags:
            other_actions = [other_name for other_name, action_flags in flags_by_action.items() if name in action_flags]
            raise InputError(f"{action_name} does not take --{name}, which is for {' or '.join(other_actions)}")


def _check_values(options_class: type, option_values: Mapping[str, Any]) -> None:
    """Applies each flag's range and `check_value` to the values on the command line."""
    from dscrf_jax import validation  # It imports NumPy, which `--help` does not need.

    for flag_name, value_type, flag, _ in list_options(options_class):
        if flag_name not in option_values:
            continue
        if flag.minimum > -math.inf:
            check_range = validation.check_integer if value_type is int else validation.check_number
            check_range(f"--{flag_name}", option_values[flag_name], flag.minimum, flag.maximum)
        if flag.check_value is not None:
            flag.check_value(option_values[flag_name])
