"""Runs the `dscrf` command, in this process or in a new one."""

import contextlib
import io
import json
import os
import subprocess
import sys
from typing import NamedTuple

import pytest

from dscrf_jax.cli.main import main

TIMEOUT_SECONDS = 300

slow_test = pytest.mark.skipif(not os.environ.get("DSCRF_SLOW_TESTS"), reason="DSCRF_SLOW_TESTS is not set")


class CommandResult(NamedTuple):
    exit_status: int
    stdout: str
    stderr: str


def run_command(*arguments, output_encoding="utf-8"):
    """Runs the command in this process. Unlike the `dscrf` fixture, it works with Hypothesis and in any scope."""
    stdout = io.TextIOWrapper(io.BytesIO())
    stderr = io.StringIO()
    exit_status = 0
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            main(list(map(str, arguments)))
        except SystemExit as exit_request:
            exit_status = exit_request.code
    stdout.flush()
    return CommandResult(exit_status, stdout.buffer.getvalue().decode(output_encoding), stderr.getvalue())


def get_output(*arguments, output_encoding="utf-8"):
    """Returns the standard output of a command that must succeed."""
    command_result = run_command(*arguments, output_encoding=output_encoding)
    assert command_result.exit_status == 0, command_result.stderr
    return command_result.stdout


def get_json_output(*arguments):
    return json.loads(get_output(*arguments, "--json"))


def get_error(*arguments):
    """Returns the standard error of a command that must exit with status 1 and print no result."""
    command_result = run_command(*arguments)
    assert (command_result.exit_status, command_result.stdout) == (1, ""), command_result
    return command_result.stderr


def start_python(*arguments, **environment):
    """Starts an interpreter on the CPU, with pipes for its three streams."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
        encoding="utf-8",
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def start_command(*arguments, **environment):
    return start_python("-m", "dscrf_jax", *arguments, **environment)


def wait_for_exit(process, expected_status=0, stdin=None):
    """Returns the result of a process, which must exit with `expected_status`."""
    try:
        stdout, stderr = process.communicate(stdin, timeout=TIMEOUT_SECONDS)
    finally:
        process.kill()
    assert process.returncode == expected_status, (process.returncode, stderr)
    return CommandResult(process.returncode, stdout, stderr)
