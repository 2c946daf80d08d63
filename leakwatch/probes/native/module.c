/* The extension's Python interface. _native.pyi documents each function. */
#include "cuda.h"

#include <fcntl.h>
#include <sys/resource.h>

#include "loader.h"
#include "threads.h"

static void close_trace(void) {
    STORE(armed, false);
    table_close(&trace);
    STORE(frameless_site, 0);
}

PyObject *arm(PyObject *self, PyObject *arguments) {
    unsigned int interval;
    double lease;
    if (!PyArg_ParseTuple(arguments, "Id", &interval, &lease)) return NULL;
    if (!interval) return PyErr_Format(PyExc_ValueError, "the interval must be positive");
    WITHOUT_GIL(patch_for(&trace, true));
    close_trace();
    if (!table_open(&trace)) return PyErr_NoMemory();
    trace_renew(interval, lease);
    hooks_claim_process();
    pymem_wrap();
    STORE(armed, true);
    Py_RETURN_NONE;
}

PyObject *renew(PyObject *self, PyObject *arguments) {
    unsigned int interval;
    double lease;
    if (!PyArg_ParseTuple(arguments, "Id", &interval, &lease)) return NULL;
    if (!interval || !LOAD(armed) || !pymem_is_wrapped()) Py_RETURN_FALSE;
    trace_renew(interval, lease);
    WITHOUT_GIL(patch_new_libraries(true));
    Py_RETURN_TRUE;
}

PyObject *disarm(PyObject *self, PyObject *unused) {
    close_trace();
    stepping_end();
    pymem_unwrap();
    WITHOUT_GIL(patch_for(&trace, false));
    if (!patch_serves_devices()) table_close(&device_table);
    Py_RETURN_NONE;
}

PyObject *unhook_child(PyObject *self, PyObject *unused) {
    close_trace();
    patch_undo_in_child();
    Py_RETURN_NONE;
}

PyObject *search_new_libraries(PyObject *self, PyObject *unused) {
    if (patch_has_unsearched_libraries()) WITHOUT_GIL(patch_new_libraries(true));
    Py_RETURN_NONE;
}

PyObject *counters(PyObject *self, PyObject *unused) {
    table_lock();
    Counters now = trace.counters;
    table_unlock();
    return Py_BuildValue("KKKI", now.samples, now.thinnings, now.dropped, now.interval);
}

PyObject *can_unwind(PyObject *self, PyObject *unused) { return PyBool_FromLong(!LOAD(is_unwinding_refused)); }

PyObject *hash_stack(PyObject *self, PyObject *unused) { return PyLong_FromLong((int32_t)(spread(stack_fingerprint()) >> 32)); }

PyObject *symbol(PyObject *self, PyObject *argument) {
    void *address = PyLong_AsVoidPtr(argument);
    if (PyErr_Occurred()) return NULL;
    Symbol *found = PyMem_Malloc(sizeof *found);
    if (!found) return PyErr_NoMemory();
    WITHOUT_GIL(symbol_at(address, found));
    PyObject *row = Py_BuildValue("yKy", found->path, (unsigned long long)found->base, found->function);
    PyMem_Free(found);
    return row;
}

/* Python objects are built after unlocking: building one can run a collection, and so any code. */

static Table *chosen(int of_devices) { return of_devices ? &device_table : &trace; }

static void add_up_devices_sites(void) {
    for (uint32_t index = 0; index < sites_count(device_table.sites); index++)
        site_at(device_table.sites, index)->bytes = site_at(device_table.sites, index)->samples = 0;
    for (uint32_t slot = 0; device_table.slots && slot < 1u << device_table.slot_bits; slot++) {
        const Block *block = &device_table.slots[slot];
        if (!block->address) continue;
        site_at(device_table.sites, block->site)->bytes += (double)block->size * block->weight;
        site_at(device_table.sites, block->site)->samples++;
    }
}

