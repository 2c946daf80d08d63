/* Hooks for the calls by which torch's CUDA allocator tells its profiler of every block. They run
 * under the allocator's lock, often without the GIL, and pass each call on. */
#include "cuda.h"

#include <errno.h>
#include <pthread.h>
#include <sys/prctl.h>

#define CUDA_DEVICE_TYPE 1 /* c10::DeviceType::CUDA */
/* The allocator's smallest block. A table that is full is thinned from this interval up. */
#define SMALLEST_BLOCK 512
#define MOST_UNUSED_SITES 8192
#define RECENT_BITS 12

typedef struct {
    int8_t type, index;
} Device;

/* A thread that is waiting in `backward`. Its frames stand still for as long as it is listed. */
typedef struct Caller {
    Stack stack;
    int device;
    struct Caller *earlier;
} Caller;

/* Finding a site is slow, so the answer is kept by fingerprint for a period, which each reading ends. */
typedef struct {
    uint64_t key;
    uint32_t site, period;
} RecentSite;

static Caller *callers;
static RecentSite recent_sites[1 << RECENT_BITS];
static uint32_t period;
static __thread struct {
    int device;         /* of its last allocation */
    bool runs_backward; /* it is one of autograd's, which work for a caller */
    bool is_name_known;
} this_user __attribute__((tls_model("initial-exec")));
static PyObject *waiting_function;
static bool is_function_due, is_opening;

static const Caller *caller_for(int device) {
    const Caller *caller = callers;
    while (caller && caller->device != device) caller = caller->earlier;
    return caller ? caller : callers;
}

/* A hook or a checkpointed layer has frames of its own on autograd's thread. The caller's go outside them. */
static const Stack *with_callers_frames(Stack *own, const Stack *outer) {
    if (!own->depth) return outer;
    int count = Py_MIN(outer->depth, MAX_DEPTH - own->depth);
    memcpy(own->frames + own->depth, outer->frames, (size_t)count * sizeof *own->frames);
    own->depth += count;
    own->key = spread(own->key) ^ outer->key;
    return own;
}

/* A site has, in place of a native caller, its device and the module that was running. */
static NOINLINE uint32_t look_up_site(const Caller *caller, int device, uint32_t turn) {
    Stack own;
    stack_capture(&own);
    if (own.marked_self || caller) books_note_model(device);
    uintptr_t label = own.marked_self | (uintptr_t)device << 48 | (uintptr_t)!!caller << 56;
    uint32_t index = sites_find(device_ledger.sites, caller ? with_callers_frames(&own, &caller->stack) : &own, MALLOC, (void *)label);
    Site *site = index == NO_SITE ? NULL : site_at(device_ledger.sites, index);
    if (site && !site->sampled_at) site->sampled_at = 1.0 + turn;
    return index;
}

/* Such a thread has no frames, but in a hook or a compiled function. Newer releases also name it. */
static void recognise_autograd(bool has_frames) {
    char name[16] = "";
    if (!this_user.is_name_known) prctl(PR_GET_NAME, name);
    this_user.is_name_known = true;
    this_user.runs_backward = !has_frames || !strncmp(name, "pt_autograd_", strlen("pt_autograd_"));
}

/* Needs the lock. */
static uint32_t find_site(int device, uint32_t turn) {
    uint64_t fingerprint = stack_fingerprint();
    if (callers && !this_user.runs_backward) recognise_autograd(fingerprint);
    const Caller *caller = this_user.runs_backward ? caller_for(device) : NULL;
    uint64_t key = spread(spread(fingerprint + (uint64_t)device) ^ (caller ? caller->stack.key : 0));
    RecentSite *recent = &recent_sites[key >> (64 - RECENT_BITS)];
    if (recent->key != key || recent->period != period) *recent = (RecentSite){key, look_up_site(caller, device, turn), period};
    return recent->site;
}

/* Most programs never use a device, so the table is made at the first call. */
static bool is_followed(Device device) {
    if (device.type != CUDA_DEVICE_TYPE || (unsigned)device.index >= MOST_DEVICES || this_thread.locked) return false;
    if (UNLIKELY(!LOAD(device_ledger.slots)) && patch_serves_devices() &&
        !__atomic_exchange_n(&is_opening, true, __ATOMIC_ACQUIRE)) {
        if (!LOAD(device_ledger.slots)) {
            table_lock();
            books_clear();
            period++;
            device_ledger.counters.interval = SMALLEST_BLOCK;
            table_unlock();
            table_open(&device_ledger);
        }
        __atomic_store_n(&is_opening, false, __ATOMIC_RELEASE);
    }
    return true;
}

