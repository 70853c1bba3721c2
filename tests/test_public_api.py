"""Pins the names and parameters that the released manual documents.

A line of `released_api.txt` is `module:name` and, for a callable, its parameters. `=` marks one that has a default.
"""

import functools
import importlib
import inspect
from inspect import Parameter
from pathlib import Path

RELEASED_API = Path(__file__).with_name("released_api.txt").read_text(encoding="utf-8").splitlines()


def check_entry(entry):
    """Raises unless every call that the released signature accepts still binds to the same parameters."""
    qualified_name, _, parameter_list = entry.removesuffix(")").partition("(")
    module_name, attribute_path = qualified_name.split(":")
    api_object = functools.reduce(getattr, attribute_path.split("."), importlib.import_module(module_name))
    if "(" not in entry:
        return
    signature = inspect.signature(api_object)
    signature = signature.replace(parameters=[value for name, value in signature.parameters.items() if name != "self"])
    released_parameters = [parameter for parameter in parameter_list.split(", ") if parameter]
    first_star = next(
        (index for index, parameter in enumerate(released_parameters) if parameter.startswith("*")),
        len(released_parameters),
    )
    released_positional = [parameter.rstrip("=") for parameter in released_parameters[:first_star]]
    current_positional = [
        name for name, value in signature.parameters.items() if value.kind == Parameter.POSITIONAL_OR_KEYWORD
    ]
    assert current_positional[: len(released_positional)] == released_positional
    named_parameters = [parameter for parameter in released_parameters if not parameter.startswith("*")]
    assert {parameter.rstrip("=") for parameter in named_parameters} <= signature.parameters.keys()
    signature.bind(**{parameter: None for parameter in named_parameters if not parameter.endswith("=")})


def test_released_names_keep_their_import_paths_and_parameters():
    failures = []
    for entry in RELEASED_API:
        try:
            check_entry(entry)
        except (AssertionError, AttributeError, ImportError, TypeError) as error:
            failures.append(f"{entry}: {error!r}")
    assert len(RELEASED_API) > 300
    assert not failures, "\n".join(failures)
