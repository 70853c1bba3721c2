"""Downloads a data set into the user's cache. Its directory is created atomically, after all checks have passed."""

import gzip
import hashlib
import re
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO

from tqdm.utils import CallbackIOWrapper

from dscrf_jax import progress
from dscrf_jax._logging import silence_logger
from dscrf_jax.cache import get_cache_directory
from dscrf_jax.errors import InputError
from dscrf_jax.io._compression import GZIP_MAGIC
from dscrf_jax.io.datasets._preparation import FileContents
from dscrf_jax.io.datasets._registry import ArchiveSource, DataSet, FileSource, SnapshotSource

type ProgressCallback = Callable[[int], object]  # Takes the number of new bytes.

_DOWNLOAD_CHUNK_BYTES = 2**16
_MEMBERS_DIRECTORY_NAME = "members"
_SAFE_MEMBER_NAME_PATTERN = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")
_ARCHIVE_ERRORS = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, EOFError, zlib.error)


class _StagedFiles(Mapping[str, bytes]):
    """Reads each file from disk when it is accessed, so that a large data set need not fit in memory."""

    def __init__(self, path_by_name: dict[str, Path]) -> None:
        self._path_by_name = path_by_name

    def __getitem__(self, name: str) -> bytes:
        return self._path_by_name[name].read_bytes()

    def __iter__(self) -> Iterator[str]:
        return iter(self._path_by_name)

    def __len__(self) -> int:
        return len(self._path_by_name)


def ensure_cached(dataset_name: str, dataset: DataSet) -> Path:
    """Returns the directory of a data set in the cache, and downloads it first if it is absent."""
    import filelock

    advice = f"to use a local copy, set DSCRF_DATA to a directory that contains {dataset_name}/"
    try:
        directory = get_cache_directory() / "data" / dataset_name
        if directory.is_dir():
            return directory
        directory.parent.mkdir(exist_ok=True)
        with filelock.FileLock(directory.with_name(f".{dataset_name}.lock")):
            if not directory.is_dir():  # Another process may have created it while this one waited for the lock.
                _download_dataset(directory, dataset)
    except OSError as error:
        raise InputError(f"cannot write to the cache: {error}; {advice}") from None
    except InputError as error:
        raise InputError(f"{error}; {advice}") from None
    return directory


def compute_members_checksum(files: FileContents) -> str:
    """Returns the SHA-256 of what `sha256sum` prints for the files, sorted by name."""
    checksum_listing = "".join(f"{hashlib.sha256(files[name]).hexdigest()}  {name}\n" for name in sorted(files))
    return hashlib.sha256(checksum_listing.encode()).hexdigest()


def _download_dataset(directory: Path, dataset: DataSet) -> None:
    """Verified downloads stay in the staging directory after a failure, so that a retry fetches only the others."""
    attribution = f"Credit: {dataset.credit}\nLicence: {dataset.licence}"
    print(f"Downloading {directory.name}, about {dataset.megabytes:g} MB, to {directory}", file=sys.stderr)
    print(attribution, file=sys.stderr)
    staging_directory = directory.with_name(f".{directory.name}.partial")
    shutil.rmtree(staging_directory / _MEMBERS_DIRECTORY_NAME, ignore_errors=True)  # From an interrupted attempt.
    path_by_name: dict[str, Path] = {}
    with progress.create_bar("downloading", "B", round(dataset.megabytes * 1e6)) as progress_bar:
        progress_bar.unit_scale = True
        for source in dataset.sources:
            path_by_name |= _fetch_source(source, staging_directory, progress_bar.update)
    source_note = "\n".join([attribution, "From:", *dataset.urls, ""])
    prepared_directory = staging_directory / "prepared"
    _write_files(dataset.prepare(_StagedFiles(path_by_name)), prepared_directory)
    (prepared_directory / "SOURCE.txt").write_bytes(source_note.encode())
    prepared_directory.rename(directory)
    shutil.rmtree(staging_directory)


