"""Files on a local disk, a shared disk or S3, with atomic writes."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pyarrow import fs

from tabjepa.errors import CorruptFileError, InputError

S3_PREFIX = "s3://"
S3_CONNECT_TIMEOUT_SECONDS = 5
S3_REQUEST_TIMEOUT_SECONDS = 120
TEMPORARY_SUFFIX = ".unfinished"


@dataclass(frozen=True)
class FileInfo:
    """A file in a directory listing.

    Attributes:
        location: The file.
        size: Its size in bytes.
        modified_time: The time of its last modification, in seconds since the epoch.
    """

    location: Location
    size: int
    modified_time: float


@dataclass(frozen=True)
class Location:
    """The address of a file or directory. It holds no connection, so it can be sent to any node.

    Attributes:
        path: An absolute path, or "BUCKET/KEY" on S3.
        is_remote: Whether it is on S3.
    """

    path: str
    is_remote: bool = False

    @staticmethod
    def from_address(address: str | os.PathLike[str] | Location) -> Location:
        """Parse a local path or an s3:// URI.

        Raises:
            InputError: If `address` has another scheme, or names no bucket.
        """
        if isinstance(address, Location):
            return address
        text = os.fspath(address)
        if text.startswith(S3_PREFIX):
            path = text.removeprefix(S3_PREFIX).strip("/")
            if not path:
                raise InputError(f"{text} names no bucket")
            return Location(path, is_remote=True)
        if "://" in text:
            raise InputError(f"{text}: only local paths and s3:// addresses are supported")
        return Location(str(Path(text).expanduser().absolute()))

    def __str__(self) -> str:
        """Return the address in the form that `from_address` parses."""
        return S3_PREFIX + self.path if self.is_remote else self.path

    def __truediv__(self, name: str) -> Location:
        """Return the location of the relative path `name` in this directory."""
        return Location(f"{self.path}/{name}", self.is_remote)

    @property
    def name(self) -> str:
        """The last component of the path."""
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Location:
        """The directory that contains this location."""
        return Location(self.path.rpartition("/")[0], self.is_remote)

    @property
    def filesystem(self) -> fs.FileSystem:
        """The pyarrow file system that `path` refers to."""
        return _get_s3_filesystem() if self.is_remote else fs.LocalFileSystem()

    def exists(self) -> bool:
        """Return whether a file or a directory exists here."""
        return bool(self.filesystem.get_file_info(self.path).type != fs.FileType.NotFound)

    def is_file(self) -> bool:
        """Return whether a file exists here."""
        return bool(self.filesystem.get_file_info(self.path).type == fs.FileType.File)

    def list_names(self) -> list[str]:
        """Return the sorted names of this directory's children, without temporary files. It need not exist."""
        children = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return sorted(info.base_name for info in children if not info.path.endswith(TEMPORARY_SUFFIX))

    def list_files(self) -> list[FileInfo]:
        """Return the files at any depth below this directory, without temporary files. It need not exist."""
        descendants = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True, recursive=True))
        return [
            FileInfo(Location(info.path, self.is_remote), info.size, info.mtime.timestamp())
            for info in descendants
            if info.is_file and not info.path.endswith(TEMPORARY_SUFFIX)
        ]

    def read_bytes(self) -> bytes:
        """Return this file's content."""
        with self.filesystem.open_input_stream(self.path, compression=None) as stream:
            return bytes(stream.read())

    def write_bytes(self, data: bytes, *, durable: bool = True) -> None:
        """Replace this file atomically, so that a reader sees either the old content or `data`.

        Args:
            data: The new content. Missing parent directories are created.
            durable: Whether to call fsync on a local file, so that its content survives a power failure.
        """
        if self.is_remote:
            # On the main thread, a signal would close the stream early, which stores an empty object.
            with ThreadPoolExecutor(1) as executor:
                executor.submit(self._upload_bytes, data).result()
            return
        Path(self.path).parent.mkdir(parents=True, exist_ok=True)
        temporary_path = Path(f"{self.path}.{uuid.uuid4().hex[:8]}{TEMPORARY_SUFFIX}")
        try:
            with temporary_path.open("wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            temporary_path.replace(self.path)
        except OSError as error:  # the message should name the destination, not the temporary file
            raise OSError(error.errno, error.strerror, self.path) from None
        finally:
            temporary_path.unlink(missing_ok=True)

    def _upload_bytes(self, data: bytes) -> None:
        with self.filesystem.open_output_stream(self.path, compression=None) as stream:
            stream.write(data)

    def read_json(self) -> Any:
        """Parse this file as JSON.

        Raises:
            CorruptFileError: If it is not valid JSON.
        """
        try:
            return json.loads(self.read_bytes())
        except ValueError as error:
            raise CorruptFileError(f"{self} is corrupt: {error}") from None

    def write_json(self, value: Any, *, durable: bool = True) -> None:
        """Replace this file atomically with `value` as JSON. See `write_bytes` for `durable`."""
        text = json.dumps(value, indent=2, allow_nan=False) + "\n"
        self.write_bytes(text.encode(), durable=durable)

    def remove_recursively(self) -> None:
        """Delete this file, or this directory with its contents, if it exists."""
        with contextlib.suppress(FileNotFoundError):
            if self.is_file():
                self.filesystem.delete_file(self.path)
            elif not self.is_remote:
                shutil.rmtree(self.path)
            elif self.exists():
                self.filesystem.delete_dir(self.path)

    def remove_temporary_files(self) -> None:
        """Delete the temporary files that killed writers left below this directory. An aborted upload leaves none."""
        if not self.is_remote:
            for temporary_path in Path(self.path).rglob(f"*{TEMPORARY_SUFFIX}"):
                temporary_path.unlink(missing_ok=True)


def get_user_cache_directory() -> Location:
    """Return the directory of the downloads and results that a user's commands share. It is safe to delete."""
    return Location.from_address(os.environ.get("TABJEPA_CACHE") or Path.home() / ".cache/tabjepa")


@cache
def _get_s3_filesystem() -> fs.FileSystem:
    # An explicit region keeps the client from asking a metadata service for one.
    return fs.S3FileSystem(
        region=os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1",
        endpoint_override=os.environ.get("AWS_ENDPOINT_URL") or None,
        connect_timeout=S3_CONNECT_TIMEOUT_SECONDS,
        request_timeout=S3_REQUEST_TIMEOUT_SECONDS,
    )
