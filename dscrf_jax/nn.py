"""Flax NNX modules that add a CRF, or a deep-structured stack of CRFs, on top of any encoder.

`mask` may be boolean or hold 0 and 1, and it may be false anywhere in a sequence. The label -100 also masks its
position, so the subword tokens after the first one of a word need no other handling.

Examples:
    >>> import numpy as np
    >>> head = CRFHead(3, in_features=8, rngs=nnx.Rngs(0))
    >>> encoded, labels = np.zeros((1, 4, 8)), np.array([[-100, 2, -100, 0]])
    >>> round(math.exp(head.loss(encoded, labels)))  # Two labeled positions have 3 * 3 equally likely paths.
    9
"""

import abc
import math
from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from dscrf_jax import chain, model
from dscrf_jax.errors import InputError
from dscrf_jax.model import ChainKeywords, Constraints, Inputs, LayerParams, LayerSpec, StackSpec
from dscrf_jax.validation import check_choice

IGNORE_INDEX = -100

EncoderOutputs = Float[ArrayLike, "*batch time features"]
Labels = Int[ArrayLike, "*batch time"]
Mask = Shaped[ArrayLike, "*batch time"] | None
ChainArguments = tuple[Float[Array, "*batch time labels"], Float[Array, "labels labels"], ChainKeywords]


class _BaseHead(nnx.Module):
    """The loss and the inference methods of both heads. A subclass computes the scores in `__call__`."""

    @abc.abstractmethod
    def __call__(self, encoded: EncoderOutputs, mask: Mask = None) -> ChainArguments:
        """Returns the emissions, the transitions and the keyword arguments for any function of `dscrf_jax.chain`."""

    def log_likelihood(self, encoded: EncoderOutputs, labels: Labels, mask: Mask = None) -> Float[Array, "*batch"]:
        """Computes `log p(labels | encoded)`.

        Args:
            encoded: The outputs of the encoder, `(*batch, time, features)`.
            labels: Integer labels, `(*batch, time)`. The label -100 masks its position.
            mask: False or 0 at positions to skip, `(*batch, time)`.

        Returns:
            The log-likelihood of each sequence, `(*batch,)`.

        Raises:
            InputError: The shape of `labels` or `mask` does not match `encoded`.
        """
        emissions, transitions, keywords = self(encoded, _mask_ignored_labels(encoded, labels, mask))
        return chain.log_likelihood(emissions, transitions, labels, **keywords)

    def loss(
        self,
        encoded: EncoderOutputs,
        labels: Labels,
        mask: Mask = None,
        reduction: Literal["sum", "mean", "token_mean", "none"] = "sum",
    ) -> Array:
        """Computes the negative log-likelihood, with the reductions of pytorch-crf.

        Args:
            encoded: The outputs of the encoder, `(*batch, time, features)`.
            labels: Integer labels, `(*batch, time)`. The label -100 masks its position.
            mask: False or 0 at positions to skip, `(*batch, time)`.
            reduction: `"sum"` adds the losses of the sequences. `"mean"` divides that sum by the number of sequences,
                and `"token_mean"` divides it by the number of unmasked positions. `"none"` applies no reduction.

        Returns:
            A scalar, or for `"none"` an array of shape `(*batch,)`.

        Raises:
            InputError: `reduction` is unknown, or the shape of `labels` or `mask` does not match `encoded`.
        """
        mask = _mask_ignored_labels(encoded, labels, mask)
        check_choice("reduction", reduction, ("sum", "mean", "token_mean", "none"))
        if reduction == "none":
            return -self.log_likelihood(encoded, labels, mask)
        divisor: int | Array = 1
        if reduction == "mean":
            divisor = math.prod(mask.shape[:-1])
        elif reduction == "token_mean":
            divisor = mask.sum()
        emissions, transitions, keywords = self(encoded, mask)
        total_loss = -chain.total_log_likelihood(emissions, transitions, labels, **keywords)
        return total_loss / jnp.maximum(1, divisor)

    def decode(self, encoded: EncoderOutputs, mask: Mask = None) -> Int[Array, "*batch time"]:
        """Finds the most probable labels with the Viterbi algorithm.

        Args:
            encoded: The outputs of the encoder, `(*batch, time, features)`.
            mask: False or 0 at positions to skip, `(*batch, time)`. Mask the kind of positions that had the label -100
                in training.

        Returns:
            The labels at their original positions, `(*batch, time)`, with -1 at masked positions.

        Raises:
            InputError: The shape of `mask` does not match `encoded`.
        """
        emissions, transitions, keywords = self(encoded, mask)
        labels, _ = chain.viterbi(emissions, transitions, **keywords)
        return labels

    def marginals(self, encoded: EncoderOutputs, mask: Mask = None) -> Float[Array, "*batch time labels"]:
        """Computes the posterior probability of each label at each position.

        Args:
            encoded: The outputs of the encoder, `(*batch, time, features)`.
            mask: False or 0 at positions to skip, `(*batch, time)`.

        Returns:
            Probabilities of shape `(*batch, time, labels)`, which are 0 at masked positions.

        Raises:
            InputError: The shape of `mask` does not match `encoded`.
        """
        emissions, transitions, keywords = self(encoded, mask)
        return chain.marginals(emissions, transitions, **keywords)


