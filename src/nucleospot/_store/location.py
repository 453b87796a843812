"""Where a store is: a folder, or any URL that fsspec knows."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import zarr
from upath import UPath

from nucleospot._errors import NucleospotError

StoreLike = str | os.PathLike[str] | UPath
MARKERS = ("zarr.json", ".zgroup")  # the file that makes a folder a group, in zarr v3 and v2
# HDF5 and TIFF readers jump between a few places. fsspec would fetch 50 MB anew at each jump.
RANDOM_ACCESS = {"cache_type": "blockcache", "block_size": 2**25, "cache_options": {"maxblocks": 8}}
_CLIENT_LIBRARIES = ("botocore", "aiobotocore", "aiohttp")


def locate(store: StoreLike, storage_options: Mapping[str, Any] | None = None) -> UPath:
    if not isinstance(store, str | os.PathLike | UPath):
        raise NucleospotError(f"A store is a path or a URL, not a {type(store).__name__}.")
    try:
        path = UPath(store)
        if is_local(path):
            return UPath(path.path).expanduser().resolve()
        # Chunks are small, and s3fs would ask for each one's size to see whether to fetch it in parts.
        defaults = {"max_concurrency": 1} if path.protocol == "s3" else {}
        # Another run may change the store at any time, so listings are never remembered.
        path = UPath(store, **{**defaults, **(storage_options or {}), "use_listings_cache": False})
        path.fs  # noqa: B018
    except (ImportError, ValueError) as error:
        raise NucleospotError(f"{shown(store)} cannot be opened: {shown(error)}") from None
    return path


def is_local(path: UPath) -> bool:
    return path.protocol in ("", "file", "local")


def options_for(
    other: object, store: UPath | None, storage_options: Mapping[str, Any] | None
) -> Mapping[str, Any] | None:
    """The options of a store's URL serve another URL only if it is of the same kind."""
    is_shared = store is None or is_local(store) or str(other).startswith(f"{store.protocol}://")
    return storage_options if is_shared else None


def shown(thing: object) -> str:
    """Text for a message, without a URL's password or signature."""
    return re.sub(r"(://\S*?)\?\S+", r"\1", re.sub(r"://[^/\s]*@", "://", str(thing)))


@contextmanager
def storage_errors(path: UPath, advice: str) -> Iterator[None]:
    """Turn a failure of the disk or the network into one message."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, OSError) and not type(error).__module__.startswith(_CLIENT_LIBRARIES):
            raise
        cause = shown(getattr(error, "strerror", None) or error) or type(error).__name__
        for secret in _texts(path.storage_options):
            cause = cause.replace(secret, "***") if len(secret) > 6 and "://" not in secret else cause
        message = f"Using {shown(path)} failed: {cause.rstrip('.')}. {advice}"
        raise NucleospotError(message) from (error if is_local(path) else None)


def _texts(value: object) -> list[str]:
    if isinstance(value, Mapping):
        return [text for part in value.values() for text in _texts(part)]
    return [value] if isinstance(value, str) else []


def zarr_store(path: UPath, *, read_only: bool) -> Any:
    if is_local(path):
        return zarr.storage.LocalStore(path.path, read_only=read_only)
    return zarr.storage.FsspecStore.from_url(str(path), dict(path.storage_options), read_only=read_only)


def open_group(path: UPath, mode: Literal["r", "r+"] = "r", *, consolidated: bool = False) -> zarr.Group:
    store = zarr_store(path, read_only=mode == "r")
    return zarr.open_group(store, mode=mode, use_consolidated=None if consolidated else False)


def children(path: UPath) -> list[str]:
    try:
        return sorted(entry.rstrip("/").rsplit("/", 1)[-1] for entry in path.fs.ls(path.path, detail=False))
    except (FileNotFoundError, NotADirectoryError):
        return []


def read_json(path: UPath) -> Any:
    """None if the file is absent."""
    try:
        return json.loads(path.fs.cat_file(path.path))
    except (FileNotFoundError, NotADirectoryError):
        return None


def write_json(path: UPath, content: object, scratch: UPath) -> None:
    """Replace a file in one step. An object store does so by itself; a disk needs a `scratch` file."""
    target = scratch if is_local(path) else path
    target.fs.pipe_file(target.path, json.dumps(content, indent=2).encode())
    if is_local(path):
        os.replace(scratch.path, path.path)  # noqa: PTH105


def group_attributes(path: UPath) -> dict[str, Any] | None:
    """None if the folder is not a group."""
    if (metadata := read_json(path / "zarr.json")) is not None:
        return metadata.get("attributes", {})
    return None if read_json(path / ".zgroup") is None else read_json(path / ".zattrs") or {}


def remove(path: UPath) -> None:
    """Delete a folder and all in it, if it is there."""
    if not is_local(path):
        if files := path.fs.find(path.path + "/"):
            path.fs.rm(files)
    elif path.exists():
        path.fs.rm(path.path, recursive=True)
