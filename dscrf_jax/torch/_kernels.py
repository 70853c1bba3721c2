"""The JAX programs of the PyTorch layer. Plain data selects a program, so that its executable can be stored."""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from dscrf_jax import chain
from dscrf_jax.jit import quick_jit

type KernelName = Literal["log_likelihoods", "total", "total_and_gradients", "marginals", "best_paths"]


class Positions(NamedTuple):
    """The arguments of a kernel that are not differentiated. `resets` is None if each row holds one sequence."""

    labels: Int[np.ndarray, "rows time"]
    mask: Bool[np.ndarray, "rows time"]
    resets: Bool[np.ndarray, "rows time"] | None


class Kernel(NamedTuple):
    """Identifies a function from `Positions` and differentiable inputs to a tuple of arrays.

    Attributes:
        name: A function whose inputs are the emissions, the transitions, the start scores and the end scores.
        vjp_input_counts: One entry for each time that the function is replaced by its VJP, which maps the inputs and
            the output cotangents to gradients. An entry is the number of inputs before that replacement.
    """

    name: KernelName
    vjp_input_counts: tuple[int, ...] = ()


@functools.partial(quick_jit, static_argnums=(0, 1))
def evaluate_kernel(
    kernel: Kernel, is_optimistic: bool, positions: Positions, *inputs: Array
) -> tuple[tuple[Array, ...], Bool[Array, ""]]:
    """Returns the outputs of `kernel` under `chain.optimistic(is_optimistic)`, and whether any of them has a NaN."""
    with chain.optimistic(is_optimistic):
        outputs = _trace_kernel(kernel, positions, *inputs)
    return outputs, jnp.stack([jnp.isnan(output).any() for output in outputs]).any()


def _trace_kernel(kernel: Kernel, positions: Positions, *inputs: Array) -> tuple[Array, ...]:
    """Computes the outputs of `kernel`."""
    if kernel.vjp_input_counts:
        input_count = kernel.vjp_input_counts[-1]
        primal_kernel = Kernel(kernel.name, kernel.vjp_input_counts[:-1])
        _, apply_vjp = jax.vjp(functools.partial(_trace_kernel, primal_kernel, positions), *inputs[:input_count])
        return apply_vjp(inputs[input_count:])
    emissions, transitions, start, end = inputs
    keywords = {"mask": positions.mask, "resets": positions.resets, "start": start, "end": end}
    match kernel.name:
        case "log_likelihoods":
            return (chain.log_likelihood(emissions, transitions, positions.labels, **keywords),)
        case "total":
            return (chain.total_log_likelihood(emissions, transitions, positions.labels, **keywords),)
        case "total_and_gradients":
            [total], apply_vjp = jax.vjp(functools.partial(_trace_kernel, Kernel("total"), positions), *inputs)
            return total, *apply_vjp((jnp.ones_like(total),))
        case "marginals":
            return (chain.marginals(emissions, transitions, **keywords),)
        case "best_paths":
            with chain.optimistic(False):  # Labels cannot report a failed check as NaN.
                paths, _ = chain.viterbi(emissions, transitions, **keywords)
            return (paths,)
