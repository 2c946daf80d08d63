"""Runs inside a field program, as its `sitecustomize`, and uses nothing of leakwatch's.

On a signal it stops the main thread and lists the imported modules. It then waits to be given a
holder's name, deletes what that names, and writes down how much the kernel got back.
"""

import ast
import collections
import contextlib
import ctypes
import gc
import importlib
import json
import os
import re
import signal
import sys
import time
import types
import weakref

FOLDER_VARIABLE = "FIELD_TOP_FOLDER"
STEP = re.compile(r"\.<\w+>|\.?\w+|\[(?:'[^']*'|[^\]])*\]")
TP_CLEAR = 51  # in CPython's typeslots.h


def write(name, content):
    path = os.path.join(os.environ[FOLDER_VARIABLE], name)
    with open(f"{path}.draft", "w") as file:
        json.dump(content, file)
    os.replace(f"{path}.draft", path)


def read(name):
    path = os.path.join(os.environ[FOLDER_VARIABLE], name)
    while not os.path.exists(path):
        time.sleep(0.1)
    with open(path) as file:
        return json.load(file)


def settled_bytes():
    """Anonymous and shared memory, once the garbage is collected and malloc has given back its holes."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/status") as status:
        wanted = (line for line in status if line.startswith(("RssAnon:", "RssShmem:")))
        return 1024 * sum(int(line.split()[1]) for line in wanted)


def import_the_same():
    """For a fresh process."""
    for name in read("modules.json"):
        if "__main__" not in name and name != "__mp_main__":
            with contextlib.suppress(Exception, SystemExit):
                importlib.import_module(name)
    write("imports.json", settled_bytes())


def frames():
    for frame in sys._current_frames().values():
        while frame:
            if frame.f_globals is not globals():
                yield frame
            frame = frame.f_back
    generators = (it for it in gc.get_objects() if type(it) is types.GeneratorType)
    yield from (it.gi_frame for it in generators if it.gi_frame and not it.gi_running)


def starts(name, function):
    """A name begins with a variable, a module, or a class that stands for its instances."""
    if function:
        spaces = [it.f_locals for it in frames() if function.endswith(it.f_code.co_name)]
    else:
        spaces = [vars(sys.modules["__main__"]), sys.modules, *(it.f_globals for it in frames())]
    instances = [] if function else [it for it in gc.get_objects() if type(it).__name__ == name]
    return instances + [space[name] for space in spaces if name in space]


def follow(parent, step):
    if step == "[*]":
        return list(parent.values() if isinstance(parent, dict) else parent)
    if step.startswith("[<"):  # a key that is an object
        address = int(step.split()[-1].rstrip(">]"), 16)
        return [value for key, value in parent.items() if id(key) == address]
    if step.startswith("["):
        return [parent[ast.literal_eval(step[1:-1])]]
    if step == ".<closure>":
        cells = (cell.cell_contents for cell in parent.__closure__)
        return [types.SimpleNamespace(**dict(zip(parent.__code__.co_freevars, cells, strict=True)))]
    if step.startswith(".<"):
        near = gc.get_referents(parent)
        near += gc.get_referents(*(it for it in near if type(it) in (dict, list, tuple)))
        return [it for it in near if type(it).__name__ == step[2:-1]]
    return [getattr(parent, step[1:])]


def objects_named(holder):
    path, _, function = holder.removesuffix(")").partition(" (local of ")
    first, *steps = STEP.findall(path)
    found = starts(first, function)
    for step in steps:
        parents, found = found, []
        for parent in parents:
            with contextlib.suppress(Exception):
                found += follow(parent, step)
    return list({id(it): it for it in found}.values())


def empty(target):
    """In place, so that all of its names lose it. What it refers to lives on if others do too."""
    kind = type(target)
    lineage = {f"{it.__module__}.{it.__name__}" for it in kind.__mro__}
    if "numpy.ndarray" in lineage:
        if target.base is None:
            target.resize(0, refcheck=False)
        else:
            empty(target.base)
    elif "torch.Tensor" in lineage:
        target.grad = None
        if target.grad_fn is not None:
            target.detach_()
        if target.untyped_storage().resizable():
            target.untyped_storage().resize_(0)
        else:
            target.data = target.new_empty(0)
    elif isinstance(target, dict | list | set | bytearray | collections.deque):
        target.clear()
    elif isinstance(target, tuple):
        for each in target:
            empty(each)
    else:
        with contextlib.suppress(Exception):
            kind.__del__(target)
        get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
        if clear := get_slot(("PyType_GetSlot", ctypes.pythonapi))(kind, TP_CLEAR):
            ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object)(clear)(target)


def weights_of(targets):
    """A model's parameters have a second name, in its optimizer, and so outlive the model."""
    torch = sys.modules.get("torch")
    models = (it for it in targets if torch and isinstance(it, torch.nn.Module))
    return [weakref.ref(it) for model in models for it in (*model.parameters(), *model.buffers())]


def stop_and_delete(*_):
    del _  # the interrupted frame
    write("modules.json", list(sys.modules))
    try:
        targets = objects_named(read("holder.json"))
        weights, before = weights_of(targets), settled_bytes()
        for each in targets:
            empty(each)
        freed = before - settled_bytes()
        for each in weights:
            if (tensor := each()) is not None:
                empty(tensor)
        write("weights.json", before - settled_bytes() if weights else freed)
        write("freed.json", freed if targets else "its name leads to no object")
    except (ValueError, RuntimeError) as error:  # an array that cannot be resized
        write("freed.json", repr(error))
    time.sleep(3600)  # the program cannot go on


signal.signal(signal.SIGRTMIN + 5, stop_and_delete)
