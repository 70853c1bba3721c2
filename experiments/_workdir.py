"""The files of one run of `experiments.train`: its flags, its metrics and the model after each stage."""

import json
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter

from dscrf_jax import optim
from dscrf_jax.estimators import DeepCRF, DeepCRFClassifier
from dscrf_jax.model import Params
from dscrf_jax.serialization.checkpoint import Checkpoint

type Stage = Callable[[Sequence[optim.Callback]], tuple[Params, optim.Result]]
type ModelFactory = Callable[[Params, optim.Result], DeepCRF | DeepCRFClassifier]

_PRETRAINING_STAGE = "pretrain"


class Workdir:
    """A run's directory.

    It holds `flags.json`, `metrics.jsonl`, `tensorboard/`, a model per finished stage in `stages/`, the state to
    resume from in `checkpoints/`, and the final `model/`. Models and checkpoints are Orbax directories.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.model_path = self.path / "model"
        self.checkpoint_path = self.path / "checkpoints" / "finetune_epochs"
        self._flags_path = self.path / "flags.json"
        self._metrics_path = self.path / "metrics.jsonl"

    def has_run(self) -> bool:
        return self._flags_path.exists()

    def read_flags(self) -> dict[str, Any]:
        return json.loads(self._flags_path.read_text())

    def start(self, flag_values: Mapping[str, object]) -> None:
        """Records the flags of a new run, or checks that they are those of the run that is resumed."""
        if not self.has_run():
            if self.path.exists() and (self.path.is_file() or any(self.path.iterdir())):
                raise SystemExit(f"{self.path} exists and holds no run; choose another --workdir")
            self.path.mkdir(parents=True, exist_ok=True)
            _replace_text(self._flags_path, json.dumps(flag_values, indent=2) + "\n")
        for directory_name in ("stages", "checkpoints"):
            (self.path / directory_name).mkdir(exist_ok=True)
        for name, saved_value in self.read_flags().items():
            if flag_values.get(name) != saved_value:
                raise SystemExit(
                    f"{self.path} holds a run with --{name}={saved_value}, got {flag_values.get(name)}; "
                    "repeat its flags to resume it, or choose another --workdir"
                )

    def run_stage(self, name: str, stage: Stage, params: Params, data: object, to_model: ModelFactory) -> Params:
        """Returns the saved weights of a finished stage. Otherwise runs it, logs its history and saves its model.

        `params` gives the shapes of the weights. A checkpoint that was written for other `data` is rejected.
        """
        checkpoint = Checkpoint(self.path / "checkpoints" / name, data)
        if checkpoint.read() is not None:
            print(f"{self.path}: stage {name} is finished; loading it", file=sys.stderr)
            return checkpoint.restore(params)[0]
        print(f"{self.path}: running stage {name}", file=sys.stderr)
        with SummaryWriter(str(self.path / "tensorboard" / name), flush_secs=5) as writer:
            layer_number = 0

            def log_row(row: optim.HistoryRow) -> None:
                nonlocal layer_number
                layer_number += row["iteration"] == 0
                with self._metrics_path.open("a") as metrics_file:
                    metrics_file.write(_format_row(name, layer_number, row))
                tag_prefix = f"layer_{layer_number}/" if name == _PRETRAINING_STAGE else ""
                for key, value in row.items():
                    if isinstance(value, float) and math.isfinite(value):
                        writer.add_scalar(tag_prefix + key, value, row["iteration"])

            params, result = stage([log_row])
        result.check()
        self._replace_metrics(name, result)
        to_model(params, result).save(self.path / "stages" / name)
        checkpoint.save(params, [])
        return params

    def _replace_metrics(self, stage_name: str, result: optim.Result) -> None:
        """Rewrites a stage's rows from its history, since an interruption can lose or repeat a row."""
        lines = self._metrics_path.read_text().splitlines(keepends=True) if self._metrics_path.exists() else []
        lines = [line for line in lines if not line.startswith(f'{{"stage": "{stage_name}"')]
        for layer_number, layer_result in enumerate(result.stages or (result,), 1):
            lines += [_format_row(stage_name, layer_number, row) for row in layer_result.history]
        _replace_text(self._metrics_path, "".join(lines))


def _format_row(stage_name: str, layer_number: int, row: optim.HistoryRow) -> str:
    """Returns one JSON line. JSON has no infinity or NaN, so those values become null."""
    fields: dict[str, object] = {"stage": stage_name}
    if stage_name == _PRETRAINING_STAGE:
        fields["layer"] = layer_number
    for key, value in row.items():
        fields[key] = None if isinstance(value, float) and not math.isfinite(value) else value
    return json.dumps(fields) + "\n"


def _replace_text(path: Path, text: str) -> None:
    temporary_path = path.with_suffix(".tmp")
    temporary_path.write_text(text)
    temporary_path.replace(path)
