"""The prepared model of an estimator, which chooses between NumPy and JAX for each call."""

import jax
import numpy as np

from dscrf_jax.estimators._inference import JaxInference
from dscrf_jax.features import Frames, Pipeline
from dscrf_jax.labels.encoding import Label
from dscrf_jax.model import NumpyLayerParams, Params, StackSpec
from dscrf_jax.prediction import Inference, PreparedModel

# Compiled JAX code is faster on large calls, but each model and shape first takes a second or more to compile. NumPy
# therefore answers the calls that take it less than about a tenth of that. The unit of cost is one transition score.
_MAX_NUMPY_COST = 2**25
_FIXED_COST_PER_FRAME = 500
_COST_PER_DENSE_WEIGHT = 1 / 16
_MAX_NUMPY_LENGTH = 256  # NumPy's recursions run a Python loop over the positions.


class EstimatorModel(PreparedModel):
    """Adds JAX's implementation of inference to NumPy's.

    Attributes:
        fitted_state: The arguments, by which an estimator detects that it needs a new instance.
    """

    def __init__(self, pipeline: Pipeline, spec: StackSpec, params: Params, states: list[Label]) -> None:
        numpy_params = [NumpyLayerParams(**vars(layer_params)) for layer_params in jax.device_get(params)]
        super().__init__(pipeline, spec, numpy_params, states)
        self.fitted_state = (pipeline, spec, params, states)
        self._jax_inference = JaxInference(spec, params, pipeline)
        dense_weight_count = sum(spec.dense_width(index) * spec.units(index) for index in range(len(spec.layers)))
        frame_cost = _FIXED_COST_PER_FRAME + spec.labels**2 + _COST_PER_DENSE_WEIGHT * dense_weight_count
        self._max_numpy_frames = _MAX_NUMPY_COST / frame_cost

    def select_inference(self, frames: Frames) -> Inference:
        lengths = frames.lengths.tolist()
        if sum(lengths) <= self._max_numpy_frames and max(lengths, default=0) <= _MAX_NUMPY_LENGTH:
            return super().select_inference(frames)
        return self._jax_inference


def is_mutable(params: Params) -> bool:
    """Returns whether a layer or a weight can be modified in place, which would invalidate an `EstimatorModel`."""
    has_writable_array = any(isinstance(leaf, np.ndarray) and leaf.flags.writeable for leaf in jax.tree.leaves(params))
    return has_writable_array or not isinstance(params, tuple)
