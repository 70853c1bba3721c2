"""Runs `dscrf`, and sends itself SIGKILL at a given step of saving the model.

Usage: kill_during_save.py writing|committing|cleaning MODEL_DIRECTORY ARGUMENT...
"""

import os
import signal
import sys
from pathlib import Path

from dscrf_jax.cli.main import main


def get_save_step(event, event_arguments, model_directory):
    """Returns the step of saving that an audit event is about to perform, if any."""
    if event == "open" and str(event_arguments[1]).startswith("w"):
        path = Path(str(event_arguments[0]))
        if path.name == "dscrf.json" and path.parent.parent == model_directory:
            return "writing"  # The new generation has its data, but no pointer.
    if event == "os.rename" and Path(event_arguments[1]) == model_directory / "dscrf.json":
        return "committing"  # The new generation is complete, and the pointer names the old one.
    if event == "shutil.rmtree" and Path(event_arguments[0]).match(f"{model_directory}/generation-*"):
        return "cleaning"  # The pointer names the new generation, and the old one still exists.
    return None


def run_until_step(kill_step, model_directory, *arguments):
    def handle_audit_event(event, event_arguments):
        if get_save_step(event, event_arguments, Path(model_directory)) == kill_step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(handle_audit_event)
    main([*arguments, "--model", model_directory])


if __name__ == "__main__":
    run_until_step(*sys.argv[1:])
