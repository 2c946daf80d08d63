/* The library that the stub loads into another process. It takes that process's request, and starts the thread that
 * runs bootstrap.py. */
#include "starter.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

/* Positions in a request, and its states, as in bootstrap.py. The content is that file's text, and then its data. */
enum { STATE = 0, CONTENT = 4096 };
enum { WAITING, TAKEN, STARTED, FAILED };

#define STACK_BYTES (2 * 1024 * 1024)
#define WRITABLE 0x200 /* PyBUF_WRITE, which joined the limited API in 3.11 */
#define NAP_MICROSECONDS 50
#define NAPS_WITH_GIL 500
#define NAPS_WITHOUT_GIL 30000

/* From Python 3.11. Before that, no trace function reaches a thread that `threading` did not start. */
extern void PyThreadState_EnterTracing(PyThreadState *state) __attribute__((weak));

typedef struct {
    char *memory;
    size_t size;
} Request;

static PyInterpreterState *interpreter;
static bool has_thread_state; /* of the newest thread */
static unsigned latest_turn;  /* guarded by the GIL */

/* Whoever asked holds a lock on the file for as long as it lives and waits. */
static bool is_wanted(int file, struct stat *status) {
    return !fstat(file, status) && S_ISREG(status->st_mode) && status->st_size > CONTENT &&
           (status->st_uid == geteuid() || status->st_uid == 0) && !(status->st_mode & (S_IWGRP | S_IWOTH)) &&
           flock(file, LOCK_SH | LOCK_NB) && errno == EWOULDBLOCK;
}

/* The request is mapped, so that we keep no descriptor which the program could close or its children inherit. */
static bool take_request(const char *folder, Request *request) {
    struct stat status;
    char path[128], taken[136];
    if (stat("/proc/self/ns/pid", &status)) return false;
    snprintf(path, sizeof path, "%s/leakwatch-call-%llu-%d", folder, (unsigned long long)status.st_ino, getpid());
    snprintf(taken, sizeof taken, "%s-taken", path);
    if (rename(path, taken)) return false; /* or we might open one request, and remove the next */
    int file = open(taken, O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    unlink(taken);
    if (file < 0) return false;
    char *memory = MAP_FAILED;
    if (is_wanted(file, &status)) memory = mmap(NULL, status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (memory == MAP_FAILED) return false;
    madvise(memory, status.st_size, MADV_DONTFORK);
    memory[STATE] = TAKEN;
    *request = (Request){memory, status.st_size};
    return true;
}

/* The bootstrap's globals, as a borrowed reference. Later calls reuse them, and so share its lock. */
static PyObject *load_bootstrap(const char *source) {
    PyObject *kept = PyInterpreterState_GetDict(interpreter);
    PyObject *globals = kept ? PyDict_GetItemString(kept, source) : NULL;
    if (globals || !kept) return globals;
    /* Compiling uses up our turn with the GIL. A fork in the middle of these imports would inherit their locks. */
    for (const char **name = (const char *[]){"atexit", "_functools", NULL}; *name; name++) {
        Py_DecRef(PyImport_ImportModule(*name));
        if (PyErr_Occurred()) return NULL;
    }
    globals = Py_BuildValue("{sssO}", "__name__", "leakwatch_bootstrap", "__builtins__", PyEval_GetBuiltins());
    PyObject *code = globals ? Py_CompileString(source, "<leakwatch bootstrap>", Py_file_input) : NULL;
    PyObject *result = code ? PyEval_EvalCode(code, globals, globals) : NULL;
    if (result && !PyDict_GetItemString(kept, source)) PyDict_SetItemString(kept, source, globals);
    Py_DecRef(result);
    Py_DecRef(code);
    Py_DecRef(globals);
    return result ? PyDict_GetItemString(kept, source) : NULL;
}

static void end_request(Request *request) {
    if (request->memory[STATE] == TAKEN) request->memory[STATE] = FAILED;
    munmap(request->memory, request->size);
    free(request);
}

static void *run_bootstrap(void *argument) {
    Request *request = argument;
    prctl(PR_SET_NAME, "leakwatch");
    PyThreadState *state = PyThreadState_New(interpreter);
    __atomic_store_n(&has_thread_state, true, __ATOMIC_RELEASE);
    if (state) {
        PyEval_RestoreThread(state); /* which ends this thread, as it does a daemon thread, if Python is exiting */
        if (PyThreadState_EnterTracing) PyThreadState_EnterTracing(state);
        unsigned turn = ++latest_turn;
        postpone_collections();
        const char *source = request->memory + CONTENT;
        int data_start = CONTENT + strlen(source) + 1;
        PyObject *globals = load_bootstrap(source), *run = globals ? PyDict_GetItemString(globals, "run") : NULL;
        PyObject *view = run ? PyMemoryView_FromMemory(request->memory, request->size, WRITABLE) : NULL;
        if (view) Py_DecRef(PyObject_CallFunction(run, "NiN", view, data_start, new_resume_function()));
        PyErr_Clear();
        if (turn == latest_turn) resume_collections(); /* otherwise that is for the next request's thread to do */
        PyGILState_Release(PyGILState_UNLOCKED); /* deletes the state */
    }
    end_request(request);
    return NULL;
}

/* The thread blocks signals, except those from its own instructions, which the program's crash handler should see. */
static bool start_thread(Request *request) {
    pthread_t thread;
    pthread_attr_t attributes;
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (const int *fault = (int[]){SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGSYS, 0}; *fault; fault++)
        sigdelset(&blocked, *fault);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    int error = pthread_create(&thread, &attributes, run_bootstrap, request);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return !error;
}

static bool wait_for_thread_state(int naps) {
    while (!__atomic_load_n(&has_thread_state, __ATOMIC_ACQUIRE)) {
        if (!naps--) return false;
        usleep(NAP_MICROSECONDS);
    }
    return true;
}

/* A thread would crash if it made its state after Python had exited. While we hold the GIL, Python cannot exit, nor
 * fork in the middle of this pending call. But under tracemalloc the thread needs the GIL to allocate its state. */
static void wait_for_thread(void) {
    if (wait_for_thread_state(NAPS_WITH_GIL)) return;
    Py_BEGIN_ALLOW_THREADS
    wait_for_thread_state(NAPS_WITHOUT_GIL);
    Py_END_ALLOW_THREADS
}

/* The pending call. It runs on one of the program's threads, so it runs no Python code and sets no exception. */
__attribute__((visibility("default"))) void leakwatch_start(void) {
    if (!Py_IsInitialized()) return; /* it is exiting */
    int saved_errno = errno;
    Request *request = calloc(1, sizeof *request);
    if (request && (take_request("/dev/shm", request) || take_request("/tmp", request))) {
        interpreter = PyInterpreterState_Get();
        has_thread_state = false;
        if (start_thread(request)) wait_for_thread();
        else end_request(request);
    } else {
        free(request);
    }
    errno = saved_errno;
}
