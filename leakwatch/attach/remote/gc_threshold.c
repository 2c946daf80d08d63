/* A collection would run the program's finalizers on our thread. So the collector's threshold is raised until one of
 * leakwatch's own threads, which set off none, takes over. This is in C because compiling the bootstrap makes hundreds
 * of objects. With `gc.disable`, we could not tell whether the program had called it too meanwhile. */
#include "starter.h"

/* More objects than `import leakwatch` makes, and a number that no program would choose. */
#define OUR_THRESHOLD 20011

static long programs_threshold;

static PyObject *gc_module(void) { return PyDict_GetItemString(PyImport_GetModuleDict(), "gc"); }

static long threshold(void) {
    PyObject *all = gc_module() ? PyObject_CallMethod(gc_module(), "get_threshold", NULL) : NULL;
    long young = all ? PyLong_AsLong(PyTuple_GetItem(all, 0)) : 0;
    Py_DecRef(all);
    PyErr_Clear();
    return young;
}

static void set_threshold(long young) {
    Py_DecRef(PyObject_CallMethod(gc_module(), "set_threshold", "l", young));
    PyErr_Clear();
}

void resume_collections(void) {
    if (programs_threshold && threshold() == OUR_THRESHOLD) set_threshold(programs_threshold);
    programs_threshold = 0;
}

static PyObject *resume(PyObject *self, PyObject *unused) {
    resume_collections();
    return Py_BuildValue("");
}

PyObject *new_resume_function(void) {
    static PyMethodDef definition = {"resume_collections", resume, METH_NOARGS, NULL};
    return PyCFunction_NewEx(&definition, NULL, NULL);
}

static bool resume_in_children(void) {
    PyObject *posix = PyDict_GetItemString(PyImport_GetModuleDict(), "posix");
    PyObject *function = posix ? PyObject_GetAttrString(posix, "register_at_fork") : NULL;
    PyObject *none = PyTuple_New(0), *hook = Py_BuildValue("{sN}", "after_in_child", new_resume_function());
    PyObject *result = function && none && hook ? PyObject_Call(function, none, hook) : NULL;
    Py_DecRef(function);
    Py_DecRef(none);
    Py_DecRef(hook);
    Py_DecRef(result);
    return result;
}

void postpone_collections(void) {
    static bool has_fork_hook;
    if (!gc_module()) Py_DecRef(PyImport_ImportModule("gc"));
    /* No bytecode runs from here on, so no other thread sees the collector disabled. */
    int was_enabled = PyGC_Disable();
    long young = threshold();
    if (0 < young && young < OUR_THRESHOLD && (has_fork_hook = has_fork_hook || resume_in_children())) {
        programs_threshold = young;
        set_threshold(OUR_THRESHOLD);
    }
    PyErr_Clear();
    if (was_enabled) PyGC_Enable();
}
