"""The named data sets, downloaded as synthetic files from a server on the loopback address."""

import dataclasses
import functools
import gzip
import hashlib
import http.server
import io
import os
import re
import subprocess
import sys
import tarfile
import threading
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import platformdirs
import pytest
import soundfile
import tqdm

from dscrf_jax import progress
from dscrf_jax.errors import InputError
from dscrf_jax.io import datasets, read_lines
from dscrf_jax.io.datasets import DATASETS, DataSet, _preparation, _readers
from dscrf_jax.io.datasets._download import compute_members_checksum
from dscrf_jax.io.datasets._readers import READERS
from dscrf_jax.io.datasets._registry import ArchiveSource, FileSource, SnapshotSource

DATA_ROOT = os.environ.get("DSCRF_DATA")  # Read before the `cache_directory` fixture unsets it.
SAMPLES = np.array([0, 1, -1, 32767, -32768, 1234], np.int16)


class FileHandler(http.server.BaseHTTPRequestHandler):
    """Sends no Content-Length, as GitHub may not."""

    def do_GET(self):
        self.server.requests.append(self.path)
        self.send_response(200 if self.path in self.server.files else 404)
        self.end_headers()
        self.wfile.write(self.server.files.get(self.path, b""))

    def log_message(self, *_):
        pass


class FileServer(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), FileHandler)
        self.files = {}
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def publish(self, file_name, file_bytes):
        self.files[f"/{file_name}"] = file_bytes
        return f"http://127.0.0.1:{self.server_port}/{file_name}"

    def publish_source(self, file_name, file_bytes):
        return FileSource(self.publish(file_name, file_bytes), compute_sha256(file_bytes), file_name)

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def server():
    file_server = FileServer()
    yield file_server
    file_server.stop()


@pytest.fixture(autouse=True)
def cache_directory(monkeypatch, tmp_path):
    monkeypatch.delenv("DSCRF_DATA", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / "cache" / name)
    return tmp_path / "cache/dscrf-jax/data"


@pytest.fixture
def register_dataset(monkeypatch):
    """A function that registers its sources as the data set "toy"."""

    def register_sources(*sources, prepare=dict):
        monkeypatch.setitem(DATASETS, "toy", DataSet("Ada and Bo", "CC0", 0.1, list(sources), prepare))

    return register_sources


@pytest.fixture
def mock_sources(monkeypatch, server):
    """Replaces the content of each source of a real data set, and keeps its names, patterns and preparation."""

    def make_local_source(source, content):
        file_bytes = content
        if isinstance(source, ArchiveSource):
            file_bytes = pack_zip(content) if source.url.endswith("zip") else pack_tar(content)
        checksum = (
            compute_members_checksum(content) if isinstance(source, SnapshotSource) else compute_sha256(file_bytes)
        )
        return dataclasses.replace(source, url=server.publish(Path(source.url).name, file_bytes), checksum=checksum)

    def replace_sources(dataset_name, *contents):
        sources = [make_local_source(*pair) for pair in zip(DATASETS[dataset_name].sources, contents, strict=True)]
        monkeypatch.setitem(DATASETS, dataset_name, dataclasses.replace(DATASETS[dataset_name], sources=sources))

    return replace_sources


def compute_sha256(file_bytes):
    return hashlib.sha256(file_bytes).hexdigest()


def pack_tar(files, links=()):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for member_name, file_bytes in files.items():
            member = tarfile.TarInfo(f"top/{member_name}")
            member.size = len(file_bytes)
            archive.addfile(member, io.BytesIO(file_bytes))
        for member_name, link_target in links:
            member = tarfile.TarInfo(f"top/{member_name}")
            member.type = tarfile.SYMTYPE
            member.linkname = link_target
            archive.addfile(member)
    return buffer.getvalue()


def pack_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for member_name, file_bytes in files.items():
            archive.writestr(f"top/{member_name}", file_bytes)
    return buffer.getvalue()


def encode_wav():
    file = io.BytesIO()
    soundfile.write(file, SAMPLES, 16000, format="WAV")
    return file.getvalue()


def assert_lossless(recording):
    np.testing.assert_array_equal(recording[0] * 32768, SAMPLES)
    assert recording[1] == 16000


