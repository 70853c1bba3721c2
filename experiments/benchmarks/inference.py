"""Times loss-and-gradient and Viterbi beside pytorch-crf, a plain scan and, where it imports, SynJax.

It prints three tables: the shapes that the kernels were tuned on, random shapes that they were not tuned on, and
sampling and entropy, which have no peer. Every library runs on JAX's default device.
"""

import importlib.util
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags
from jax import Array, lax

from dscrf_jax import chain
from experiments import _common

SHAPES = ((32, 50, 9), (64, 100, 23), (64, 200, 128), (1, 10000, 16), (1024, 30, 45))
POSTERIOR_SHAPE = (256, 828, 22)
# The inclusive bounds of the batch size, the length and the label count. Do not tune the kernels on these shapes.
_MIN_RANDOM_SHAPE = (8, 20, 5)
_MAX_RANDOM_SHAPE = (256, 300, 80)
_RANDOM_SHAPE_COUNT = 5
_LOSS_TASK = "loss and gradient"
_TABLE_NAMES = ("tuned", "random", "posterior")

_TABLES_FLAG = flags.DEFINE_multi_enum("table", _TABLE_NAMES, _TABLE_NAMES, "A table to print. It may be repeated.")
_SHAPE_SEED_FLAG = flags.DEFINE_integer("shape_seed", 0, "The seed of the random shapes.")
_MIN_SECONDS_FLAG = flags.DEFINE_float("seconds", 0.15, "The minimum duration of each timing, in seconds.")
_ROUNDS_FLAG = flags.DEFINE_integer(
    "rounds", 3, "The number of alternating timings per library; the median is reported."
)
_MAX_SECONDS_FLAG = flags.DEFINE_float("max_seconds", 1.5, "A job is not repeated once it has taken this many seconds.")

Shape = tuple[int, int, int]
Job = Callable[[], Any]
Jobs = dict[str, Job]


def draw_random_shapes() -> list[Shape]:
    """Draws each size uniformly from its range."""
    rng = np.random.default_rng(_SHAPE_SEED_FLAG.value)
    sizes = rng.integers(_MIN_RANDOM_SHAPE, _MAX_RANDOM_SHAPE, (_RANDOM_SHAPE_COUNT, 3), endpoint=True)
    return [tuple(shape) for shape in sizes.tolist()]


