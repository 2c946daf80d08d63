/* Lets a worker be entered with no signal and, until it is, no thread. As the worker allocates, it
 * looks now and then for a link that the main process makes, and then starts the watch's thread. One that has grown enough
 * for a recorder's thread is about to be invited, and may be idle by then, so there the watch's thread does the waiting. */
#include "threads.h"

#include <sys/stat.h>
#include <time.h>

#define LOOK_EVERY_NANOSECONDS 200000000
/* The first looks are closer together, since a worker may load its data and fall idle within a moment. */
#define FIRST_LOOKS 50
#define FIRST_LOOKS_EVERY_NANOSECONDS 20000000

bool is_listening;
static char path[256];
static PyObject *on_invitation;
static int64_t next_look, looks;

static bool is_invited(void) {
    struct stat link;
    return !lstat(path, &link) && link.st_uid == geteuid();
}

/* Called with the GIL, from within Python's allocator. */
void invitation_check(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    int64_t now = (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
    if (now < next_look) return;
    next_look = now + (++looks < FIRST_LOOKS ? FIRST_LOOKS_EVERY_NANOSECONDS : LOOK_EVERY_NANOSECONDS);
    int saved_errno = errno;
    recorder_wake_if_grown();
    if (is_invited() && start_python_thread(on_invitation)) {
        is_listening = false;
        Py_CLEAR(on_invitation); /* the thread has a reference too, so nothing is freed */
    }
    errno = saved_errno;
}

static PyObject *take_invitation(void) {
    PyObject *function = is_listening ? on_invitation : NULL;
    if (function) on_invitation = NULL, is_listening = false;
    return function;
}

static void *wait_for_invitation(void *unused) {
    thread_begin();
    while (LOAD(is_listening) && !is_invited()) nanosleep(&(struct timespec){.tv_nsec = LOOK_EVERY_NANOSECONDS}, NULL);
    if (LOAD(is_listening)) become_python_thread(take_invitation);
    thread_end();
    return NULL;
}

void invitation_await(void) {
    pthread_t thread;
    if (LOAD(is_listening) && thread_start(&thread, wait_for_invitation, NULL)) pthread_detach(thread);
}

PyObject *start_listening(PyObject *self, PyObject *arguments) {
    PyObject *link, *callback;
    if (!PyArg_ParseTuple(arguments, "SO", &link, &callback)) return NULL;
    snprintf(path, sizeof path, "%s", PyBytes_AS_STRING(link));
    Py_XSETREF(on_invitation, Py_NewRef(callback));
    is_listening = true;
    looks = 0;
    pymem_wrap();
    Py_RETURN_NONE;
}

PyObject *stop_listening(PyObject *self, PyObject *unused) {
    is_listening = false;
    pymem_unwrap();
    Py_RETURN_NONE;
}

static void in_child(void) { is_listening = false; }

void invitation_init(void) { pthread_atfork(NULL, NULL, in_child); }
