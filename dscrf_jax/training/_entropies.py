"""The two entropies of a hidden layer: sections 4.1 and 4.2 of Yu, Deng and Wang.

The occupation entropy minus the frame entropy is the mutual information between a frame and its state.
"""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from dscrf_jax.validation import check_argument

Posteriors = Float[ArrayLike, "*frames units"]
FrameMask = Bool[ArrayLike, "*frames"] | None


def occupation_entropy(posteriors: Posteriors, *, mask: FrameMask = None, groups: int = 1) -> Float[Array, ""]:
    """Computes `-sum_h q_h log q_h`, where `q` is the mean posterior of the unmasked frames (eqs. 9 and 10).

    Args:
        posteriors: The state posteriors, with the units on the last axis.
        mask: True for the frames to include. None includes all.
        groups: The layer's number of softmax groups. The result is the mean of their entropies.

    Returns:
        The entropy in nats. It reaches the log of the number of states when all states are used equally.

    Raises:
        InputError: `groups` does not divide the number of units.

    Examples:
        >>> round(float(jnp.exp(occupation_entropy(jnp.eye(4)))))
        4
    """
    _check_groups(posteriors, groups)
    return _sum_entropy_terms(compute_occupation(posteriors, mask)) / groups


def frame_entropy(posteriors: Posteriors, *, mask: FrameMask = None, groups: int = 1) -> Float[Array, ""]:
    """Computes the mean of `-sum_h p_h log p_h` over the unmasked frames (eq. 14).

    Args:
        posteriors: The state posteriors, with the units on the last axis.
        mask: True for the frames to include. None includes all.
        groups: The layer's number of softmax groups. The result is the mean of their entropies.

    Returns:
        The entropy in nats. It is zero when each frame has a single state.

    Raises:
        InputError: `groups` does not divide the number of units.
    """
    _check_groups(posteriors, groups)
    masked_posteriors, frame_count = _apply_mask(posteriors, mask)
    return _sum_entropy_terms(masked_posteriors) / frame_count / groups


def compute_occupation(posteriors: Posteriors, mask: FrameMask) -> Float[Array, " units"]:
    """Returns the mean posterior of the unmasked frames."""
    masked_posteriors, frame_count = _apply_mask(posteriors, mask)
    return masked_posteriors.reshape(-1, masked_posteriors.shape[-1]).sum(0) / frame_count


def _check_groups(posteriors: Posteriors, groups: int) -> None:
    unit_count = jnp.shape(posteriors)[-1]
    check_argument(groups >= 1 and unit_count % groups == 0, "groups", f"a divisor of the {unit_count} units", groups)


def _apply_mask(posteriors: Posteriors, mask: FrameMask) -> tuple[Array, Array]:
    """Returns the posteriors with zeros at masked frames, and the number of unmasked frames (at least 1)."""
    mask = jnp.ones(jnp.shape(posteriors)[:-1], bool) if mask is None else jnp.asarray(mask, bool)
    return jnp.where(mask[..., None], posteriors, 0), jnp.maximum(mask.sum(), 1)


def _sum_entropy_terms(probabilities: Array) -> Float[Array, ""]:
    return -(probabilities * jnp.log(jnp.where(probabilities > 0, probabilities, 1))).sum()
