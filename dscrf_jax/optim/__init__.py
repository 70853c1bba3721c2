"""Minimizers of any function of a pytree, the training loop driver, and the result of a fit."""

from dscrf_jax.jit import quick_jit as quick_jit
from dscrf_jax.optim._inverse_hessian import InitialMatrix
from dscrf_jax.optim._lbfgs import InitialMatrixEstimator, Lbfgs, minimize, minimize_evaluated
from dscrf_jax.optim._lbfgs import flatten_pytree as flatten_pytree
from dscrf_jax.optim._lbfgs import unflatten_pytree as unflatten_pytree
from dscrf_jax.optim._loop import Callback, CheckpointStore, EarlyStopping, Rounds, StoppingRule, iterate, run_loop
from dscrf_jax.optim._optax import Rprop, descend, optax_step, rprop
from dscrf_jax.optim._result import History, HistoryRow, Metrics, Result, Status
from dscrf_jax.optim._result import staged as staged
from dscrf_jax.optim._result import warn_if_not_converged as warn_if_not_converged

__all__ = [
    "Callback",
    "CheckpointStore",
    "EarlyStopping",
    "History",
    "HistoryRow",
    "InitialMatrix",
    "InitialMatrixEstimator",
    "Lbfgs",
    "Metrics",
    "Result",
    "Rounds",
    "Rprop",
    "Status",
    "StoppingRule",
    "descend",
    "iterate",
    "minimize",
    "minimize_evaluated",
    "optax_step",
    "rprop",
    "run_loop",
]
