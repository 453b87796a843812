"""Match the genes of the spots with those of the reference, however each side names them."""

import logging
import re
from collections.abc import Collection
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import product

import numpy as np
import pandas as pd

from nucleospot._errors import NucleospotError, listing, warn

MIN_SHARED_GENES = 10
# Shares of the side with fewer genes. Two unrelated naming schemes still agree on a few.
_LEAST_OVERLAP, _LOW_OVERLAP, _AMPLE_OVERLAP = 0.05, 0.25, 0.95
_INDEX = "var_names"
_NAME_COLUMN = re.compile(
    r"gene|symbol|ensembl|feature|name|accession|hgnc|mgi|(^|_)(id|index)$", re.IGNORECASE
)
_VERSION = re.compile(r"^(ENS[A-Z]*\d+)\.\d+$", re.IGNORECASE | re.MULTILINE)

logger = logging.getLogger("nucleospot")


@dataclass(frozen=True)
class GeneMatch:
    """The genes that both sides have."""

    names: pd.Index  # as the spots call them; unique, and in the order of their symbols
    spot_columns: np.ndarray  # for each column its position in names, or -1; repeated genes share one
    reference_columns: np.ndarray
    description: str  # how many were matched and how, as a sentence for the user


@dataclass(frozen=True)
class _Pairing:
    """One way to name the genes of each side, and the names that they then share."""

    how: str
    spot_keys: list[str]
    reference_keys: list[str]
    shared: set[str]


def gene_namings(var: pd.DataFrame) -> dict[str, list[str]]:
    """The index, and each text column that names genes one by one. A missing name is empty."""
    namings = {_INDEX: _texts(var.index)}
    for name, column in var.items():
        named = _NAME_COLUMN.search(str(name)) and not pd.api.types.is_numeric_dtype(column)
        if named and column.nunique() > column.count() / 2:
            namings[f"var[{name!r}]"] = _texts(column)
    return namings


def _texts(names: pd.Index | pd.Series) -> list[str]:
    return [str(name).strip() for name in np.where(pd.isna(names), "", np.asarray(names, object)).tolist()]


def _unversioned(names: list[str]) -> list[str]:
    # Only Ensembl ids lose their suffix: RP11-34P13.7 and RP11-34P13.8 are two genes.
    if not _VERSION.search("\n".join(names)):
        return names
    return [_VERSION.sub(r"\1", name) for name in names]


def _pair(how: str, spot_keys: list[str], reference_keys: list[str]) -> _Pairing:
    return _Pairing(how, spot_keys, reference_keys, set(spot_keys).intersection(reference_keys) - {""})


def _best_pairing(spots: dict[str, list[str]], reference: dict[str, list[str]]) -> _Pairing:
    """The pair of namings that shares the most genes; the indexes, if they share nearly all."""
    ample = _AMPLE_OVERLAP * min(len(spots[_INDEX]), len(reference[_INDEX]))
    spots, reference = (
        {name: _unversioned(keys) for name, keys in side.items()} for side in (spots, reference)
    )
    exact = []
    for ours, theirs in product(spots, reference):
        exact.append(_pair(f"the spots' {ours} and the reference's {theirs}", spots[ours], reference[theirs]))
        if len(exact[-1].shared) >= ample:
            return exact[-1]
    best = max(exact, key=lambda pairing: len(pairing.shared))
    folded = (
        _pair(f"{each.how}, ignoring letter case", _upper(each.spot_keys), _upper(each.reference_keys))
        for each in exact
    )
    loose = max(folded, key=lambda pairing: len(pairing.shared))
    # Letter case can tell two genes apart (dl and Dl in the fly), so it is kept unless that costs much.
    if len(loose.shared) <= 1.1 * len(best.shared):
        return best
    warn(
        f"{len(loose.shared) - len(best.shared):,} genes match only when letter case is ignored, and were "
        "matched so. The spots and the reference may come from different species."
    )
    return loose


def _upper(names: list[str]) -> list[str]:
    return [name.upper() for name in names]


def _shown_names(shared: set[str], keys: list[str], names: list[str]) -> dict[str, str]:
    """For each shared key, a unique name that the user knows from one side's index."""
    if names == keys or all(name.isdigit() for name in names):
        return {key: key for key in shared}
    by_name = sorted(zip(names, keys, strict=True), reverse=True)
    shown = {key: name for name, key in by_name if key in shared}
    repeated = pd.Index(shown.values()).duplicated(keep=False)
    return {
        key: f"{name} ({key})" if again else name
        for (key, name), again in zip(shown.items(), repeated, strict=True)
    }


def _in_order(pairing: _Pairing, shown: dict[str, str], reference_names: list[str]) -> list[str]:
    """The shared keys by symbol, so that seeded fits are the same whichever side uses ids or capitals."""
    symbols = shown
    if _mostly_ids(shown.values()):
        theirs = _shown_names(pairing.shared, pairing.reference_keys, reference_names)
        symbols = {key: key for key in shown} if _mostly_ids(theirs.values()) else theirs
    by_name = sorted(symbols, key=symbols.__getitem__)
    return sorted(by_name, key=lambda key: symbols[key].upper())


def _mostly_ids(names: Collection[str]) -> bool:
    return sum(name.startswith("ENS") for name in names) > len(names) / 2


def match_genes(spot_var: pd.DataFrame, reference_var: pd.DataFrame) -> GeneMatch:
    """Find the shared genes through the indexes, or through the columns that hold ids and symbols."""
    spots, reference = gene_namings(spot_var), gene_namings(reference_var)
    pairing = _best_pairing(spots, reference)
    n_shared = len(pairing.shared)
    overlap = n_shared / min(len(spot_var), len(reference_var))
    counted = (
        f"The spots' {len(spot_var):,} genes and the reference's {len(reference_var):,} share {n_shared:,}"
    )
    if n_shared < MIN_SHARED_GENES or overlap < _LEAST_OVERLAP:
        raise NucleospotError(
            f"{counted}, which is too few. The spots have {listing(spots[_INDEX][:4])}; the reference has "
            f"{listing(reference[_INDEX][:4])}. Check the species, and give both sides the same kind of "
            "name in var_names or in a var column such as 'gene_ids' or 'feature_name'."
        )
    description = f"{counted}, matched by {pairing.how}."
    if overlap < _LOW_OVERLAP:
        warn(f"{description} Only those are used. Check that both sides name genes in the same way.")
    logger.info(description)

    shown = _shown_names(pairing.shared, pairing.spot_keys, spots[_INDEX])
    keys = _in_order(pairing, shown, reference[_INDEX])
    position = {key: place for place, key in enumerate(keys)}
    spot_columns, reference_columns = (
        np.array([position.get(key, -1) for key in side], np.int32)
        for side in (pairing.spot_keys, pairing.reference_keys)
    )
    return GeneMatch(pd.Index([shown[key] for key in keys]), spot_columns, reference_columns, description)


def own_genes(var: pd.DataFrame) -> GeneMatch:
    """All the genes of one side, under their own names. Repeated ones share a position."""
    codes, names = pd.factorize(pd.Index(_texts(var.index)), sort=True)
    columns = codes.astype(np.int32)
    return GeneMatch(names, columns, columns, f"All {len(names):,} genes are used.")


def similar_genes(name: object, known: pd.Index) -> str:
    """For a message: the names most like this one, or else the first few."""
    by_case = {gene.upper(): gene for gene in known}
    similar = [by_case[match] for match in get_close_matches(str(name).upper(), by_case, 5)]
    return listing(similar or known[:5])
