"""Runs the JAX kernels on PyTorch tensors, and registers their derivatives with autograd."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from dscrf_jax.torch._kernels import Kernel, KernelName, Positions, evaluate_kernel


def apply_kernel(kernel_name: KernelName, positions: Positions, scores: Sequence[Tensor]) -> Tensor:
    """Applies a kernel that has one output. `scores` are the emissions, transitions, start scores and end scores."""
    [output] = _KernelFunction.apply(Kernel(kernel_name), positions, *scores)
    return output


def compute_total_log_likelihood(positions: Positions, scores: Sequence[Tensor]) -> Float[Tensor, ""]:
    """Applies the kernel `"total"`. If autograd records the call, the same program also computes the gradients."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in scores):
        return _TotalLogLikelihood.apply(positions, *scores)
    return apply_kernel("total", positions, scores)


class _KernelFunction(torch.autograd.Function):
    """Applies a kernel. The backward pass applies its VJP in the same way, so it is differentiable too."""

    @staticmethod
    def forward(context: Any, kernel: Kernel, positions: Positions, *inputs: Tensor) -> tuple[Tensor, ...]:
        context.kernel = kernel
        context.positions = positions
        context.save_for_backward(*inputs)
        return _run_kernel(kernel, positions, inputs)

    @staticmethod
    def backward(context: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_apply_vjp(context.kernel, context.positions, context.saved_tensors, cotangents)


class _TotalLogLikelihood(torch.autograd.Function):
    """Applies the kernel `"total"`, and computes its gradients in the same call, which saves a second forward pass."""

    @staticmethod
    def forward(context: Any, positions: Positions, *scores: Tensor) -> Tensor:
        total, *gradients = _run_kernel(Kernel("total_and_gradients"), positions, scores)
        context.positions = positions
        context.save_for_backward(*scores, *gradients)
        return total

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        saved_tensors = context.saved_tensors
        scores, gradients = itertools.batched(saved_tensors, len(saved_tensors) // 2, strict=True)
        if torch.is_grad_enabled():  # With `create_graph=True`, the gradients must be differentiable.
            return None, *_apply_vjp(Kernel("total"), context.positions, scores, [cotangent])
        return None, *(cotangent * gradient for gradient in gradients)


def _apply_vjp(
    kernel: Kernel, positions: Positions, inputs: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    vjp_kernel = Kernel(kernel.name, (*kernel.vjp_input_counts, len(inputs)))
    return _KernelFunction.apply(vjp_kernel, positions, *inputs, *cotangents)


def _run_kernel(kernel: Kernel, positions: Positions, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Runs a kernel to completion, and returns tensors on the device of the inputs.

    The log-domain fallback is compiled only if a batch needs it, which shortens the first call.
    """
    device = inputs[0].device
    is_shared_device = device.type == "cuda" and jax.default_backend() == "gpu"
    tensors = [(tensor if is_shared_device else tensor.cpu()).detach().contiguous() for tensor in inputs]
    # `jit` accepts a NumPy view of host memory several times faster than `jax.dlpack` creates an array.
    from_dlpack: Callable[[Tensor], Any] = jax.dlpack.from_dlpack if is_shared_device else np.from_dlpack
    with jax.enable_x64(inputs[0].dtype == torch.float64), jax.default_device(None if is_shared_device else "cpu"):
        arrays = list(map(from_dlpack, tensors))
        outputs, has_nan = evaluate_kernel(kernel, True, positions, *arrays)
        if has_nan:
            outputs, _ = evaluate_kernel(kernel, False, positions, *arrays)
        return tuple(torch.from_dlpack(output).to(device) for output in jax.block_until_ready(outputs))
