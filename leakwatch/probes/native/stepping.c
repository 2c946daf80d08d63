/* Single-steps the main thread by calls, for a short while, to see which pages each call wrote or which objects it
 * kept. The interpreter runs a pending call after each call, so a pending call that queues itself again needs no trace
 * function and no change to any code. */
#include "stepping.h"

#include <errno.h>
#include <sys/resource.h>

#include "recorder.h"

#define MOST_CALLS 256
#define MOST_BLAMED_FRAMES 64
/* The first allocations within an interesting call are unwound, to see whose native code it runs. */
#define UNWINDS_PER_CALL 24
#define STACKS_PER_CALL 4
/* After a blamed line allocates, new objects are picked up for the first number of scans, and followed for the
 * second. */
#define SCANS_FOR_NEW_OBJECTS 200
#define SCANS_PER_ALLOCATION 30000
/* A smaller block mostly reuses pages that are already resident. No page size is larger than this. */
#define LEAST_FRESH_BYTES (64 * 1024)
/* Faulting in a few pages takes longer than this, and counting the faults takes a tenth as long. */
#define SECONDS_BETWEEN_COUNTS 5e-6
/* The cost of one pending call, which runs up to MOST_RUNS_AT_ONCE times at each point. */
#define SECONDS_PER_RUN 1e-7

typedef struct {
    uint32_t site;
    uint64_t fingerprint;
    double page_bytes;
    uint8_t unwinds_left;
    uint16_t native_stacks[STACKS_PER_CALL];
} Call;

static struct {
    bool is_on, is_for_pages, has_gap;
    uint32_t generation, scans_left, runs_here;
    double page_bytes, seconds_left, counted_at;
    double economy_seconds; /* with fewer seconds left, pages are counted only after an allocation */
    long faults, own_faults_and_waits;
    uint64_t here; /* the stack's fingerprint at the last scan */
    size_t anonymous_bytes;
    double fresh_bytes; /* handed out by malloc since `anonymous_bytes` was read, and not yet resident */
    size_t call_count, blamed_frame_count;
    uint64_t blamed_frames[MOST_BLAMED_FRAMES]; /* the keys of the frames that make the blamed objects */
    Call calls[MOST_CALLS];
} state;
static bool is_queued;

static bool is_stepping(void) {
    return LOAD(state.is_on) && LOAD(armed) && state.generation == LOAD(trace.generation) && state.seconds_left > 0 &&
           !is_finalizing();
}

static bool is_taking_new_objects(void) { return state.scans_left > SCANS_PER_ALLOCATION - SCANS_FOR_NEW_OBJECTS; }

uint16_t this_call(void) {
    Sites *sites = begin_access(&trace);
    if (!sites) return 0;
    Stack stack;
    stack_capture(&stack);
    uint32_t site = is_stepping() && stack.depth ? sites_find(sites, &stack, FOLLOWED, NULL) : NO_SITE;
    size_t at = 0;
    while (at < state.call_count && state.calls[at].site != site) at++;
    if (site != NO_SITE && at == state.call_count && at < MOST_CALLS)
        state.calls[state.call_count++] = (Call){site, stack_fingerprint(), 0, UNWINDS_PER_CALL, {0}};
    uint16_t number = at < state.call_count ? (uint16_t)(at + 1) : 0;
    end_access();
    return number;
}

static void note_native_stack(void *caller) {
    Sites *sites = begin_access(&trace);
    if (!sites) return;
    uint64_t fingerprint = stack_fingerprint();
    Call *call = state.calls, *end = call + state.call_count;
    while (call < end && call->fingerprint != fingerprint) call++;
    if (call < end && call->unwinds_left) {
        call->unwinds_left--;
        uint16_t number = (uint16_t)unwind_from(sites, caller), *kept = call->native_stacks;
        while (*kept && *kept != number && kept < call->native_stacks + STACKS_PER_CALL - 1) kept++;
        if (is_stepping() && call->fingerprint == fingerprint) *kept = number;
    }
    end_access();
}

/* Attributes new pages to the present call, except those of fresh malloc blocks, which the sampler covers. */
static void count_new_pages(double now) {
    struct rusage usage, own;
    if (now - state.counted_at < SECONDS_BETWEEN_COUNTS || getrusage(RUSAGE_SELF, &usage) || getrusage(RUSAGE_THREAD, &own)) return;
    /* Another thread's pages count towards this call only if this thread waited for it. */
    bool is_involved = own.ru_minflt + own.ru_nvcsw != state.own_faults_and_waits;
    state.own_faults_and_waits = own.ru_minflt + own.ru_nvcsw;
    state.counted_at = seconds_on(CLOCK_MONOTONIC);
    if (usage.ru_minflt == state.faults) return;
    state.faults = usage.ru_minflt; /* a fault may take a huge page, so read the size too */
    size_t before = state.anonymous_bytes;
    state.anonymous_bytes = read_sizes().anonymous;
    double gain = before && state.anonymous_bytes ? (double)state.anonymous_bytes - (double)before : 0;
    if (gain > 0) gain = Py_MAX(gain - state.fresh_bytes, 0);
    uint16_t number = gain && is_involved ? this_call() : 0;
    state.page_bytes += gain;
    if (number) state.calls[number - 1].page_bytes += gain;
    state.fresh_bytes = 0;
}

static int run(void *unused);

static void queue(void) {
    if (!__atomic_exchange_n(&is_queued, true, __ATOMIC_RELAXED) && Py_AddPendingCall(run, NULL)) STORE(is_queued, false);
}

/* The interpreter runs a call that is queued meanwhile at once, up to this many times. */
#define MOST_RUNS_AT_ONCE 32

