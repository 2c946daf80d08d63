/* Python prints and discards whatever a fork hook raises, even an exception from a signal handler that happened to run
 * inside it. This file keeps such an exception, and raises it once the fork has returned. */
#include <Python.h>
#include <frameobject.h>

#include <stdbool.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef struct {
    PyObject *type, *value, *traceback;
    PyFrameObject *forking_frame;
    pid_t pid;
} Kept;

static bool is_in_a_call_from(PyFrameObject *caller) {
    PyFrameObject *frame = PyEval_GetFrame();
    Py_XINCREF(frame);
    while (frame) {
        Py_SETREF(frame, PyFrame_GetBack(frame));
        if (frame && frame == caller) {
            Py_DECREF(frame);
            return true;
        }
    }
    return false;
}

static void drop(Kept *kept) {
    Py_XDECREF(kept->type);
    Py_XDECREF(kept->value);
    Py_XDECREF(kept->traceback);
    Py_XDECREF(kept->forking_frame);
    PyMem_RawFree(kept);
}

static int raise_kept(Kept *kept) {
    Py_CLEAR(kept->forking_frame);
    PyErr_Restore(kept->type, kept->value, kept->traceback);
    PyMem_RawFree(kept);
    return -1;
}

/* The interpreter runs this on the main thread, between two instructions. */
static int raise_after_fork(void *argument) {
    Kept *kept = argument;
    if (kept->pid != getpid()) { /* the signal was the parent's */
        drop(kept);
        return 0;
    }
    /* Wait while another library's fork hook is running, since that would discard the exception too. */
    if (is_in_a_call_from(kept->forking_frame) && !Py_AddPendingCall(raise_after_fork, kept)) return 0;
    return raise_kept(kept);
}

PyObject *run_fork_hook(PyObject *self, PyObject *hook) {
    PyObject *result = PyObject_CallNoArgs(hook);
    Kept *kept = result ? NULL : PyMem_RawCalloc(1, sizeof *kept);
    if (!kept) return result;
    PyErr_Fetch(&kept->type, &kept->value, &kept->traceback);
    /* Run it again to finish its work. If the error was our own it recurs, and never reaches the program. */
    result = PyObject_CallNoArgs(hook);
    if (!result) {
        drop(kept);
        return NULL;
    }
    kept->pid = getpid();
    kept->forking_frame = PyEval_GetFrame();
    Py_XINCREF(kept->forking_frame);
    if (syscall(SYS_gettid) != kept->pid) { /* not the main thread, so it was an asynchronous exception */
        PyThreadState_SetAsyncExc(PyThread_get_thread_ident(), kept->type);
        drop(kept);
    } else if (Py_AddPendingCall(raise_after_fork, kept)) {
        Py_CLEAR(result);
        raise_kept(kept);
    }
    return result;
}
