/* Lets a worker be entered with no signal and, until it is, no thread. As the worker allocates, it
 * looks now and then for a link that the main process makes, and then starts the watch's thread. */
#include <Python.h>

#include "sampler.h"

#include <pthread.h>
#include <signal.h>
#include <sys/stat.h>
#include <time.h>

#define LOOK_EVERY_NANOSECONDS 200000000

PyObject *run_as_ours(PyObject *self, PyObject *function);

bool is_listening;
static bool is_starting;
static char path[256];
static PyObject *on_ring;
static int64_t next_look;

static void *answer(void *callback) {
    this_thread.inside = true; /* its thread state is no allocation of the program's */
    PyGILState_STATE state = PyGILState_Ensure();
    STORE(is_starting, false);
    PyObject *result = run_as_ours(NULL, callback);
    if (!result) PyErr_WriteUnraisable(callback);
    Py_XDECREF(result);
    Py_DECREF(callback);
    PyGILState_Release(state);
    return NULL;
}

static void start_thread(void) {
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (!pthread_create(&thread, NULL, answer, on_ring)) { /* it waits for the GIL, which we hold */
        pthread_detach(thread);
        on_ring = NULL;
        is_listening = false;
        STORE(is_starting, true);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Called with the GIL, from within Python's allocator. */
void doorbell_look(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    int64_t now = (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
    if (now < next_look) return;
    next_look = now + LOOK_EVERY_NANOSECONDS;
    struct stat link;
    int saved_errno = errno;
    if (!lstat(path, &link) && link.st_uid == geteuid() && !is_finalizing()) start_thread();
    errno = saved_errno;
}

PyObject *start_listening(PyObject *self, PyObject *arguments) {
    PyObject *link, *callback;
    if (!PyArg_ParseTuple(arguments, "SO", &link, &callback)) return NULL;
    snprintf(path, sizeof path, "%s", PyBytes_AS_STRING(link));
    Py_XSETREF(on_ring, Py_NewRef(callback));
    is_listening = true;
    pymem_wrap();
    Py_RETURN_NONE;
}

/* A thread that first asked for the GIL after the interpreter had gone would crash. */
PyObject *stop_listening(PyObject *self, PyObject *unused) {
    is_listening = false;
    pymem_unwrap();
    while (LOAD(is_starting)) {
        Py_BEGIN_ALLOW_THREADS
        usleep(1000);
        Py_END_ALLOW_THREADS
    }
    Py_RETURN_NONE;
}

static void in_child(void) { is_listening = is_starting = false; }

void doorbell_init(void) { pthread_atfork(NULL, NULL, in_child); }
