"""Exact inference on linear chains of scores.

A path `y` assigns one label to each of the `T` positions of a sequence. Its score and its probability are

    score(y) = start[y_1] + sum_t emissions[t, y_t] + sum_{t>1} transitions[y_{t-1}, y_t] + end[y_T]
    p(y) = exp(score(y)) / Z,  where  Z = sum_y exp(score(y))

`emissions` has shape `(*batch, time, labels)`, and one element of the batch is called a row. `transitions` has shape
`(labels, labels)`. Position-dependent transitions have shape `(*batch or 1, time or 1, labels, labels)`, where entry
`t` scores the transition into position `t`. A score of minus infinity forbids a label or a transition.

The functions share these keywords:

- `mask`, boolean `(*batch, time)`: a position where it is false is skipped as if it had been deleted. Its emissions
  and its label may hold any value, including NaN.
- `start` and `end`, `(labels,)`: the scores of the first and the last label of a sequence.
- `resets`, boolean `(*batch, time)`: true where a new sequence starts, so that a row can hold several concatenated
  sequences. The result for the row is then the sum over its sequences.

A path is legal if its score is finite. For a row without a legal path, the log partition function, the log-likelihood
and the best score are minus infinity, the decoded labels are -1, and the marginals and the gradients are zero.

The inference functions are jitted, and support `vmap` and both forward-mode and reverse-mode differentiation.

References:
    Lafferty, McCallum and Pereira, 2001. Conditional Random Fields: Probabilistic Models for Segmenting and Labeling
    Sequence Data.
"""

from dscrf_jax.chain._conditionals import span_confidence, token_log_likelihoods
from dscrf_jax.chain._decoding import nbest, posterior_decode, sample, viterbi
from dscrf_jax.chain._entropy import entropy
from dscrf_jax.chain._graphs import Graph, graph_log_partition, graph_marginals, graph_viterbi
from dscrf_jax.chain._lattice import neighbours
from dscrf_jax.chain._likelihood import (
    log_likelihood,
    log_partition,
    marginals,
    partial_log_likelihood,
    path_score,
    total_log_likelihood,
)
from dscrf_jax.chain._scan import optimistic

__all__ = [
    "Graph",
    "entropy",
    "graph_log_partition",
    "graph_marginals",
    "graph_viterbi",
    "log_likelihood",
    "log_partition",
    "marginals",
    "nbest",
    "neighbours",
    "optimistic",
    "partial_log_likelihood",
    "path_score",
    "posterior_decode",
    "sample",
    "span_confidence",
    "token_log_likelihoods",
    "total_log_likelihood",
    "viterbi",
]
