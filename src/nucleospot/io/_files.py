"""Open the user's files, and write new ones whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from upath import UPath

from nucleospot._errors import NucleospotError, listing
from nucleospot._store.location import RANDOM_ACCESS, children, is_local, shown, storage_errors


def require_present(path: UPath, what: str) -> None:
    with storage_errors(path, "Check the address, the network and the credentials."):
        if not path.exists():
            beside = f" Beside it: {listing(children(path.parent))}." if is_local(path) else ""
            raise NucleospotError(f"There is no {what} at {shown(path)}. Check the path.{beside}")


def open_file(path: UPath, mode: str = "rb", **options: Any) -> Any:
    """A file whose name ends in .gz is unpacked as it is read."""
    return path.fs.open(path.path, mode, compression="infer", **RANDOM_ACCESS, **options)


@contextmanager
def reading(path: UPath, advice: str) -> Iterator[None]:
    """Turn whatever a reader makes of a damaged file into one message."""
    with storage_errors(path, advice):
        try:
            yield
        except NucleospotError:
            raise
        except (ValueError, LookupError, EOFError, RuntimeError, SyntaxError) as error:
            raise NucleospotError(f"{shown(path)} cannot be read ({shown(error)}). {advice}") from error


@contextmanager
def new_file(target: UPath, *, overwrite: bool) -> Iterator[Path]:
    """A local path at which to write a file, which then appears at `target` or not at all."""
    with storage_errors(target, "Check the folder or bucket, its free space and your permission to write."):
        _require_vacant(target, overwrite)
        if is_local(target):
            target.parent.mkdir(parents=True, exist_ok=True)
        beside = target.parent.path if is_local(target) else None
        with tempfile.TemporaryDirectory(prefix=".nucleospot-", dir=beside) as scratch:
            file = Path(scratch, target.name)
            yield file
            _require_vacant(target, overwrite)
            if is_local(target):
                file.replace(target.path)
            else:
                target.fs.put_file(str(file), target.path)


def _require_vacant(target: UPath, overwrite: bool) -> None:
    if target.is_dir():
        raise NucleospotError(f"{shown(target)} is a folder. Name a file.")
    if target.exists() and not overwrite:
        raise NucleospotError(
            f"{shown(target)} exists already. Choose another name, or replace it with overwrite=True "
            "(--overwrite)."
        )
