"""The deep-structured CRF that gives one label per sequence."""

import dataclasses
import os
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import ArrayLike, Float

from dscrf_jax import io, training
from dscrf_jax.batching.devices import Devices, mesh_of
from dscrf_jax.errors import InputError, locate_errors
from dscrf_jax.estimators import _inference
from dscrf_jax.estimators._base import Estimator
from dscrf_jax.estimators._classification import Classifier, encode_class_labels
from dscrf_jax.estimators._process import check_not_forked
from dscrf_jax.estimators._storable import resolve_seed
from dscrf_jax.features import Frames, FrontEnd
from dscrf_jax.labels import encoding
from dscrf_jax.labels.encoding import Label
from dscrf_jax.model import LayerSpec
from dscrf_jax.serialization import Arrays, Description, PathLike, from_json, saved_as, to_json
from dscrf_jax.training import Clip, FittedStack, RawSequence
from dscrf_jax.validation import check_argument, check_choice, check_integer, check_positive

# A `(time, dim)` array or DataFrame, a pair `(samples, rate)`, or the path of an audio or `.npy` file.
type Recording = RawSequence | PathLike


@saved_as("DeepCRFClassifier")
@dataclasses.dataclass(kw_only=True, eq=False)
class DeepCRFClassifier(Estimator, Classifier):
    """A deep-structured CRF that classifies whole sequences, such as audio clips.

    Its top layer allows only constant paths, so the score of a class is the mean of its frame scores. The hidden layers
    are trained without labels, and the top layer on their pooled outputs.

    A sequence is an array of shape `(time, dim)`, the path of an audio or `.npy` file, or a pair `(samples, rate)`.

    Args:
        preset: `"default"`, or `"paper"` for the last row of Table 1 of Yu, Deng and Wang: shifted delta cepstra,
            four-knot splines, 128 pre-trained states, a tandem top layer, and fine-tuning. It supplies each of the
            next settings that is None, from `training.CLASSIFIER_PRESETS`.
        layers: The stack, ending in `LayerSpec(pooled=True, ...)`. The default is one hidden layer of several groups,
            sized to the data, under a top layer that reads its statistics. Cross-validation then also chooses the
            features that model the order of the frames, and `result_.selected_model` names them.
        front_end: Converts audio to frames. The default has `normalise="auto"`, for which cross-validation
            chooses whether each clip is normalized fully, only in its energy, or not at all.
        knots: The number of spline features per continuous feature (eq. 5). 0 disables splines.
        pretrain: The settings of pre-training. By default the hidden layer keeps its k-means initialization.
        c2: The top layer's L2 penalty, as in `training.fit_pooled`. None chooses it by cross-validation, and fits
            the default stack's top layer by calibrated least squares if there are at most 6,000 sequences.
        epochs: The maximum number of epochs of `training.finetune_pooled` at the end. 0 skips it. It stops early on a
            held-out tenth of the groups, if that has at least 50 sequences.
        learning_rate: The initial learning rate of AdamW in fine-tuning.
        class_weight: A dict from label to the weight of its sequences, or `"balanced"`.
        devices: The devices that share the training data, as for `Tagger`.
        random_state: Seeds every random choice.

    Attributes:
        front_end_: The front end, with the selected values of `normalise` and `relative_energy`.
    """

    usage = "labels whole sequences: use dscrf classify"

    preset: str = "default"
    layers: Sequence[LayerSpec] | None = None
    front_end: FrontEnd | None = None
    knots: int | None = None
    pretrain: training.Pretraining | None = None
    c2: float | None = None
    epochs: int | None = None
    learning_rate: float | None = None
    class_weight: encoding.ClassWeight = None
    devices: Devices = None
    random_state: int | None = 0

    def fit(
        self,
        X: Sequence[Recording],
        y: Sequence[Label],
        groups: Sequence[Hashable] | None = None,
        X_unlabelled: Sequence[Recording] = (),
        sample_weight: Sequence[float] | None = None,
    ) -> Self:
        """Trains the model.

        Args:
            X: The training sequences.
            y: The label of each sequence.
            groups: The group of each sequence, such as its speaker. Cross-validation keeps a group in one fold.
                By default, identical sequences form a group.
            X_unlabelled: Further sequences for the hidden layers.
            sample_weight: The weight of each training sequence.

        Returns:
            This estimator.

        Raises:
            InputError: The data or a setting is invalid.
            TrainingError: The optimizer failed. The estimator is then unchanged.
        """
        check_not_forked()
        preset = self._resolve_preset()
        recipe = training.ClassifierRecipe(
            layers=preset.layers,
            front_end=preset.front_end,
            knots=preset.knots,
            pretrain=preset.pretrain,
            c2=self.c2,
            epochs=preset.epochs,
            learning_rate=preset.learning_rate,
            mesh=mesh_of(self.devices),
            seed=resolve_seed(self.random_state),
        )
        clips = _read_clips(X, preset.front_end)
        with locate_errors(dataset="X_unlabelled"):
            unlabeled_clips = _read_clips(X_unlabelled, preset.front_end)
        classes, class_indices, sequence_weights = encode_class_labels(y, len(clips), sample_weight, "sequences")
        if groups is not None and len(groups) != len(clips):
            raise InputError(f"there are {len(clips)} sequences but {len(groups)} groups")
        group_indices = io.index_speakers(groups, len(clips))
        if self.class_weight is not None:
            sequence_weights = sequence_weights * encoding.compute_class_weights(
                self.class_weight, classes, class_indices
            )

        training_data = training.ClassifierData(
            clips, unlabeled_clips, classes, class_indices, sequence_weights, group_indices
        )
        stack, front_end = recipe.train(training_data)
        self.set_stack(stack)
        self.front_end_ = front_end
        return self

    def predict_proba(self, X: Sequence[Recording]) -> Float[np.ndarray, "sequences classes"]:
        """Computes the probability of each class.

        Args:
            X: The sequences.

        Returns:
            The probabilities, of shape `(sequences, classes)`, in the order of `classes_`.

        Raises:
            InputError: A sequence cannot be read, is empty, or does not match the training data.
        """
        frames = self._encode(X)
        if not len(frames.lengths):
            return np.zeros((0, len(self.classes_)))
        posteriors = _inference.map_sequences(_inference.compute_top_posteriors, self.spec_, self.params_, frames)
        return np.concatenate(posteriors)

    def predict(self, X: Sequence[Recording], loss: Float[ArrayLike, "classes classes"] | None = None) -> list[Label]:
        """Labels each sequence.

        Args:
            X: The sequences.
            loss: A loss matrix that is indexed `[true class, answer]`, in the order of `classes_`.

        Returns:
            The most probable label of each sequence, or with `loss` the label with the lowest expected loss.

        Raises:
            InputError: A sequence cannot be read, is empty, or does not match the training data.
        """
        return super().predict(X, loss).tolist()

    def set_stack(self, stack: FittedStack) -> Self:
        """Replaces the fitted stack, and stores `classes_` as an array. An existing `front_end_` is not changed.

        Args:
            stack: The new state, with a pooled top layer.

        Returns:
            This estimator.

        Raises:
            TrainingError: `stack.result` reports a failure. The estimator is then unchanged.
        """
        super().set_stack(stack)
        self._set_classes_and_result(stack.states, stack.result)
        if not hasattr(self, "front_end_"):
            front_end = self._resolve_preset().front_end
            self.front_end_ = dataclasses.replace(front_end, normalise=bool(front_end.normalise))
        return self

    def _resolve_preset(self) -> training.ClassifierPreset:
        """Returns the preset, with each setting that is not None in place of the preset's."""
        check_choice("preset", self.preset, training.CLASSIFIER_PRESETS)
        settings = {name: getattr(self, name) for name in training.ClassifierPreset._fields}
        overrides = {name: value for name, value in settings.items() if value is not None}
        preset = training.CLASSIFIER_PRESETS[self.preset]._replace(**overrides)
        if self.preset == "default" and self.layers and self.front_end is None:
            preset = preset._replace(front_end=training.CUSTOM_STACK_FRONT_END)
        is_valid_pretrain = isinstance(preset.pretrain, training.Pretraining)
        check_argument(is_valid_pretrain, "pretrain", "None or a training.Pretraining", preset.pretrain)
        check_integer("epochs", preset.epochs, 0)
        check_positive("learning_rate", preset.learning_rate)
        return preset

    def _encode(self, X: Sequence[Recording]) -> Frames:
        self._check_fitted()
        return super()._encode([clip.get_frames(self.front_end_) for clip in _read_clips(X, self.front_end_)])

    def _serialize_state(self) -> tuple[Description, Arrays]:
        description, arrays = super()._serialize_state()
        return description | {"front_end": to_json(self.front_end_)}, arrays

    def _deserialize_state(self, description: Description, arrays: Arrays) -> Self:
        super()._deserialize_state(description, arrays)
        self.front_end_ = from_json(description["front_end"])
        return self


def _read_clips(X: Sequence[Recording], front_end: FrontEnd) -> list[Clip]:
    """Extracts the features of audio without normalization, so that one pass serves every candidate for it."""
    if isinstance(X, str | os.PathLike):
        raise InputError("X is a list of sequences: pass [path]")
    if hasattr(X, "columns"):
        raise InputError(
            "X is a list of sequences, got one DataFrame: pass its column of paths, or a list of DataFrames"
        )
    unnormalized_front_end = dataclasses.replace(front_end, normalise=False, relative_energy=False)

    def read_clip(recording: Any) -> Clip:
        frames, timeline = io.extract_frames(recording, unnormalized_front_end)
        return Clip(frames, is_audio=timeline is not None)

    return io.read_items(read_clip, X, "sequence")
