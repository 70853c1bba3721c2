"""Checks and times the library on JAX's default device, in one call. It needs no data, and also runs on a CPU."""

import functools
import time

import jax
import numpy as np

from dscrf_jax import CRF, chain
from experiments import _common
from experiments.benchmarks import inference


def run_kernels(score_arrays: list[np.ndarray], labels: np.ndarray, mask: np.ndarray) -> tuple[jax.Array, ...]:
    emissions, transitions = map(jax.device_put, score_arrays)
    compute_log_likelihood = functools.partial(chain.total_log_likelihood, mask=mask)
    log_likelihood, gradients = jax.value_and_grad(compute_log_likelihood, (0, 1))(emissions, transitions, labels)
    return log_likelihood, *gradients, chain.viterbi(emissions, transitions, mask=mask)[1]


def check_kernels() -> None:
    """Compares with float64 on the CPU. TF32 products would be off by about 3e-4."""
    rng = np.random.default_rng(0)
    _common.print_header("batch, time, labels", "largest relative error")
    for shape in inference.SHAPES:
        score_arrays = [rng.normal(size=size).astype(np.float32) for size in (shape, (shape[2], shape[2]))]
        labels_and_mask = rng.integers(shape[2], size=shape[:2]), rng.random(shape[:2]) < 0.9
        actual_outputs = jax.device_get(run_kernels(score_arrays, *labels_and_mask))
        with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
            expected_outputs = jax.device_get(
                run_kernels([array.astype(float) for array in score_arrays], *labels_and_mask)
            )
        max_relative_error = max(
            np.linalg.norm(actual_array - expected_array) / np.linalg.norm(expected_array)
            for actual_array, expected_array in zip(actual_outputs, expected_outputs, strict=True)
        )
        _common.print_row(str(shape)[1:-1], f"{max_relative_error:.1e}")
        if not max_relative_error < 3e-5:
            raise SystemExit("the device's kernel outputs differ from the CPU's")


def check_training() -> None:
    """Runs the same fits on the device and on the CPU. The second fit on each is already compiled."""
    rng = np.random.default_rng(0)
    y = rng.integers(20, size=(4000, 25))
    word_ids = (rng.zipf(1.3, y.shape) % 5000 * 20 + y) // 8
    corpora = {
        "dense": (None, list((rng.normal(size=(20, 64))[y] / 3 + rng.normal(size=(*y.shape, 64))).astype(np.float32))),
        "sparse": ("text", word_ids.astype(str).tolist()),
    }
    _common.print_header("features", "device", "objective", "iterations", "first fit, s", "second fit, s")
    for corpus_name, (features, X) in corpora.items():
        objectives = []
        for device in dict.fromkeys([jax.devices()[0], jax.devices("cpu")[0]]):
            fit_durations = []
            for _ in range(2):
                start_time = time.perf_counter()
                with jax.default_device(device):
                    fit_result = CRF(features=features).fit(X, y).result_  # type: ignore[arg-type]
                fit_durations.append(time.perf_counter() - start_time)
            _common.print_row(
                corpus_name, device.device_kind, fit_result.objective, fit_result.iterations, *fit_durations
            )
            objectives.append(fit_result.objective)
        if abs(objectives[0] / objectives[-1] - 1) > 1e-4:
            raise SystemExit("the device reaches another objective")


def main() -> None:
    for run_section in (check_kernels, check_training, inference.main):
        run_section()
        print()


if __name__ == "__main__":
    _common.run_main(main)
