/* Hooks for the calls by which torch's CUDA allocator tells its profiler of every block. They run
 * under the allocator's lock, often without the GIL, and pass each call on. */
#include "cuda.h"

#include <errno.h>
#include <sys/prctl.h>

#define CUDA_DEVICE_TYPE 1 /* c10::DeviceType::CUDA */
/* The allocator's smallest block. A table that is full is thinned from this interval up. */
#define SMALLEST_BLOCK 512
/* Unused sites are dropped once new ones have filled this share of the site store. */
#define NEW_SITES_SHARE 0.25
#define RECENT_BITS 12
/* A key may be in any entry of its cache line. With one place each, a sixth of a model's stacks would evict each other. */
#define PLACES_PER_KEY 8
#define MOST_CALLERS 16
/* Reading the clock costs more than noting an event. */
#define EVENTS_PER_CLOCK_READING 16

typedef struct {
    int8_t type, index;
} Device;

/* A thread that is waiting in `backward`. It fits in one word, so that it is read and written with no lock. */
typedef union {
    struct {
        uint32_t site;
        uint16_t generation; /* the lowest 16 bits */
        int8_t device;
        bool is_waiting;
    };
    uint64_t bits;
} Caller;

static HOT Caller callers[MOST_CALLERS];
static HOT uint32_t caller_count;
/* A cache of sites by stack fingerprint, since finding a site is slow. Each reading starts a new `period`, which
 * invalidates the cache. An entry has the site in its lowest 16 bits, and its key above them. */
static uint64_t recent_sites[1 << RECENT_BITS] __attribute__((aligned(64)));
static HOT uint32_t period;
static __thread struct {
    int device;         /* the device of this thread's last allocation */
    uintptr_t newest;   /* and its address, until cuBLAS is given it */
    bool runs_backward; /* one of autograd's threads, which work for a `Caller` */
    bool is_name_known;
    uint8_t events;
} cuda_thread __attribute__((tls_model("initial-exec")));
static PyObject *waiting_function;
static HOT bool is_function_due, is_opening;

static Caller caller_for(int device) {
    Caller found = {.bits = 0};
    for (int at = 0; at < MOST_CALLERS; at++) {
        Caller each = {.bits = LOAD_IN_ORDER(callers[at].bits)};
        if (each.is_waiting && (each.device == device || !found.is_waiting || found.device != device)) found = each;
    }
    return found;
}

/* In place of a native caller, a device's site stores the device and the running module. On autograd's thread, the
 * waiting caller's frames go outside any that a hook or a checkpointed layer has. */
static NOINLINE void look_up_site(Sites *sites, Caller caller, Change *change) {
    Stack own;
    stack_capture(&own);
    if (caller.is_waiting && caller.site != NO_SITE && caller.generation == (uint16_t)sites_generation(sites))
        own.outer = site_at(sites, caller.site);
    uintptr_t label = own.marked_self | (uintptr_t)change->device << 48 | (uintptr_t)caller.is_waiting << 56;
    change->runs_model = own.marked_self || caller.is_waiting;
    change->block.site = sites_find(sites, &own, MALLOC, (void *)label);
}

/* Autograd's threads have no frames, except in a hook or compiled code. Newer releases also name them. */
static void recognise_autograd(bool has_frames) {
    char name[16] = "";
    if (!cuda_thread.is_name_known) prctl(PR_GET_NAME, name);
    cuda_thread.is_name_known = true;
    cuda_thread.runs_backward = !has_frames || !strncmp(name, "pt_autograd_", strlen("pt_autograd_"));
}

/* The entry that has this key, or else an empty one, or else the one to evict. */
static inline uint64_t *recent_entry(uint64_t key) {
    size_t home = key >> (64 - RECENT_BITS);
    for (size_t place = 0; place < PLACES_PER_KEY; place++) {
        uint64_t known = LOAD(recent_sites[home ^ place]);
        if (!known || known >> 16 == key >> 16) return &recent_sites[home ^ place];
    }
    return &recent_sites[home];
}