def generate_arrays(shape: Shape) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns random emissions, transitions and labels."""
    rng = np.random.default_rng(0)
    label_count = shape[2]
    emissions = rng.standard_normal(shape, np.float32)
    transitions = rng.standard_normal((label_count, label_count), np.float32)
    return emissions, transitions, rng.integers(label_count, size=shape[:2], dtype=np.int32)


def compile_job(function: Callable, *arguments: Any) -> Job:
    """Compiles `function` now, so that no run of the job includes compilation."""
    device_arguments = jax.device_put(arguments)
    compiled_function = jax.jit(function).lower(*device_arguments).compile()
    return lambda: jax.block_until_ready(compiled_function(*device_arguments))


def create_jax_jobs(loss_function: Callable, decode_function: Callable | None, *arrays: np.ndarray) -> Jobs:
    """Creates the jobs of a JAX library from emissions, transitions and labels."""
    jobs = {_LOSS_TASK: compile_job(jax.value_and_grad(loss_function, (0, 1)), *arrays)}
    if decode_function is not None:
        jobs["Viterbi"] = compile_job(decode_function, *arrays[:2])
    return jobs


def compute_total_loss(emissions: Array, transitions: Array, labels: Array) -> Array:
    return -chain.total_log_likelihood(emissions, transitions, labels)


def create_dscrf_jobs(*arrays: np.ndarray) -> Jobs:
    return create_jax_jobs(compute_total_loss, lambda *inputs: chain.viterbi(*inputs)[0], *arrays)


def create_per_row_jobs(*arrays: np.ndarray) -> Jobs:
    return create_jax_jobs(lambda *inputs: -chain.log_likelihood(*inputs).sum(), None, *arrays)


def create_plain_scan_jobs(*arrays: np.ndarray) -> Jobs:
    def compute_loss(emissions: Array, transitions: Array, labels: Array) -> Array:
        def advance_alpha(alpha: Array, emission: Array) -> tuple[Array, None]:
            return jax.nn.logsumexp(alpha[:, :, None] + transitions, 1) + emission, None

        alpha, _ = lax.scan(advance_alpha, emissions[:, 0], emissions.swapaxes(0, 1)[1:])
        gold_score = jnp.take_along_axis(emissions, labels[..., None], -1).sum()
        return jax.nn.logsumexp(alpha, -1).sum() - gold_score - transitions[labels[:, :-1], labels[:, 1:]].sum()

    return create_jax_jobs(compute_loss, None, *arrays)


def create_synjax_jobs(*arrays: np.ndarray) -> Jobs:
    from synjax._src.linear_chain_crf import LinearChainCRF

    def create_distribution(emissions: Array, transitions: Array) -> Any:
        step_transitions = jnp.where(jnp.arange(emissions.shape[1])[:, None, None] > 0, transitions, 0)
        return LinearChainCRF(emissions[:, :, None, :] + step_transitions)

    def compute_loss(emissions: Array, transitions: Array, labels: Array) -> Array:
        gold_score = jnp.take_along_axis(emissions, labels[..., None], -1).sum()
        gold_score += transitions[labels[:, :-1], labels[:, 1:]].sum()
        return create_distribution(emissions, transitions).log_partition().sum() - gold_score

    return create_jax_jobs(
        compute_loss, lambda *inputs: create_distribution(*inputs).argmax().sum(-2).argmax(-1), *arrays
    )


def create_pytorch_crf_jobs(*arrays: np.ndarray) -> Jobs:
    import torch
    import torchcrf

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    emissions, transitions, labels = (torch.tensor(array, device=device) for array in arrays)
    emissions, labels = emissions.swapaxes(0, 1).contiguous().requires_grad_(), labels.T.contiguous().long()
    layer = torchcrf.CRF(len(transitions)).to(device)
    layer.transitions.data, layer.start_transitions.data[:], layer.end_transitions.data[:] = transitions, 0, 0

    def compute_gradient() -> tuple:
        loss = -layer(emissions, labels)
        emission_gradient, transition_gradient = torch.autograd.grad(loss, (emissions, layer.transitions))
        return loss.item(), (emission_gradient.swapaxes(0, 1), transition_gradient)

    return {_LOSS_TASK: compute_gradient, "Viterbi": torch.no_grad()(lambda: layer.decode(emissions))}


def measure_milliseconds(job: Job) -> float:
    """Returns the median duration of warm runs."""
    durations: list[float] = []
    while sum(durations) < _MIN_SECONDS_FLAG.value:
        start_time = time.perf_counter()
        job()
        durations.append(time.perf_counter() - start_time)
    return 1e3 * statistics.median(durations)


def time_jobs(jobs: Jobs) -> tuple[dict[str, float], dict[str, Any]]:
    """Times the jobs in alternating rounds. Returns the median milliseconds and the output of each.

    The first run of a job is a warm-up, unless it alone takes `--max_seconds`.
    """
    outputs = {}
    elapsed_seconds = {}
    for name, job in jobs.items():
        start_time = time.perf_counter()
        outputs[name] = job()
        elapsed_seconds[name] = time.perf_counter() - start_time
    timings: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(_ROUNDS_FLAG.value):
        for name, job in jobs.items():
            if elapsed_seconds[name] < _MAX_SECONDS_FLAG.value:
                start_time = time.perf_counter()
                timings[name].append(measure_milliseconds(job))
                elapsed_seconds[name] += time.perf_counter() - start_time
    return {name: statistics.median(timings[name] or [1e3 * elapsed_seconds[name]]) for name in jobs}, outputs


def check_outputs_agree(task: str, peer_name: str, dscrf_output: Any, peer_output: Any) -> None:
    """Stops the run if a peer's answer differs by more than float32 totals explain."""
    if task == "Viterbi":
        agreement_rate = np.mean(np.asarray(dscrf_output) == np.asarray(peer_output))
        outputs_agree = agreement_rate > 0.995
        if (
            not outputs_agree and peer_name == "SynJax"
        ):  # It mixes paths whose float32 scores tie; its time still counts.
            print(f"SynJax agrees on {agreement_rate:.1%} of the labels", file=sys.stderr)
            return
    else:
        leaf_pairs = zip(jax.tree.leaves(dscrf_output), jax.tree.leaves(peer_output), strict=True)
        outputs_agree = all(
            np.linalg.norm(leaf - np.asarray(peer_leaf.cpu() if hasattr(peer_leaf, "cpu") else peer_leaf))
            < 0.02 * np.linalg.norm(leaf)
            for leaf, peer_leaf in leaf_pairs
        )
    if not outputs_agree:
        raise SystemExit(f"{peer_name} gives another answer for {task}")


def measure_peak_throughput() -> tuple[float, float]:
    """Returns the FLOP/s of a large float32 product, and the bytes per second that a large sum reads and writes."""
    matrix_size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (matrix_size, matrix_size))
    multiply_matrix = jax.jit(lambda matrix: jnp.dot(matrix, matrix, precision=lax.Precision.HIGHEST))
    increment_array = jax.jit(lambda donated_buffers: donated_buffers + 1, donate_argnums=0)
    donated_buffers = [jnp.tile(matrix, (8, 1))]
    jobs = (
        lambda: multiply_matrix(matrix).block_until_ready(),
        lambda: donated_buffers.append(increment_array(donated_buffers.pop()).block_until_ready()),
    )
    _, product_seconds, _, sum_seconds = (measure_milliseconds(job) / 1e3 for job in jobs for _ in range(2))
    return 2 * matrix_size**3 / product_seconds, 2 * donated_buffers[0].nbytes / sum_seconds


