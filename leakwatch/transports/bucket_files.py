"""The files under one URL, through fsspec. Only the uploader and the commands that read import this."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import fsspec

from leakwatch.support.buckets import Bucket

MOST_AT_ONCE = 8


class Listing(NamedTuple):
    files: set[str]
    folders: list[str]  # sorted


class BucketFiles:
    """Names are relative to the URL. Each file system raises errors of its own types."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket
        self._system, root = fsspec.url_to_fs(bucket.url)
        self._root = root.rstrip("/")
        # fsspec's object stores are asynchronous. The rest, such as SFTP, have real folders and
        # one connection, which threads cannot share.
        self._is_object_store = self._system.async_impl

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def list(self, folder: str = "") -> Listing:
        path = self._path(folder)
        self._system.invalidate_cache()
        try:
            entries = self._system.ls(path, detail=True)
        except FileNotFoundError:
            entries = []
        kinds = {
            posixpath.basename(name): each["type"]
            for each in entries
            if (name := each["name"].rstrip("/")) != path
        }
        folders = {name for name, kind in kinds.items() if kind == "directory"}
        return Listing(kinds.keys() - folders, sorted(folders))

    def read(self, name: str, most_bytes: int | None = None) -> bytes:
        return bytes(self._system.cat_file(self._path(name), end=most_bytes))

    def download(self, name: str, path: Path) -> None:
        self._system.get_file(self._path(name), str(path))

    def write(self, name: str, data: bytes) -> None:
        if not self._is_object_store:  # where this would create the bucket itself
            self._system.makedirs(posixpath.dirname(self._path(name)), exist_ok=True)
        self._system.pipe_file(self._path(name), data)

    def remove(self, name: str) -> None:
        self._system.rm_file(self._path(name))

    def for_each(self, action: Callable[[str], object], names: Iterable[str]) -> None:
        """Does several at once where it can. The first error is raised, and ends those that wait."""
        pool = ThreadPoolExecutor(MOST_AT_ONCE if self._is_object_store else 1)
        try:
            list(pool.map(action, names))
        finally:
            pool.shutdown(cancel_futures=True)
