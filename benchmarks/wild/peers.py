"""Scores tracemalloc and memray generously: each is told of the leak, and asked only where it is."""

import collections
import json
import os
import subprocess
import sysconfig
from typing import NamedTuple

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Growth(NamedTuple):
    bytes: int
    stack: list[tuple[str, int]]  # Python's files and lines, innermost first
    functions: tuple[str, ...] = ()  # of the native frames


def read_tracemalloc(capture):
    return [Growth(*each) for each in json.loads(capture.read_text())]


def read_memray(capture):
    import memray

    return [
        Growth(
            record.size,
            [(file, line) for _, file, line in record.stack_trace()],
            tuple(function for function, _, _ in record.native_stack_trace()),
        )
        for record in memray.FileReader(capture).get_leaked_allocation_records()
    ]


READERS = {"tracemalloc": read_tracemalloc, "memray": read_memray}


def functions_in(files):
    """memray gives a native frame's function but not its library, so `nm` tells whose it is."""
    names = set()
    for library in (file for file in files if ".so" in os.path.basename(file)):
        for table in ([], ["--dynamic"]):
            command = ["nm", "--demangle", "--defined-only", *table, library]
            symbols = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
            names.update(_bare_name(symbol.split(" ", 2)[-1]) for symbol in symbols)
    return names


def mark(case, growths, package_files, package_functions):
    """The largest growth is that of the program's line with the most beneath it.

    It names the package if its stacks that do so outweigh, together, any one that does not.
    """
    by_line = collections.defaultdict(list)
    for growth in growths:
        own = (line for file, line in growth.stack if file == str(case.script))
        by_line[next(own, None)].append(growth)
    line = max(by_line, key=lambda line: sum(each.bytes for each in by_line[line]), default=None)
    named, largest_other = 0, 0
    for growth in by_line[line]:
        functions = set(map(_bare_name, growth.functions))
        if _innermost_file(growth) in package_files or functions & package_functions:
            named += growth.bytes
        else:
            largest_other = max(largest_other, growth.bytes)
    return {"line": (case.script.name, line) in case.lines, "package": named > largest_other}


def _bare_name(function):
    return function.replace("(anonymous namespace)", "").partition("(")[0].partition("@")[0]


def _innermost_file(growth):
    outside = (os.path.realpath(file) for file, _ in growth.stack if not _is_standard(file))
    return next(outside, None)


def _is_standard(file):
    is_beneath = file.startswith(_STANDARD_LIBRARY) and "site-packages" not in file
    return is_beneath or file.startswith("<")
