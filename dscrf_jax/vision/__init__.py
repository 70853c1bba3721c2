"""Image classification with the zero-order image distortion model (IDM), from section 5 of Ney's lecture."""

from dscrf_jax.vision._classifier import METHODS as METHODS
from dscrf_jax.vision._classifier import ImageClassifier
from dscrf_jax.vision._distance import distances
from dscrf_jax.vision._features import pixel_features
from dscrf_jax.vision._log_linear import DistortionParams, DistortionSpec, scores

__all__ = ["DistortionParams", "DistortionSpec", "ImageClassifier", "distances", "pixel_features", "scores"]
