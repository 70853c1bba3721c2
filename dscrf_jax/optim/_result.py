"""The result of a fit, and the schema of its history."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal, TypedDict

from dscrf_jax.errors import ConvergenceWarning, TrainingError, warn
from dscrf_jax.serialization import saved_as

Status = Literal["converged", "stopped_early", "max_iterations", "failed"]


class Metrics(TypedDict, total=False):
    """The measurements of one iteration. Each training method records the keys that apply to it.

    Attributes:
        objective: The quantity that the loop minimizes. It is absent only if the method does not compute one.
        epoch: The number of the pass over the training data, for methods that train by epochs.
        loss: The training loss, accumulated during the epoch.
        dev_loss: The negative log-likelihood per label of the validation set.
        dev_error: The fraction of wrong labels in the validation set.
        dev_bleu: The BLEU score of the tuning set, from 0 to 100.
        occupation_entropy: The entropy of the average state posterior, in nats.
        frame_entropy: The average entropy of each frame's state posterior, in nats.
        slack: The most by which a pre-training phase may worsen either entropy, in nats.
        stage: The name of the recognizer's training stage.
        held_out_wer: The word error rate on the held-out speakers, in percent.
        states: The number of tied HMM states.
        gaussians: The number of Gaussian components.
        guessed: The number of untranscribed utterances that were added with their recognized transcripts.
        seconds: The duration of the iteration.
    """

    objective: float
    epoch: int
    loss: float
    dev_loss: float
    dev_error: float
    dev_bleu: float
    occupation_entropy: float
    frame_entropy: float
    slack: float
    stage: str
    held_out_wer: float
    states: int
    gaussians: int
    guessed: int
    seconds: float


class HistoryRow(Metrics):
    """One row of `Result.history`: a dict of the `Metrics` of an iteration, and its number.

    Attributes:
        iteration: The iteration number, from 1. A row with number 0 describes the initial state.
    """

    iteration: int


History = list[HistoryRow]


@saved_as("Result")
@dataclasses.dataclass(frozen=True)
class Result:
    """The outcome of a fit.

    Attributes:
        objective: The final value of the objective.
        iterations: The number of optimizer steps.
        status: Why training stopped: `"converged"`, `"stopped_early"` (the validation metric no longer improved),
            `"max_iterations"` or `"failed"`.
        stages: For a fit in several stages, the result of each, in order. The other fields describe the last stage.
        history: One `HistoryRow` per iteration or epoch, ready for a data frame or a plot. A row is a dict with the
            keys `iteration` and `objective`, and the keys of `Metrics` that apply to the method.
        selected_model: The name of the model that a selection procedure chose, such as `"deep"` or `"linear"`, or None
            if there was no selection.
        decoding: The decision rule that the procedure chose, `"viterbi"` or `"posterior"`, or None if it chose none.
    """

    objective: float
    iterations: int
    status: Status
    stages: tuple["Result", ...] = ()
    history: tuple[HistoryRow, ...] = dataclasses.field(default=(), repr=False)
    selected_model: str | None = None
    decoding: Literal["viterbi", "posterior"] | None = None

    def check(self) -> None:
        """Checks that the fit did not fail.

        Raises:
            TrainingError: `status` is `"failed"`.
        """
        if self.status == "failed":
            cause_text = "no step lowered it" if math.isfinite(self.objective) else "it diverged"
            raise TrainingError(
                f"training failed after {self.iterations} iterations at objective {self.objective:g}: {cause_text}. "
                "Rescale very large feature values, raise the penalty, or lower any learning rate"
            )


def warn_if_not_converged(*results: Result) -> None:
    """Issues one `ConvergenceWarning` if an optimizer stopped at its iteration limit.

    Training by epochs normally runs all of them, so it does not count. An estimator calls this at the end of `fit`.

    Args:
        *results: The results of the stages whose iteration limit the user controls.
    """
    for result in results:
        is_trained_by_epochs = any("epoch" in row for row in result.history[:1])
        if result.status == "max_iterations" and not is_trained_by_epochs:
            warn(
                f"training stopped at the limit of {result.iterations:,} iterations before it converged; "
                "raise max_iterations",
                ConvergenceWarning,
            )
            return


def staged(earlier: Sequence[Result], last: Result) -> Result:
    """Combines the results of consecutive training stages.

    Args:
        earlier: The results of the stages before the last, in order.
        last: The result of the last stage. If it has stages of its own, those are listed instead of it.

    Returns:
        A copy of `last` that lists all the stages. Its status is `"failed"` if any stage failed, and its
        `selected_model` is the latest one that is set.
    """
    stages = (*earlier, *(last.stages or (last,)))
    has_failed = any(stage.status == "failed" for stage in stages)
    selected_model_names = [result.selected_model for result in (*stages, last) if result.selected_model is not None]
    return dataclasses.replace(
        last,
        status="failed" if has_failed else last.status,
        stages=stages,
        selected_model=selected_model_names[-1] if selected_model_names else None,
    )
