"""The estimator for images."""

import dataclasses
import typing
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Self

import jax
import numpy as np
from jaxtyping import Float, Int

from dscrf_jax import criteria, optim
from dscrf_jax.errors import InputError
from dscrf_jax.estimators import (
    Classifier,
    check_not_forked,
    compute_class_posteriors,
    encode_class_labels,
    resolve_seed,
)
from dscrf_jax.serialization import Arrays, Description, from_json, saved_as, to_json
from dscrf_jax.validation import check_choice, check_integer
from dscrf_jax.vision import _serialization
from dscrf_jax.vision._canvas import Canvas, Images, fit_canvas
from dscrf_jax.vision._features import FEATURE_COUNTS, FeatureKind
from dscrf_jax.vision._figures import draw_alignment, draw_class_images
from dscrf_jax.vision._gaussians import fit_prototypes
from dscrf_jax.vision._inputs import ImageBatch, ImageInput, read_grey_images
from dscrf_jax.vision._log_linear import DistortionSpec, LogLinearModel, Tying
from dscrf_jax.vision._neighbors import NeighborModel
from dscrf_jax.vision._serialization import ImageModel
from dscrf_jax.vision._training import augment_images, choose_epoch_count, fit_log_linear

if TYPE_CHECKING:
    from matplotlib.figure import Figure

METHODS = ("log_linear", "neighbours", "gaussians")

_SETTING_RANGES = {"warp": (0, 4), "window": (1, 5), "components": (1, 64), "epochs": (1, 10_000), "side": (1, 128)}
_LOG_LINEAR_SETTINGS = ("window", "components", "tying", "criterion", "epochs")
_MAX_CALIBRATION_IMAGES = 1024
_MAX_PROTOTYPE_ITERATIONS = 15