def test_folder_downloads_once_and_prints_the_attribution(server, register_dataset, cache_directory, capfd):
    register_dataset(
        server.publish_source("a.txt", b"one"),
        server.publish_source("b.gz", b"two"),
        server.publish_source("c.gz", gzip.compress(b"three")),
    )
    directory = datasets.folder("toy")
    assert directory == cache_directory / "toy"
    assert (directory / "a.txt").read_bytes() == b"one"
    assert [gzip.decompress((directory / name).read_bytes()) for name in ("b.gz", "c.gz")] == [b"two", b"three"]
    attribution = "Credit: Ada and Bo\nLicence: CC0\n"
    assert capfd.readouterr() == ("", f"Downloading toy, about 0.1 MB, to {directory}\n{attribution}")
    assert (directory / "SOURCE.txt").read_text().startswith(attribution)
    assert [path for path in cache_directory.iterdir() if path.is_dir()] == [directory]
    server.stop()
    assert datasets.folder("toy") == directory
    assert capfd.readouterr() == ("", "")


def test_progress_bar_counts_the_bytes_of_all_sources(server, register_dataset, monkeypatch):
    progress_bar = tqdm.tqdm(file=io.StringIO())
    monkeypatch.setattr(progress, "create_bar", lambda *_: progress_bar)
    register_dataset(server.publish_source("a", bytes(100_000)), server.publish_source("b", bytes(7)))
    datasets.folder("toy")
    assert progress_bar.n == 100_007


@pytest.mark.parametrize(
    ("break_server", "cause"),
    [
        (lambda server: server.publish("a.txt", b"other"), "does not match the known hash"),
        (lambda server: server.files.clear(), "404"),
        (FileServer.stop, "Failed to establish a new connection"),
    ],
)
def test_download_error_gives_the_url_the_cause_and_the_workaround(
    server, register_dataset, cache_directory, break_server, cause
):
    source = server.publish_source("a.txt", b"one")
    register_dataset(source)
    break_server(server)
    with pytest.raises(InputError, match=f"^cannot download {source.url}: .*{cause}.*DSCRF_DATA.* toy/$"):
        datasets.folder("toy")
    assert not (cache_directory / "toy").exists()


@pytest.mark.parametrize(
    ("served_bytes", "cause"),
    [
        (pack_tar({"a": b"other"}), "do not match"),
        (pack_tar({"a": b"one", "b": b""}), "do not match"),
        (pack_tar({"a": np.random.default_rng(0).bytes(50_000)})[:20_000], "truncated or invalid"),
        (b"<html>Sign in</html>", "truncated or invalid"),
    ],
    ids=["changed", "added", "truncated", "web page"],
)
def test_invalid_snapshot_is_rejected_and_not_cached(server, register_dataset, served_bytes, cause):
    checksum = compute_sha256(f"{compute_sha256(b'one')}  a\n".encode())
    register_dataset(SnapshotSource(server.publish("s.tar.gz", served_bytes), checksum, "[ab]"))
    with pytest.raises(InputError, match=cause):
        datasets.folder("toy")
    server.publish("s.tar.gz", pack_tar({"unused": b"anything", "a": b"one"}))
    assert {path.name for path in datasets.folder("toy").iterdir()} == {"a", "SOURCE.txt"}


def test_interrupted_preparation_leaves_no_directory_and_reuses_the_download(
    server, register_dataset, cache_directory, monkeypatch
):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    source = server.publish_source("a.txt", b"one")
    register_dataset(source, prepare=lambda files: {"stale": b"", "second.gz": b""})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gzip, "compress", raise_interrupt)
        datasets.folder("toy")
    assert list(cache_directory.rglob("stale")) and not (cache_directory / "toy").exists()
    register_dataset(source)
    assert {path.name for path in datasets.folder("toy").iterdir()} == {"a.txt", "SOURCE.txt"}
    assert server.requests == ["/a.txt"]


def test_concurrent_callers_share_one_download(server, register_dataset):
    register_dataset(server.publish_source("a.txt", b"one"))
    with ThreadPoolExecutor(4) as pool:
        file_contents = list(pool.map(lambda name: (datasets.folder(name) / "a.txt").read_bytes(), ["toy"] * 4))
    assert file_contents == [b"one"] * 4
    assert server.requests == ["/a.txt"]


def test_dscrf_data_is_the_only_source_while_it_is_set(server, register_dataset, monkeypatch, tmp_path):
    register_dataset(server.publish_source("a.txt", b"one"))
    monkeypatch.setenv("DSCRF_DATA", str(tmp_path))
    with pytest.raises(InputError, match=r"DSCRF_DATA is .* no directory toy/"):
        datasets.folder("toy")
    (tmp_path / "toy").mkdir()
    assert datasets.folder("toy") == tmp_path / "toy"
    assert not server.requests


