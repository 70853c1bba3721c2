"""Trains a deep-structured CRF by the paper's recipe, with the functional API. Copy this file to change the recipe.

The stages are entropy pre-training, the top layer on the fixed hidden layers, and fine-tuning of all layers. Repeating
a command resumes its run. `experiments/flags/` has a flagfile for each row of the paper's Table 1.
"""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from absl import flags

import dscrf_jax
from dscrf_jax import DeepCRF, DeepCRFClassifier, batching, features, io, model, optim, training
from dscrf_jax.batching.devices import compute_fingerprint, mesh_of
from dscrf_jax.features import Frames
from dscrf_jax.io.datasets import Split
from dscrf_jax.model import Inputs, LayerSpec, Params, StackSpec
from experiments import _common, _sources
from experiments._workdir import Workdir

FLAGS = flags.FLAGS
FRONT_END = training.CLASSIFIER_PRESETS["paper"].front_end
OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "adamw": optax.adamw,
    "lion": optax.lion,
    "sgd": lambda rate, weight_decay: optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(rate, 0.9)),
}

flags.DEFINE_string("workdir", None, "The directory for the flags, metrics, checkpoints and model.", required=True)
flags.DEFINE_list("seeds", None, "Runs each of these seeds in WORKDIR/seed_N, instead of --seed in WORKDIR.")
flags.DEFINE_integer("devices", None, "The number of JAX devices that share each batch.", lower_bound=1)
flags.DEFINE_string("dataset", None, "The name of a data set, such as ocr_letters.")
flags.DEFINE_string("train_file", None, "Instead of --dataset: a corpus, a .npz of frames, or a .csv/.tsv manifest.")
flags.DEFINE_string("test_fold", None, "The fold of --dataset to test on; by default the first.")
flags.DEFINE_string("test_dataset", None, "Another data set to test on. All folds of --dataset are then trained on.")
flags.DEFINE_string("test_file", None, "A file to test on, like --train_file.")
flags.DEFINE_integer("hidden_layers", 1, "The number of hidden layers. 0 is a single-layer CRF.", lower_bound=0)
flags.DEFINE_integer("states", 128, "The number of states per group of a hidden layer.", lower_bound=2)
flags.DEFINE_integer("groups", 1, "The number of softmax groups of a hidden layer.", lower_bound=1)
flags.DEFINE_integer(
    "window", 0, "The frames of posteriors that a layer reads on each side, unless it is pooled.", lower_bound=0
)
flags.DEFINE_integer("knots", 0, "The number of spline knots per feature. 0 disables splines.", lower_bound=0)
flags.DEFINE_bool("tandem", True, "Whether the layers above the first also read the observations.")
flags.DEFINE_enum("pretrain", "alternating", ["alternating", "mutual_information", "k_means", "none"], "The method.")
flags.DEFINE_float("pretrain_c2", training.Pretraining.c2, "The L2 penalty of pre-training.", lower_bound=0)
flags.DEFINE_integer("epochs", 10, "The maximum number of epochs of fine-tuning. 0 skips it.", lower_bound=0)
flags.DEFINE_enum("optimizer", "adamw", list(OPTIMIZERS), "The optimizer of fine-tuning.")
flags.DEFINE_float("learning_rate", 0.01, "The learning rate of fine-tuning.", lower_bound=0)
flags.DEFINE_float("weight_decay", 0.1, "The weight decay of fine-tuning.", lower_bound=0)
flags.DEFINE_integer("batch_size", 32, "The number of rows or crops in a step of fine-tuning.", lower_bound=1)


class EncodedData(NamedTuple):
    """The training data, which all seeds share. `labels` has a class index per frame, or per sequence if pooled."""

    pipeline: features.Pipeline
    frames: Frames
    classes: list[Any]
    labels: np.ndarray
    is_pooled: bool


def encode_split(split: Split) -> EncodedData:
    sequences, labels = split.X, split.y
    is_pooled = np.ndim(labels[0]) == 0
    if not is_pooled:
        labels = [label for sequence_labels in labels for label in sequence_labels]
    is_text = isinstance(next((sequence[0] for sequence in sequences if len(sequence)), None), str | list | tuple)
    pipeline, frames = features.fit_pipeline(sequences, "text" if is_text else None)
    classes, class_indices = np.unique(labels, return_inverse=True)
    return EncodedData(*pipeline.scaled(frames, FLAGS.knots), classes.tolist(), class_indices, is_pooled)


def build_layers(is_pooled: bool) -> tuple[LayerSpec, ...]:
    first_layer = LayerSpec(states=FLAGS.states, groups=FLAGS.groups)
    upper_layer = functools.partial(LayerSpec, observations=FLAGS.tandem or not FLAGS.hidden_layers)
    context_layer = upper_layer(states=FLAGS.states, groups=FLAGS.groups, posterior_window=FLAGS.window)
    top_layer = upper_layer(pooled=True) if is_pooled else upper_layer(chain=True, posterior_window=FLAGS.window)
    hidden_layers = [context_layer if index else first_layer for index in range(FLAGS.hidden_layers)]
    return (*hidden_layers, top_layer)


