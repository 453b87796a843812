"""Turn the figures of everything.py into one Markdown table."""

import json

# A whole run has no single peer, so it stands beside the fastest peer of each of its steps, in a row.
STEPS = (
    *("im.segment_nuclei", "im.expand_nuclei", "tl.deconvolve", "tl.count_cells", "tl.assign_cell_types"),
    *("tl.decompose", "tl.impute, types alone"),
)


def table(path):
    figures = {}
    for line in path.read_text().splitlines():
        figure = json.loads(line)
        figures.setdefault(figure["case"], {})[figure["interface"], figure["spots"], figure["state"]] = figure
    sizes = sorted({size for found in figures.values() for _, size, _ in found})
    header = ["Call", *(f"{size:,} spots" for size in sizes), "GB", "In memory", "S3", "Cluster"]
    rows = [[*header, "Cold", "Compiling", "Beside"]]
    rows += [["---"] * len(rows[0]), *(_row(case, figures, sizes) for case in sorted(figures))]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _row(case, figures, sizes):
    found = figures[case]

    def shown(*key, field="seconds"):
        return _number(found[key][field]) if key in found else ""

    usual = "disk" if ("disk", sizes[0], "warm") in found else "memory"
    largest = max((size for size in sizes if (usual, size, "warm") in found), default=sizes[0])
    memory = found.get((usual, largest, "warm"), {}).get("gigabytes", 0)
    return [
        f"`{case}`" if "," not in case else "`{}`,{}".format(*case.split(",", 1)),
        *(shown(usual, size, "warm") for size in sizes),
        f"{memory:.1f}",
        *(shown(other, largest, "warm") if other != usual else "" for other in ("memory", "s3", "cluster")),
        shown(usual, sizes[0], "cold"),
        shown("memory" if ("memory", sizes[0], "compiling") in found else usual, sizes[0], "compiling"),
        _beside(case, figures, sizes, usual),
    ]


def _beside(case, figures, sizes, usual):
    """At the largest size at which both were measured. Peers have their input in memory, and so have we."""
    found = figures[case]
    for size in reversed(sizes):
        ours, where = found.get((usual, size, "warm")), f" at {size:,}" * (size < sizes[-1])
        steps = [_fastest(figures.get(step, {}), size) for step in STEPS]
        if ours and case in ("run", "nucleospot run") and all(steps):
            return f"{_number(sum(step[0] for step in steps) / ours['seconds'])}x its steps' peers{where}"
        if ours and (peer := _fastest(found, size)):
            return (
                f"{_number(peer[0] / found.get(('memory', size, 'warm'), ours)['seconds'])}x {peer[1]}{where}"
            )
        if ours and ours["floor"]:
            return f"floor {_number(ours['floor'])} s ({_number(ours['seconds'] / ours['floor'])}x)"
    return ""


def _fastest(found, size):
    return min(
        ((each["seconds"], key[2]) for key, each in found.items() if key[:2] == ("peer", size)), default=None
    )


def _number(value):
    return f"{value:,.0f}" if value >= 10 else f"{float(f'{value:.2g}'):g}"
