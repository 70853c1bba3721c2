"""The hidden-state CRF, which has several states per label (section 3.4 of Ney's lecture)."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

from dscrf_jax import limits
from dscrf_jax.batching.devices import mesh_of
from dscrf_jax.errors import InputError, ModelError
from dscrf_jax.estimators._storable import resolve_seed
from dscrf_jax.estimators._tagger import AuxiliaryFitData, Pinned, Tagger
from dscrf_jax.labels.constraints import AllowedTransitions
from dscrf_jax.labels.encoding import Label
from dscrf_jax.labels.states import expand_hidden_transitions
from dscrf_jax.model import LayerSpec
from dscrf_jax.prediction import get_hidden_decoding, score_hypotheses
from dscrf_jax.serialization import saved_as
from dscrf_jax.training import Corpus, Decoding, FittedStack, RawSequence, Recipe
from dscrf_jax.validation import check_choice, check_integer

_STATE_PATHS_PER_LABEL_SEQUENCE = 16  # An n-best search decodes this many times n paths, since many share their labels.


@saved_as("HiddenCRF")
@dataclasses.dataclass(kw_only=True, eq=False)
class HiddenCRF(Tagger):
    """A linear-chain CRF in which each label has several hidden states.

    `p(y | x)` is the total probability of the state paths whose labels are `y`. A label can therefore cover several
    regions of the feature space, and the chain can remember more than the previous label. Dense features are
    standardized first.

    The shared settings, such as `features` and `gazetteers`, are described under [`Tagger`][dscrf_jax.Tagger].

    Args:
        states: The number of states per label.
        latent: Whether training takes the `"sum"` or the `"max"` over the state paths of the labels. Prediction then
            defaults to posterior decoding or to the best state path, respectively.
        c1: The weight of the L1 penalty.
        c2: The weight of the L2 penalty.
        max_iterations: The maximum number of L-BFGS iterations, per alignment if `latent` is `"max"`.
    """

    states: int = 3
    latent: Literal["sum", "max"] = "sum"
    c1: float = 0.0
    c2: float = 1.0
    max_iterations: int = 1000

    def predict_nbest(
        self, X: Sequence[RawSequence], n: int, pinned: Pinned = None
    ) -> list[list[tuple[list[Label], float]]]:
        """Finds the label sequences of the best state paths, and ranks them by their exact probabilities.

        Args:
            X: The sequences.
            n: The maximum number of label sequences for each. There are fewer if many paths share their labels.
            pinned: The labels that are fixed in advance.

        Returns:
            For each sequence, up to `n` pairs `(labels, probability)`, best first.

        Raises:
            InputError: `n` is out of range, or the search would not fit in memory.
        """
        X = list(X)
        can_oversample = n in range(1, limits.MAX_PATHS // _STATE_PATHS_PER_LABEL_SEQUENCE)
        path_count = n * _STATE_PATHS_PER_LABEL_SEQUENCE if can_oversample else n
        hypothesis_lists = [
            list(dict.fromkeys(tuple(labels) for labels, _ in best_paths))
            for best_paths in super().predict_nbest(X, path_count, pinned)
        ]
        probability_lists = score_hypotheses(self.path_probability, X, hypothesis_lists, pinned)
        nbest_lists = []
        for hypotheses, probabilities in zip(hypothesis_lists, probability_lists, strict=True):
            scored_hypotheses = zip(map(list, hypotheses), probabilities, strict=True)
            nbest_lists.append(sorted(scored_hypotheses, key=lambda pair: -pair[1])[:n])
        return nbest_lists

    def entropy(self, X: Sequence[RawSequence], pinned: Pinned = None) -> list[float]:
        """Always raises: no recursion gives the entropy of label sequences that each sum over state paths.

        Args:
            X: Unused.
            pinned: Unused.

        Returns:
            Never returns.

        Raises:
            ModelError: Always.
        """
        raise ModelError("a hidden-state CRF has no exact entropy over labellings; use predict_marginals or sample")

    def _check_settings(self) -> None:
        super()._check_settings()
        check_choice("latent", self.latent, ("sum", "max"))
        if self._is_warm_start:
            self._check_unchanged("states", max(map(self.states_.count, self.classes_)))

    def _train(self, corpus: Corpus, auxiliary_data: AuxiliaryFitData) -> FittedStack:
        if auxiliary_data.X_dev is not None or auxiliary_data.X_unlabeled is not None:
            raise InputError("HiddenCRF does not use X_dev or X_unlabelled")
        class_count = len(corpus.states)
        check_integer(f"with {class_count} labels, states", self.states, 1, limits.MAX_LABELS // class_count)
        corpus = self._add_hidden_states(self._scale_features(corpus))
        recipe = Recipe(
            layers=[LayerSpec(chain=True)],
            c1=self.c1,
            c2=self.c2,
            support=self._make_support("all", all_transitions=True),
            max_iterations=self.max_iterations,
            checkpoint=self.checkpoint,
            seed=resolve_seed(self.random_state),
            mesh=mesh_of(self.devices),
        )
        initial_params = self._get_warm_start_params(corpus, corpus.build_spec(recipe.layers))
        return recipe.train_hidden_crf(corpus, self.latent, initial_params)

    def _add_hidden_states(self, corpus: Corpus) -> Corpus:
        """A warm start keeps the current states and their constraints, such as the topology of a converted HMM."""
        if not self._is_warm_start:
            return corpus.add_hidden_states([self.states] * len(corpus.states))
        if new_labels := [label for label in corpus.states if label not in self.classes_]:
            raise InputError(f"a warm start cannot add the label {new_labels[0]!r} to a HiddenCRF")
        corpus = corpus.add_hidden_states([self.states_.count(label) for label in corpus.states])
        if self.spec_.constraints is None:
            return corpus
        allowed_transitions = self.spec_.constraints.allowed
        if corpus.allowed is not None:
            allowed_transitions = allowed_transitions & corpus.allowed
        return dataclasses.replace(corpus, allowed=allowed_transitions)

    def _expand_transitions(self, allowed_transitions: AllowedTransitions | None) -> AllowedTransitions | None:
        return expand_hidden_transitions(self.states_, allowed_transitions)

    def _name_states(self, states: Sequence[Label]) -> list[Label]:
        return [f"{label} (state {index - states.index(label)})" for index, label in enumerate(states)]

    @property
    def _has_hidden_states(self) -> bool:
        return True

    @property
    def _default_decoding(self) -> Decoding:
        return get_hidden_decoding(self.latent)
