/* Wraps Python's allocators for objects and their memory. The raw domain is plain malloc, which
 * the hooks see. tracemalloc wraps the same functions, and either may be stopped first. */
#include <Python.h>

#include "sampler.h"

/* Exported by every supported version, but declared in an internal header since 3.13. */
PyAPI_FUNC(int) _PyObject_DebugMallocStats(FILE *out);
PyAPI_FUNC(const char *) _PyMem_GetCurrentAllocatorName(void);

/* pymalloc serves up to this size from its own arenas, and passes the rest on to malloc. */
#define LARGEST_POOLED 512
/* A worker that waits to be entered reads the clock each time that it has allocated this much. */
#define INVITATION_CHECK_BYTES 512

static PyMemAllocatorEx pristine, below_memory, below_objects;
static PyObjectArenaAllocator below_arenas;
static size_t largest_pooled; /* 0 unless we wrap pymalloc directly */
static size_t largest_passed; /* the same, or 0 while every block must be seen */
static bool reached, are_arenas_wrapped;
static int working_threads; /* how many of our threads are not asleep */

/* The fast path. A small block comes from pymalloc's arenas, so no inner hook can count it again. */
static inline bool passes_unsampled(size_t size) {
    int64_t left = this_thread.until_sample - (int64_t)size;
    if (UNLIKELY(size - 1 >= largest_passed || left < 0 || LOAD(frameless_site))) return false;
    this_thread.until_sample = left;
    return true;
}

/* An arena's objects are sampled one by one, so its mapping must not be sampled too. */
static void *allocate_arena(void *context, size_t size) {
    bool was_skipping = this_thread.skips_sampling;
    this_thread.skips_sampling = true;
    void *arena = below_arenas.alloc(context, size);
    this_thread.skips_sampling = was_skipping;
    return arena;
}

static void before_uncounted(size_t size) {
    if (this_thread.is_ours) {
        collector_postpone();
    } else if (is_listening && (this_thread.until_sample -= (int64_t)size) < 0) {
        this_thread.until_sample = INVITATION_CHECK_BYTES;
        invitation_check();
    }
}

static inline void *finish(const PyMemAllocatorEx *below, void *block, size_t size, void *caller) {
    this_thread.skips_sampling = false;
    if (UNLIKELY(LOAD(frameless_site))) trace_vote_for_waiting_call();
    if (block) note_allocation(block, size, PYTHON, caller);
    if (UNLIKELY(this_thread.is_stepped) && block) stepping_note_allocation(block, size, below == &below_objects, caller);
    return block;
}

static inline void *resize(const PyMemAllocatorEx *below, void *old, size_t size, void *caller) {
    Removed removed;
    bool was_sampled = note_release(old, &removed), counted = counting();
    if (!counted) before_uncounted(size);
    this_thread.skips_sampling |= counted;
    void *block = below->realloc(below->ctx, old, size);
    if (!block && was_sampled) put_back(&removed);
    return counted ? finish(below, block, size, caller) : block;
}

/* `skips_sampling` keeps the inner malloc or mmap from counting the same block again. */
static NOINLINE void *allocate(const PyMemAllocatorEx *below, size_t size, void *caller) {
    if (!counting()) {
        before_uncounted(size);
        return below->malloc(below->ctx, size);
    }
    this_thread.skips_sampling = true;
    return finish(below, below->malloc(below->ctx, size), size, caller);
}

static NOINLINE void release(const PyMemAllocatorEx *below, void *block) {
    note_freed((uintptr_t)block, NULL);
    below->free(below->ctx, block);
}

#define WRAPPERS(below)                                                             \
    static void *below##_malloc(void *context, size_t size) {                       \
        if (passes_unsampled(size)) return below.malloc(context, size);             \
        return allocate(&below, size, __builtin_return_address(0));                 \
    }                                                                               \
    static void *below##_calloc(void *context, size_t count, size_t size) {         \
        reached = true;                                                             \
        if (!counting()) return below.calloc(below.ctx, count, size);               \
        this_thread.skips_sampling = true;                                                  \
        return finish(&below, below.calloc(below.ctx, count, size), count * size,   \
                      __builtin_return_address(0));                                 \
    }                                                                               \
    static void *below##_realloc(void *context, void *old, size_t size) {           \
        return resize(&below, old, size, __builtin_return_address(0));              \
    }                                                                               \
    static void below##_free(void *context, void *block) {                          \
        if (UNLIKELY(may_be_sampled((uintptr_t)block))) release(&below, block);     \
        else below.free(context, block);                                            \
    }