static HOT_CODE void change_with_site(Change *change) {
    Sites *sites = begin_access(&device_table);
    if (!sites) return;
    uint64_t fingerprint = quick_fingerprint();
    if (LOAD(caller_count) && !cuda_thread.runs_backward) recognise_autograd(fingerprint);
    Caller caller = cuda_thread.runs_backward ? caller_for(change->device) : (Caller){.bits = 0};
    uint64_t epoch = (uint64_t)LOAD(period) << 32 | (change->block.generation = (uint16_t)sites_generation(sites));
    uint64_t key = spread(spread(spread(fingerprint + (uint64_t)change->device) ^ caller.bits) + epoch);
    uint64_t *recent = recent_entry(key), known = LOAD_IN_ORDER(*recent);
    if (known && known >> 16 == key >> 16 && (uint16_t)known < sites_count(sites)) {
        change->block.site = (uint16_t)known;
    } else {
        look_up_site(sites, caller, change);
        if (change->block.site != NO_SITE) STORE_IN_ORDER(*recent, key >> 16 << 16 | change->block.site);
    }
    change_in_batch(change);
    end_access();
}

/* Whether this is a CUDA device. The table is opened at the first call, as most programs use none. */
static inline bool is_followed(Device device) {
    if (device.type != CUDA_DEVICE_TYPE || (unsigned)device.index >= MOST_DEVICES) return false;
    if (UNLIKELY(!LOAD(device_table.slots)) && patch_serves_devices() && !EXCHANGE(is_opening, true)) {
        if (!LOAD_IN_ORDER(device_table.slots)) {
            totals_clear();
            events_clear();
            device_table.counters.interval = SMALLEST_BLOCK;
            table_open(&device_table);
        }
        STORE_IN_ORDER(is_opening, false);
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

/* Returns the block with its iteration, and with a site of the present generation or NO_SITE. */
static Block update_totals(const Change *change) {
    Block block = change->block;
    block.tag = totals_update(change->device, change->allocated, change->reserved);
    if (change->runs_model) totals_note_model(change->device);
    if (!table_update_site(&device_table, &block)) block.site = NO_SITE;
    Site *site = block.site == NO_SITE ? NULL : site_at(device_table.sites, block.site);
    if (site && !site->sampled_at) site->sampled_at = 1.0 + block.tag;
    return block;
}

static void add_block(const Change *change) {
    if (!device_table.sites) return;
    Block block = update_totals(change);
    if (block.site != NO_SITE) table_insert(&device_table, block);
    events_add(change, block.tag, &block);
}

static void remove_block(const Change *change) {
    if (!device_table.sites) return;
    Block block = table_remove(&device_table, change->block.address);
    if (!block.address) block = (Block){.address = change->block.address, .site = NO_SITE};
    events_add(change, totals_update(change->device, change->allocated, change->reserved), &block);
}

static void note_failure(const Change *change) {
    if (device_table.sites) totals_note_failure(change->device, update_totals(change));
}

static void note_usage(Change change, int64_t size) {
    change.apply = size > 0 ? add_block : remove_block;
    if (UNLIKELY(++cuda_thread.events % EVENTS_PER_CLOCK_READING == 0))
        change.ticks = (uint32_t)(uint64_t)(seconds_on(CLOCK_MONOTONIC) * TICKS_PER_SECOND);
    if (size <= 0) return release_in_batch(&change);
    cuda_thread.device = change.device;
    cuda_thread.newest = change.block.address;
    change.block.shape = shape_being_made(change.block.size);
    change_with_site(&change);
    if (UNLIKELY(LOAD(is_function_due)) && !is_finalizing() && EXCHANGE(is_function_due, false))
        Py_AddPendingCall(call_waiting_function, NULL);
}

static HOT void (*real_report_usage)(void *, int64_t, size_t, size_t, Device);
static HOT_CODE void hook_report_usage(void *block, int64_t size, size_t allocated, size_t reserved, Device device) {
    int saved_errno = errno;
    if (is_followed(device))
        note_usage((Change){.block = {.address = (uintptr_t)block, .size = (size_t)size, .weight = 1}, allocated, reserved, device.index}, size);
    errno = saved_errno;
    real_report_usage(block, size, allocated, reserved, device);
}

static void (*real_report_failure)(int64_t, size_t, size_t, Device);
static void hook_report_failure(int64_t size, size_t allocated, size_t reserved, Device device) {
    if (is_followed(device))
        change_with_site(&(Change){note_failure, {.shape = shape_being_made((size_t)size)}, .allocated = allocated, .reserved = reserved,
                                   .device = device.index});
    real_report_failure(size, allocated, reserved, device);
}

/* Registers this thread as waiting in `backward`, or returns NULL if there is no room. Its site is found now, since
 * another thread cannot safely read its frames. */
static Caller *start_waiting(void) {
    Sites *sites = begin_access(&device_table);
    if (!sites) return NULL;
    Caller caller = {{sites_find_current(sites, MALLOC, NULL), (uint16_t)sites_generation(sites), (int8_t)cuda_thread.device, true}};
    end_access();
    for (Caller *place = callers; place < callers + MOST_CALLERS; place++) {
        uint64_t none = 0;
        if (!REPLACE(place->bits, none, caller.bits)) continue;
        FETCH_ADD(caller_count, 1);
        return place;
    }
    return NULL;
}

static void end_backward(const Change *change) {
    if (device_table.sites) events_end_backward();
    totals_end_backward();
}

static void stop_waiting(Caller **place) {
    if (*place && EXCHANGE((*place)->bits, 0)) FETCH_ADD(caller_count, -1);
    change_now_or_later(&(Change){.apply = end_backward});
}

/* A std::vector, which is returned, and can be moved, like any structure of three pointers. */
typedef struct {
    void *words[3];
} Vector;

/* `Engine::execute` takes references and flags, each forwarded as a word. Newer releases have one more flag, and older
 * ones ignore that word. */
#define PARAMETERS Word engine, Word a, Word b, Word c, Word d, Word e, Word f, Word g
#define ARGUMENTS engine, a, b, c, d, e, f, g
#define EXECUTE "_ZN5torch8autograd6Engine7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at6TensorESaIS9_EEbbbS7_"

static Vector (*real_execute)(PARAMETERS);
static Vector hook_execute(PARAMETERS) {
    if (cuda_thread.runs_backward || !LOAD(device_table.slots)) return real_execute(ARGUMENTS);
    __attribute__((cleanup(stop_waiting))) Caller *place = start_waiting(); /* also when it throws */
    return real_execute(ARGUMENTS);
}

static void take_back_workspace(const Change *change) {
    size_t bytes = device_table.sites ? events_take_back_workspace(change->device) : 0;
    if (bytes) totals_take_back(change->device, bytes);
}

/* With `cudnn.benchmark`, torch takes as much of the free memory as any algorithm could use, and then times them all.
 * That height is no need. Each hook below is called just after that allocation. */
static void begin_trial(void) { change_now_or_later(&(Change){take_back_workspace, .device = (int8_t)cuda_thread.device}); }

/* For cuDNN's graph interface, torch asks its context how many plans to try. */
static int (*real_trial_limit)(Word context);
static int hook_trial_limit(Word context) {
    begin_trial();
    return real_trial_limit(context);
}

/* The older interface has a search for each pass, with thirteen pointers and integers. */
#define SEARCH_PARAMETERS PARAMETERS, Word h, Word i, Word j, Word k, Word l
#define SEARCH_HOOK(pass) \
    static int (*real_search_##pass)(SEARCH_PARAMETERS); \
    static int hook_search_##pass(SEARCH_PARAMETERS) { \
        begin_trial(); \
        return real_search_##pass(ARGUMENTS, h, i, j, k, l); \
    }
#define SEARCH_REDIRECT(pass) \
    {"libtorch_cuda.so", {"cudnnFindConvolution" #pass "AlgorithmEx", hook_search_##pass, (void **)&real_search_##pass}, false}
SEARCH_HOOK(Forward)
SEARCH_HOOK(BackwardData)
SEARCH_HOOK(BackwardFilter)

static void mark_cublas_workspace(const Change *change) {
    Block *block = device_table.sites ? table_find(&device_table, change->block.address) : NULL;
    if (block) block->shape = CUBLAS_WORKSPACE;
}

/* torch passes cuBLAS its workspace before every product, and allocates it just before the first. Its size does not tell it
 * from a tensor: on an H100 it is 32 MiB. */
static HOT int (*real_set_workspace)(Word handle, uintptr_t address, size_t bytes);
static HOT_CODE int hook_set_workspace(Word handle, uintptr_t address, size_t bytes) {
    if (address && address == cuda_thread.newest) {
        cuda_thread.newest = 0;
        change_in_batch(&(Change){mark_cublas_workspace, .block.address = address});
    }
    return real_set_workspace(handle, address, bytes);
}

static void note_replay(const Change *change) {
    if (device_table.sites) totals_note_model(change->device);
}

/* A graph that is replayed does a model's work, though it calls no module and allocates nothing. */
static int (*real_launch_graph)(Word graph, Word stream);
static int hook_launch_graph(Word graph, Word stream) {
    change_now_or_later(&(Change){note_replay, .device = (int8_t)cuda_thread.device});
    return real_launch_graph(graph, stream);
}

#define EMPTY "_ZN2at6detail13empty_genericEN3c108ArrayRefIlEEPNS1_9AllocatorENS1_14DispatchKeySetENS1_10ScalarTypeE"
#define EMPTY_STRIDED "_ZN2at6detail21empty_strided_genericEN3c108ArrayRefIlEES3_PNS1_9AllocatorENS1_14DispatchKeySetENS1_10ScalarTypeE"

/* A mangled name includes the parameters, so a function whose signature changes is not hooked. */
LibraryRedirect device_redirects[] = {
    {"libc10_cuda.so", {"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE", hook_report_usage, (void **)&real_report_usage}, false},
    {"libc10_cuda.so", {"_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE", hook_report_failure, (void **)&real_report_failure}, false},
    {"libtorch_python.so", {EXECUTE, hook_execute, (void **)&real_execute}, false},
    {"libtorch_python.so", {EXECUTE "b", hook_execute, (void **)&real_execute}, false},
    {"libtorch_cuda.so", {"_ZNK2at7Context19benchmarkLimitCuDNNEv", hook_trial_limit, (void **)&real_trial_limit}, false},
    SEARCH_REDIRECT(Forward),
    SEARCH_REDIRECT(BackwardData),
    SEARCH_REDIRECT(BackwardFilter),
    {"libtorch_cuda.so", {"cublasSetWorkspace_v2", hook_set_workspace, (void **)&real_set_workspace}, false},
    {"libtorch_cuda.so", {"cudaGraphLaunch", hook_launch_graph, (void **)&real_launch_graph}, false},
#ifdef __x86_64__
    {"libtorch_cuda.so", {EMPTY "St8optionalINS1_12MemoryFormatEE", hook_empty, (void **)&real_empty}, false},
    {"libtorch_cuda.so", {EMPTY "NS1_8optionalINS1_12MemoryFormatEEE", hook_empty, (void **)&real_empty}, false},
    {"libtorch_cuda.so", {EMPTY_STRIDED, hook_empty_strided, (void **)&real_empty_strided}, false},
#endif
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
    if (code != marked_code) STORE(marked_code, Py_NewRef(code)); /* never released, so its address is never reused */
    Py_RETURN_NONE;
}

PyObject *device_generation(PyObject *self, PyObject *may_renumber) {
    static double used_share;
    table_lock();
    if (may_renumber == Py_True) {
        STORE(period, period + 1);
        for (size_t at = 0; at < Py_ARRAY_LENGTH(recent_sites); at++) STORE(recent_sites[at], 0); /* their keys are stale */
    }
    if (may_renumber == Py_True && sites_share_used(device_table.sites) > used_share + NEW_SITES_SHARE) {
        table_retire_unused_sites(&device_table, NULL);
        if (device_table.retired) events_renumber_sites();
        totals_forget_sites();
        used_share = sites_share_used(device_table.sites);
    }
    if (device_table.least_interval && device_table.block_count < MAX_BLOCKS / 4) { /* stop thinning */
        device_table.least_interval = 0;
        device_table.counters.interval = SMALLEST_BLOCK;
    }
    uint32_t generation = device_table.generation;
    table_unlock();
    table_free_retired_sites(&device_table);
    return PyLong_FromUnsignedLong(generation);
}

static void in_child(void) {
    memset(callers, 0, sizeof callers);
    caller_count = 0;
    is_opening = false;
}

void cuda_init(void) { pthread_atfork(NULL, NULL, in_child); }
