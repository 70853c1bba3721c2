"""Trains both alignment directions together by expectation-maximisation (EM), following a schedule of models."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from dscrf_jax import batching, jit, optim, progress
from dscrf_jax.errors import InputError
from dscrf_jax.translation.alignment._corpus import BlockedCorpus, SentenceBlock
from dscrf_jax.translation.alignment._lexicon import (
    Lexicon,
    LexiconPrior,
    LexiconWeights,
    create_uniform_weights,
    estimate_weights,
)
from dscrf_jax.translation.alignment._models import AlignmentModel, Hmm, Ibm1, Ibm2, LinkScores, ModelCounts
from dscrf_jax.translation.alignment._posteriors import run_block_e_step, split_into_shards

_FERTILITY_MODEL_NUMBERS = {"ibm3": 3, "ibm4": 4, "ibm5": 5}
_MODEL_NAMES = ("ibm1", "ibm2", "hmm", *_FERTILITY_MODEL_NUMBERS)
_STAGE_PATTERN = re.compile(rf"\s*({'|'.join(_MODEL_NAMES)}):([1-9]\d{{0,2}})\s*")


class ScheduleStage(NamedTuple):
    """One element of a schedule."""

    model_name: str
    iteration_count: int


class _EmState(NamedTuple):
    """The parameters of both directions. `lexicon` has the counts behind `weights`, and is None at the start."""

    weights: LexiconWeights
    models: Sequence[AlignmentModel]
    lexicon: Lexicon | None


def parse_schedule(schedule: str) -> list[ScheduleStage]:
    """Parses a schedule such as `"ibm1:2,hmm:4"`. Raises `InputError` if it is malformed or out of order."""
    stage_matches = [_STAGE_PATTERN.fullmatch(field) for field in str(schedule).split(",")]
    stages = [ScheduleStage(match[1], int(match[2])) for match in stage_matches if match]
    model_names = [stage.model_name for stage in stages]
    is_in_order = model_names == [name for name in _MODEL_NAMES if name in model_names]
    if not all(stage_matches) or not is_in_order:
        raise InputError(
            f"schedule must name models in the order {', '.join(_MODEL_NAMES)}, each with 1 to 999 iterations, as in "
            f"'ibm1:2,hmm:4'; got {schedule!r}"
        )
    if model_names[-1] in _FERTILITY_MODEL_NUMBERS and "hmm" not in model_names:
        raise InputError(
            f"schedule needs hmm before {model_names[-1]}, which starts from the HMM's alignment; got {schedule!r}"
        )
    return stages


def train_models(
    corpus: BlockedCorpus, stages: list[ScheduleStage], prior: LexiconPrior, null_probability: float, agreement: bool
) -> tuple[Lexicon, Sequence[AlignmentModel]]:
    """Runs all stages. Each stage starts from the lexicon of the previous one.

    Args:
        corpus: The training text, with at least one block.
        stages: The models and their numbers of iterations.
        prior: The pseudo-counts of the lexicon.
        null_probability: The HMM's probability of the NULL word.
        agreement: Whether both directions share one table of counts.

    Returns:
        The expected counts of the last iteration, and the forward and the reverse model of the last stage.
    """
    model_names = [stage.model_name for stage in stages for _ in range(stage.iteration_count)]

    def run_iteration(em_state: _EmState, iteration: int) -> tuple[_EmState, optim.Metrics]:
        model_name = model_names[iteration - 1]
        models = em_state.models
        is_stage_start = model_names.index(model_name) == iteration - 1
        if is_stage_start:
            models = _initialize_models(model_name, models, corpus, null_probability, prior.smoothing)
        lexicon, model_counts = _run_e_step(corpus, em_state.weights, models, model_name)
        models = [model.run_m_step(counts) for model, counts in zip(models, model_counts, strict=True)]
        # There are no metrics, because the E-step does not compute the likelihood.
        return _EmState(estimate_weights(lexicon, corpus, prior), models, lexicon), {}

    # The initial state has no local name, so that its tables are freed after the first iteration.
    final_state, _ = optim.run_loop(
        run_iteration,
        _EmState(create_uniform_weights(corpus, table_count=1 if agreement else 2), models=(), lexicon=None),
        description="aligning",
        max_iterations=len(model_names),
    )
    assert final_state.lexicon is not None
    return final_state.lexicon, final_state.models


def _initialize_models(
    model_name: str,
    previous_models: Sequence[AlignmentModel],
    corpus: BlockedCorpus,
    null_probability: float,
    smoothing: float,
) -> Sequence[AlignmentModel]:
    """Creates the forward and the reverse model at the start of a stage."""
    if model_name == "ibm1":
        return [Ibm1(), Ibm1()]
    if model_name == "ibm2":
        pair_lengths = np.concatenate([block.lengths for block in corpus.blocks], axis=1)
        return [Ibm2.initialize(pair_lengths, smoothing), Ibm2.initialize(pair_lengths[::-1], smoothing)]
    if model_name == "hmm":
        return [Hmm.initialize(null_probability), Hmm.initialize(null_probability)]
    from dscrf_jax.translation.alignment._fertility import initialize_fertility_models  # Only these require numba.

    return initialize_fertility_models(previous_models, _FERTILITY_MODEL_NUMBERS[model_name], corpus.texts)


def _run_e_step(
    corpus: BlockedCorpus, lexicon_weights: LexiconWeights, models: Sequence[AlignmentModel], progress_label: str
) -> tuple[Lexicon, list[ModelCounts]]:
    """Sums the expected link counts and the counts of each model over the corpus, with one thread per shard."""
    entry_count = len(corpus.entries[0])
    pair_count = sum(len(block.pair_indices) for block in corpus.blocks)
    shards = split_into_shards(corpus)
    with progress.create_bar(progress_label, "pairs", pair_count) as progress_bar:

        def count_shard(blocks: list[SentenceBlock]) -> tuple[np.ndarray, list[ModelCounts]]:
            link_counts = tuple(jnp.array(np.zeros(table.shape, table.dtype)) for table in lexicon_weights.tables)
            model_counts = [model.create_counts() for model in models]
            for block in blocks:
                forward_posteriors, reverse_posteriors, model_counts = run_block_e_step(
                    block, lexicon_weights, models, model_counts
                )
                link_counts = _add_link_counts(link_counts, block.entry_ids, forward_posteriors, reverse_posteriors)
                # Without this, asynchronous dispatch would keep the temporary arrays of many blocks in memory.
                jax.block_until_ready(link_counts)
                progress_bar.update(len(block.pair_indices))
            return np.stack(link_counts)[:, :entry_count], jax.device_get(model_counts)

        add_counts = functools.partial(jax.tree.map, np.add)
        link_counts, model_counts = batching.map_reduce(
            count_shard, shards, add_counts, warm_up=False, shard_count=len(shards)
        )
    return Lexicon(corpus.vocabularies, corpus.entries, link_counts), model_counts


@functools.partial(jit.quick_jit, donate_argnums=0)
def _add_link_counts(
    link_counts: tuple[Array, ...],
    entry_ids: Int[Array, "rows size size"],
    forward_posteriors: LinkScores,
    reverse_posteriors: LinkScores,
) -> tuple[Array, ...]:
    """Adds the posteriors of a block to the count table of each direction, or to their shared table.

    In a shared table, a link between two words counts as the product of its two posteriors. A link to a NULL word
    exists in only one direction, so it counts as the sum.
    """
    forward_counts = forward_posteriors.transpose(2, 1, 0)
    reverse_counts = reverse_posteriors.transpose(2, 0, 1)
    cell_counts = [forward_counts, reverse_counts]
    if len(link_counts) == 1:
        is_word = np.arange(entry_ids.shape[1]) > 0
        is_word_pair = is_word[:, None] & is_word
        cell_counts = [jnp.where(is_word_pair, forward_counts * reverse_counts, forward_counts + reverse_counts)]
    return tuple(
        table.at[entry_ids].add(counts, mode="promise_in_bounds", wrap_negative_indices=False)
        for table, counts in zip(link_counts, cell_counts, strict=True)
    )
