"""Fitting one layer by L-BFGS, and layer-wise training of a stack.

The modules, in the order in which a fit uses them:

- `layerwise`: The entry points.
- `trainer`: The fit of one layer.
- `bucketing`: The padded sizes, with which fits on different data share compiled programs.
- `feature_counts`: One pass over the data, from which `Support` selects the weights to train.
- `microbatches`: The data in blocks of one shape, for threads and devices.
- `sparse_blocks`: The part of a sparse weight table that one microbatch reads.
- `preconditioner`: The change of variables in which L-BFGS works.
- `objective`: The value and gradient, summed over the microbatches.
- `stochastic_start`: One epoch of AdaGrad before L-BFGS.
- `magnitudes`: The feature values and sequence weights that scale the constants of `stochastic_start` and `fisher`.
- `fisher`: A sampled estimate of the Hessian, from which L-BFGS starts its own.
- `heap`: Returning freed memory between these stages.
"""
