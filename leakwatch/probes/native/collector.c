/* Walks the garbage collector's lists without writing to any object. `gc.get_objects()` takes five times as long, keeps
 * every object alive, and makes a process copy the pages that it shares with workers. */
#include "heap.h"

#define TYPE_BITS 15
#define TYPE_SLOTS (1u << TYPE_BITS)
#define GENERATIONS 3

/* PyGC_Head, which lies just before each object, and gc_generation, in CPython 3.10 to 3.14. */
typedef struct Link {
    uintptr_t next, previous; /* the lowest two bits of each are flags */
} Link;

typedef struct {
    Link head;
    int threshold, count;
} Generation;

static Generation *generations, *frozen;
static long postponed; /* how much we took off the collector's count of new objects */

static inline Link *link_at(uintptr_t word) { return (Link *)(word & ~(uintptr_t)3); }

/* Finds the lists, whose offset in the interpreter's state differs between patch releases. A new object is the last in
 * the youngest generation, so its next link is that generation's head. */
bool collector_init(void) {
    int young, middle, old;
    PyObject *gc = PyImport_ImportModule("gc");
    PyObject *thresholds = gc ? PyObject_CallMethod(gc, "get_threshold", NULL) : NULL;
    bool parsed = thresholds && PyArg_ParseTuple(thresholds, "iii", &young, &middle, &old);
    Py_XDECREF(gc);
    Py_XDECREF(thresholds);
    PyObject *newest = parsed ? PyList_New(0) : NULL;
    if (!newest) return false;
    Generation *found = (Generation *)link_at(((Link *)newest - 1)->next);
    Py_DECREF(newest);
    if (found[0].threshold != young || found[1].threshold != middle) {
        PyErr_SetString(PyExc_ImportError, "the collector's lists are not laid out as expected");
        return false;
    }
    generations = found;
    /* Next comes the generation of `gc.freeze`. Before 3.14, a pointer to the youngest lies in between. */
    void **after = (void **)(found + GENERATIONS);
    frozen = (Generation *)(after + (*after == found));
    return true;
}

/* A collection runs the program's finalizers on whichever thread triggers it, so ours must not. This is called when one
 * of our threads wakes or allocates, and lowers the count of new objects to half the threshold. */
void collector_postpone(void) {
    if (generations->count >= generations->threshold && generations->threshold > 0 &&
        PyGC_IsEnabled()) {
        postponed = Py_MIN(postponed + generations->count - generations->threshold / 2, 1 << 30);
        generations->count = generations->threshold / 2;
    }
}

/* Restores the count when our thread sleeps, or a program that allocates slowly would never collect. */
void collector_resume(void) {
    if (generations->count < generations->threshold)
        generations->count = (int)Py_MIN(generations->count + postponed, generations->threshold);
    postponed = 0;
}

static int each_in(const Generation *generation, int (*visit)(PyObject *, void *), void *context) {
    /* Walk from both ends at once: the time goes on cache misses, and this lets two of them overlap. */
    Link *front = link_at(generation->head.next), *back = link_at(generation->head.previous);
    for (; front != &generation->head; front = link_at(front->next), back = link_at(back->previous)) {
        __builtin_prefetch(link_at(front->next));
        __builtin_prefetch(link_at(back->previous));
        __builtin_prefetch((char *)front + 256); /* list neighbours are often close in memory */
        __builtin_prefetch((char *)back - 256);
        /* An object with no references is being destroyed. */
        PyObject *first = (PyObject *)(front + 1), *last = (PyObject *)(back + 1);
        if (Py_REFCNT(first) && visit(first, context)) return 1;
        if (front != back && Py_REFCNT(last) && visit(last, context)) return 1;
        if (front == back || link_at(front->next) == back) break;
    }
    return 0;
}

int each_tracked(int (*visit)(PyObject *, void *), void *context) {
    for (int age = 0; age < GENERATIONS; age++)
        if (each_in(&generations[age], visit, context)) return 1;
    return each_in(frozen, visit, context);
}

typedef struct {
    struct {
        PyTypeObject *type;
        Py_ssize_t count;
    } slots[TYPE_SLOTS];
    size_t types;
    Deadline deadline;
} Census;

static int tally(PyObject *object, void *context) {
    Census *census = context;
    PyTypeObject *type = Py_TYPE(object);
    size_t slot = spread((uintptr_t)type) >> (64 - TYPE_BITS);
    while (census->slots[slot].type && census->slots[slot].type != type)
        slot = (slot + 1) % TYPE_SLOTS;
    if (census->slots[slot].type || census->types++ < TYPE_SLOTS / 2) {
        census->slots[slot].type = type;
        census->slots[slot].count++;
    }
    return is_late(&census->deadline);
}

static PyObject *rows_of(const Census *census) {
    PyObject *rows = PyList_New(0);
    for (size_t slot = 0; rows && slot < TYPE_SLOTS; slot++) {
        PyTypeObject *type = census->slots[slot].type;
        if (type && !append_new(rows, Py_BuildValue("Nn", type_name(type), census->slots[slot].count)))
            Py_CLEAR(rows);
    }
    return rows;
}

PyObject *count_objects(PyObject *self, PyObject *argument) {
    double seconds = PyFloat_AsDouble(argument);
    Column memory = {0};
    if (PyErr_Occurred()) return NULL;
    Census *census = column_add(&memory, sizeof *census);
    if (!census) return PyErr_NoMemory();
    census->deadline = deadline_in(seconds);
    PyObject *rows;
    WITHOUT_COLLECTIONS(rows = each_tracked(tally, census) ? Py_NewRef(Py_None) : rows_of(census));
    column_free(&memory);
    return rows;
}

typedef struct {
    PyObject *file;
    Column found;
    Deadline deadline;
} Search;

static int note_function(PyObject *object, void *context) {
    Search *search = context;
    PyCodeObject *code = has_code(object) ? (PyCodeObject *)PyFunction_GET_CODE(object) : NULL;
    if (!code || PyUnicode_Compare(code->co_filename, search->file)) return is_late(&search->deadline);
    PyObject **item = column_add(&search->found, sizeof *item);
    if (item) *item = object;
    return !item || is_late(&search->deadline);
}

/* The rows are built after the walk, since building them changes the list that is being walked. */
static PyObject *functions_from(Search *search) {
    search->deadline = deadline_in(LONGEST_SEARCH_SECONDS / 2);
    each_tracked(note_function, search);
    Deadline deadline = deadline_in(LONGEST_SEARCH_SECONDS / 2);
    PyObject *rows = PyList_New(0);
    for (size_t at = 0; rows && at < COUNT(search->found, PyObject *) && !is_late(&deadline); at++) {
        PyObject *function = ITEMS(search->found, PyObject *)[at];
        PyObject *file = string_entry(PyFunction_GET_GLOBALS(function), "__file__");
        if (file && !append_new(rows, Py_BuildValue("ON", PyFunction_GET_CODE(function), text_copy(file))))
            Py_CLEAR(rows);
    }
    return rows;
}

PyObject *list_functions(PyObject *self, PyObject *file) {
    if (!PyUnicode_Check(file)) return PyErr_Format(PyExc_TypeError, "expected a file's name");
    Search search = {.file = file};
    PyObject *rows;
    WITHOUT_COLLECTIONS(rows = functions_from(&search));
    column_free(&search.found);
    return rows;
}
