"""GIS against RPROP against L-BFGS, on one convex problem: the log-linear model of USPS grey values."""

import numpy as np
from absl import flags

from dscrf_jax import LogLinearClassifier, plots
from dscrf_jax.io import datasets
from experiments import _common

_ITERATIONS_FLAG = flags.DEFINE_integer("iterations", 5000, "The maximum number of iterations of each optimiser.")


def main() -> None:
    train_data, test_data = (
        (np.reshape(split.X, (len(split), -1)), split.y) for split in datasets.load("usps").values()
    )
    timed_fits = {}
    for optimizer in ("lbfgs", "rprop", "gis"):
        classifier = LogLinearClassifier(
            c2=10.0, max_iterations=_ITERATIONS_FLAG.value, random_state=_common.get_seed()
        )
        classifier.set_params(optimizer=optimizer)
        timed_fits[optimizer] = _common.time_call(classifier.fit, *train_data)
    target_objective = 1.01 * min(classifier.result_.objective for classifier, _ in timed_fits.values())
    _common.print_header("optimiser", "status", "iterations", "to within 1%", "seconds", "objective", "test error")
    for optimizer_name, (classifier, training_seconds) in timed_fits.items():
        _common.save_plot(optimizer_name, plots.overview, classifier, *test_data)
        fit_result = classifier.result_
        iterations_to_target = next(
            (row["iteration"] for row in fit_result.history if row["objective"] <= target_objective), "never"
        )
        test_error = 100 - 100 * classifier.score(*test_data)
        _common.print_row(
            optimizer_name,
            fit_result.status,
            fit_result.iterations,
            iterations_to_target,
            training_seconds,
            fit_result.objective,
            test_error,
        )


if __name__ == "__main__":
    _common.run_main(main)
