"""Time and peak memory of every public function and command, each beside its fastest peer or its floor.

    python benchmarks/everything.py FOLDER [--peers PYTHON] [--spots 50 500 5000] [--only NAME]

FOLDER keeps the inputs and, in figures.jsonl, every figure; a later call replaces those that it measures
again. everything_peers.py says what the peers' Python needs. S3 is a local moto server, and the cluster has
two workers of one thread: both share the cores. Linux only.
"""

import argparse
import gc
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import measuring

sys.path.append(str(Path(__file__).parents[1] / "tests"))

INTERFACES = ("memory", "disk", "s3", "cluster")
REPEAT_SECONDS = 0.5
PEER_SECONDS = 15  # a peer that takes longer is not tried on ten times the input
PEER_BYTES = 20 * 10**9


def note(folder, **figure):
    print(*(f"{value:.3g}" if isinstance(value, float) else value for value in figure.values()), flush=True)
    with (folder / "figures.jsonl").open("a") as file:
        print(json.dumps(figure), file=file)


def is_wanted(name, options):
    return name.startswith(tuple(options.only))


def fresh_copy(inputs, scratch, interface):
    place = Path(tempfile.mkdtemp(dir=scratch), "copy")
    if interface != "s3":
        return str(shutil.copytree(inputs / "", place))
    import s3fs

    s3fs.S3FileSystem().put(str(inputs / ""), f"slides/{place.parent.name}", recursive=True)
    return f"s3://slides/{place.parent.name}"


def time_functions(options):
    """In a new process, so that the first round is cold."""
    import everything_floors
    from distributed import Client
    from everything_cases import NEEDED, Bench, cases
    from everything_inputs import Inputs

    gc.freeze()  # or collecting before each call would take longer than most calls
    (interface,), prices = options.interfaces, everything_floors.rates()
    rounds = [
        (options.spots[0], options.first),
        *((n, "warm") for n in options.spots if options.first == "cold"),
    ]
    with Client(options.scheduler) if options.scheduler else ExitStack():
        for n_spots, state in rounds:
            with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
                place = fresh_copy(Inputs(options.folder, n_spots), scratch, interface)
                Path(scratch, "out").mkdir()
                bench = Bench(interface, place, n_spots)
                for case in cases(bench, everything_floors.Floors(bench, prices)):
                    wanted, is_warm = is_wanted(case.name, options), state == "warm"
                    if not wanted and case.name not in NEEDED:
                        continue
                    found = measuring.call(
                        case.call, REPEAT_SECONDS * (wanted and is_warm and case.repeatable)
                    )
                    floor = case.floor() if wanted and is_warm and case.floor else None
                    where = {"case": case.name, "interface": interface, "spots": n_spots, "state": state}
                    if wanted:
                        note(options.folder, **where, **found._asdict(), floor=floor)


def time_commands(options, interface, scheduler):
    import everything_floors
    from everything_cases import Bench, commands
    from everything_inputs import Inputs

    prices = everything_floors.rates()
    for n_spots in options.spots:
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            place = fresh_copy(Inputs(options.folder, n_spots), scratch, interface)
            bench = Bench(interface, place, n_spots)
            floors, is_first = everything_floors.Floors(bench, prices), n_spots == options.spots[0]
            for name, arguments, floor in commands(bench, floors, scheduler, sizeless=is_first):
                found = measuring.command(*arguments)[0]
                where = {"case": f"nucleospot {name}", "interface": interface, "spots": n_spots}
                note(options.folder, **where, state="warm", **found._asdict(), floor=floor and floor())
            if interface == "disk":  # for the peers
                shutil.rmtree(options.folder / f"{n_spots}-finished", ignore_errors=True)
                Path(place).rename(options.folder / f"{n_spots}-finished")


def time_peers(options):
    from everything_peers import Peers

    gc.freeze()
    resource.setrlimit(resource.RLIMIT_DATA, (PEER_BYTES, PEER_BYTES))
    too_slow = set()
    for n_spots in options.spots:
        for case, peer, ready in Peers(options.folder / f"{n_spots}-finished").cases():
            if not is_wanted(case, options) or (case, peer) in too_slow:
                continue
            try:
                call = ready()
                found = measuring.call(call, REPEAT_SECONDS)
                if n_spots == options.spots[0] and found.seconds < PEER_SECONDS:  # the first call was cold
                    found = measuring.call(call, REPEAT_SECONDS)
            except MemoryError:
                print(case, peer, n_spots, "needs more memory than it may have")
                continue
            note(options.folder, case=case, interface="peer", spots=n_spots, state=peer, **found._asdict())
            if found.seconds > PEER_SECONDS:
                too_slow.add((case, peer))


def child(options, python, job, *arguments, **environment):
    common = (options.folder, "--job", job, "--only", *options.only, "--spots", *options.spots)
    line = [python, __file__, *map(str, (*common, *arguments))]
    subprocess.run(line, check=True, env=os.environ | {"MPLBACKEND": "agg"} | environment)


def time_all(options):
    from everything_inputs import Inputs
    from servers import cluster, s3_server

    for n_spots in options.spots:
        Inputs(options.folder, n_spots).make()
    for interface in options.interfaces:
        with ExitStack() as stack:
            scheduler = stack.enter_context(cluster(2))[0] if interface == "cluster" else ""
            if interface == "s3":
                keys = stack.enter_context(s3_server())
                os.environ |= {"AWS_ACCESS_KEY_ID": keys["key"], "AWS_SECRET_ACCESS_KEY": keys["secret"]}
            functions = partial(child, options, sys.executable, "functions", "--interfaces", interface)
            if interface == "memory":
                functions(
                    "--first", "compiling", NUMBA_CACHE_DIR=stack.enter_context(tempfile.TemporaryDirectory())
                )
            if options.only != ["nucleospot"]:
                functions("--scheduler", scheduler)
            if interface != "memory" and is_wanted("nucleospot", options):
                time_commands(options, interface, scheduler)
    if options.peers:
        child(options, options.peers, "peers")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peers", metavar="PYTHON")
    parser.add_argument("--spots", type=int, nargs="+", default=[50, 500, 5_000])
    parser.add_argument("--interfaces", nargs="*", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--only", nargs="+", default=[""], metavar="NAME", help="such as pl., or nucleospot")
    for hidden, default in {"--job": "all", "--first": "cold", "--scheduler": ""}.items():
        parser.add_argument(hidden, default=default, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    options.folder = options.folder.resolve()
    options.folder.mkdir(exist_ok=True)
    {"all": time_all, "functions": time_functions, "peers": time_peers}[options.job](options)
    if options.job == "all":
        from everything_tables import table

        print(table(options.folder / "figures.jsonl"))


if __name__ == "__main__":
    main()
