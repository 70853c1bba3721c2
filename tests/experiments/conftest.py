"""Runs a runner as `python -m` would, but in this process."""

import re
import runpy
import sys

import pytest
from absl import app, flags, logging
from absl.testing import flagsaver

from experiments import _common


@pytest.fixture
def isolated_flags(monkeypatch):
    """Removes the flags that a test defines, and keeps absl from replacing the process's log handlers."""
    monkeypatch.setattr(logging, "use_absl_handler", lambda: None)
    monkeypatch.setattr(logging, "set_verbosity", lambda level: None)
    app.define_help_flags()
    with flagsaver.flagsaver():
        # Another test may have imported a runner, whose flags would be defined twice.
        for module_name in [name for name in sys.modules if re.fullmatch(r"experiments\.[a-z]\w*", name)]:
            for flag in flags.FLAGS.get_flags_for_module(module_name):
                delattr(flags.FLAGS, flag.name)
            if not hasattr(sys.modules[module_name], "__path__"):
                monkeypatch.delitem(sys.modules, module_name)
        yield
    for name in _common._MODEL_FLAGS:
        _common._MODEL_FLAGS[name].unparse()


@pytest.fixture
def run_runner(isolated_flags, monkeypatch):
    """Runs a runner, and returns the argument of its `SystemExit`."""

    def run(runner_name, *arguments):
        monkeypatch.setattr(sys, "argv", [runner_name, *arguments])
        with pytest.raises(SystemExit) as exit_request:
            runpy.run_module(f"experiments.{runner_name}", run_name="__main__", alter_sys=True)
        return exit_request.value.code

    return run
