"""What a watch may have left in a process, as far as that can be seen from outside it."""

import contextlib
import os
import struct
from array import array
from functools import cache
from pathlib import Path

import psutil

from leakwatch.transports.routes import invitation_path

_SECTION = struct.Struct(
    "IIQQQQ24x"
)  # an ELF section's name, type, flags, address, offset and size


def family(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [pid, *(each.pid for each in psutil.Process(pid).children(recursive=True))]
    return []


def our_threads(pid):
    """A thread has the name of the one that started it, so each of leakwatch's has this one."""
    names = []
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                names.append(Path(f"/proc/{pid}/task/{thread}/comm").read_text())
    return names.count("leakwatch\n")


def open_files(pid):
    """Pipes, sockets and tensors in shared memory come and go with the targets' own work."""
    found = []
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            found.append(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    # From Python 3.12, `os.fork` reads the last to count the threads.
    passing = "pipe:", "socket:", "/dev/shm/torch_", f"/proc/{pid}/stat"
    return sorted(it for it in found if not it.startswith(passing))


@cache
def _import_tables(path):
    """The address and size of each of a library's global offset tables, from its first mapping."""
    with open(path, "rb") as file:
        header = file.read(64)
        if not header.startswith(b"\x7fELF"):
            return []
        kind, first, count, names_index = struct.unpack("16xH22xQ12xHH", header)
        file.seek(first)
        sections = list(_SECTION.iter_unpack(file.read(count * _SECTION.size)))
        file.seek(sections[names_index][4])
        names = file.read(sections[names_index][5])
    is_relocated = kind == 3
    return [
        (is_relocated, address, size)
        for name, _, _, address, _, size in sections
        if names.startswith(b".got", name)
    ]


def hooked_libraries(pid):
    """Those whose import tables, with their entries for malloc, point into leakwatch's extension."""
    starts, ours, hooked = {}, [], []
    with contextlib.suppress(OSError), open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, rights, *_, path = line.split(maxsplit=5)
            start, end = (int(each, 16) for each in span.split("-"))
            if "/leakwatch/probes/_native." in path:
                ours += [range(start, end)] * ("x" in rights)
            elif path.startswith("/") and os.path.isfile(path):
                starts.setdefault(path, start)
        for path, start in starts.items() if ours else ():
            for is_relocated, address, size in _import_tables(path):
                table = array("Q", os.pread(memory.fileno(), size, start * is_relocated + address))
                if any(any(map(code.__contains__, table)) for code in ours):
                    hooked.append(os.path.basename(path))
    return hooked


def links_and_requests(pids, temporary_folder):
    """The files of these processes in /dev/shm, and all that is in their temporary folder."""
    shared = Path(invitation_path("")).parent
    found = [path for path in Path(temporary_folder).iterdir() if "leakwatch" in path.name]
    for path in shared.glob("leakwatch-*"):
        with contextlib.suppress(OSError):
            if path.is_symlink():
                is_theirs = os.readlink(path).startswith(f"{temporary_folder}/")
            else:
                is_theirs = any(f"-{pid}-" in f"{path.name}-" for pid in pids)
            found += [path] * is_theirs
    return sorted(map(str, found))