class CRFHead(_BaseHead):
    """A linear-chain CRF layer.

    Args:
        num_labels: The number of labels.
        in_features: The output width of the encoder, which a linear layer projects to the labels. With None, the
            encoder outputs are the emissions.
        allowed: The allowed transitions as a boolean matrix of shape `(labels + 1, labels + 1)`, such as the result of
            `metrics.scheme_moves`. The last row and column are the sequence boundary. None allows all transitions.
        rngs: The random state that initializes the projection. It is required with `in_features`.

    Attributes:
        transitions: The transition scores, `(labels, labels)`, as in pytorch-crf. They are initialized to zero.
        start: The start scores, `(labels,)`, which are `start_transitions` in pytorch-crf. They are initially zero.
        end: The end scores, `(labels,)`, which are `end_transitions` in pytorch-crf. They are initially zero.
        projection: The linear layer, or None.
        constraints: `allowed` as `model.Constraints`, or None.

    Raises:
        InputError: `in_features` is given without `rngs`, or `allowed` has the wrong shape.
    """

    def __init__(
        self,
        num_labels: int,
        *,
        in_features: int | None = None,
        allowed: ArrayLike | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        if in_features is not None and rngs is None:
            raise InputError("CRFHead requires rngs if in_features is given")
        # `StackSpec` checks the size of the constraints against the number of labels.
        self.constraints = StackSpec(labels=num_labels, constraints=_build_constraints(allowed)).constraints
        self.projection = nnx.Linear(in_features, num_labels, rngs=rngs) if in_features and rngs is not None else None
        self.transitions = nnx.Param(jnp.zeros((num_labels, num_labels)))
        self.start = nnx.Param(jnp.zeros(num_labels))
        self.end = nnx.Param(jnp.zeros(num_labels))

    def __call__(self, encoded: EncoderOutputs, mask: Mask = None) -> ChainArguments:
        """Computes the arguments for any function of `dscrf_jax.chain`.

        Args:
            encoded: The outputs of the encoder, `(*batch, time, features)`.
            mask: False or 0 at positions to skip, `(*batch, time)`.

        Returns:
            The emissions, `(*batch, time, labels)`, the transitions, `(labels, labels)`, and a dict of keyword
            arguments.
        """
        inputs = _build_inputs(encoded, mask)
        params = LayerParams(transitions=self.transitions[...], start=self.start[...], end=self.end[...])
        params = model.constrained(params, self.constraints)
        emissions = jnp.where(inputs.live[..., None], encoded, 0)
        if self.projection is not None:
            emissions = self.projection(emissions)
        return emissions, model.layer_transitions(params, inputs), model.chain_keywords(params, inputs)


class DeepCRFHead(_BaseHead):
    """A deep-structured CRF: a stack of CRF layers whose top layer is a linear chain.

    Args:
        num_labels: The number of labels.
        in_features: The output width of the encoder.
        layers: The layers from the bottom up, ending in `LayerSpec(chain=True)`. The default is a hidden layer with 32
            groups of 4 states, and a chain that reads its posteriors at the previous, current and next position.
        allowed: The allowed transitions as a boolean matrix of shape `(labels + 1, labels + 1)`, such as the result of
            `metrics.scheme_moves`. The last row and column are the sequence boundary. None allows all transitions.
        rngs: The random state that initializes the weights.

    Attributes:
        spec: The `StackSpec` of the model.
        layers: The trainable weights of each layer, keyed by the field names of `model.LayerParams`.

    Raises:
        InputError: The last layer is not a chain, or `allowed` has the wrong shape.
    """

    def __init__(
        self,
        num_labels: int,
        *,
        in_features: int,
        layers: Sequence[LayerSpec] = (LayerSpec(states=4, groups=32), LayerSpec(chain=True, posterior_window=1)),
        allowed: ArrayLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.spec = StackSpec(
            labels=num_labels, layers=tuple(layers), dense_dim=in_features, constraints=_build_constraints(allowed)
        )
        if self.spec.pooled:
            raise InputError("the last layer must be a chain, LayerSpec(chain=True), got a pooled layer")
        self.layers = nnx.List(_to_nnx_params(layer_params) for layer_params in model.init(rngs.params(), self.spec))

    @property
    def params(self) -> model.Params:
        """The weights in the form that the functions of `dscrf_jax.model` take."""
        return tuple(LayerParams(**{name: weights[...] for name, weights in layer.items()}) for layer in self.layers)

    def __call__(self, encoded: EncoderOutputs, mask: Mask = None) -> ChainArguments:
        """Computes the arguments for any function of `dscrf_jax.chain`.

        Args:
            encoded: The outputs of the encoder, `(*batch, time, features)`.
            mask: False or 0 at positions to skip, `(*batch, time)`.

        Returns:
            The emissions, `(*batch, time, labels)`, the transitions, `(labels, labels)`, and a dict of keyword
            arguments.
        """
        inputs = _build_inputs(encoded, mask)
        emissions, transitions = model.scores(self.spec, self.params, inputs)
        return emissions, transitions, {"mask": inputs.mask}


def _to_nnx_params(params: LayerParams) -> nnx.Dict:
    """Wraps each array of a layer in an `nnx.Param`."""
    return nnx.Dict({name: nnx.Param(jnp.array(array)) for name, array in vars(params).items() if array is not None})


def _build_constraints(allowed: ArrayLike | None) -> Constraints | None:
    return None if allowed is None else Constraints.of(allowed)


def _build_inputs(encoded: EncoderOutputs, mask: Mask) -> Inputs:
    dense_features = jnp.asarray(encoded)
    if mask is None:
        return Inputs(dense=dense_features)
    return Inputs(dense=dense_features, mask=_to_position_array("mask", mask, encoded) != 0)


def _mask_ignored_labels(encoded: EncoderOutputs, labels: Labels, mask: Mask) -> Bool[Array, "*batch time"]:
    """Returns a boolean mask that also excludes the positions whose label is `IGNORE_INDEX`."""
    has_label = _to_position_array("labels", labels, encoded) != IGNORE_INDEX
    return has_label & _build_inputs(encoded, mask).live


def _to_position_array(
    argument_name: str, argument_array: ArrayLike, encoded: EncoderOutputs
) -> Shaped[Array, "*batch time"]:
    """Converts the argument `argument_name` to an array, and checks that it has one entry per position."""
    argument_array = jnp.asarray(argument_array)
    position_shape = jnp.shape(encoded)[:-1]
    if argument_array.shape != position_shape:
        raise InputError(
            f"{argument_name} has shape {argument_array.shape}, but encoded has (*batch, time) = {position_shape}"
        )
    return argument_array
