"""The log-linear classifier of single vectors."""

import dataclasses
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from dscrf_jax._pytree import STATIC, PyTreeNode
from dscrf_jax.features import polynomial
from dscrf_jax.model._layer import LayerParams


class LogLinear(PyTreeNode):
    """A log-linear model over polynomial features, with latent components in each class.

    With one component per class, it is multinomial logistic regression. In general,

        p(c | x) = sum_k exp(bias[c, k] + polynomial(x) @ weights[:, c, k]) / Z(x)

    Attributes:
        bias: The bias of each component, `(classes, components)`.
        weights: The weight of each polynomial term, `(terms, classes, components)`.
        degree: The degree of the polynomial features.
        cross_terms: Whether the features include products of different dimensions.

    References:
        Ney, 2009. Statistical Methods for Speech, Language and Image Processing, sections 3.1 and 3.2.
    """

    bias: Float[Array | np.ndarray, "classes components"]
    weights: Float[Array | np.ndarray, "terms classes components"]
    degree: int = dataclasses.field(metadata=STATIC, default=1)
    cross_terms: bool = dataclasses.field(metadata=STATIC, default=True)

    def features(self, frames: Float[ArrayLike, "*batch dim"]) -> Float[Array, "*batch terms"]:
        """Expands vectors to polynomial features.

        Args:
            frames: The vectors, `(*batch, dim)`.

        Returns:
            The features that `weights` multiplies, `(*batch, terms)`.
        """
        return polynomial(frames, self.degree, self.cross_terms)

    def scores(self, frames: Float[ArrayLike, "*batch dim"]) -> Float[Array, "*batch classes"]:
        """Computes the score of each class.

        Args:
            frames: The vectors, `(*batch, dim)`.

        Returns:
            `log p(c | x)` up to an additive constant per vector, `(*batch, classes)`.
        """
        return self.of_features(self.features(jnp.asarray(frames)))

    def of_features(self, features: Float[Array, "*batch terms"]) -> Float[Array, "*batch classes"]:
        """Computes `scores` from vectors that have already been expanded.

        Args:
            features: The result of the method `features`, `(*batch, terms)`.

        Returns:
            `log p(c | x)` up to an additive constant per vector, `(*batch, classes)`.
        """
        component_scores = jnp.tensordot(features, self.weights, 1, precision=jax.lax.Precision.HIGHEST) + self.bias
        if component_scores.shape[-1] == 1:
            return component_scores[..., 0]
        return jax.nn.logsumexp(component_scores, -1)

    def as_layer(self) -> LayerParams:
        """Converts the model to a zeroth-order hidden layer that reads the polynomial features.

        Returns:
            The weights of a layer whose state `c * components + k` has the posterior of component `k` of class `c`.
        """
        # The arrays keep their type and precision, because `LayerParams` accepts NumPy arrays at run time.
        dense_weights = cast(Array, self.weights.reshape(len(self.weights), -1))
        return LayerParams(dense=dense_weights, bias=cast(Array, self.bias.ravel()))