def test_folder_reports_an_unwritable_cache(server, register_dataset, tmp_path):
    register_dataset(server.publish_source("a.txt", b"one"))
    (tmp_path / "cache").touch()
    with pytest.raises(InputError, match=r"cannot write .*DSCRF_DATA"):
        datasets.folder("toy")


@pytest.mark.parametrize(("file_name", "pack_archive"), [("a.tgz", pack_tar), ("a.zip", pack_zip)])
@pytest.mark.parametrize("member_name", ["../../escaped", "inner/../../escaped", "{}/escaped", "..\\escaped"])
def test_folder_rejects_an_archive_member_outside_the_directory(
    server, register_dataset, tmp_path, file_name, pack_archive, member_name
):
    file_bytes = pack_archive({member_name.format(tmp_path): b""})
    register_dataset(ArchiveSource(server.publish(file_name, file_bytes), compute_sha256(file_bytes), ".*"))
    with pytest.raises(InputError, match="unsafe name"):
        datasets.folder("toy")
    assert not list(tmp_path.rglob("*escaped"))


def test_folder_skips_links_in_an_archive(server, register_dataset, tmp_path):
    file_bytes = pack_tar({"a": b"one"}, links=[("link", str(tmp_path))])
    register_dataset(ArchiveSource(server.publish("a.tgz", file_bytes), compute_sha256(file_bytes), ".*"))
    assert {path.name for path in datasets.folder("toy").iterdir()} == {"a", "SOURCE.txt"}


@pytest.mark.parametrize(
    ("dataset_function", "dataset_name", "error_pattern"),
    [(datasets.load, "no", "one of an4"), (datasets.folder, "no", "one of an4"), (datasets.load, "hansards", "folder")],
)
def test_invalid_dataset_name_is_rejected(dataset_function, dataset_name, error_pattern):
    with pytest.raises(InputError, match=error_pattern):
        dataset_function(dataset_name)


def test_load_an4_returns_transcripts_speakers_and_lossless_audio(mock_sources):
    files = {"wav/clstk/ann/a1.wav": encode_wav(), "etc/an4.dic": b"YES Y EH S\n", "etc/an4.lm": b"", "LICENSE": b""}
    for split, text in [("train", b"<s> YES </s> (a1)\n"), ("test", b"YES (a1)\n")]:
        files |= {f"etc/an4_{split}.fileids": b"clstk/ann/a1\n", f"etc/an4_{split}.transcription": text}
    mock_sources("an4", files)
    splits = datasets.load("an4")
    assert splits["train"].y == splits["test"].y == [("YES", "ann")]
    assert_lossless(splits["test"].X[0])
    assert read_lines(datasets.folder("an4") / "etc/an4.dic") == ["YES Y EH S"]


def test_load_bach_chords_merges_enharmonic_pitches_and_finds_the_bass(mock_sources):
    notes = "".join(f"<note><pitch>{pitch}</pitch><accent>1</accent></note>" for pitch in ("B#3", "Cb4", "Eb4", "D#5"))
    event = f"<event><tag>I-Bb:maj7</tag><accent>0.25</accent><notes>{notes}</notes></event>"
    files = {f"folds/test{number}.txt": b"/home/ada/bach/a.xml\n" for number in range(1, 11)}
    mock_sources("bach_chords", files | {"bach/a.xml": f"<song><events>{event}</events></song>".encode()})
    expected_token = {"B": True, "C": True, "D#": True, "bass": "B", "accent": 0.25}
    assert datasets.load("bach_chords")["9"] == datasets.Split([[expected_token]], [["Bb:maj7"]])


def test_load_har_sensors_makes_one_fold_per_person_without_timestamps(mock_sources):
    table = b"x_acc,y_acc,z_acc,x_gyro,y_gyro,z_gyro,timestamp,label\r\n1,2,3,4,5,6,99,WALKING\r\n"
    mock_sources("har_sensors", {f"DATA/{name[:3]}/{name}_sw.csv": table for name in ("s01_01", "s01_02", "s02_01")})
    folds = datasets.load("har_sensors")
    assert {person: fold.y for person, fold in folds.items()} == {"s01": [["WALKING"]] * 2, "s02": [["WALKING"]]}
    assert folds["s02"].X[0].tolist() == [[1, 2, 3, 4, 5, 6]]


