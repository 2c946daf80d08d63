/* Lets a worker be entered with no signal and, until it is, no thread. As the worker allocates, it
 * looks now and then for a link that the main process makes, and then starts the watch's thread. */
#include "threads.h"

#include <sys/stat.h>
#include <time.h>

#define LOOK_EVERY_NANOSECONDS 200000000

bool is_listening;
static char path[256];
static PyObject *on_invitation;
static int64_t next_look;

/* Called with the GIL, from within Python's allocator. */
void invitation_check(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    int64_t now = (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
    if (now < next_look) return;
    next_look = now + LOOK_EVERY_NANOSECONDS;
    struct stat link;
    int saved_errno = errno;
    if (!lstat(path, &link) && link.st_uid == geteuid() && start_python_thread(on_invitation)) {
        is_listening = false;
        Py_CLEAR(on_invitation); /* the thread has a reference too, so nothing is freed */
    }
    errno = saved_errno;
}

PyObject *start_listening(PyObject *self, PyObject *arguments) {
    PyObject *link, *callback;
    if (!PyArg_ParseTuple(arguments, "SO", &link, &callback)) return NULL;
    snprintf(path, sizeof path, "%s", PyBytes_AS_STRING(link));
    Py_XSETREF(on_invitation, Py_NewRef(callback));
    is_listening = true;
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
