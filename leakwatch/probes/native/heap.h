/* What the files that read the heap share. All of it runs with the GIL, and neither releases it nor runs Python code
 * while it has an object's address. So it needs no reference to the object. */
#ifndef LEAKWATCH_HEAP_H
#define LEAKWATCH_HEAP_H

#include <Python.h>

#include "sampler.h"

#pragma GCC visibility push(hidden)

#define WITHOUT_GIL(statement) do { Py_BEGIN_ALLOW_THREADS statement; Py_END_ALLOW_THREADS } while (0)

/* This thread's state, or NULL without the GIL. Before 3.12, the state of whichever thread has the GIL. */
static inline PyThreadState *running_thread(void) {
#if PY_VERSION_HEX >= 0x030D0000
    return PyThreadState_GetUnchecked();
#else
    return _PyThreadState_UncheckedGet();
#endif
}

/* Called for each reference, with its position in its parent and, in a dict, its key. Nonzero stops the walk. */
typedef int (*Visit)(PyObject *child, Py_ssize_t position, PyObject *key, void *context);
#define NO_POSITION 0xFFFF
/* An instance lists its attributes, its class, and then its native base's fields. The fields are numbered from here, so
 * that their positions do not shift when the instance gains an attribute. */
#define FIRST_FIELD_POSITION 1024
#define NAME_POSITION -1 /* probably a name, such as a short dict's key: followed only if it is sampled */

/* column.c: a growable array in its own mapping, which returns to the kernel when it is freed */

typedef struct {
    char *data;
    size_t size, capacity;
} Column;

bool column_init(void);
bool column_reserve(Column *column, size_t capacity);
void column_prepare(Column *column, size_t size);
void column_free(Column *column);
PyObject *column_export(Column *column);

/* Room for one more item, zeroed; NULL if there is no memory. Earlier items may move. */
static inline void *column_add(Column *column, size_t size) {
    size_t end = column->size + size;
    if (UNLIKELY(end > column->capacity) && !column_reserve(column, end + end / 16)) return NULL;
    column->size = end;
    return column->data + end - size;
}

/* C may read `data` before evaluating the index, so the index must not be a call that grows the column. */
#define ITEMS(column, Item) ((Item *)(column).data)
#define COUNT(column, Item) ((column).size / sizeof(Item))

/* Python 3.10's collector clears a function's code some time before it frees the function. */
static inline bool has_code(PyObject *object) { return PyFunction_Check(object) && PyFunction_GET_CODE(object); }

/* For qsort and bsearch, over any items whose first member is an address. */
static inline int by_address(const void *first, const void *second) {
    uintptr_t a, b;
    memcpy(&a, first, sizeof a);
    memcpy(&b, second, sizeof b);
    return (a > b) - (a < b);
}

/* A deadline in this thread's CPU time. Every loop whose length depends on the program has one. */

typedef struct {
    double seconds;
    size_t iterations;
    bool has_passed;
} Deadline;

/* The deadline for a call that is given none. With its overrun, such a call stays within 1.3 s. */
#define LONGEST_SEARCH_SECONDS 1.0
/* Reading that clock is a system call, which takes as long as a few dozen iterations. */
#define ITERATIONS_PER_CLOCK_READ 4096

static inline double thread_seconds(void) { return seconds_on(CLOCK_THREAD_CPUTIME_ID); }
static inline Deadline deadline_in(double seconds) { return (Deadline){.seconds = thread_seconds() + seconds}; }

static inline bool is_late(Deadline *deadline) {
    if (UNLIKELY(++deadline->iterations % ITERATIONS_PER_CLOCK_READ == 0)) deadline->has_passed = thread_seconds() > deadline->seconds;
    return deadline->has_passed;
}

/* collector.c: the collector's lists */

bool collector_init(void);
int each_tracked(int (*visit)(PyObject *, void *), void *context);

/* frames.c: running frames, and those of generators and coroutines */

typedef struct RunningFrame RunningFrame;
typedef struct {
    RunningFrame *frame;
    PyCodeObject *code;
    PyObject *globals;
    unsigned long thread;
    long depth; /* 0 for the outermost */
} FramePlace;