PyObject *live_sites(PyObject *self, PyObject *arguments) {
    int of_devices = false;
    if (!PyArg_ParseTuple(arguments, "|p", &of_devices)) return NULL;
    table_lock();
    if (of_devices) add_up_devices_sites();
    size_t count = 0, total = sites_count(chosen(of_devices)->sites);
    double(*rows)[3] = malloc((total + 1) * sizeof *rows);
    for (uint32_t index = 0; rows && index < total; index++) {
        const Site *site = site_at(chosen(of_devices)->sites, index);
        if (!site->samples) continue;
        rows[count][0] = index;
        rows[count][1] = site->bytes;
        rows[count++][2] = site->samples;
    }
    table_unlock();
    if (!rows) return PyErr_NoMemory();
    PyObject *packed = PyBytes_FromStringAndSize((char *)rows, (Py_ssize_t)(count * sizeof *rows));
    free(rows);
    return packed;
}

PyObject *live_blocks(PyObject *self, PyObject *arguments) {
    int of_devices = false;
    if (!PyArg_ParseTuple(arguments, "|p", &of_devices)) return NULL;
    Column blocks = {0}; /* in malloc's heap, these addresses would stay behind and mislead a scan for pointers */
    if (!column_reserve(&blocks, 2 * MAX_BLOCKS * sizeof(Block))) return PyErr_NoMemory();
    blocks.size = table_copy_blocks(chosen(of_devices), ITEMS(blocks, Block), 2 * MAX_BLOCKS) * sizeof(Block);
    PyObject *exported = column_export(&blocks);
    column_free(&blocks);
    return exported;
}

PyObject *site(PyObject *self, PyObject *arguments) {
    unsigned long index;
    int of_devices = false;
    if (!PyArg_ParseTuple(arguments, "k|p", &index, &of_devices)) return NULL;
    Site copy;
    uint32_t frames[MAX_DEPTH];
    table_lock();
    Sites *sites = chosen(of_devices)->sites;
    bool known = index < sites_count(sites);
    if (known) {
        copy = *site_at(sites, (uint32_t)index);
        for (int at = 0; at < copy.depth; at++) frames[at] = site_frames(sites, &copy)[at];
    }
    table_unlock();
    if (!known) return PyErr_Format(PyExc_IndexError, "no site %lu", index);
    return Py_BuildValue("iNNl", copy.pool,
                         PyBytes_FromStringAndSize((char *)frames, copy.depth * 4),
                         PyBytes_FromStringAndSize((char *)&copy.caller, sizeof copy.caller),
                         of_devices ? (long)copy.sampled_at - 1 : copy.votes ? (long)copy.waiter : -1L);
}

PyObject *native_stack(PyObject *self, PyObject *arguments) {
    unsigned int site, number = 0;
    if (!PyArg_ParseTuple(arguments, "I|I", &site, &number)) return NULL;
    NativeStack copy = {0};
    table_lock();
    const NativeStack *found = native_stack_at(trace.sites, number ? number : commonest_native_stack(site));
    if (found) copy = *found;
    else if (site < sites_count(trace.sites)) copy.addresses[0] = site_at(trace.sites, site)->caller;
    table_unlock();
    return PyBytes_FromStringAndSize((char *)copy.addresses, sizeof copy.addresses);
}

static PyObject *string_of(Text text) {
    return PyUnicode_FromKindAndData(text.kind, text.data, text.length);
}

/* Needs no lock: a frame never changes, and only a thread that holds the GIL can unmap it. */
PyObject *frame(PyObject *self, PyObject *arguments) {
    unsigned long index;
    int of_devices = false;
    if (!PyArg_ParseTuple(arguments, "k|p", &index, &of_devices)) return NULL;
    const Sites *sites = chosen(of_devices)->sites;
    if (index >= frames_count(sites)) return PyErr_Format(PyExc_IndexError, "no frame %lu", index);
    const Frame *found = frame_at(sites, (uint32_t)index);
    return Py_BuildValue("NiN", string_of(found->file), found->line, string_of(found->function));
}

PyObject *open_high(PyObject *self, PyObject *arguments) {
    PyObject *path, *encoded;
    int flags, descriptor;
    if (!PyArg_ParseTuple(arguments, "Oi", &path, &flags) || !PyUnicode_FSConverter(path, &encoded))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    descriptor = open(PyBytes_AS_STRING(encoded), flags | O_CLOEXEC, 0666);
    int least = (int)Py_MIN(limit.rlim_cur, 1024) / 16 * 15;
    int high = descriptor < 0 ? -1 : fcntl(descriptor, F_DUPFD_CLOEXEC, least);
    if (high >= 0) {
        close(descriptor);
        descriptor = high;
    }
    Py_END_ALLOW_THREADS
    if (descriptor < 0) PyErr_SetFromErrnoWithFilenameObject(PyExc_OSError, path);
    Py_DECREF(encoded);
    return descriptor < 0 ? NULL : PyLong_FromLong(descriptor);
}