def test_load_nettalk_skips_the_header_and_keeps_homographs_in_one_fold(mock_sources):
    mock_sources("nettalk", b"Title\n\t\tTerms\n\nbow\tbo-\t>1<\t0\nbow\tbW-\t>1<\t0\nit\tIt\t0\t\n")
    assert sorted(datasets.load("nettalk").values(), key=len) == [
        datasets.Split([list("it")], [list("It")]),
        datasets.Split([list("bow")] * 2, [list("bo-"), list("bW-")]),
    ]


def test_load_protein_structure_ends_a_chain_without_an_end_marker(mock_sources):
    mock_sources("protein_structure", *[b"<>\nA _\nG h\n<>\nV e\n<end>\n"] * 2)
    assert datasets.load("protein_structure")["test"] == datasets.Split([["A", "G"], ["V"]], [["_", "h"], ["e"]])


def test_load_commonvoice_lid_balances_folds_by_speaker(mock_sources):
    files = {}
    for language in _preparation.COMMONVOICE_LANGUAGES:
        speakers = [f"{language}-{number}" for number in range(8)] + ["polyglot"] * 2
        tsv_rows = "".join(f"{speaker}\t{number}.mp3\tone\u2028line\n" for number, speaker in enumerate(speakers))
        files[f"{language}/validated.tsv"] = f"client_id\tpath\tsentence\n{tsv_rows}".encode()
        files |= {f"{language}/clips/{number}.mp3": encode_wav() for number in range(10)}
    mock_sources("commonvoice_lid", files)
    assert [fold.y for fold in datasets.load("commonvoice_lid").values()] == [
        [language for language in _preparation.COMMONVOICE_LANGUAGES for _ in range(2)]
    ] * 5
    index_lines = read_lines(datasets.folder("commonvoice_lid") / "index.tsv")
    assert "".join(line[-1] for line in index_lines[1:]) == "1234123400" * 7


def test_load_conll2000_separates_features_from_labels(mock_sources):
    mock_sources("conll2000", {"train.txt": b"He PRP B-NP\nran VBD B-VP\n\n", "test.txt": b"Go VB B-VP\n\n"})
    assert datasets.load("conll2000")["train"] == datasets.Split([[["He", "PRP"], ["ran", "VBD"]]], [["B-NP", "B-VP"]])


def test_load_cv3_eval_splits_by_clip_number_with_commonvoice_labels(mock_sources, monkeypatch):
    monkeypatch.setattr(_readers, "_CV3_CLIP_NUMBERS_BY_SPLIT", {"common_voice": range(1, 3), "fleurs": range(3, 4)})
    mock_sources(
        "cv3_eval",
        {
            f"data/zero_shot/{language}/waveform/prompt_audio_{number}.wav": encode_wav()
            for language in ("de", "en", "es", "fr", "it", "ru", "zh")
            for number in (1, 2, 3)
        },
    )
    splits = datasets.load("cv3_eval")
    assert splits["fleurs"].y == splits["common_voice"].y[::2] == ["en", "de", "es", "fr", "it", "ru", "zh-CN"]
    assert_lossless(splits["fleurs"].X[0])


def test_folder_holds_one_member_of_a_large_archive_in_memory(mock_sources):
    member_size = 2**20
    files = {f"data/zero_shot/en/waveform/prompt_audio_{number}.wav": bytes(member_size) for number in range(24)}
    mock_sources("cv3_eval", files)
    import pooch  # noqa: F401  Imported before tracing, so that its modules are not counted.

    tracemalloc.start()
    try:
        directory = datasets.folder("cv3_eval")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sum(path.stat().st_size for path in directory.rglob("*.wav")) == 24 * member_size
    assert peak_bytes < 8 * member_size


def test_load_fsdd_makes_one_fold_per_speaker(mock_sources):
    mock_sources("fsdd", {f"recordings/{name}.wav": encode_wav() for name in ("7_bo_0", "3_bo_0", "1_ada_0")})
    folds = datasets.load("fsdd")
    assert {speaker: fold.y for speaker, fold in folds.items()} == {"ada": ["1"], "bo": ["3", "7"]}
    assert_lossless(folds["bo"].X[0])