int stack_depth(void); /* of this thread */
int each_frame(int (*visit)(const FramePlace *, void *), void *context);
int frame_each_local(RunningFrame *frame, Visit visit, void *context);
/* These "children" may be stale. They are addresses to look up, and must never be read. */
int frame_each_temporary(RunningFrame *frame, Visit visit, void *context);
bool frame_borrows_local(RunningFrame *frame, Py_ssize_t slot);
PyObject *frame_local_name(RunningFrame *frame, Py_ssize_t slot);
PyCodeObject *frame_code(RunningFrame *frame);
bool is_generator(PyObject *object);
RunningFrame *generator_frame(PyObject *generator);
int generator_each_child(PyObject *generator, Visit visit, void *context);

/* attributes.c: an instance's attributes, without making its `__dict__` */

typedef int (*VisitAttribute)(const char *name, PyObject *value, void *context);
bool has_string_keys(PyObject *dict);
PyObject *namespace_of(PyObject *object);
int each_direct_attribute(PyObject *object, VisitAttribute visit, void *context);

/* objects.c: one object's references and figures */

/* A chain of word offsets that leads from an object to a figure. See `Layout` in layouts.py. */
typedef struct {
    uint8_t count, words[7];
} Route;

typedef enum { PLAIN_VALUE, NUMPY_ARRAY, BY_ROUTES, TYPED_ARRAY } LayoutKind;

typedef struct {
    PyTypeObject *base;
    LayoutKind kind;
    Route length, capacity, bytes, data, storage, device, graph, trainable, gradient_data, gradient_bytes;
    Route identity, gradient_identity, dimensions, element_type;
} Layout;

#define MOST_LAYOUTS 32
typedef struct {
    Layout items[MOST_LAYOUTS];
    Py_ssize_t count;
} Layouts;

typedef struct {
    Py_ssize_t length, capacity, buffer_bytes; /* -1 where it has none */
    size_t borrowed_bytes; /* of an array whose data belongs to something that is no array, such as a mapping */
    uintptr_t data, storage;
    bool on_device, has_graph;
    bool is_for_device; /* also a tensor that has no memory of its own, such as one that wraps another */
} Figures;

#define MOST_SIZES 5 /* of a tensor that has them inline */
/* `DeviceTensor` in heap.py documents these fields. */
typedef struct {
    uint64_t data, bytes, gradient_data, gradient_bytes, identity, gradient_identity;
    int64_t sizes[MOST_SIZES];
    uint32_t node;
    uint8_t dimension_count, element_type; /* the type is UINT8_MAX if the shape is not known */
    uint8_t device;
    bool is_trainable;
} DeviceTensor;

DeviceTensor device_tensor_of(PyObject *object, const Layout *layout, uint32_t node);
int layouts_parse(PyObject *rows, void *layouts);
const Layout *layout_of(const Layouts *layouts, PyTypeObject *type);
int each_child(PyObject *object, bool is_known_tracked, const Layout *layout, Visit visit, void *context);
uint8_t header_bytes_of(PyTypeObject *type);
Figures figures_of(PyObject *object, const Layout *layout);
int typed_array_item_bytes(PyObject *object);
/* What an array or a container is made of: the name or number of the elements' type, and an array's shape. Either may be None. */
PyObject *elements_of(PyObject *object, const Layout *layout);
PyObject *text_copy(PyObject *text);
PyObject *type_name(PyTypeObject *type);
PyObject *module_namespace(PyObject *modules, PyObject *name);
PyObject *string_entry(PyObject *dict, const char *name);
bool append_new(PyObject *list, PyObject *item);

/* The kinds of root. The order is that of `RootKind` in heap.py. */
typedef enum { MODULE_ROOT, LOCALS_ROOT, TEMPORARIES_ROOT, GLOBALS_ROOT, GARBAGE_ROOT } RootKind;

/* Building a result must not start a collection, whose finalizers would let other threads run. */
#define WITHOUT_COLLECTIONS(statement)    \
    do {                                  \
        int was_enabled = PyGC_Disable(); \
        statement;                        \
        if (was_enabled) PyGC_Enable();   \
    } while (0)

#pragma GCC visibility pop
#endif
