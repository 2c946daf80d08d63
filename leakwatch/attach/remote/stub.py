"""The machine code that the interpreter calls. In C it would be:

    if ((library = dlopen(path, RTLD_NOW)) && (start = dlsym(library, name))) start();
    return 0;

Python code in its place would swallow what the program's signal handlers raise while it runs.
"""

from __future__ import annotations

import os
import struct
from typing import NamedTuple

from leakwatch.attach.remote.errors import USE_RUN, CannotEnter
from leakwatch.attach.remote.interpreter import Interpreter
from leakwatch.attach.remote.process import Process

_X86_64 = (
    "f30f1efa"  # endbr64
    "50"  # push rax, to align the stack
    "488d3d54000000"  # lea rdi, [path]
    "be02000000"  # mov esi, RTLD_NOW
    "ff1529000000"  # call [dlopen]
    "4885c0"  # test rax, rax
    "7417"  # jz done
    "4889c7"  # mov rdi, rax
    "488d352a000000"  # lea rsi, [name]
    "ff151c000000"  # call [dlsym]
    "4885c0"  # test rax, rax
    "7402"  # jz done
    "ffd0"  # call rax
    "31c0"  # done: xor eax, eax
    "59"  # pop rcx
    "c3"  # ret
)
_AARCH64 = (
    "5f2403d5"  # bti c
    "fd7bbfa9"  # stp x29, x30, [sp, #-16]!
    "fd030091"  # mov x29, sp
    "a0020010"  # adr x0, path
    "41008052"  # mov w1, RTLD_NOW
    "70010058"  # ldr x16, dlopen
    "00023fd6"  # blr x16
    "c00000b4"  # cbz x0, done
    "81010010"  # adr x1, name
    "30010058"  # ldr x16, dlsym
    "00023fd6"  # blr x16
    "400000b4"  # cbz x0, done
    "00003fd6"  # blr x0
    "00008052"  # done: mov w0, #0
    "fd7bc1a8"  # ldp x29, x30, [sp], #16
    "c0035fd6"  # ret
)
_CODE_BY_MACHINE = {62: _X86_64, 183: _AARCH64}
_BODY = struct.Struct("64sQQ16s")  # the code, dlopen, dlsym and the name; the path follows
_FUNCTION = b"leakwatch_start"
# A mark and a size. A stub is never overwritten, since a call to it may still be waiting. So that of
# another installation of leakwatch goes after it.
_HEADER = struct.Struct("12sI")
_MARK = b"leakwatch:go"
_ALIGNMENT = 16


class Stub(NamedTuple):
    start: int
    content: bytes

    @property
    def function(self) -> int:
        return self.start + _HEADER.size

    def write(self, process: Process) -> None:
        if process.read(self.start, len(self.content)) == self.content:
            return
        try:
            process.write(self.start, self.content)
        except ProcessLookupError:
            raise
        except OSError:
            raise CannotEnter(
                f"This kernel does not let leakwatch write to the code of process {process.pid}. {USE_RUN}"
            ) from None


def plan_stub(process: Process, interpreter: Interpreter, library: str) -> Stub:
    """The stub that loads this library, and its place. Nothing is written yet."""
    if not (code := _CODE_BY_MACHINE.get(interpreter.machine)):
        raise CannotEnter("leakwatch can enter a process only on x86-64 and aarch64.")
    body = _BODY.pack(bytes.fromhex(code), interpreter.dlopen, interpreter.dlsym, _FUNCTION)
    body += os.fsencode(library) + b"\0"
    content = _HEADER.pack(_MARK, _HEADER.size + len(body)) + body
    for spare in interpreter.spare_code:
        start = _aligned(spare.start)
        while start + len(content) <= spare.stop:
            present = process.read(start, len(content))
            mark, size = _HEADER.unpack_from(present)
            if present == content or mark != _MARK:
                return Stub(start, content)
            start = _aligned(start + max(size, _HEADER.size))
    raise CannotEnter(
        f"Process {process.pid} has no room for the code that loads leakwatch. {USE_RUN}"
    )


def _aligned(address: int) -> int:
    return address + -address % _ALIGNMENT