def _fetch_source(
    source: FileSource | ArchiveSource, staging_directory: Path, on_progress: ProgressCallback
) -> dict[str, Path]:
    """Downloads a source, verifies its checksum, and returns the staged path of each of its files."""
    file_checksum = None if isinstance(source, SnapshotSource) else source.checksum
    try:
        path = _download_file(source.url, file_checksum, staging_directory, on_progress)
        if isinstance(source, FileSource):
            return {source.name: path}
        return _extract_archive(source, path, staging_directory / _MEMBERS_DIRECTORY_NAME)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot download {source.url}: {_describe_error(error)}") from None


def _describe_error(error: Exception) -> str:
    """Returns the message of an error, without the retry wrapper around a failed connection."""
    reason = getattr(error.args[0], "reason", error) if error.args else error
    return str(reason).rstrip(".")


def _download_file(url: str, checksum: str | None, directory: Path, on_progress: ProgressCallback) -> Path:
    """Downloads a URL into the directory, unless a copy with that checksum is already there."""
    import pooch

    def download_with_progress(url: str, output_path: str, _: object) -> None:
        # pooch's own progress bar needs a Content-Length, which GitHub does not guarantee for an archive.
        with Path(output_path).open("wb") as file:
            pooch.HTTPDownloader(chunk_size=_DOWNLOAD_CHUNK_BYTES)(
                url, CallbackIOWrapper(on_progress, file, "write"), None
            )

    with silence_logger(pooch.get_logger()):
        return Path(pooch.retrieve(url, checksum, path=directory, downloader=download_with_progress))


def _extract_archive(source: ArchiveSource, path: Path, output_directory: Path) -> dict[str, Path]:
    """Copies each selected member to a file with a generated name, and returns those paths by member name.

    An invalid archive is deleted, since pooch would reuse a cached snapshot.
    """
    output_directory.mkdir(exist_ok=True)
    path_by_name = {}
    try:
        for name, member_file in _open_members(path, source.member_pattern):
            with member_file, tempfile.NamedTemporaryFile(dir=output_directory, delete=False) as output_file:
                shutil.copyfileobj(member_file, output_file)
            path_by_name[name] = Path(output_file.name)
        files = _StagedFiles(path_by_name)
        if isinstance(source, SnapshotSource) and (checksum := compute_members_checksum(files)) != source.checksum:
            raise InputError(f"its files do not match the known hash: expected {source.checksum} but got {checksum}")
    except InputError:
        path.unlink()
        raise
    except _ARCHIVE_ERRORS:
        path.unlink()
        raise InputError("the archive is truncated or invalid") from None
    return path_by_name


def _open_members(path: Path, member_pattern: str) -> Iterator[tuple[str, IO[bytes]]]:
    """Yields the name and a binary stream of each matching regular file. Links are skipped."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as zip_archive:
            for zip_member in zip_archive.infolist():
                if not zip_member.is_dir() and (relative_name := _match_member(zip_member.filename, member_pattern)):
                    yield relative_name, zip_archive.open(zip_member)
    else:
        with tarfile.open(path) as tar_archive:
            for member in filter(tarfile.TarInfo.isfile, tar_archive):
                if (relative_name := _match_member(member.name, member_pattern)) and (
                    file := tar_archive.extractfile(member)
                ):
                    yield relative_name, file


def _match_member(member_name: str, member_pattern: str) -> str | None:
    """Returns the name without its top-level directory if that matches the pattern, and otherwise None."""
    _, _, relative_name = member_name.partition("/")
    if not re.fullmatch(member_pattern, relative_name):
        return None
    if not _SAFE_MEMBER_NAME_PATTERN.fullmatch(relative_name):
        raise InputError(f"its member {member_name!r} has an unsafe name")
    return relative_name


def _write_files(files: FileContents, directory: Path) -> None:
    """Replaces the directory by these files. A file named `.gz` is compressed unless it already is."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    for file_name, file_bytes in files.items():
        path = directory / file_name
        path.parent.mkdir(parents=True, exist_ok=True)
        needs_compression = path.suffix == ".gz" and not file_bytes.startswith(GZIP_MAGIC)
        path.write_bytes(gzip.compress(file_bytes, compresslevel=1) if needs_compression else file_bytes)
