/* A gate between Python's allocators and our tracemalloc session, which bypasses tracemalloc for what it must not
 * trace. Our thread could not stop the session in time: a single call can keep the GIL while it makes millions of
 * objects, or makes a subinterpreter. Stopping tracemalloc removes the gate. */
#include "heap.h"

#define TRACED_BITS 20

typedef struct {
    PyMemAllocatorEx plain, traced;
} Domain;

static Domain of_memory, of_objects;
/* tracemalloc does not count its traces, so we keep a bit for each. Collisions are rare. */
static uint8_t traced[(1 << TRACED_BITS) / 8];
static Py_ssize_t blocks, most_blocks; /* `most_blocks` is 0 for no limits */
static double seconds_left;

/* Removes tracemalloc's hook for objects that are reused from a free list, which bypass the allocator and so the gate.
 * That hook walks the whole stack, and waiting for its lock would release the GIL. */
static void stop_tracing_reuse(void) {
#if PY_VERSION_HEX >= 0x030D0000
    void *data;
    if (PyRefTracer_GetTracer(&data)) PyRefTracer_SetTracer(NULL, NULL);
#endif
}

/* tracemalloc would keep a subinterpreter's file names, and free them in the main interpreter. Such a thread may not
 * hold our GIL either, so it must not write to the variables above. */
static bool is_in_subinterpreter(void) {
    PyThreadState *running = running_thread();
    if (running && running->interp == PyInterpreterState_Main()) return false;
    if (running) stop_tracing_reuse();
    return true;
}

static size_t bit_of(void *block) { return spread((uintptr_t)block) >> (64 - TRACED_BITS); }
static bool is_marked(void *block) { return block && traced[bit_of(block) / 8] >> bit_of(block) % 8 & 1; }

static void mark(void *block, bool is_traced) {
    if (!block || is_marked(block) == is_traced) return;
    traced[bit_of(block) / 8] ^= (uint8_t)(1 << bit_of(block) % 8);
    blocks += is_traced ? 1 : -1;
}

/* A realloc of a traced block needs no new trace, and must go through tracemalloc to move the old one. */
static bool may_trace(void *replaced) {
    if (is_in_subinterpreter()) return false;
    return !most_blocks || (seconds_left > 0 && (blocks < most_blocks || is_marked(replaced)));
}

static double now(void) { return most_blocks ? seconds_on(CLOCK_MONOTONIC) : 0; }

/* Counts a trace and its time. Each trace walks the whole stack, however few frames it keeps. */
static void *count(void *block, double began) {
    mark(block, true);
    if ((seconds_left -= now() - began) <= 0) stop_tracing_reuse();
    return block;
}

static void *allocate(const Domain *domain, size_t size) {
    if (!may_trace(NULL)) return domain->plain.malloc(domain->plain.ctx, size);
    double began = now();
    return count(domain->traced.malloc(domain->traced.ctx, size), began);
}

static void *allocate_zeroed(const Domain *domain, size_t items, size_t size) {
    if (!may_trace(NULL)) return domain->plain.calloc(domain->plain.ctx, items, size);
    double began = now();
    return count(domain->traced.calloc(domain->traced.ctx, items, size), began);
}

static void *resize(const Domain *domain, void *old, size_t size) {
    if (!may_trace(old)) return domain->plain.realloc(domain->plain.ctx, old, size);
    double began = now();
    mark(old, false);
    return count(domain->traced.realloc(domain->traced.ctx, old, size), began);
}

static void release(const Domain *domain, void *block) {
    const PyMemAllocatorEx *below = is_in_subinterpreter() ? &domain->plain : &domain->traced;
    if (below == &domain->traced) mark(block, false);
    below->free(below->ctx, block);
}

#define GATE(domain)                                                                                                \
    static void *domain##_malloc(void *context, size_t size) { return allocate(&domain, size); }                    \
    static void *domain##_calloc(void *context, size_t items, size_t size) { return allocate_zeroed(&domain, items, size); } \
    static void *domain##_realloc(void *context, void *old, size_t size) { return resize(&domain, old, size); }     \
    static void domain##_free(void *context, void *block) { release(&domain, block); }

GATE(of_memory)
GATE(of_objects)

/* The gate keeps tracemalloc's context, from which tracemalloc_session.py finds the wrapped allocator. */
#define INSTALL(number, domain)                                                                          \
    PyMem_GetAllocator(number, &domain.traced);                                                          \
    PyMem_SetAllocator(number, &(PyMemAllocatorEx){domain.traced.ctx, domain##_malloc, domain##_calloc, \
                                                   domain##_realloc, domain##_free})

PyObject *start_tracemalloc(PyObject *self, PyObject *arguments) {
    PyObject *start, *frames;
    if (!PyArg_ParseTuple(arguments, "OOnd", &start, &frames, &most_blocks, &seconds_left)) return NULL;
    /* An allocator is replaced word by word, which a thread with a GIL of its own could see half done. */
    if (PyInterpreterState_Head() != PyInterpreterState_Main()) Py_RETURN_NONE;
    PyMemAllocatorEx raw, top;
    Domain memory, objects;
    PyMem_GetAllocator(PYMEM_DOMAIN_RAW, &raw);
    PyMem_GetAllocator(PYMEM_DOMAIN_MEM, &memory.plain);
    PyMem_GetAllocator(PYMEM_DOMAIN_OBJ, &objects.plain);
    PyObject *result = PyObject_CallOneArg(start, frames);
    PyMem_GetAllocator(PYMEM_DOMAIN_OBJ, &top);
    if (top.malloc == objects.plain.malloc) return result; /* it failed, or there was a session already */
    /* Unhook the raw allocator: its hooks wait for the GIL, and could not be removed safely later. Keep tracemalloc's
     * context, which the default functions ignore and a hook in mid-call still needs. */
    PyMem_GetAllocator(PYMEM_DOMAIN_RAW, &top);
    if (!raw.ctx) raw.ctx = top.ctx;
    PyMem_SetAllocator(PYMEM_DOMAIN_RAW, &raw);
    memset(traced, 0, sizeof traced);
    blocks = 0, of_memory.plain = memory.plain, of_objects.plain = objects.plain;
    INSTALL(PYMEM_DOMAIN_MEM, of_memory);
    INSTALL(PYMEM_DOMAIN_OBJ, of_objects);
    return result;
}
