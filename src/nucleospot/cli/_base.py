"""What all commands share: errors without tracebacks, and options for URLs."""

import atexit
import gc
import json
import logging
import warnings
from typing import Any

import click

from nucleospot._errors import NucleospotError, NucleospotWarning


class Commands(click.Group):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The libraries make many lasting objects. Searching them for garbage, as they load and again
        # at exit, would slow a short command.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
        return super().__call__(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        # zarr never closes its S3 connections, and aiohttp would say so as the command exits.
        logging.getLogger("asyncio").addFilter(lambda entry: not entry.getMessage().startswith("Unclosed"))
        with warnings.catch_warnings():
            # Libraries' notes to programmers are nothing that a user of the command can act on.
            warnings.simplefilter("ignore")
            warnings.simplefilter("default", NucleospotWarning)
            warnings.showwarning = _show_warning
            try:
                return super().invoke(ctx)
            except NucleospotError as error:
                raise click.ClickException(str(error)) from None


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    if issubclass(category, NucleospotWarning):
        click.echo(f"Warning: {message}", err=True)


def _parse_json_object(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    try:
        options = json.loads(text or "{}")
    except json.JSONDecodeError:
        options = None
    if not isinstance(options, dict):  # the text is not repeated, because it may hold a key
        raise click.BadParameter("""it must be a JSON object, such as '{"profile": "lab"}'.""")
    return options or None


storage_options = click.option(
    "--storage-options",
    metavar="JSON",
    callback=_parse_json_object,
    help="""Options of a URL's file system, such as '{"profile": "lab"}'.""",
)
key_added = click.option("--key-added", metavar="PREFIX", help="The prefix of the results' names.")