def compute_roofline_milliseconds(task: str, shape: Shape, peak_throughput: tuple[float, float]) -> float:
    """Returns the time of the task's matrix products or of its memory traffic, whichever is longer, at peak rate."""
    score_count = int(np.prod(shape))
    is_viterbi = task == "Viterbi"
    return 1e3 * max(
        (2 if is_viterbi else 6) * score_count * shape[2] / peak_throughput[0],
        (4 if is_viterbi else 8) * score_count / peak_throughput[1],
    )


def print_comparison(
    title: str,
    shapes: Sequence[Shape],
    dscrf_factories: dict[str, Callable[..., Jobs]],
    peak_throughput: tuple[float, float],
) -> None:
    """Prints the times of our functions and of the peers, and the speedup of each of ours over the fastest peer."""
    peer_factories: dict[str, Callable[..., Jobs]] = {
        "plain scan": create_plain_scan_jobs,
        "pytorch-crf": create_pytorch_crf_jobs,
    }
    if importlib.util.find_spec("synjax"):
        peer_factories["SynJax"] = create_synjax_jobs
    job_factories = dscrf_factories | peer_factories
    reference_name = next(iter(dscrf_factories))
    print(f"\n{title}, in milliseconds:\n")
    ratio_headers = [f"ratio, {name}" for name in dscrf_factories]
    _common.print_header("task", "batch, time, labels", *job_factories, *ratio_headers, "fraction of the roofline")
    speedups: dict[tuple[str, str], list[float]] = {}  # By task and by our function.
    for shape in shapes:
        arrays = generate_arrays(shape)
        jobs_by_library = {name: create_jobs(*arrays) for name, create_jobs in job_factories.items()}
        for task in jobs_by_library[reference_name]:
            milliseconds, outputs = time_jobs(
                {name: jobs[task] for name, jobs in jobs_by_library.items() if task in jobs}
            )
            for name, output in outputs.items():
                check_outputs_agree(task, name, outputs[reference_name], output)
            peer_milliseconds = min(milliseconds[name] for name in peer_factories if name in milliseconds)
            ratios = {name: peer_milliseconds / milliseconds[name] for name in dscrf_factories if name in milliseconds}
            for name, ratio in ratios.items():
                speedups.setdefault((task, name), []).append(ratio)
            _common.print_row(
                task,
                str(shape)[1:-1],
                *(format_milliseconds(milliseconds[name]) if name in milliseconds else "" for name in job_factories),
                *(f"{ratios[name]:.1f}x" if name in ratios else "" for name in dscrf_factories),
                f"{compute_roofline_milliseconds(task, shape, peak_throughput) / milliseconds[reference_name]:.0%}",
            )
    for (task, name), task_speedups in speedups.items():
        print(
            f"\n{task}, {name}: geometric mean {statistics.geometric_mean(task_speedups):.1f}x, "
            f"minimum {min(task_speedups):.1f}x"
        )


def print_posterior_table() -> None:
    """Prints the times of sampling and entropy, relative to that of the loss and gradient."""
    arrays = generate_arrays(POSTERIOR_SHAPE)
    jobs = create_jax_jobs(compute_total_loss, None, *arrays) | {
        "sample": compile_job(chain.sample, jax.random.key(0), *arrays[:2]),
        "entropy": compile_job(chain.entropy, *arrays[:2]),
    }
    milliseconds, _ = time_jobs(jobs)
    print("\nSampling and entropy, in milliseconds:\n")
    _common.print_header("task", "batch, time, labels", "ours", f"relative to {_LOSS_TASK}")
    for task, duration in milliseconds.items():
        relative_cost = duration / milliseconds[_LOSS_TASK]
        _common.print_row(task, str(POSTERIOR_SHAPE)[1:-1], format_milliseconds(duration), f"{relative_cost:.2f}")


def format_milliseconds(milliseconds: float) -> str:
    """Rounds to three significant digits, without an exponent."""
    return f"{float(f'{milliseconds:.3g}'):g}"


def main() -> None:
    peak_throughput = measure_peak_throughput()
    print(
        f"{jax.devices()[0].device_kind}: {peak_throughput[0] / 1e9:.0f} GFLOP/s, {peak_throughput[1] / 1e9:.0f} GB/s."
    )
    per_row_factories: dict[str, Callable[..., Jobs]] = {"ours by row": create_per_row_jobs}
    if "tuned" in _TABLES_FLAG.value:
        print_comparison("Tuned shapes", SHAPES, {"ours": create_dscrf_jobs} | per_row_factories, peak_throughput)
    if "random" in _TABLES_FLAG.value:
        print_comparison("Random shapes", draw_random_shapes(), per_row_factories, peak_throughput)
    if "posterior" in _TABLES_FLAG.value:
        print_posterior_table()


if __name__ == "__main__":
    _common.run_main(main)
