/* The flight recorder's thread. It never takes the GIL, so it also works during a call that keeps it.
 * It calls neither malloc nor anything else that other tools hook: see kernel.h. */
#include "recorder.h"

#include <linux/futex.h>
#include <sys/file.h>

#include "kernel.h"
#include "loader.h"
#include "threads.h"

#define MIB (1024 * 1024)
/* Between two looks at the process's size: while it reaches new heights, and otherwise. */
#define HURRIED_SECONDS 0.01
#define CALM_SECONDS 0.2
/* It stays hurried for this many looks, since a block's pages are taken after it is allocated. */
#define HURRIED_LOOKS 5
/* A temporary may be written and freed between two such looks. So when the coarse table reaches a new height, the
 * first wait is this short, and each is half as long again as the last. */
#define FIRST_SECONDS 0.001
/* A record is due when the size has changed by this share, and by this much. */
#define CHANGE_SHARE 0.02
#define LEAST_CHANGE_BYTES (4 * MIB)
/* After a record it waits so many times what that took: at a new height, and below. */
#define REST_AT_A_PEAK 4
#define REST_BELOW 1000
/* A rise of the coarse table by this much wakes the thread. A worker has none until its first. */
#define WAKING_BYTES (8 * MIB)
/* Unused sites are dropped once new ones have taken this share of the room. */
#define NEW_SITES_SHARE 0.125
/* After saving a refusal, hooks save none for so many times what that took: a program may try sizes until one fits. */
#define REST_AFTER_A_REFUSAL 20
/* Enough for the text of most records. */
#define READY_TEXT_BYTES (128 * 1024)
#define UNSHARE_DESCRIPTORS 2 /* CLOSE_RANGE_UNSHARE, which older headers lack */

typedef struct {
    PyObject_HEAD
    long long step;
} Steps;

static Steps *steps; /* those that are followed; needs the GIL */
static long long present_step = -1;

static void begin_step(const Change *change) { STORE(present_step, (long long)change->block.address); }

static PyObject *get_step(PyObject *self, void *unused) { return PyLong_FromLongLong(((Steps *)self)->step); }

/* A new step waits its turn behind the devices' queued changes, which belong to the step before. */
static int set_step(PyObject *self, PyObject *value, void *unused) {
    long long step = PyLong_AsLongLong(value ? value : Py_None);
    if (step == -1 && PyErr_Occurred()) return -1;
    ((Steps *)self)->step = step;
    if ((Steps *)self != steps) return 0;
    if (LOAD(device_table.slots)) change_in_batch(&(Change){begin_step, .block.address = (uintptr_t)step});
    else STORE(present_step, step);
    return 0;
}

static PyGetSetDef steps_attributes[] = {{"step", get_step, set_step, NULL, NULL}, {0}};

PyTypeObject steps_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "leakwatch.probes._native.Steps",
    .tp_basicsize = sizeof(Steps),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_getset = steps_attributes,
    .tp_new = PyType_GenericNew,
};

/* Held while the coarse table's sites are read or dropped, and never while a file is written. No hook takes it. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Draft threads_draft, hooks_draft;
static bool is_hook_saving;
static Column peak;
static size_t peak_bytes;
/* The record whose sites had the most, until it is taken. Once malloc has holes, the peak may come at any point of a step. */
static Column fullest;
static size_t fullest_bytes;
/* These are changed with the tables locked. */
static struct {
    char spool[PATH_MAX], folder[PATH_MAX];
    size_t keep_from_bytes;
    bool is_folder_new;
} places;

static pthread_t thread;
static bool has_thread;
static uint32_t borrowers; /* while a look at the heap has memory of its own, a new height is not all the program's */
static size_t inherited, older, waking_level;
static long long last_step; /* of the last record */
static uint32_t recording, alarms, refusals; /* counts: a thread serves one recording */

static void wait_for_change(uint32_t *word, uint32_t seen, double seconds) {
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, seen, &(struct timespec){.tv_nsec = (long)(seconds * 1e9)});
}

static void announce(uint32_t *word, uint32_t value) {
    STORE(*word, value);
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX);
}

long long followed_step(void) { return LOAD(present_step); }

/* A worker has it from the main process's instructions, which begin with the step. */
static long long read_step(void) {
    char path[PATH_MAX + 16];
    table_lock();
    long long step = followed_step();
    snprintf(path, sizeof path, "%s/instructions", places.spool);
    table_unlock();
    if (step < 0 && read_file(path, &step, sizeof step) != sizeof step) step = -1;
    STORE(last_step, step);
    return step;
}

