"""Word error on AN4 as each of the lecture's methods is added. Weights are chosen on held-out training speakers."""

import dataclasses
import tempfile
from collections.abc import Sequence

from absl import flags

from dscrf_jax import Recogniser, ngram, plots, speech
from dscrf_jax.io import datasets
from dscrf_jax.io.datasets import Split
from experiments import _common

_CHECKPOINT_FLAG = flags.DEFINE_string("checkpoint", None, "The directory that keeps the trained stages between runs.")

_ADAPTED_STAGES = ("triphones", "lda", "vtn", "sat")
_SHORT_SYSTEM_STAGES = ("triphones", "lda", "sat", "crf")
SYSTEM_STAGES: dict[str, tuple[str, ...]] = {
    "monophones": (),
    "+ triphones tied by a CART": _ADAPTED_STAGES[:1],
    "+ LDA: the lecture's baseline": _ADAPTED_STAGES[:2],
    "+ vocal tract normalisation": _ADAPTED_STAGES[:3],
    "+ speaker-adaptive training": _ADAPTED_STAGES,
    "+ MCE, in place of the next": (*_ADAPTED_STAGES, "mce"),
    "+ MMI": (*_ADAPTED_STAGES, "mmi"),
    "+ MLLR": (*_ADAPTED_STAGES, "mmi", "mllr"),
    "+ deep CRF: the default": (*_ADAPTED_STAGES, "mmi", "mllr", "crf"),
    "a short system: LDA, SAT and deep CRF": _SHORT_SYSTEM_STAGES,
}
_VOTING_SYSTEMS = ("+ deep CRF: the default", "a short system: LDA, SAT and deep CRF")


def get_transcripts(split: Split) -> list[str]:
    return [transcript for transcript, _ in split.y]


def get_speakers(split: Split) -> list[str]:
    return [speaker for _, speaker in split.y]


@dataclasses.dataclass
class Experiment:
    """Trains recognisers that share stage checkpoints, and prints a table row for each."""

    test_split: Split
    checkpoint_directory: str

    def train(
        self,
        stages: Sequence[str],
        train_split: Split,
        untranscribed_split: Split | None = None,
        use_flat_lm: bool = True,
        seed_offset: int = 0,
    ) -> Recogniser:
        """Without `use_flat_lm`, the recogniser trains a trigram. `seed_offset` is added to `--seed`."""
        resource_directory = datasets.folder("an4") / "etc"
        language_model = ngram.read_arpa(resource_directory / "an4.lm") if use_flat_lm else None
        untranscribed_split = untranscribed_split or Split([], [])
        seed = _common.get_seed() + seed_offset
        recognizer = Recogniser(stages=stages, checkpoint=self.checkpoint_directory, random_state=seed)
        return recognizer.fit(
            train_split.X,
            get_transcripts(train_split),
            resource_directory / "an4.dic",
            get_speakers(train_split),
            language_model,
            untranscribed_split.X,
            get_speakers(untranscribed_split),
        )

    def evaluate(self, system_name: str, recognizer: Recogniser, use_speakers: bool = True) -> list[str]:
        """Decodes the test set, prints its row, and returns the hypotheses."""
        speakers = get_speakers(self.test_split) if use_speakers else None
        hypotheses, decoding_seconds = _common.time_call(recognizer.predict, self.test_split.X, speakers)
        training_seconds = sum(row["seconds"] for row in recognizer.history_)
        held_out_wer = recognizer.history_[-1]["held_out_wer"]
        self.print_row(
            system_name, hypotheses, f"{held_out_wer:.2f}", f"{training_seconds:.0f}", f"{decoding_seconds:.1f}"
        )
        _common.save_plot(system_name, plots.overview, recognizer)
        return hypotheses

    def print_row(
        self,
        system_name: str,
        hypotheses: list[str],
        held_out_wer: str = "",
        training_time: str = "",
        decoding_time: str = "",
    ) -> None:
        word_errors = speech.word_errors(get_transcripts(self.test_split), hypotheses)
        _common.print_row(
            system_name, held_out_wer, word_errors.wer, f"±{word_errors.interval:.1f}", training_time, decoding_time
        )


def split_quarter_of_speakers(split: Split) -> tuple[Split, Split]:
    """Returns the utterances of every fourth speaker, and the others."""
    speakers = get_speakers(split)
    selected_speakers = set(sorted(set(speakers))[::4])
    selected_split = split.take(index for index, speaker in enumerate(speakers) if speaker in selected_speakers)
    remaining_split = split.take(index for index, speaker in enumerate(speakers) if speaker not in selected_speakers)
    return selected_split, remaining_split


def run_systems(experiment: Experiment, train_split: Split) -> None:
    hypotheses_by_system = {
        system_name: experiment.evaluate(system_name, experiment.train(stages, train_split))
        for system_name, stages in SYSTEM_STAGES.items()
    }
    voter_hypotheses = [hypotheses_by_system[system_name] for system_name in _VOTING_SYSTEMS]
    reseeded_system = experiment.train(_SHORT_SYSTEM_STAGES, train_split, seed_offset=1)
    voter_hypotheses.append(experiment.evaluate("the same, with other speakers held out", reseeded_system))
    experiment.print_row("voting among the last three", speech.vote(voter_hypotheses))
    short_system = experiment.train(_SHORT_SYSTEM_STAGES, train_split)
    experiment.evaluate("the short system, not told the test speakers", short_system, use_speakers=False)
    trigram_system = experiment.train(_SHORT_SYSTEM_STAGES, train_split, use_flat_lm=False)
    experiment.evaluate("the short system, with a trigram of the transcripts", trigram_system)
    quarter_split, remaining_split = split_quarter_of_speakers(train_split)
    experiment.evaluate(
        "speaker-adaptive, on a quarter of the speakers", experiment.train(_ADAPTED_STAGES, quarter_split)
    )
    experiment.evaluate(
        "+ the others, untranscribed", experiment.train(_ADAPTED_STAGES, quarter_split, remaining_split)
    )


def main() -> None:
    splits = datasets.load("an4")
    _common.print_header(
        "system", "held-out word error", "test word error", "95% interval", "seconds to train", "to decode"
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_systems(Experiment(splits["test"], _CHECKPOINT_FLAG.value or temporary_directory), splits["train"])


if __name__ == "__main__":
    _common.run_main(main)
