/* Our own threads. They have a small stack, whatever size the program has chosen for its threads. They block signals,
 * so that a signal which the program has blocked stays pending. */
#include "threads.h"

#include <signal.h>
#include <sys/prctl.h>

#include "kernel.h"

/* Enough for Python's own limit on recursion, since `on_finding` runs on such a thread. */
#define STACK_BYTES (2 * 1024 * 1024)
/* The recursion depth that our threads get on top of the program's limit. The watch never nests this deep. */
#define OWN_CALL_DEPTH 200

static uint32_t thread_count, most_threads, waiting_for_gil;
static bool is_exiting;

/* A hook may call this. Like malloc, it takes only glibc's own locks, whose holders never wait for anything. */
bool thread_start(pthread_t *thread, void *(*function)(void *), void *argument) {
    pthread_attr_t attributes;
    sigset_t blocked, before;
    sigfillset(&blocked);
    /* These signals come from the thread's own instructions, and the program's crash handler should see them. */
    for (const int *fault = (int[]){SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGSYS, 0}; *fault; fault++)
        sigdelset(&blocked, *fault);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    int error = pthread_create(thread, &attributes, function, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return !error;
}

void thread_begin(void) {
    malloc_arena_share();
    this_thread.skips_sampling = this_thread.is_ours = true;
    prctl(PR_SET_NAME, "leakwatch");
    uint32_t count = FETCH_ADD(thread_count, 1) + 1;
    if (count > LOAD(most_threads)) STORE(most_threads, count);
}

void thread_end(void) { FETCH_ADD(thread_count, -1); }

static void add_room_for_calls(PyThreadState *state, int calls) {
#if PY_VERSION_HEX >= 0x030C0000
    state->py_recursion_remaining += calls;
#elif PY_VERSION_HEX >= 0x030B0000
    state->recursion_remaining += calls;
#else
    state->recursion_depth -= calls;
#endif
}

/* Needs the GIL, and takes over the reference to the function. */
static void call_unseen(PyObject *function) {
    /* The program's profiler, debugger and recursion limit apply to every thread, so exempt this one. */
    PyThreadState *state = PyThreadState_Get();
    state->tracing++; /* as if inside a trace function, so that no events are sent */
    add_room_for_calls(state, OWN_CALL_DEPTH);
    pymem_set_working(true);
    PyObject *result = PyObject_CallNoArgs(function);
    if (!result) PyErr_WriteUnraisable(function);
    Py_XDECREF(result);
    Py_DECREF(function);
    pymem_set_working(false);
    add_room_for_calls(state, -OWN_CALL_DEPTH);
    state->tracing--;
}

static void *run_function(void *function) {
    thread_begin();
    PyGILState_STATE gil = PyGILState_Ensure();
    FETCH_ADD(waiting_for_gil, -1);
    call_unseen(function);
    PyGILState_Release(gil);
    thread_end();
    return NULL;
}

/* It counts itself before it looks, so either it sees the exit, or the exit waits for it. */
void become_python_thread(PyObject *(*choose_function)(void)) {
    FETCH_ADD(waiting_for_gil, 1);
    if (LOAD_IN_ORDER(is_exiting)) {
        FETCH_ADD(waiting_for_gil, -1);
        return;
    }
    PyGILState_STATE gil = PyGILState_Ensure();
    FETCH_ADD(waiting_for_gil, -1);
    PyObject *function = choose_function();
    if (function) call_unseen(function);
    PyGILState_Release(gil);
}

/* The new thread belongs to the main interpreter, so the function must too. */
bool start_python_thread(PyObject *function) {
    pthread_t thread;
    PyThreadState *state = running_thread();
    if (!state || state->interp != PyInterpreterState_Main() || is_exiting || is_finalizing()) return false;
    if (!thread_start(&thread, run_function, function)) return false;
    Py_INCREF(function); /* not too late, since the new thread needs the GIL that we hold */
    FETCH_ADD(waiting_for_gil, 1);
    pthread_detach(thread);
    return true;
}

PyObject *start_thread(PyObject *self, PyObject *function) { return PyBool_FromLong(start_python_thread(function)); }

PyObject *call_while_idle(PyObject *self, PyObject *arguments) {
    PyObject *wait, *given;
    if (!PyArg_ParseTuple(arguments, "OO!", &wait, &PyTuple_Type, &given)) return NULL;
    bool is_ours = this_thread.is_ours;
    if (is_ours) pymem_set_working(false);
    PyObject *result = PyObject_Call(wait, given, NULL);
    if (is_ours) pymem_set_working(true);
    return result;
}

/* Counts the most threads that we ever had, since glibc keeps an ended thread's stack for reuse. */
size_t own_address_space(void) { return LOAD(own_mapped_bytes) + (size_t)LOAD(most_threads) * STACK_BYTES; }

PyObject *own_footprint(PyObject *self, PyObject *unused) {
    return Py_BuildValue("nI", own_address_space(), LOAD(thread_count));
}

/* Runs at exit. After the interpreter has gone, a new thread of ours would crash as it asks for the GIL, and so would a
 * hook that is reading a daemon thread's frames. */
static PyObject *prepare_for_exit(PyObject *self, PyObject *unused) {
    STORE_IN_ORDER(is_exiting, true);
    stop_reading_frames();
    WITHOUT_GIL(wait_until_zero(&waiting_for_gil); wait_for_accesses());
    Py_RETURN_NONE;
}

static void in_child(void) {
    waiting_for_gil = 0;
    thread_count = this_thread.is_ours;
}

bool threads_init(void) {
    static PyMethodDef definition = {"prepare_for_exit", prepare_for_exit, METH_NOARGS, NULL};
    malloc_arena_find();
    pthread_atfork(NULL, NULL, in_child);
    PyObject *atexit = PyImport_ImportModule("atexit");
    PyObject *result = atexit ? PyObject_CallMethod(atexit, "register", "N", PyCFunction_New(&definition, NULL)) : NULL;
    Py_XDECREF(atexit);
    Py_XDECREF(result);
    return result;
}
