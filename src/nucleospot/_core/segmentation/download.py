"""Fetch StarDist's published models, once."""

import os
import tempfile
import zipfile
from pathlib import Path

import pooch

from nucleospot._core.segmentation.models import Model, read_model
from nucleospot._errors import NucleospotError

ADDRESS = "https://github.com/stardist/stardist-models/releases/download/v0.1/python_{name}.zip"
SHA256 = {
    "2D_versatile_he": "f1696ef0631bd7e1c0e5c0d3017e2b4c6a95e284c6aab9c22fc2f08317817b28",
    "2D_versatile_fluo": "4ad678d0758eed6e55625f1b5ae30771e59adb79f1239e09b9772eac8846c3dd",
}
_TIMEOUT_SECONDS = 20
_OTHERWISE = (
    'Or use the model inside the package, model="bundled" (--model bundled), which needs no download.'
)


def cache_folder() -> Path:
    return Path(os.environ.get("NUCLEOSPOT_CACHE") or pooch.os_cache("nucleospot"))


def _cached_archive(name: str) -> Path:
    return cache_folder() / Path(ADDRESS.format(name=name)).name


def is_cached(name: str) -> bool:
    archive = _cached_archive(name)
    return archive.is_file() and pooch.file_hash(str(archive)) == SHA256[name]


def published_model(name: str) -> Model:
    """A published model, from the cache if its archive there is intact."""
    with tempfile.TemporaryDirectory() as folder:
        with zipfile.ZipFile(_archive(name)) as archive:
            archive.extractall(folder)
        return read_model(next(Path(folder).rglob("config.json"), Path(folder, "config.json")).parent)


def _archive(name: str) -> str:
    address, archive = ADDRESS.format(name=name), _cached_archive(name)
    by_hand = f"You can also fetch it elsewhere and save it as {archive}. {_OTHERWISE}"
    downloader = pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS)
    try:
        return pooch.retrieve(
            address, f"sha256:{SHA256[name]}", archive.name, archive.parent, downloader=downloader
        )
    except OSError as error:  # the errors of requests are OSErrors too
        raise NucleospotError(
            f"The model {name!r} could not be downloaded from {address} ({type(error).__name__}). Check the "
            f"connection, and that the cache folder, which NUCLEOSPOT_CACHE sets, can be written. {by_hand}"
        ) from error
    except ValueError as error:
        raise NucleospotError(
            f"The download of {name!r} from {address} is corrupt: its SHA-256 is not the published one, "
            f"so it was deleted. Try again. {by_hand}"
        ) from error
