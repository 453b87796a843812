"""What users see when their input cannot be used as it is."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar


class NucleospotError(ValueError):
    """A problem that the user can mend. The message names the cause and the fix."""


class NucleospotWarning(UserWarning):
    """Something about the input that the user should know, and what was done about it."""


_noted: ContextVar[list[str] | None] = ContextVar("noted", default=None)


@contextmanager
def noting_warnings() -> Iterator[list[str]]:
    """Give a list that gains each of our warnings. They are still shown as usual."""
    messages: list[str] = []
    token = _noted.set(messages)
    try:
        yield messages
    finally:
        _noted.reset(token)


def warn(message: str) -> None:
    if (noted := _noted.get()) is not None and message not in noted:
        noted.append(message)
    warnings.warn(message, NucleospotWarning, stacklevel=3)


def listing(names: Iterable[object], most: int = 12) -> str:
    """Quote names for a message, and cut a long list short."""
    quoted = [repr(str(name)) for name in names]
    if len(quoted) > most:
        quoted[most:] = [f"and {len(quoted) - most:,} more"]
    return ", ".join(quoted) or "none"


def with_flag(option: str) -> str:
    """An option as Python and the command line name it.

    >>> with_flag("tile_size")
    'tile_size (--tile-size)'
    """
    return f"{option} (--{option.replace('_', '-')})"


def require_one_of(option: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise NucleospotError(f"{option} must be one of {listing(choices)}, not {value!r}.")


def require_within(option: str, value: float, limits: tuple[float, float]) -> None:
    if not limits[0] <= value <= limits[1]:
        raise NucleospotError(f"{with_flag(option)} must be {limits[0]} to {limits[1]}, not {value}.")
