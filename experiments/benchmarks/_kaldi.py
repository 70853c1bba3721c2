"""Kaldi's standard recipe up to a speaker-adapted model, run by its own scripts with the settings of its AN4 recipe."""

import gzip
import os
import subprocess
from pathlib import Path

from dscrf_jax import io, limits, ngram
from dscrf_jax.io import write_lines


class KaldiRecipe:
    """`program_directory` holds the Kaldi binaries, and `script_directory` its `steps` and `utils`."""

    def __init__(self, program_directory: Path, script_directory: Path, directory: Path) -> None:
        self._directory = directory
        self._jobs_flag = f"--nj {limits.get_core_count()}"
        self._environment = os.environ | {
            "PATH": f"{program_directory}:{directory / 'utils'}:{os.environ['PATH']}",
            "LC_ALL": "C",
        }
        (directory / "conf").mkdir(parents=True)
        for subdirectory_name in ("steps", "utils"):
            (directory / subdirectory_name).symlink_to((script_directory / subdirectory_name).absolute())
        write_lines(directory / "conf" / "mfcc.conf", ["--use-energy=false"])
        write_lines(directory / "conf" / "decode.config", ["first_beam=16.0", "beam=20.0", "lattice_beam=10.0"])
        write_lines(directory / "path.sh", [])

    def train(self, manifest_path: Path, lexicon_path: Path, arpa_path: Path) -> None:
        self._prepare_features("train", manifest_path)
        pronunciations_by_word = io.read_lexicon(lexicon_path)
        dictionary_directory = self._directory / "dict"
        dictionary_directory.mkdir()
        pronunciations = [(word, phones) for word, variants in pronunciations_by_word.items() for phones in variants]
        for file_stem, lines in {
            "lexicon": ["<UNK> SIL", *(" ".join([word, *phones]) for word, phones in pronunciations)],
            "nonsilence_phones": sorted({phone for _, phones in pronunciations for phone in phones}),
            "silence_phones": ["SIL"],
            "optional_silence": ["SIL"],
            "extra_questions": [],
        }.items():
            write_lines(dictionary_directory / f"{file_stem}.txt", lines)
        ngram.write_arpa(
            ngram.read_arpa(arpa_path), self._directory / "lm.arpa"
        )  # Kaldi rejects the header of AN4's file.
        self._run_commands(
            "utils/prepare_lang.sh dict <UNK> scratch lang",
            "arpa2fst --disambig-symbol=#0 --read-symbol-table=lang/words.txt lm.arpa lang/G.fst",
            f"steps/train_mono.sh {self._jobs_flag} train lang 0",
        )
        for step_index, step_name in enumerate(("deltas", "lda_mllt", "sat")):
            self._run_commands(
                f"steps/align_si.sh {self._jobs_flag} train lang {step_index} aligned{step_index}",
                f"steps/train_{step_name}.sh 1800 9000 train lang aligned{step_index} {step_index + 1}",
            )
        self._run_commands("utils/mkgraph.sh lang 3 3/graph")

    def decode(self, manifest_path: Path) -> None:
        self._prepare_features("test", manifest_path)
        self._run_commands(
            f"steps/decode_fmllr.sh {self._jobs_flag} --config conf/decode.config --skip-scoring true "
            "3/graph test 3/decoded"
        )

    def find_best_sentences(self, inverse_acoustic_scale: float, word_insertion_penalty: float) -> list[str]:
        """Rescores the lattices, and returns their best sentences in the manifest's order."""
        words_by_id = {
            index: word for word, index in map(str.split, io.read_lines(self._directory / "lang" / "words.txt"))
        }
        hypotheses_by_index = {}
        for lattice_path in (self._directory / "3" / "decoded").glob("lat.*.gz"):
            (self._directory / "lattices").write_bytes(gzip.decompress(lattice_path.read_bytes()))
            self._run_commands(
                f"lattice-scale --inv-acoustic-scale={inverse_acoustic_scale} ark:lattices ark:scaled",
                f"lattice-add-penalty --word-ins-penalty={word_insertion_penalty} ark:scaled ark:penalised",
                "lattice-best-path ark:penalised ark,t:best",
            )
            for utterance_id, *word_ids in map(str.split, io.read_lines(self._directory / "best")):
                hypotheses_by_index[int(utterance_id.rpartition("-")[2])] = " ".join(
                    map(words_by_id.__getitem__, word_ids)
                )
        return [hypotheses_by_index[index] for index in sorted(hypotheses_by_index)]

    def _prepare_features(self, split_name: str, manifest_path: Path) -> None:
        entries = io.read_manifest(manifest_path, label="text")
        (self._directory / split_name).mkdir()
        for file_name, field in (("wav.scp", "path"), ("text", "label"), ("utt2spk", "speaker")):
            rows = (f"{entry.speaker}-{index:05} {getattr(entry, field)}" for index, entry in enumerate(entries))
            write_lines(self._directory / split_name / file_name, sorted(rows))
        self._run_commands(
            f"utils/fix_data_dir.sh {split_name}",
            f"steps/make_mfcc.sh {self._jobs_flag} {split_name}",
            f"steps/compute_cmvn_stats.sh {split_name}",
        )

    def _run_commands(self, *commands: str) -> None:
        for command in commands:
            process = subprocess.run(
                command.split(), cwd=self._directory, env=self._environment, capture_output=True, text=True
            )
            if process.returncode:
                raise SystemExit(f"Kaldi's {command} failed:\n{process.stdout[-2000:]}{process.stderr[-2000:]}")
