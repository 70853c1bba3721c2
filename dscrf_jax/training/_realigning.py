"""Viterbi training of a chain with hidden states."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Bool

from dscrf_jax import model, optim
from dscrf_jax.errors import InputError
from dscrf_jax.model import Inputs, Params, StackSpec
from dscrf_jax.training._checks import prepare_labels
from dscrf_jax.training._layer_fit.layerwise import layerwise


def realigning(
    spec: StackSpec,
    params: Params,
    inputs: Inputs,
    candidates: Bool[ArrayLike, "batch time labels"],
    *,
    alignments: int = 20,
    delta: float = 1e-2,
    callbacks: Sequence[optim.Callback] = (),
    **settings: Any,
) -> tuple[Params, optim.Result]:
    """Trains a chain with hidden states by the maximum approximation (Viterbi training).

    It alternates between decoding the best state sequence that `candidates` allows and the convex training of a CRF on
    that sequence. This minimizes the penalized `-max_states log p(states | x)` to a local optimum. To train on the sum
    over state sequences instead, pass the candidates to `layerwise`.

    Reference: Ney (2009), "Statistical Methods for Speech, Language and Image Processing", section 3.4.

    Args:
        spec: A stack of one chain layer.
        params: The initial weights, which determine the first alignment.
        inputs: The observations, with leading axes `(batch, time)`.
        candidates: The allowed states of each frame.
        alignments: The maximum number of alignments.
        delta: Training stops when an alignment lowers the objective by less than this fraction.
        callbacks: Functions that receive each new history row.
        **settings: Keyword arguments of `layerwise`.

    Returns:
        The weights, and a `Result` with one history row and one stage per alignment.

    Raises:
        InputError: The stack has several layers, or `candidates` is not boolean.
    """
    candidates = prepare_labels(spec, inputs, candidates)
    if len(spec.layers) > 1 or candidates.dtype != bool:
        raise InputError(
            "the maximum approximation needs a single chain layer and boolean candidates, "
            f"got {len(spec.layers)} layers and dtype {candidates.dtype}"
        )
    stage_results: list[optim.Result] = []

    def align_and_fit(params: Params, iteration: int) -> tuple[Params, optim.Metrics]:
        aligned_states = np.asarray(model.decode(spec, params, inputs.replace(pins=candidates)))
        params, result = layerwise(spec, inputs, aligned_states, start=params, **settings)
        stage_results.append(result)
        return params, {"objective": result.objective}

    def check_convergence(history: optim.History) -> optim.Status | None:
        if not stage_results:
            return None
        last_stage = stage_results[-1]
        objective_decrease = stage_results[-2].objective - last_stage.objective if len(stage_results) > 1 else math.inf
        is_finished = last_stage.status == "failed" or objective_decrease < delta * last_stage.objective
        return last_stage.status if is_finished else None

    params, result = optim.run_loop(
        align_and_fit,
        params,
        description="realigning",
        unit="alignments",
        max_iterations=max(1, alignments),
        stopping_rule=check_convergence,
        callbacks=callbacks,
    )
    return params, dataclasses.replace(result, stages=tuple(stage_results))
