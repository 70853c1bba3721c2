"""The saved keys of the image models and the canvas."""

import numpy as np

from dscrf_jax.serialization import Arrays, Description
from dscrf_jax.vision._canvas import Canvas
from dscrf_jax.vision._gaussians import PrototypeModel
from dscrf_jax.vision._log_linear import DistortionParams, DistortionSpec, LogLinearModel
from dscrf_jax.vision._neighbors import NeighborModel

type ImageModel = LogLinearModel | NeighborModel | PrototypeModel

# The field for each saved key.
_CANVAS_FIELD_BY_KEY = {
    "height": "height",
    "width": "width",
    "background": "background",
    "contrast": "contrast",
    "spread": "spread",
    "plain": "has_plain_background",
    "spread_limits": "spread_limits",
}
_SPEC_FIELD_BY_KEY = {
    "height": "height",
    "width": "width",
    "classes": "classes",
    "components": "components",
    "features": "features",
    "warp": "warp",
    "tying": "tying",
    "window": "window",
    "stride": "stride",
}


def serialize_canvas(canvas: Canvas) -> Description:
    return {key: getattr(canvas, name) for key, name in _CANVAS_FIELD_BY_KEY.items()}


def deserialize_canvas(description: Description) -> Canvas:
    return Canvas(**{_CANVAS_FIELD_BY_KEY[key]: value for key, value in description.items()})


def serialize_model(model: ImageModel) -> tuple[Description, Arrays]:
    if isinstance(model, LogLinearModel):
        return {key: getattr(model.spec, name) for key, name in _SPEC_FIELD_BY_KEY.items()}, {
            "bias": np.asarray(model.params.bias),
            "weights": np.asarray(model.params.weights),
            "moves": np.asarray(model.params.moves),
            "favourites": model.exemplars,
        }
    description = {"warp": model.warp, "features": model.features}
    if isinstance(model, PrototypeModel):
        return description, {"prototypes": model.prototypes}
    return description, {"references": model.references, "labels": model.labels}


def deserialize_model(description: Description, arrays: Arrays) -> ImageModel:
    if "weights" in arrays:
        spec = DistortionSpec(**{_SPEC_FIELD_BY_KEY[key]: value for key, value in description.items()})
        params = DistortionParams(arrays["bias"], arrays["weights"], arrays["moves"])  # type: ignore[arg-type]
        return LogLinearModel(spec, params, arrays["favourites"])
    if "prototypes" in arrays:
        return PrototypeModel(arrays["prototypes"], description["warp"], description["features"])
    return NeighborModel(arrays["references"], arrays["labels"], description["warp"], description["features"])