static int run(void *unused) {
    STORE(is_queued, false);
    this_thread.is_stepped = true;
    if (!is_stepping() || !(state.is_for_pages || state.scans_left)) return 0;
    double began = seconds_on(CLOCK_MONOTONIC);
    uint64_t here = stack_fingerprint();
    if (!here) return 0; /* at exit, the interpreter runs pending calls until none is left */
    if (state.is_for_pages || here != state.here || ++state.runs_here >= MOST_RUNS_AT_ONCE) {
        int saved_errno = errno;
        bool was_skipping = this_thread.skips_sampling;
        state.here = here, state.runs_here = 0;
        this_thread.skips_sampling = true;
        if (state.is_for_pages) {
            count_new_pages(began);
        } else if (pymem_is_wrapped()) { /* otherwise an object might have been freed unseen */
            bool has_scanned = lost_references_scan(state.has_gap, is_taking_new_objects());
            state.has_gap = !--state.scans_left || !has_scanned;
        } else {
            state.seconds_left = 0;
        }
        this_thread.skips_sampling = was_skipping;
        errno = saved_errno;
    }
    state.seconds_left -= seconds_on(CLOCK_MONOTONIC) - began + SECONDS_PER_RUN;
    if (!state.is_for_pages || state.seconds_left > state.economy_seconds) queue();
    return 0;
}

/* Without the GIL, `Py_AddPendingCall` reads the state of whichever thread has it, which may be exiting, and holds a
 * lock that a fork would copy. In a subinterpreter, our thread could end the stepping and unmap its tables in the
 * middle of a scan. */
static bool has_main_interpreters_gil(void) {
    PyThreadState *running = running_thread();
    return running && running == PyGILState_GetThisThreadState() && running->interp == PyInterpreterState_Main();
}

static bool is_at_a_blamed_frame(void) {
    uint64_t key = innermost_frame_key();
    for (size_t at = 0; at < state.blamed_frame_count; at++)
        if (state.blamed_frames[at] == key) return true;
    return false;
}

/* Called on the main thread, with or without the GIL. */
void stepping_note_allocation(void *block, size_t size, bool may_be_object, void *caller) {
    if (!is_stepping()) return;
    int saved_errno = errno;
    double began = seconds_on(CLOCK_MONOTONIC);
    bool has_gil = has_main_interpreters_gil(), is_blamed = state.blamed_frame_count && is_at_a_blamed_frame();
    this_thread.skips_sampling = true;
    if (state.is_for_pages) {
        count_new_pages(began); /* no pending call follows an operator or a loop's next item */
        if (size >= LEAST_FRESH_BYTES) state.fresh_bytes += (double)size * (1 - resident_share((uintptr_t)block, size));
    } else if (is_blamed) {
        state.scans_left = SCANS_PER_ALLOCATION;
    }
    if (has_gil && may_be_object && is_taking_new_objects()) lost_references_note_block(block, size, is_blamed);
    if (state.is_for_pages || state.scans_left) {
        note_native_stack(caller);
        /* For pages, this is far cheaper than running after every call. It misses only calls that never allocate. */
        if (has_gil) queue();
    }
    this_thread.skips_sampling = false;
    state.seconds_left -= seconds_on(CLOCK_MONOTONIC) - began;
    errno = saved_errno;
}

/* Needs the GIL. */
void stepping_end(void) {
    STORE(state.is_on, false);
    pymem_see_every_block(false);
    lost_references_end();
}

PyObject *start_stepping(PyObject *self, PyObject *arguments) {
    double seconds;
    Py_buffer blamed_frames, types;
    Layouts layouts;
    if (!PyArg_ParseTuple(arguments, "dy*y*O&", &seconds, &blamed_frames, &types, layouts_parse, &layouts)) return NULL;
    stepping_end();
    bool has_room = !blamed_frames.len || lost_references_start(&types, &layouts);
    table_lock();
    memset(&state, 0, sizeof state);
    for (const uint32_t *index = blamed_frames.buf; state.blamed_frame_count < Py_MIN((size_t)blamed_frames.len / 4, MOST_BLAMED_FRAMES); index++)
        state.blamed_frames[state.blamed_frame_count++] = *index < frames_count(trace.sites) ? frame_at(trace.sites, *index)->key : 1;
    state.is_for_pages = !blamed_frames.len, state.has_gap = true;
    state.generation = trace.generation, state.seconds_left = seconds, state.economy_seconds = seconds * 2 / 3;
    STORE(state.is_on, has_room);
    table_unlock();
    PyBuffer_Release(&blamed_frames);
    PyBuffer_Release(&types);
    pymem_see_every_block(is_stepping());
    queue();
    Py_RETURN_NONE;
}

PyObject *stepping_progress(PyObject *self, PyObject *unused) {
    return Py_BuildValue("Od", is_stepping() ? Py_True : Py_False, state.page_bytes);
}

PyObject *finish_stepping(PyObject *self, PyObject *unused) {
    bool is_current = state.is_on && state.generation == trace.generation;
    STORE(state.is_on, false);
    PyObject *calls = PyList_New(0), *objects;
    for (const Call *call = state.calls; calls && is_current && call < state.calls + state.call_count; call++) {
        PyObject *stacks = PyBytes_FromStringAndSize((const char *)call->native_stacks, sizeof call->native_stacks);
        if (!append_new(calls, Py_BuildValue("IdN", call->site, call->page_bytes, stacks))) Py_CLEAR(calls);
    }
    WITHOUT_COLLECTIONS(objects = is_current ? lost_references_rows() : PyList_New(0));
    stepping_end();
    return Py_BuildValue("NN", calls, objects);
}