WRAPPERS(below_memory)
WRAPPERS(below_objects)

/* Tests with a real call, since another tool's wrapper may be on top of ours, or may have removed it. */
bool pymem_is_wrapped(void) {
    reached = false;
    PyObject_Free(PyObject_Calloc(1, 1));
    return reached;
}

#define WRAP(domain, below)                                                              \
    PyMem_GetAllocator(domain, &below);                                                  \
    PyMem_SetAllocator(domain, &(PyMemAllocatorEx){below.ctx, below##_malloc, below##_calloc, \
                                                   below##_realloc, below##_free})

void pymem_wrap(void) {
    if (pymem_is_wrapped()) return;
    STORE(armed, false); /* a trace in progress has missed calls */
    const char *name = _PyMem_GetCurrentAllocatorName();
    largest_passed = largest_pooled = name && !strcmp(name, "pymalloc") ? LARGEST_POOLED : 0;
    if (!are_arenas_wrapped) {
        are_arenas_wrapped = true;
        PyObject_GetArenaAllocator(&below_arenas);
        PyObject_SetArenaAllocator(
            &(PyObjectArenaAllocator){below_arenas.ctx, allocate_arena, below_arenas.free});
    }
    WRAP(PYMEM_DOMAIN_MEM, below_memory);
    WRAP(PYMEM_DOMAIN_OBJ, below_objects);
}

/* If another tool's wrapper is on top of ours, we cannot be removed, and stay as a pass-through. */
void pymem_unwrap(void) {
    PyMemAllocatorEx top;
    PyMem_GetAllocator(PYMEM_DOMAIN_OBJ, &top);
    if (top.malloc != below_objects_malloc || LOAD(armed) || working_threads || is_listening) return;
    PyMem_SetAllocator(PYMEM_DOMAIN_MEM, &below_memory);
    PyMem_SetAllocator(PYMEM_DOMAIN_OBJ, &below_objects);
    PyObjectArenaAllocator top_of_arenas;
    PyObject_GetArenaAllocator(&top_of_arenas);
    if (top_of_arenas.alloc != allocate_arena) return;
    PyObject_SetArenaAllocator(&below_arenas);
    are_arenas_wrapped = false;
}

/* The wrappers stay in place while one of our threads works, to keep it from triggering a collection. */
void pymem_set_working(bool is_working) {
    this_thread.skips_sampling = this_thread.is_ours = true;
    this_thread.until_sample = 0;
    working_threads += is_working ? 1 : -1;
    if (is_working) {
        pymem_wrap();
        collector_postpone(); /* on Python 3.12, any thread may run a collection that is due */
    } else {
        pymem_unwrap();
        collector_resume();
    }
}

void pymem_see_every_block(bool is_wanted) { largest_passed = is_wanted ? 0 : largest_pooled; }

static void in_child(void) {
    working_threads = this_thread.is_ours;
    stepping_end();
}

void pymem_init(void) {
    PyMem_GetAllocator(PYMEM_DOMAIN_OBJ, &pristine);
    pthread_atfork(NULL, NULL, in_child);
}

/* CPython prints its small-object figures only while its own `malloc` is installed. Only `malloc` is swapped back,
 * since a subinterpreter's thread may free a sampled object meanwhile. */
PyObject *small_object_stats(PyObject *self, PyObject *unused) {
    char text[8192] = "";
    FILE *stream = fmemopen(text, sizeof text - 1, "w");
    if (!stream) Py_RETURN_NONE;
    PyMemAllocatorEx top;
    PyMem_GetAllocator(PYMEM_DOMAIN_OBJ, &top);
    PyMem_SetAllocator(PYMEM_DOMAIN_OBJ, &(PyMemAllocatorEx){top.ctx, pristine.malloc, top.calloc, top.realloc, top.free});
    bool printed = _PyObject_DebugMallocStats(stream);
    PyMem_SetAllocator(PYMEM_DOMAIN_OBJ, &top);
    fclose(stream);
    return printed ? PyBytes_FromString(text) : Py_NewRef(Py_None);
}
