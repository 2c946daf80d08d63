"""Native stacks are described, on real return addresses from C++ that the tests compile."""

import ctypes
import importlib.util
import shutil
import subprocess
import sysconfig

import numpy as np
import pytest

from leakwatch.probes import demangling, symbols
from leakwatch.probes.symbols import NativeCall

SOURCE = r"""
#include <Python.h>
#include <execinfo.h>
#include <vector>
#include <numpy/arrayobject.h>

extern "C" { void* addresses[48]; int depth; }
#define RECORD depth = backtrace(addresses, 48)

template <class T> struct Pool {
    using value_type = T;
    T* allocate(size_t count) { RECORD; return new T[count]; }
    void deallocate(T* block, size_t) { delete[] block; }
};
namespace physics {
template <class T> static void solve(T count) { std::vector<T, Pool<T>> contacts(count); }
}

static void map_pages() { RECORD; }
static PyDataMem_Handler handler = {"recording", 1, {
    nullptr,
    [](void*, size_t size) { RECORD; return malloc(size); },
    [](void*, size_t count, size_t size) { RECORD; return calloc(count, size); },
    [](void*, void* block, size_t size) { return realloc(block, size); },
    [](void*, void* block, size_t) { free(block); },
}};

extern "C" {
void step() { physics::solve(3); }
void sim_malloc() { map_pages(); }
void grow() { sim_malloc(); }
void mi_find_page() { map_pages(); }
void reserve() { mi_find_page(); }
void cudaHostAlloc() { RECORD; }
void pin() { cudaHostAlloc(); }
void call_back(PyObject* function) { Py_DecRef(PyObject_CallNoArgs(function)); }
}

static PyObject* make_array(PyObject*, PyObject*) {
    npy_intp length = 1000;
    return PyArray_ZEROS(1, &length, NPY_DOUBLE, 0);
}
static PyObject* recording(PyObject*, PyObject* function) {
    PyObject* before = PyDataMem_SetHandler(PyCapsule_New(&handler, "mem_handler", nullptr));
    PyObject* result = PyObject_CallNoArgs(function);
    PyDataMem_SetHandler(before);
    return result;
}
static PyMethodDef methods[] = {
    {"make_array", make_array, METH_NOARGS}, {"recording", recording, METH_O}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "sim", nullptr, -1, methods};
PyMODINIT_FUNC PyInit_sim() { import_array(); return PyModule_Create(&module); }
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    built = tmp_path_factory.mktemp("symbols") / "sim.so"
    includes = [f"-I{sysconfig.get_path('include')}", f"-I{np.get_include()}"]
    flags = ["-shared", "-fPIC", "-DNPY_TARGET_VERSION=NPY_1_22_API_VERSION", *includes]
    subprocess.run(["c++", *flags, "-xc++", "-", "-o", built], input=SOURCE.encode(), check=True)
    return str(built)


@pytest.fixture(scope="module")
def extension(path):
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location("sim", path))


def recorded(path):
    library = ctypes.CDLL(path)
    depth = ctypes.c_int.in_dll(library, "depth").value
    return (ctypes.c_size_t * 48).in_dll(library, "addresses")[:depth]


def called(path, function):
    ctypes.CDLL(path)[function]()
    return symbols.describe(recorded(path))


def test_a_static_function_is_named_past_its_container(path):
    call = called(path, "step")
    assert call.requester == "sim.so: physics::solve"
    assert call.stack[0] == "sim.so: Pool::allocate"
    assert call.stack[call.stack.index(call.requester) + 1] == "sim.so: step"
    assert call.stack[-1].startswith("_ctypes")
    assert call.paths == (path,)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("grow", "grow"),
        ("reserve", "reserve"),
        ("sim_malloc", "sim_malloc"),
        ("pin", "cudaHostAlloc"),
    ],
)
def test_an_allocator_is_named_only_if_python_calls_it_or_it_says_more(path, function, expected):
    assert called(path, function).requester == f"sim.so: {expected}"


def test_the_stack_ends_at_the_evaluation_loop(path):
    library = ctypes.PyDLL(path)
    library.call_back(ctypes.py_object(lambda: library.grow()))
    addresses = recorded(path)
    assert "sim.so: grow" in symbols.describe(addresses).stack
    assert "sim.so: call_back" not in symbols.describe(addresses).stack
    in_python = [it for it in addresses if symbols.is_interpreter(symbols.library_at(it))]
    assert symbols.describe(in_python + addresses) == NativeCall()


def test_an_extension_that_makes_an_array_is_the_requester(path, extension):
    extension.recording(lambda: extension.make_array())
    call = symbols.describe(without_handler(path))
    assert call.requester == "sim.so: make_array"
    assert call.stack[0].startswith("_multiarray_umath")
    assert call.stack[-1] == "sim.so: make_array"
    assert call.paths == (path,)


def test_numpy_is_the_requester_when_python_makes_an_array(path, extension):
    extension.recording(lambda: np.zeros(1000))
    call = symbols.describe(without_handler(path))
    assert call.requester.endswith(".so: array_zeros")
    assert call.paths == (np._core._multiarray_umath.__file__,)


def without_handler(path):
    addresses = recorded(path)
    while symbols.path_at(addresses[0]) == path:
        del addresses[0]
    return addresses


def test_a_stripped_library_gives_offsets_for_addr2line(path, tmp_path):
    stripped = shutil.copy(path, tmp_path / "bare.so")
    subprocess.run(["strip", stripped], check=True)
    library, offset = called(str(stripped), "grow").stack[0].split("+")
    assert library == "bare.so"
    assert b"map_pages" in subprocess.check_output(["addr2line", "-fe", path, offset])


def test_a_library_that_was_overwritten_keeps_its_exported_names(path, tmp_path):
    copy = tmp_path / "gone.so"
    ctypes.CDLL(shutil.copy(path, str(copy))).grow()
    addresses = recorded(str(copy))
    copy.unlink()
    copy.write_text("not a library")
    assert symbols.describe(addresses).requester == "gone.so: grow"


def test_generated_code_has_no_path():
    assert symbols.describe([4096]) == NativeCall("compiled code", ("compiled code",))


def test_generated_code_belongs_to_the_library_whose_allocator_it_calls(path):
    ctypes.CDLL(path).sim_malloc()
    inside = [it for it in recorded(path) if symbols.path_at(it) == path]
    call = symbols.describe([*inside, 4096])
    assert (call.requester, call.paths) == ("compiled code", (path,))


HASH = "17h0123456789abcdefE"


@pytest.mark.parametrize(
    ("symbol", "expected"),
    [
        (f"_ZN5alloc7raw_vec19RawVec$LT$T$C$A$GT$8grow_one{HASH}.llvm.42", "alloc::raw_vec::RawVec::grow_one"),
        (f"_ZN49_$LT$sim..World$LT$T$GT$$u20$as$u20$sim..Step$GT$4step{HASH}", "sim::World::step"),
        (f"_ZN31_$LT$T$u20$as$u20$sim..Step$GT$4step{HASH}", "sim::Step::step"),
        (f"_ZN3sim3run28_$u7b$$u7b$closure$u7d$$u7d${HASH}", "sim::run::{closure}"),
        ("_RNvCsdtSMxSA38aw_7___rustc12___rust_alloc", "__rustc::__rust_alloc"),
        ("_RNvMsr_NtCs3ssYzQotkvD_3std4pathNtB5_7PathBuf3new", "std::path::PathBuf::new"),
        ("_RNvXCs1_3simINtB2_5WorldAhj4_ENtB2_4Step4step.llvm.7", "sim::World::step"),
        ("_RNvXCs1_3simRShNtB2_4Step4step", "sim::Step::step"),
        ("_RNCINvCs1_3sim3runFUKCjEuDNtB4_4Stepp4ItemhEL_E0B4_", "sim::run::{closure}"),
        ("_RNvB_3cut", "_RNvB_3cut"),
        ("_Runtime_start", "_Runtime_start"),
        ("__pyx_pw_7pyarrow_3lib_12array", "__pyx_pw_7pyarrow_3lib_12array"),
        ("array_flat_set.cold", "array_flat_set"),
    ],
)  # fmt: skip
def test_a_symbol_is_readable(symbol, expected):
    assert demangling.readable(symbol) == expected