@saved_as("ImageClassifier")
@dataclasses.dataclass(kw_only=True, eq=False)
class ImageClassifier(Classifier):
    """Classifies small grey images with the zero-order image distortion model (section 5 of Ney's lecture).

    `X` is an `(images, height, width)` array, or a list of arrays, Pillow images, or paths of PNG or JPEG files. An
    image that is inverted, or has another value range than the training images, is corrected with a `DataWarning`.

    Args:
        method: `"log_linear"`; `"neighbours"`, which keeps every training image; or `"gaussians"`, which learns one
            prototype per class.
        features: The kind of `vision.pixel_features`. None means `"directions"` for the log-linear model, and
            `"sobel"` for the others.
        warp: The largest displacement of a pixel along each axis. None means 1 to 3, by method and image size.
        side: The largest height or width. All images are resized to one shape within it.
        window: Log-linear only. With 1 every pixel moves alone, as in the lecture; with more, patches move.
        components: Log-linear only. The number of latent mixture components per class.
        tying: Log-linear only. How displacement scores are shared, as in `vision.DistortionSpec`.
        criterion: Log-linear only. `"mmi"`, `"mce"`, `"squared_error"`, or a function as in `dscrf_jax.criteria`.
        epochs: Log-linear only. None means 5 to 200, more for fewer images.
        random_state: The seed of every random choice. None draws a new one.

    Attributes:
        canvas_: The image size and the grey values that the model expects.
        model_: The `references`, the `prototypes`, or the log-linear model's `spec` and `params`.
        sharpness_: The inverse temperature: the factor that turns the model's scores into log probabilities.
    """

    usage = "labels images: use dscrf image"

    method: Literal["log_linear", "neighbours", "gaussians"] = "log_linear"
    features: FeatureKind | None = None
    warp: int | None = None
    side: int = 32
    window: int = 3
    components: int = 2
    tying: Tying = "none"
    criterion: str | criteria.Criterion = "mmi"
    epochs: int | None = None
    random_state: int | None = 0

    def fit(self, X: ImageBatch, y: Sequence[object] | np.ndarray) -> Self:
        """Trains the model and calibrates its probabilities.

        Args:
            X: The training images.
            y: One string or integer label per image.

        Returns:
            This estimator.

        Raises:
            InputError: A setting, an image or a label is invalid.
            TrainingError: The loss diverged.
        """
        check_not_forked()
        self.check_settings()
        grey_images = read_grey_images(X)
        if not grey_images:
            raise InputError("there are no images to train on")
        classes, labels, _ = encode_class_labels(y, len(grey_images), noun="images")
        seed = resolve_seed(self.random_state)
        canvas, images = fit_canvas(grey_images, labels, self.side)
        model, training_result = self._train_model(images, labels, seed)
        return self._set_fitted_state(
            classes, canvas, model, _calibrate_model(model, images, labels, seed), training_result
        )

    def predict_proba(self, X: ImageBatch) -> Float[np.ndarray, "images classes"]:
        """Computes class probabilities.

        Args:
            X: The images, of any size.

        Returns:
            Each image's probabilities, in the order of `classes_`.

        Raises:
            InputError: An image cannot be read, or its grey values cannot be mapped to those of training.
        """
        images = self._normalize_images(X)
        return compute_class_posteriors(self.sharpness_ * self.model_.score_images(images))

    @property
    def n_parameters_(self) -> int:
        """The number of values that the model has learned or, for `"neighbours"`, stored."""
        return self.model_.count_parameters()

    def plot_prototypes(self) -> "Figure":
        """Draws a representative image of each class, or of each of its components.

        Returns:
            A Matplotlib figure of the first 60 classes.
        """
        self._check_fitted()
        return draw_class_images(self.model_.get_class_images(), self.classes_)

    def plot_alignment(self, image: ImageInput) -> "Figure":
        """Draws an image's alignment with its best match.

        Args:
            image: One array, Pillow image or path.

        Returns:
            A Matplotlib figure of the displacements, the match and the warped match.
        """
        [normalized_image] = self._normalize_images([image])
        reference, displacements = self.model_.align_image(normalized_image)
        label = self.classes_[self.model_.score_images(normalized_image[None])[0].argmax()]
        return draw_alignment(normalized_image, reference, displacements, label)

    def check_settings(self) -> None:
        """Validates the settings as `fit` does, so that a caller can fail before reading the images.

        Raises:
            InputError: A setting is out of range, or does not apply to `method`.
        """
        check_choice("method", self.method, METHODS)
        if self.features is not None:
            feature_kinds = ("grey", "sobel") if self.method == "gaussians" else tuple(FEATURE_COUNTS)
            check_choice(f"for {self.method}, features", self.features, feature_kinds)
        changed_settings = {
            setting_name: value
            for setting_name, value in self.get_params().items()
            if value != getattr(ImageClassifier, setting_name)
        }
        for setting_name, value in changed_settings.items():
            if setting_name in _SETTING_RANGES:
                check_integer(setting_name, value, *_SETTING_RANGES[setting_name])
            if setting_name in _LOG_LINEAR_SETTINGS and self.method != "log_linear":
                raise InputError(f"{setting_name} is for the log-linear model, and the method is {self.method}")
        check_choice("tying", self.tying, typing.get_args(Tying))
        if criteria.named(self.criterion) is criteria.maximum_likelihood:
            raise InputError("a log-linear model gives no likelihood of an image: use method='gaussians'")

    def _normalize_images(self, X: ImageBatch) -> Images:
        self._check_fitted()
        check_not_forked()
        return self.canvas_(X)

    def _choose_warp(self, short_side: int) -> int:
        if self.warp is not None:
            return int(self.warp)
        return min(1 + short_side // 8, 3) if self.method == "gaussians" else min(1 + short_side // 12, 2)

    def _train_model(self, images: Images, labels: np.ndarray, seed: int) -> tuple[ImageModel, optim.Result]:
        height, width = images.shape[1:]
        warp = self._choose_warp(min(height, width))
        if self.method == "neighbours":
            return NeighborModel(images, labels, warp, self.features or "sobel"), optim.Result(0.0, 0, "converged")
        if self.method == "gaussians":
            return fit_prototypes(images, labels, warp, self.features or "sobel", _MAX_PROTOTYPE_ITERATIONS, seed)
        spec = DistortionSpec(
            height=height,
            width=width,
            classes=int(labels.max()) + 1,
            components=int(self.components),
            features=self.features or "directions",
            warp=warp,
            tying=self.tying,
            window=int(self.window),
            stride=max(1, min(min(height, width) // 7, 2 * int(self.window) - 2)),
        )
        epoch_count = self.epochs or choose_epoch_count(spec, len(images))
        params, training_result = fit_log_linear(
            spec, images, labels, epoch_count, criteria.named(self.criterion), seed
        )
        return LogLinearModel.create(spec, params, images, labels), training_result

    def _set_fitted_state(
        self, classes: list[object], canvas: Canvas, model: ImageModel, sharpness: float, training_result: optim.Result
    ) -> Self:
        self._set_classes_and_result(classes, training_result)
        self.canvas_ = canvas
        self.model_ = model
        self.sharpness_ = sharpness
        return self

    def _serialize_state(self) -> tuple[Description, Arrays]:
        model_description, arrays = _serialization.serialize_model(self.model_)
        description = {
            "labels": self.classes_.tolist(),
            "canvas": _serialization.serialize_canvas(self.canvas_),
            "sharpness": self.sharpness_,
            "form": model_description,
            "result": to_json(self.result_),
        }
        return description, arrays

    def _deserialize_state(self, description: Description, arrays: Arrays) -> Self:
        canvas = _serialization.deserialize_canvas(description["canvas"])
        model = _serialization.deserialize_model(description["form"], arrays)
        training_result = from_json(description["result"])
        return self._set_fitted_state(description["labels"], canvas, model, description["sharpness"], training_result)


def _calibrate_model(model: ImageModel, images: Images, labels: Int[np.ndarray, " images"], seed: int) -> float:
    """Fits the inverse temperature on a sample of training images, scored as if they were new."""
    sample_indices = np.random.default_rng(seed).permutation(len(images))[:_MAX_CALIBRATION_IMAGES]
    if isinstance(model, LogLinearModel):  # It is overconfident on its training images, but not on distorted copies.
        scores = model.score_images(np.asarray(augment_images(images[sample_indices], jax.random.key(seed))))
    elif isinstance(model, NeighborModel):
        scores = model.score_images(images[sample_indices], leave_one_out=True)
    else:
        scores = model.score_images(images[sample_indices])
    return _fit_inverse_temperature(scores, labels[sample_indices])


def _fit_inverse_temperature(scores: Float[np.ndarray, "images classes"], labels: Int[np.ndarray, " images"]) -> float:
    """Maximises the likelihood on a grid. One extra image, wrong by the median margin, keeps the optimum finite."""
    from scipy.special import log_softmax

    runner_up_scores = np.sort(scores, 1)[:, -min(2, scores.shape[1])]
    median_margin = np.median(scores.max(1) - runner_up_scores)
    inverse_temperatures = np.geomspace(1e-2, 1e3, 101) / (float(median_margin) or 1.0)
    log_likelihoods = [
        log_softmax(factor * scores, 1)[np.arange(len(labels)), labels].sum() for factor in inverse_temperatures
    ]
    return float(inverse_temperatures[np.argmax(log_likelihoods - inverse_temperatures * median_margin)])