def test_folder_hansards_joins_and_recodes_the_debates(mock_sources, monkeypatch):
    monkeypatch.setattr(_preparation, "_HANSARDS_PAIR_COUNT", 2)
    debates = {"002.e": b"b\nc\n", "001.e": b"a\n", "002.f": b"y\nz\n", "001.f": b"\xe9t\xe9 \x85 x\n"}
    mock_sources(
        "hansards",
        {"test/test.e": b"", "answers/test.wa.nonullalign": b"", "eval/wa_eval_align.pl": b""},
        {"dev.f": b""},
        {f"data4/training/hansard.36.1.house.debates.{name}": text for name, text in debates.items()},
    )
    directory = datasets.folder("hansards")
    assert [read_lines(directory / f"train.first100k.{side}.gz") for side in "ef"] == [["a", "b"], ["été \x85 x", "y"]]
    assert {path.name for path in directory.glob("t*[!z]")} == {"test.e", "test.wa.nonullalign", "trial.f"}


def test_load_mit_movie_eng_splits_tags_at_the_last_colon(mock_sources):
    mock_sources("mit_movie_eng", *[b"at:O 3:10:B-TITLE <=> <NULL>\nhi:O <=> <NULL>\n"] * 3)
    assert datasets.load("mit_movie_eng")["dev"] == datasets.Split(
        [[["at"], ["3:10"]], [["hi"]]], [["O", "B-TITLE"], ["O"]]
    )


def test_load_mit_restaurant_rejoins_the_test_file(mock_sources):
    mock_sources("mit_restaurant", b"O\ta\n\n", b"O\tb\nO\tc", b"\nB-Dish\td\n\n")
    assert datasets.load("mit_restaurant")["test"].y == [["O", "O"], ["B-Dish"]]


def test_load_timit_sample_excludes_the_sa_sentences(mock_sources):
    utterance_ids = ("dr1-fada0/sa1", "dr1-fada0/sx1", "dr1-fada0/.svn/sx2")
    files = {
        name + suffix: file_bytes
        for name in utterance_ids
        for suffix, file_bytes in [(".wav", encode_wav()), (".phn", b"0 6 h#\n")]
    }
    mock_sources("timit_sample", files | {"README": b"terms"})
    (fold,) = datasets.load("timit_sample").values()
    assert fold.y == [[(0, 6, "h#")]]
    assert_lossless(fold.X[0])


@functools.cache
def read_documentation_lines():
    return (Path(__file__).parents[2] / "docs/data.md").read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("dataset_name", sorted(DATASETS.keys() | READERS.keys()))
def test_every_dataset_is_pinned_credited_and_documented(dataset_name):
    dataset = DATASETS[dataset_name]
    assert dataset.sources and dataset.credit and dataset.licence and dataset.megabytes > 0
    for source in dataset.sources:
        assert source.url.startswith("https://")
        assert "github" not in source.url or re.search(r"/[0-9a-f]{40}\b", source.url)
        assert re.fullmatch(r"[0-9a-f]{64}|md5:[0-9a-f]{32}", source.checksum)
    row_suffix = f"| {dataset.megabytes:g} | {dataset.credit} | {dataset.licence} |"
    assert any(
        row.startswith(f"| `{dataset_name}` |") and row.replace("**", "").endswith(row_suffix)
        for row in read_documentation_lines()
    )


def test_importing_io_does_not_import_pooch():
    script = "import sys, dscrf_jax.io; assert 'pooch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.skipif(not DATA_ROOT, reason="DSCRF_DATA is not set")
@pytest.mark.parametrize(
    ("dataset_name", "split_name", "sequence_count", "token_count"),
    [
        ("conll2000", "test", 2012, 47377),
        ("atis", "train", 4478, 50497),
        ("mit_restaurant", "test", 1521, 14256),
        ("mit_movie_eng", "dev", 978, 9985),
        ("ud_english_partut", "train", 1781, 43504),
        ("ocr_letters", None, 6877, 52152),
        ("cora_citations", None, 500, None),
        ("bach_chords", None, 60, None),
        ("nettalk", None, 20008, None),
        ("protein_structure", "train", 111, 18105),
        ("protein_structure", "test", 17, 3520),
    ],
)
def test_load_returns_the_published_sizes(monkeypatch, dataset_name, split_name, sequence_count, token_count):
    if not (Path(DATA_ROOT) / dataset_name).is_dir():
        pytest.skip(f"DSCRF_DATA has no {dataset_name}")
    monkeypatch.setenv("DSCRF_DATA", DATA_ROOT)
    splits = datasets.load(dataset_name)
    split = splits[split_name] if split_name else sum(splits.values(), datasets.Split([], []))
    assert len(split) == sequence_count
    assert list(map(len, split.X)) == list(map(len, split.y))
    assert token_count in (None, sum(map(len, split.y)))
