"""A PyTorch CRF layer with the interface of pytorch-crf, which runs the kernels of `dscrf_jax.chain`.

Tensors pass to JAX and back through DLPack. This package needs the `torch` extra, and no other package imports it.
"""

from dscrf_jax.errors import import_optional

import_optional("torch", "torch")

from dscrf_jax.torch._module import CRF  # noqa: E402

__all__ = ["CRF"]