def train(workdir: Workdir, seed: int, data: EncodedData, groups: np.ndarray) -> None:
    pipeline, frames, classes, labels, is_pooled = data
    spec = StackSpec(
        labels=len(classes),
        layers=build_layers(is_pooled),
        dense_dim=0 if frames.dense is None else frames.dense.shape[1],
        attributes=len(pipeline.attributes),
    )
    common_options: dict[str, Any] = {"seed": seed, "mesh": mesh_of(FLAGS.devices)}
    data_fingerprint = compute_fingerprint((frames.lengths, frames.arrays(), labels, classes, groups))

    def to_model(params: Params, result: optim.Result) -> DeepCRF | DeepCRFClassifier:
        estimator: DeepCRF | DeepCRFClassifier
        if spec.pooled:
            estimator = DeepCRFClassifier.from_params(spec, params, classes, pipeline, front_end=FRONT_END)
        else:
            estimator = DeepCRF.from_params(spec, params, classes, pipeline)
        estimator.result_ = result
        return estimator

    def run_stage(name: str, procedure: Callable[..., Any], *arguments: object, **options: object) -> Params:
        stage = functools.partial(procedure, *arguments, **options, **common_options)
        return workdir.run_stage(name, lambda callbacks: stage(callbacks=callbacks), params, data_fingerprint, to_model)

    params = model.init(jax.random.key(seed), spec)
    if FLAGS.hidden_layers and FLAGS.pretrain != "none":
        settings = training.Pretraining(epochs=0)
        if FLAGS.pretrain != "k_means":
            settings = training.Pretraining(objective=FLAGS.pretrain, c2=FLAGS.pretrain_c2, k_means=False)
        rows = training.split_into_rows(spec, frames)
        params = run_stage("pretrain", training.pretrain, spec, params, rows, optax.adam(0.01), settings=settings)

    # The held-out sequences choose the epoch of fine-tuning.
    sequence_classes = labels if spec.pooled else np.zeros_like(groups)
    is_held_out = training.select_held_out(sequence_classes, groups, seed) & (FLAGS.epochs > 0)
    optimizer = OPTIMIZERS[FLAGS.optimizer](FLAGS.learning_rate, weight_decay=FLAGS.weight_decay)
    finetuning_options = {"epochs": FLAGS.epochs, "batch_size": FLAGS.batch_size, "checkpoint": workdir.checkpoint_path}
    if spec.pooled:

        def fit_top_layer(**options: Any) -> tuple[Params, Any]:
            pooled_features = training.pool_features(spec, params[:-1], frames)
            top, result = training.fit_pooled(
                spec, pooled_features, labels, groups=groups, weights=1.0 * ~is_held_out, **options
            )
            return (*params[:-1], top), result

        params = run_stage("top", fit_top_layer)
        finetune = functools.partial(training.finetune_pooled, scaling=pipeline.scaling, validation_mask=is_held_out)
        training_data: tuple[Frames | Inputs, np.ndarray] = (frames, labels)
    else:
        training_data = pack_sequences(frames, labels, ~is_held_out)
        params = run_stage("top", training.layerwise, spec, *training_data, fixed=params[:-1])
        dev_data = pack_sequences(frames, labels, is_held_out) if is_held_out.any() else None
        finetune = functools.partial(training.finetune, dev=dev_data, averaging=0.99)
    if FLAGS.epochs:
        print(f"{is_held_out.sum()} of {len(is_held_out)} sequences are held out to choose the epoch", file=sys.stderr)
        params = run_stage("finetune", finetune, spec, params, *training_data, optimizer, **finetuning_options)
    dscrf_jax.load(workdir.path / "stages" / ("finetune" if FLAGS.epochs else "top")).save(workdir.model_path)


def pack_sequences(frames: Frames, labels: np.ndarray, is_selected: np.ndarray) -> tuple[Inputs, np.ndarray]:
    lanes = batching.pack(frames.lengths[is_selected])
    return Inputs.packed(frames.take(is_selected), lanes), lanes.gather(labels[np.repeat(is_selected, frames.lengths)])


def main() -> None:
    flag_values = {
        flag.name: flag.value for flag in FLAGS.get_flags_for_module(FLAGS.find_module_defining_flag("knots"))
    }
    for name in ("workdir", "seeds", "devices"):
        del flag_values[name]
    for name in ("train_file", "test_file"):  # `evaluate` may run in another directory.
        if path := flag_values[name]:
            flag_values[name] = str(Path(path).resolve())
    if FLAGS.seeds is not None and not (FLAGS.seeds and all(seed.isdecimal() for seed in FLAGS.seeds)):
        raise SystemExit(f"--seeds must be a list of integers from 0, got {FLAGS.seeds}")
    split, groups = _sources.load_training_data(flag_values)
    if np.ndim(split.y[0]) == 0:  # The features replace the audio, which is several times larger.
        split = Split(io.read_items(lambda clip: io.extract_frames(clip, FRONT_END)[0], split.X, "sequence"), split.y)
    data = encode_split(split)
    for seed in map(int, FLAGS.seeds or [_common.get_seed()]):
        workdir = Workdir(Path(FLAGS.workdir, f"seed_{seed}") if FLAGS.seeds else FLAGS.workdir)
        workdir.start(flag_values | {"seed": seed})
        train(workdir, seed, data, groups)
        print(f"saved {workdir.model_path}", file=sys.stderr)


if __name__ == "__main__":
    _common.run_main(main, has_model_flags=False)