/* The interpreter runs this on the main thread, between two instructions. */
static int call_waiting_function(void *unused) {
    PyObject *function = waiting_function;
    if (!function) return 0;
    waiting_function = NULL;
    PyThreadState *state = PyThreadState_Get();
    state->tracing++; /* unseen by the program's profiler and debugger */
    PyObject *result = PyObject_CallNoArgs(function);
    state->tracing--;
    Py_DECREF(function);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static void note_block(uintptr_t address, size_t size, size_t allocated, size_t reserved, int device) {
    this_user.device = device;
    table_lock();
    if (device_ledger.slots) {
        uint32_t turn = books_enter(device, allocated, reserved), site = find_site(device, turn);
        if (site != NO_SITE) table_insert(&device_ledger, (Block){address, size, 1, site, 0, turn});
    }
    table_unlock();
    if (UNLIKELY(LOAD(is_function_due)) && !is_finalizing() && __atomic_exchange_n(&is_function_due, false, __ATOMIC_RELAXED))
        Py_AddPendingCall(call_waiting_function, NULL);
}

static void note_free(uintptr_t address, size_t allocated, size_t reserved, int device) {
    table_lock();
    table_remove(&device_ledger, address);
    if (device_ledger.slots) books_enter(device, allocated, reserved);
    table_unlock();
}

static void (*real_report_usage)(void *, int64_t, size_t, size_t, Device);
static void hook_report_usage(void *block, int64_t size, size_t allocated, size_t reserved, Device device) {
    int saved_errno = errno;
    if (is_followed(device)) {
        if (size > 0) note_block((uintptr_t)block, (size_t)size, allocated, reserved, device.index);
        else note_free((uintptr_t)block, allocated, reserved, device.index);
    }
    errno = saved_errno;
    real_report_usage(block, size, allocated, reserved, device);
}

static void (*real_report_failure)(int64_t, size_t, size_t, Device);
static void hook_report_failure(int64_t size, size_t allocated, size_t reserved, Device device) {
    if (is_followed(device)) {
        table_lock();
        if (device_ledger.slots) {
            uint32_t turn = books_enter(device.index, allocated, reserved);
            books_refuse(device.index, find_site(device.index, turn));
        }
        table_unlock();
    }
    real_report_failure(size, allocated, reserved, device);
}

static void stop_waiting(Caller *caller) {
    table_lock();
    Caller **link = &callers;
    while (*link && *link != caller) link = &(*link)->earlier;
    if (*link) *link = caller->earlier;
    books_end_backward();
    table_unlock();
}

/* A std::vector, which is returned as any structure of three pointers is, and can be moved as one. */
typedef struct {
    void *words[3];
} Vector;

/* `Engine::execute` takes references and flags, and a word is passed on as it came. Newer releases
 * have one flag more, and an older one does not look at that word. */
typedef uintptr_t Word;
#define PARAMETERS Word engine, Word a, Word b, Word c, Word d, Word e, Word f, Word g
#define ARGUMENTS engine, a, b, c, d, e, f, g
#define EXECUTE "_ZN5torch8autograd6Engine7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at6TensorESaIS9_EEbbbS7_"

static Vector (*real_execute)(PARAMETERS);
static Vector hook_execute(PARAMETERS) {
    if (this_user.runs_backward || !LOAD(device_ledger.slots)) return real_execute(ARGUMENTS);
    __attribute__((cleanup(stop_waiting))) Caller caller; /* also when it throws */
    stack_capture(&caller.stack);
    caller.device = this_user.device;
    table_lock();
    caller.earlier = callers;
    callers = &caller;
    table_unlock();
    return real_execute(ARGUMENTS);
}

/* A mangled name spells out the parameters, so a function that changes is left alone. */
LibraryRedirect device_redirects[] = {
    {"libc10_cuda.so", {"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE", hook_report_usage, (void **)&real_report_usage}, false},
    {"libc10_cuda.so", {"_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE", hook_report_failure, (void **)&real_report_failure}, false},
    {"libtorch_python.so", {EXECUTE, hook_execute, (void **)&real_execute}, false},
    {"libtorch_python.so", {EXECUTE "b", hook_execute, (void **)&real_execute}, false},
    {0},
};

PyObject *has_device_hooks(PyObject *self, PyObject *unused) {
    return PyBool_FromLong(LOAD(device_redirects[0].is_in));
}

PyObject *call_at_next_device_allocation(PyObject *self, PyObject *function) {
    Py_XSETREF(waiting_function, Py_NewRef(function));
    STORE(is_function_due, true);
    Py_RETURN_NONE;
}

PyObject *mark_module_call(PyObject *self, PyObject *code) {
    if (!PyCode_Check(code)) return PyErr_Format(PyExc_TypeError, "expected a code object");
    if (code != marked_code) STORE(marked_code, Py_NewRef(code)); /* kept for good, so that its address stays its own */
    Py_RETURN_NONE;
}

PyObject *device_generation(PyObject *self, PyObject *may_renumber) {
    static uint32_t used_sites;
    table_lock();
    period += may_renumber == Py_True;
    if (may_renumber == Py_True && sites_count(device_ledger.sites) > used_sites + MOST_UNUSED_SITES) {
        table_drop_unused_sites(&device_ledger, NULL);
        books_forget_sites();
        used_sites = sites_count(device_ledger.sites);
    }
    if (device_ledger.least_interval && device_ledger.block_count < MAX_BLOCKS / 4) { /* it need be thin no longer */
        device_ledger.least_interval = 0;
        device_ledger.counters.interval = SMALLEST_BLOCK;
    }
    uint32_t generation = device_ledger.generation;
    table_unlock();
    return PyLong_FromUnsignedLong(generation);
}

static void in_child(void) {
    callers = NULL;
    is_opening = false;
}

void cuda_init(void) { pthread_atfork(NULL, NULL, in_child); }