/* Needs the mutex. */
static bool compose_into(Column *text, Situation situation) {
    Draft *draft = &threads_draft;
    if (!coarse_table.sites) return false;
    draft->block_count = table_copy_blocks(&coarse_table, draft->blocks, COARSE_BLOCKS);
    table_lock();
    situation.refusal = refusal;
    table_unlock();
    draft->text = *text;
    bool is_whole = record_compose(draft, coarse_table.sites, &situation);
    *text = draft->text;
    return is_whole;
}

static void take_record(Column *text, Sizes sizes, bool is_borrowed, uint32_t refusals_heard) {
    Situation situation = {.sizes = sizes, .inherited = inherited, .older = LOAD(older), .step = read_step()};
    pthread_mutex_lock(&mutex);
    bool is_whole = compose_into(text, situation);
    bool is_peak = is_whole && !is_borrowed && sizes.resident > peak_bytes && column_reserve(&peak, text->size);
    if (is_peak) {
        memcpy(peak.data, text->data, peak.size = text->size);
        STORE(peak_bytes, sizes.resident);
    }
    if (is_whole && threads_draft.resident > fullest_bytes && column_reserve(&fullest, text->size)) {
        memcpy(fullest.data, text->data, fullest.size = text->size);
        fullest_bytes = threads_draft.resident;
    }
    pthread_mutex_unlock(&mutex);
    table_lock();
    __typeof__(places) to = places;
    table_unlock();
    /* Not over one that a hook has just saved, and that the process may not outlive. */
    if (is_whole && LOAD(refusals) == refusals_heard) record_save(text, to.spool, "record");
    if (is_whole && sizes.resident >= to.keep_from_bytes) record_save(text, to.folder, "record");
    if (!is_peak || *to.folder || !*to.spool) return;
    /* A worker may never be entered, so the main process reads its peak. */
    record_save(text, to.spool, "peak");
    char link[PATH_MAX + 8]; /* to the run's folder, while a limit is in sight */
    snprintf(link, sizeof link, "%s/kept", to.spool);
    ssize_t length = readlink(link, to.folder, sizeof to.folder - 1);
    to.folder[Py_MAX(length, 0)] = 0;
    record_save(text, to.folder, "record");
}

/* Gives the share of the room for sites that was in use when the others were last dropped. */
static double maintain_coarse_table(double used_share) {
    pthread_mutex_lock(&mutex);
    if (coarse_table.sites) reserve_take_if_limited();
    table_lock();
    if (sites_share_used(coarse_table.sites) > used_share + NEW_SITES_SHARE) {
        table_retire_unused_sites(&coarse_table, refusal.size ? &refusal.site : NULL);
        used_share = sites_share_used(coarse_table.sites);
    }
    STORE(waking_level, Py_MAX(waking_level, (size_t)Py_MAX(coarse_table.bytes, 0) + WAKING_BYTES));
    table_unlock();
    table_free_retired_sites(&coarse_table);
    pthread_mutex_unlock(&mutex);
    return used_share;
}

/* The kernel releases this lock when the process dies, and a process in another container can see that.
 * The folder is opened anew each time that it is named, since it may have been replaced. */
