"""Times a PyTorch training loop with random lengths, with `dscrf_jax.torch.CRF` and with pytorch-crf.

Each library runs in a new process with an empty compilation cache. The time includes importing the CRF library, which
for ours includes JAX, and all compilation. It excludes importing PyTorch and generating the data.
"""

import importlib
import json
import time

from absl import flags

from experiments import _common
from experiments.benchmarks._process import run_python

MODULE_BY_LIBRARY = {"dscrf": "dscrf_jax.torch", "pytorch-crf": "torchcrf"}
_STEP_COUNT_FLAG = flags.DEFINE_integer("steps", 1500, "The number of training steps.")
_BATCH_SIZE_FLAG = flags.DEFINE_integer("batch_size", 32, "The number of sequences per step.")
_MAX_LENGTH_FLAG = flags.DEFINE_integer(
    "max_length", 100, "The padded length of each batch is drawn uniformly from 5 to this value."
)
_TAG_COUNT_FLAG = flags.DEFINE_integer("tags", 9, "The number of tags.")
_THREAD_COUNT_FLAG = flags.DEFINE_integer(
    "threads", 1, "PyTorch's number of threads. With more, idle ones spin, which counts as CPU time."
)
_LIBRARY_FLAG = flags.DEFINE_enum(
    "library", None, list(MODULE_BY_LIBRARY), "Runs only this library, in this process, and prints JSON."
)
_MIN_LENGTH = 5
_WORDS_PER_TAG = 20
_MAX_RELATIVE_LOSS_DIFFERENCE = 1e-3


def time_training_loop(library: str) -> dict[str, float]:
    """Trains an embedding and a CRF with Adam. Returns the times, and the mean loss of the last tenth of the steps."""
    import torch

    torch.set_num_threads(_THREAD_COUNT_FLAG.value)
    torch.manual_seed(0)
    batch_size, tag_count = _BATCH_SIZE_FLAG.value, _TAG_COUNT_FLAG.value
    batches = []
    for length in torch.randint(_MIN_LENGTH, _MAX_LENGTH_FLAG.value + 1, (_STEP_COUNT_FLAG.value,)).tolist():
        tags = (torch.rand(length, batch_size) < 0.3).cumsum(0) % tag_count
        words = tags * _WORDS_PER_TAG + torch.randint(2 * _WORDS_PER_TAG, tags.shape)  # Two tags share each word.
        row_lengths = torch.randint(1, length + 1, (batch_size,))
        row_lengths[0] = length
        batches.append((words, tags, torch.arange(length)[:, None] < row_lengths))
    embedding = torch.nn.Embedding((tag_count + 1) * _WORDS_PER_TAG, tag_count)
    optimizer = torch.optim.Adam(embedding.parameters(), 0.01)  # The first optimizer imports more of PyTorch.

    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    crf = importlib.import_module(MODULE_BY_LIBRARY[library]).CRF(tag_count)
    import_cpu_seconds = time.process_time() - start_cpu_time
    optimizer.add_param_group({"params": crf.parameters()})
    losses = []
    for words, tags, mask in batches:
        optimizer.zero_grad()
        loss = -crf(embedding(words), tags, mask, reduction="token_mean")
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return {
        "seconds": time.perf_counter() - start_time,
        "cpu_seconds": time.process_time() - start_cpu_time,
        "import_cpu_seconds": import_cpu_seconds,
        "loss": torch.tensor(losses[-len(losses) // 10 :]).mean().item(),
    }


def main() -> None:
    if _LIBRARY_FLAG.value:
        print(json.dumps(time_training_loop(_LIBRARY_FLAG.value)))
        return
    job_flags = [
        f"--{flag.name}={flag.value}"
        for flag in (_STEP_COUNT_FLAG, _BATCH_SIZE_FLAG, _MAX_LENGTH_FLAG, _TAG_COUNT_FLAG, _THREAD_COUNT_FLAG)
    ]
    _common.print_header("PyTorch loop", "s", "CPU s", "CPU s of the import", "peak MB", "final loss")
    reports = []
    for library in MODULE_BY_LIBRARY:
        measurement = run_python("-m", __spec__.name, f"--library={library}", *job_flags)
        report = json.loads(measurement.output or "")
        time_cells = [f"{report[key]:.3g}" for key in ("seconds", "cpu_seconds", "import_cpu_seconds")]
        _common.print_row(library, *time_cells, measurement.peak_megabytes, f"{report['loss']:.5f}")
        reports.append(report)
    report, peer_report = reports
    if not abs(report["loss"] / peer_report["loss"] - 1) <= _MAX_RELATIVE_LOSS_DIFFERENCE:
        raise SystemExit(f"our final loss {report['loss']} differs from pytorch-crf's {peer_report['loss']}")
    ratio_cells = [f"{peer_report[key] / report[key]:.1f}x" for key in ("seconds", "cpu_seconds")]
    _common.print_row("ratio", *ratio_cells, "", "", "")


if __name__ == "__main__":
    _common.run_main(main, has_model_flags=False)
