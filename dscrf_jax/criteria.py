"""Training criteria for classifiers, and the Bayes decision rule.

A criterion maps scores of shape `(*batch, classes)` and labels of shape `(*batch,)` to one loss per example, which
training minimizes. A score is `log p(x, class)`. Every criterion except `maximum_likelihood` is invariant to adding a
function of `x` to the scores, so it also accepts logits.

References:
    Ney, 2009. Statistical Methods for Speech, Language and Image Processing, sections 2.9 and 2.11.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from dscrf_jax.validation import check_argument, to_loss_matrix

Scores = Float[Array, "*batch classes"]
Labels = Int[Array, "*batch"]
Losses = Float[Array, "*batch"]
Criterion = Callable[[Scores, Labels], Losses]


def maximum_likelihood(scores: Scores, labels: Labels) -> Losses:
    """Computes the negative joint log-likelihood, `-log p(x, label)`.

    This criterion requires a generative model, because training would increase unnormalized scores without bound.

    Args:
        scores: `log p(x, class)`, `(*batch, classes)`.
        labels: The index of the true class, `(*batch,)`.

    Returns:
        The loss of each example, `(*batch,)`.
    """
    return -jnp.where(_encode_one_hot(labels, scores.shape[-1]), scores, 0).sum(-1)


def mmi(scores: Scores, labels: Labels) -> Losses:
    """Computes the maximum mutual information (MMI) loss, `-log p(label | x)`, which is the softmax cross-entropy.

    Args:
        scores: `log p(x, class)`, `(*batch, classes)`.
        labels: The index of the true class, `(*batch,)`.

    Returns:
        The loss of each example, `(*batch,)`.

    Examples:
        >>> round(float(jnp.exp(-mmi(jnp.log(jnp.array([1.0, 3.0])), jnp.array(1)))), 3)
        0.75
    """
    return maximum_likelihood(jax.nn.log_softmax(scores), labels)


def mce(scores: Scores, labels: Labels, beta: float = 0.5) -> Losses:
    """Computes the minimum classification error (MCE) loss, which is a smoothed error count.

        1 / (1 + (p(x, label) / max_{c != label} p(x, c)) ** (2 * beta))

    Args:
        scores: `log p(x, class)`, `(*batch, classes)`.
        labels: The index of the true class, `(*batch,)`.
        beta: The smoothing constant. As it grows, the loss approaches the 0-1 loss.

    Returns:
        The loss of each example, `(*batch,)`, between 0 and 1.
    """
    best_competitor_scores = jnp.where(_encode_one_hot(labels, scores.shape[-1]), -jnp.inf, scores).max(-1)
    return jax.nn.sigmoid(2 * beta * (best_competitor_scores + maximum_likelihood(scores, labels)))


def squared_error(scores: Scores, labels: Labels) -> Losses:
    """Computes the squared error of the posteriors, which is the Brier score.

        sum_c (p(c | x) - [c == label]) ** 2

    Args:
        scores: `log p(x, class)`, `(*batch, classes)`.
        labels: The index of the true class, `(*batch,)`.

    Returns:
        The loss of each example, `(*batch,)`, between 0 and 2.
    """
    return jnp.square(jax.nn.softmax(scores) - _encode_one_hot(labels, scores.shape[-1])).sum(-1)


_CRITERIA_BY_NAME: dict[str, Criterion] = {
    "maximum_likelihood": maximum_likelihood,
    "mmi": mmi,
    "mce": mce,
    "squared_error": squared_error,
}


def named(criterion: str | Criterion) -> Criterion:
    """Looks up a criterion by name.

    Args:
        criterion: `"maximum_likelihood"`, `"mmi"`, `"mce"`, `"squared_error"`, or a function.

    Returns:
        The criterion of that name. A function is returned unchanged.

    Raises:
        InputError: The name is unknown.
    """
    if callable(criterion):
        return criterion
    expected_description = f"a function or one of {', '.join(_CRITERIA_BY_NAME)}"
    check_argument(criterion in _CRITERIA_BY_NAME, "criterion", expected_description, criterion)
    return _CRITERIA_BY_NAME[criterion]


def checked_loss(loss: Float[ArrayLike, "classes classes"], classes: int) -> Float[np.ndarray, "classes classes"]:
    """Validates a loss matrix and converts it to an array.

    Args:
        loss: `loss[i, j]` is the cost of predicting class `j` when the true class is `i`.
        classes: The number of classes.

    Returns:
        A float64 array of shape `(classes, classes)`.

    Raises:
        InputError: `loss` has another shape, or an entry is not a finite number.
    """
    return to_loss_matrix(loss, classes)


def bayes_decision(
    posteriors: Float[ArrayLike, "*batch classes"], loss: Float[ArrayLike, "classes decisions"]
) -> Int[Array, "*batch"]:
    """Finds the decision with the minimum expected loss, `argmin_j sum_i posteriors[i] * loss[i, j]`.

    Args:
        posteriors: The probability of each class, `(*batch, classes)`.
        loss: `loss[i, j]` is the cost of decision `j` when the true class is `i`, `(classes, decisions)`.

    Returns:
        The index of the decision for each example, `(*batch,)`.

    Examples:
        >>> int(bayes_decision(jnp.array([0.8, 0.2]), jnp.array([[0.0, 1.0], [10.0, 0.0]])))
        1
    """
    expected_losses = jnp.matmul(jnp.asarray(posteriors), jnp.asarray(loss), precision=jax.lax.Precision.HIGHEST)
    return expected_losses.argmin(-1)


def _encode_one_hot(labels: Labels, class_count: int) -> Bool[Array, "*batch classes"]:
    return jnp.asarray(labels)[..., None] == jnp.arange(class_count)