static long lock_folder(long locked) {
    table_lock();
    __typeof__(places) to = places;
    places.is_folder_new = false;
    table_unlock();
    long folder = syscall(SYS_openat, AT_FDCWD, to.folder, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    bool is_locked = !syscall(SYS_flock, folder, LOCK_SH | LOCK_NB);
    syscall(SYS_close, is_locked ? locked : folder);
    return is_locked ? folder : locked;
}

static bool differs(size_t now, size_t before) {
    return fabs((double)now - (double)before) >= Py_MAX(CHANGE_SHARE * (double)before, LEAST_CHANGE_BYTES);
}

static void *watch(void *number) {
    thread_begin();
    bool has_own_descriptors = false;
    long locked_folder = -1;
#ifdef SYS_close_range
    /* With descriptors of its own, it neither takes one of the program's numbers nor runs out with it. */
    has_own_descriptors = !syscall(SYS_close_range, 0, ~0u, UNSHARE_DESCRIPTORS);
#endif
    Column text = {0};
    Sizes recorded = {0};
    size_t highest = 0;
    double recorded_at = 0, cost = 0, used_share = 0, wait = HURRIED_SECONDS;
    uint32_t heard = 0, refusals_saved = 0;
    for (int hurry = 0; LOAD(recording) == (uintptr_t)number; hurry -= hurry > 0) {
        uint32_t alarm = LOAD(alarms), refused = LOAD(refusals);
        bool is_borrowed = LOAD(borrowers);
        Sizes sizes = read_sizes();
        is_borrowed |= LOAD(borrowers);
        wait = alarm != heard ? FIRST_SECONDS : Py_MIN(1.5 * wait, HURRIED_SECONDS);
        if (wait < HURRIED_SECONDS || sizes.resident > highest + MIB) hurry = HURRIED_LOOKS;
        heard = alarm;
        highest = Py_MAX(highest, sizes.resident);
        if (sizes.anonymous) STORE(older, Py_MIN(LOAD(older), sizes.anonymous));
        bool is_higher = sizes.resident > LOAD(peak_bytes);
        bool has_changed = differs(sizes.resident, is_higher && !is_borrowed ? LOAD(peak_bytes) : recorded.resident);
        double rest = cost * (is_higher ? REST_AT_A_PEAK : REST_BELOW), began = seconds_on(CLOCK_THREAD_CPUTIME_ID);
        if (refused != refusals_saved || (has_changed && seconds_on(CLOCK_MONOTONIC) >= recorded_at + rest)) {
            take_record(&text, recorded = sizes, is_borrowed, refused);
            cost = seconds_on(CLOCK_THREAD_CPUTIME_ID) - began;
            recorded_at = seconds_on(CLOCK_MONOTONIC);
            refusals_saved = refused;
        }
        used_share = maintain_coarse_table(used_share);
        if (has_own_descriptors && LOAD(places.is_folder_new)) locked_folder = lock_folder(locked_folder);
        patch_new_libraries(false);
        wait_for_change(&alarms, heard, hurry ? wait : CALM_SECONDS);
    }
    column_free(&text);
    thread_end();
    return NULL;
}

/* No thread is started during a fork: this may be the child, in another library's fork handler. */
void recorder_wake(void) {
    if (!is_forking() && !EXCHANGE(has_thread, true)) {
        if (thread_start(&thread, watch, (void *)(uintptr_t)LOAD(recording))) invitation_await();
        else STORE(has_thread, false);
    }
    announce(&alarms, LOAD(alarms) + 1);
}

void recorder_wake_if_grown(void) {
    if (!LOAD(has_thread) && LOAD(coarse_table.slots) && read_sizes().anonymous > LOAD(older) + WAKING_BYTES / 2) recorder_wake();
}

void recorder_notice_rise(double table_bytes) {
    if (table_bytes < (double)LOAD(waking_level)) return;
    STORE(waking_level, (size_t)table_bytes + WAKING_BYTES);
    recorder_wake();
}

/* Without the tables' lock, a block that is being moved may be missed. */
static void save_from_hook(const Sites *sites, Refusal refused) {
    const Block *slots = LOAD_IN_ORDER(coarse_table.slots);
    size_t count = slots ? (1u << COARSE_SLOT_BITS) + LOAD(coarse_table.range_count) : 0;
    hooks_draft.block_count = 0;
    for (const Block *block = slots; count--; block++)
        if (block->address) hooks_draft.blocks[hooks_draft.block_count++] = *block;
    Situation situation = {read_sizes(), inherited, LOAD(older), LOAD(last_step), refused};
    if (table_try_lock()) {
        situation.step = Py_MAX(situation.step, followed_step());
        table_unlock();
    }
    if (record_compose(&hooks_draft, sites, &situation)) record_save(&hooks_draft.text, places.spool, "record");
}

/* A failed allocation may be followed by `abort`, and a hook cannot wait for the thread, so it saves a record itself. */
void recorder_notice_refusal(const Sites *sites, Refusal refused) {
    static double rests_until;
    FETCH_ADD(refusals, 1);
    if (EXCHANGE(is_hook_saving, true)) return;
    double began = seconds_on(CLOCK_THREAD_CPUTIME_ID);
    if (seconds_on(CLOCK_MONOTONIC) >= rests_until) {
        save_from_hook(sites, refused);
        recorder_wake();
        rests_until = seconds_on(CLOCK_MONOTONIC) + REST_AFTER_A_REFUSAL * (seconds_on(CLOCK_THREAD_CPUTIME_ID) - began);
    }
    STORE_IN_ORDER(is_hook_saving, false);
}

static void start(const char *spool, bool at_once) {
    pthread_mutex_lock(&mutex);
    if (!coarse_table.slots) {
        older = read_sizes().anonymous;
        inherited = Py_MIN(inherited, older);
        coarse_table.counters.interval = COARSE_INTERVAL;
        refusal.size = 0;
        last_step = -1;
        if (!hooks_draft.text.data) column_reserve(&hooks_draft.text, READY_TEXT_BYTES);
        STORE(waking_level, WAKING_BYTES);
        table_open(&coarse_table);
    }
    if (at_once) reserve_take_if_limited();
    pthread_mutex_unlock(&mutex);
    table_lock();
    snprintf(places.spool, sizeof places.spool, "%s", spool);
    table_unlock();
    if (!patch_serves_coarse_table()) patch_for(&coarse_table, true); /* a forked child has its parent's hooks */
    if (at_once) recorder_wake();
}

static void stop(void) {
    pthread_mutex_lock(&mutex);
    table_close(&coarse_table);
    reserve_give_up();
    column_free(&peak);
    column_free(&fullest);
    fullest_bytes = 0;
    STORE(peak_bytes, 0);
    pthread_mutex_unlock(&mutex);
    STORE(recording, recording + 1);
    announce(&alarms, LOAD(alarms) + 1);
    struct timespec limit = {.tv_sec = time(NULL) + 2}; /* its disk may hang */
    if (LOAD(has_thread) && pthread_timedjoin_np(thread, NULL, &limit)) pthread_detach(thread);
    STORE(has_thread, false);
    if (patch_serves_coarse_table()) patch_for(&coarse_table, false);
}

PyObject *start_recording(PyObject *self, PyObject *arguments) {
    const char *spool;
    int at_once;
    if (!PyArg_ParseTuple(arguments, "yp", &spool, &at_once)) return NULL;
    WITHOUT_GIL(start(spool, at_once));
    Py_RETURN_NONE;
}

PyObject *stop_recording(PyObject *self, PyObject *unused) {
    WITHOUT_GIL(stop());
    if (!patch_serves_devices()) table_close(&device_table);
    Py_RETURN_NONE;
}

PyObject *keep_records(PyObject *self, PyObject *arguments) {
    const char *folder;
    Py_ssize_t from_bytes;
    if (!PyArg_ParseTuple(arguments, "yn", &folder, &from_bytes)) return NULL;
    table_lock();
    snprintf(places.folder, sizeof places.folder, "%s", folder);
    places.keep_from_bytes = (size_t)from_bytes;
    places.is_folder_new = true;
    table_unlock();
    Py_RETURN_NONE;
}

PyObject *follow_steps(PyObject *self, PyObject *given) {
    if (given != Py_None && !PyObject_TypeCheck(given, &steps_type))
        return PyErr_Format(PyExc_TypeError, "expected Steps or None");
    Steps *before = steps, *next = given == Py_None ? NULL : (Steps *)Py_NewRef(given);
    table_lock();
    steps = next;
    STORE(present_step, next ? next->step : -1);
    table_unlock();
    Py_XDECREF(before);
    Py_RETURN_NONE;
}

PyObject *set_borrowing(PyObject *self, PyObject *is_borrowing) {
    FETCH_ADD(borrowers, is_borrowing == Py_True ? 1 : -1);
    Py_RETURN_NONE;
}

static PyObject *bytes_of(Column *text) {
    PyObject *result = PyBytes_FromStringAndSize(text->data, (Py_ssize_t)text->size);
    column_free(text);
    return result;
}

static void compose_now(Column *text) {
    Situation situation = {.sizes = read_sizes(), .inherited = inherited, .older = LOAD(older), .step = read_step()};
    pthread_mutex_lock(&mutex);
    if (!compose_into(text, situation)) text->size = 0;
    pthread_mutex_unlock(&mutex);
}

PyObject *record_now(PyObject *self, PyObject *unused) {
    Column text = {0};
    WITHOUT_GIL(compose_now(&text));
    return bytes_of(&text);
}

static void copy_peak(Column *text) {
    pthread_mutex_lock(&mutex);
    if (peak.size && column_reserve(text, peak.size)) memcpy(text->data, peak.data, text->size = peak.size);
    pthread_mutex_unlock(&mutex);
}

PyObject *record_of_peak(PyObject *self, PyObject *above) {
    Column text = {0};
    size_t least = PyLong_AsSize_t(above);
    if (PyErr_Occurred()) return NULL;
    if (LOAD(peak_bytes) > least) WITHOUT_GIL(copy_peak(&text));
    return bytes_of(&text);
}

static void move_fullest(Column *text) {
    pthread_mutex_lock(&mutex);
    *text = fullest;
    fullest = (Column){0};
    pthread_mutex_unlock(&mutex);
}

PyObject *take_fullest_record(PyObject *self, PyObject *unused) {
    Column text = {0};
    WITHOUT_GIL(move_fullest(&text));
    return bytes_of(&text);
}

/* Text is forgotten and not freed if a thread of the parent's may have been moving it. */
static void in_child(void) {
    pthread_mutex_init(&mutex, NULL);
    peak = fullest = (Column){0};
    if (is_hook_saving) hooks_draft.text = (Column){0};
    peak_bytes = fullest_bytes = refusals = borrowers = 0;
    has_thread = is_hook_saving = false;
    inherited = read_sizes().anonymous; /* now, since a watch may only begin once it has data of its own */
    reserve_give_up();
    steps = NULL;
    present_step = -1;
    *places.folder = 0;
}

bool recorder_init(void) {
    pthread_atfork(NULL, NULL, in_child);
    return !PyType_Ready(&steps_type);
}
