"""The deep-structured CRF as pure functions of a static `spec`, a `params` pytree and a batch of `Inputs`.

A model is a stack of CRF layers. Each layer reads the observations and the frame posteriors of the layers below it, and
the top layer predicts the labels. A linear-chain CRF is a stack of one layer. A frame is one position of a sequence,
such as a token, and a unit is one state of one group of a layer.

Examples:
    >>> import jax, numpy as np
    >>> from dscrf_jax.model import Inputs, LayerSpec, StackSpec, init, log_likelihood
    >>> spec = StackSpec(labels=3, dense_dim=5, layers=(LayerSpec(), LayerSpec(chain=True, posterior_window=1)))
    >>> params = init(jax.random.key(0), spec)
    >>> inputs = Inputs(dense=np.ones((2, 7, 5)))
    >>> log_likelihood(spec, params, inputs, np.zeros((2, 7), int)).shape
    (2,)

References:
    Yu, Deng and Wang. Learning in the Deep-Structured Conditional Random Fields. The equation numbers in this package
    refer to that paper.
"""

import importlib
from typing import TYPE_CHECKING, Any

from dscrf_jax.model._backend import Backend as Backend
from dscrf_jax.model._backend import NumpyInputs as NumpyInputs
from dscrf_jax.model._backend import NumpyLayerParams as NumpyLayerParams
from dscrf_jax.model._checks import check_inputs, check_params
from dscrf_jax.model._constraints import Constraints
from dscrf_jax.model._scores import apply_constraints as apply_constraints
from dscrf_jax.model._scores import compute_top_scores as compute_top_scores
from dscrf_jax.model._spec import SCALE_RATIO as SCALE_RATIO
from dscrf_jax.model._spec import LayerSpec, StackSpec

if TYPE_CHECKING:
    from dscrf_jax.model._inputs import AttributeIndex, BatchOverflow, Inputs
    from dscrf_jax.model._layer import (
        ChainKeywords,
        LayerParams,
        chain_keywords,
        constrained,
        layer_emissions,
        layer_inputs,
        layer_posteriors,
        layer_transitions,
    )
    from dscrf_jax.model._likelihood import frame_log_likelihood, sequence_log_likelihood, total_log_likelihood
    from dscrf_jax.model._log_linear import LogLinear
    from dscrf_jax.model._sparse import by_attribute
    from dscrf_jax.model._stack import (
        Activations,
        Dropout,
        Params,
        activations,
        decode,
        init,
        log_likelihood,
        posteriors,
        scores,
        zeros,
    )

__all__ = [
    "Activations",
    "AttributeIndex",
    "BatchOverflow",
    "ChainKeywords",
    "Constraints",
    "Dropout",
    "Inputs",
    "LayerParams",
    "LayerSpec",
    "LogLinear",
    "Params",
    "StackSpec",
    "activations",
    "by_attribute",
    "chain_keywords",
    "check_inputs",
    "check_params",
    "constrained",
    "decode",
    "frame_log_likelihood",
    "init",
    "layer_emissions",
    "layer_inputs",
    "layer_posteriors",
    "layer_transitions",
    "log_likelihood",
    "posteriors",
    "scores",
    "sequence_log_likelihood",
    "total_log_likelihood",
    "zeros",
]

_JAX_MODULES = ("_inputs", "_layer", "_likelihood", "_log_linear", "_sparse", "_stack")


def __getattr__(name: str) -> Any:
    """Imports the names that need JAX on first use, so that a prediction with NumPy does not import it."""
    if name in __all__:
        for module_name in _JAX_MODULES:
            if name in (module_names := vars(importlib.import_module(f"{__name__}.{module_name}"))):
                globals()[name] = module_names[name]
                return module_names[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list({*globals(), *__all__})