/* Every function that Python can call, from whichever file, with how it takes its arguments. */
#define EVERY_FUNCTION(X) \
    X(arm, METH_VARARGS) \
    X(renew, METH_VARARGS) \
    X(disarm, METH_NOARGS) \
    X(unhook_child, METH_NOARGS) \
    X(search_new_libraries, METH_NOARGS) \
    X(start_thread, METH_O) \
    X(call_while_idle, METH_VARARGS) \
    X(run_fork_hook, METH_O) \
    X(start_listening, METH_VARARGS) \
    X(stop_listening, METH_NOARGS) \
    X(start_recording, METH_VARARGS) \
    X(stop_recording, METH_NOARGS) \
    X(keep_records, METH_VARARGS) \
    X(follow_steps, METH_O) \
    X(set_borrowing, METH_O) \
    X(hash_stack, METH_NOARGS) \
    X(record_now, METH_NOARGS) \
    X(record_of_peak, METH_O) \
    X(take_fullest_record, METH_NOARGS) \
    X(open_high, METH_VARARGS) \
    X(counters, METH_NOARGS) \
    X(own_footprint, METH_NOARGS) \
    X(take_new_segments, METH_NOARGS) \
    X(can_unwind, METH_NOARGS) \
    X(symbol, METH_O) \
    X(live_sites, METH_VARARGS) \
    X(live_blocks, METH_VARARGS) \
    X(site, METH_VARARGS) \
    X(native_stack, METH_VARARGS) \
    X(start_stepping, METH_VARARGS) \
    X(stepping_progress, METH_NOARGS) \
    X(finish_stepping, METH_NOARGS) \
    X(frame, METH_VARARGS) \
    X(has_device_hooks, METH_NOARGS) \
    X(device_totals, METH_O) \
    X(device_bytes_since_failure, METH_NOARGS) \
    X(device_peak_version, METH_O) \
    X(device_peak_events, METH_O) \
    X(device_generation, METH_O) \
    X(device_shape, METH_O) \
    X(mark_module_call, METH_O) \
    X(call_at_next_device_allocation, METH_O) \
    X(small_object_stats, METH_NOARGS) \
    X(start_tracemalloc, METH_VARARGS) \
    X(count_objects, METH_O) \
    X(list_functions, METH_O) \
    X(list_modules, METH_O) \
    X(list_frames, METH_NOARGS) \
    X(copy_heap, METH_VARARGS) \
    X(follow, METH_VARARGS) \
    X(scan_pointers, METH_VARARGS) \
    X(read_own_memory, METH_VARARGS) \
    X(count_graph_nodes, METH_VARARGS)

#define DECLARE(name, flags) PyObject *name(PyObject *self, PyObject *arguments);
#define DEFINE(name, flags) {#name, name, flags, NULL},
EVERY_FUNCTION(DECLARE)
static PyMethodDef methods[] = {EVERY_FUNCTION(DEFINE){0}};

/* With a size of 0, each interpreter that imports the module calls the function below. */
static struct PyModuleDef module = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = 0, .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    static bool initialised; /* fork handlers registered twice would run twice */
    if (PyInterpreterState_Get() != PyInterpreterState_Main()) /* our state is global, and holds objects */
        return PyErr_Format(PyExc_ImportError, "leakwatch's extension serves only the main interpreter");
    if (!initialised) {
        if (!collector_init() || !column_init()) return NULL;
        invitation_init();
        changes_init();
        loader_init();
        patch_init();
        cuda_init();
        pymem_init();
        if (!recorder_init() || !threads_init()) return NULL;
    }
    initialised = true;
    PyObject *created = PyModule_Create(&module);
    if (created && PyModule_AddType(created, &steps_type)) Py_CLEAR(created);
    return created;
}
