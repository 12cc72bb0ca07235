"""Atomic writes, file digests and the directory lock."""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from data_builders.errors import UserError

LOCK_FILE = ".lock"
MAX_LOCK_ATTEMPTS = 1000  # a waiting process retries once for each holder before it


@contextmanager
def stage_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with stage_file(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` atomically, as indented JSON."""
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_versioned_json(path: Path, newest_version: int) -> dict[str, Any]:
    """Return the JSON object in `path`. Raises UserError if it is damaged or newer than `newest_version`."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        is_newer = content["format_version"] > newest_version
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged or was not written by verl-puzzles: {error!r}.") from error
    if is_newer:
        raise UserError(f"{path} has format version {content['format_version']}. Upgrade verl-puzzles to read it.")
    return content


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def stage_directory(path: Path) -> Iterator[Path]:
    """Yield a temporary directory that replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as temporary_path:
        staging = Path(temporary_path, "new")
        staging.mkdir()
        yield staging
        if path.exists():
            path.rename(Path(temporary_path, "old"))
        staging.rename(path)


@contextmanager
def lock_directory(directory: Path, refusal: str | None = None) -> Iterator[None]:
    """Create `directory` and hold an exclusive lock on it. The lock file is removed afterwards.

    If it is already locked, raise UserError with `refusal`, or block if that is None. A directory that this call
    created is removed again if it is still empty.
    """
    if directory.is_file() or (directory.is_symlink() and not directory.is_dir()):
        raise UserError(f"{directory} is a file. Give a directory as the output.")
    is_new = not directory.exists()
    path = directory / LOCK_FILE  # not the directory itself, which NFS locks only on one host
    for _ in range(MAX_LOCK_ATTEMPTS):
        with suppress(FileNotFoundError):  # the previous holder removed the file or the directory
            with suppress(FileExistsError):  # `exist_ok` checks again, and fails if it was removed meanwhile
                directory.mkdir(parents=True)
            file = path.open("ab")
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if refusal is None else fcntl.LOCK_NB))
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    break
            except BlockingIOError as error:
                file.close()
                raise UserError(refusal) from error
    else:
        raise UserError(f"Cannot create {path}. Check that its parent directories exist and are not broken links.")
    with file:
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
            if is_new:
                with suppress(OSError):
                    directory.rmdir()
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough while a forked worker holds a copy
