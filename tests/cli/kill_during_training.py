"""Runs one process of a distributed `dscrf train`. Process 1 sends itself SIGKILL when its second checkpoint is due.

Checkpoints are due by the number of steps and not by time, so the signal always arrives at the same iteration.
"""

import itertools
import os
import signal

import jax

from dscrf_jax.cli.main import main
from dscrf_jax.serialization.checkpoint import Checkpoint

STEPS_PER_CHECKPOINT = 5


def run_until_second_checkpoint():
    step_numbers = itertools.count(1)

    def is_checkpoint_due(_):
        step_number = next(step_numbers)
        if step_number == 2 * STEPS_PER_CHECKPOINT and jax.process_index() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return step_number % STEPS_PER_CHECKPOINT == 0

    Checkpoint.is_save_due = is_checkpoint_due
    main()


if __name__ == "__main__":
    run_until_second_checkpoint()
