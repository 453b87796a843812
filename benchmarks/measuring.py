"""Time and peak memory of a call or of a command. Linux only. It needs nothing beyond Python."""

import ctypes
import gc
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

# The child reports its own peak: what the kernel tells a parent includes the parent's memory at the fork.
_COMMAND = """
import atexit, sys
atexit.register(lambda: print(*(line for line in open("/proc/self/status") if "VmHWM" in line)))
from nucleospot.cli import main
main(sys.argv[1:])
"""


class Measured(NamedTuple):
    seconds: float
    cpu_seconds: float
    gigabytes: float


def gigabytes(field="VmHWM", status=None):
    """This process's peak, or another field of a process's status."""
    status = status or Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 / 1e9


def call(function, repeat_within=0.0):
    """The quickest of up to five calls that fit in that many seconds. Memory is what the call adds."""
    found = []
    gc.collect()
    while not found or (len(found) < 5 and sum(each.seconds for each in found) < repeat_within):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, start, cpu = gigabytes("VmRSS"), time.perf_counter(), time.process_time()
        function()
        found.append(Measured(time.perf_counter() - start, time.process_time() - cpu, gigabytes() - before))
    return min(found)


def command(*arguments, refused=False, **options):
    """Run nucleospot in a process of its own. Gives the figures, and what it printed."""
    start, before = time.perf_counter(), os.times()
    line = [sys.executable, "-c", _COMMAND, *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, **options)
    seconds, cpu = time.perf_counter() - start, sum(os.times()[2:4]) - sum(before[2:4])
    if done.returncode != refused or "Traceback" in done.stderr or (refused and "limit" not in done.stderr):
        sys.exit(f"nucleospot {arguments[0]}: {done.stderr}")
    return Measured(seconds, cpu, gigabytes(status=done.stdout)), done.stdout


def show_command(label, *arguments, **options):
    figures, said = command(*arguments, **options)
    print("{:<58}{:7.1f} s{:7.1f} s CPU{:6.2f} GB".format(label, *figures), flush=True)
    return said


def run(store, cells, *options):
    return "run", store, "--reference", cells, "--cell-type-key", "cell_type", "--model", "bundled", *options
