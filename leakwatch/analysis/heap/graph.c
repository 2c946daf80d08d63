/* The passes over a whole heap's graph, on plain arrays of numbers and without the GIL.
 * _graph.pyi documents each function. A node's rank is its place in the order of reaching. */
#include <Python.h>

#include <stdbool.h>

#define NONE UINT32_MAX
#define MOST_ARRAYS 12

/* Its items need not be adjacent. */
typedef struct {
    char *data;
    Py_ssize_t count, stride, item_bytes;
} Array;

#define AT(array, index) (*(uint32_t *)((array).data + (Py_ssize_t)(index) * (array).stride))
/* Types and flags may be narrower than the rest. */
#define KEY_AT(array, index)                                                                  \
    ((array).item_bytes == 4   ? AT(array, index)                                             \
     : (array).item_bytes == 2 ? *(uint16_t *)((array).data + (index) * (array).stride) \
                               : *(uint8_t *)((array).data + (index) * (array).stride))
#define REAL_AT(array, index) (*(float *)((array).data + (Py_ssize_t)(index) * (array).stride))

typedef struct {
    Py_buffer views[MOST_ARRAYS];
    Py_ssize_t count;
} Views;

static PyObject *release(Views *views, PyObject *result) {
    while (views->count) PyBuffer_Release(&views->views[--views->count]);
    return result;
}

/* Fills `arrays` from a tuple of buffers, of which the last `outputs` are written to. */
static bool acquire(PyObject *buffers, Array *arrays, Py_ssize_t count, Py_ssize_t outputs, Views *views) {
    if (PyTuple_GET_SIZE(buffers) != count) return PyErr_Format(PyExc_TypeError, "expected %zd arrays", count);
    for (Py_buffer *view = views->views; views->count < count; view++) {
        int flags = PyBUF_STRIDES | (views->count >= count - outputs ? PyBUF_WRITABLE : 0);
        if (PyObject_GetBuffer(PyTuple_GET_ITEM(buffers, views->count), view, flags)) return release(views, NULL);
        arrays[views->count++] = (Array){view->buf, view->len / view->itemsize, view->ndim == 1 ? view->strides[0] : 0, view->itemsize};
        if (view->itemsize > 4 || view->ndim != 1)
            return release(views, PyErr_Format(PyExc_TypeError, "expected arrays of numbers of up to four bytes"));
    }
    return true;
}

#define ACQUIRE(buffers, structure, outputs, views) \
    acquire(buffers, (Array *)&(structure), sizeof(structure) / sizeof(Array), outputs, &(views))

/* `Level` in tracing.py. */
enum { LEVELS = 4, UNLESS_NAMED_BY_A_ROOT = 4 };
/* heap.py. An edge from a frame's temporaries may be stale. It is followed only to an object that
 * has a reference which nothing else explains. */
enum { TEMPORARIES_TYPE = 1 };

typedef struct {
    struct {
        Array first_edges, targets, references, types, flags, type_levels, flag_levels, roots;
        Array nodes, parents, ranks;
    } in;
    uint32_t reached, expanded;
} Tracing;

/* Until a node is reached, its rank holds the count of its references that the copy does not
 * explain, marked by the highest bit. */
#define UNREACHED 0x80000000u
/* A root's entry is its node, its level, and whether the next root is searched along with it. */
#define ROOT(in, root, field) AT((in).roots, 3 * (root) + (field))

static void reach(Tracing *tracing, uint32_t node, uint32_t parent) {
    uint32_t rank = tracing->reached++;
    AT(tracing->in.nodes, rank) = node;
    AT(tracing->in.parents, rank) = parent;
    AT(tracing->in.ranks, node) = rank;
}

static void expand_one(Tracing *tracing, uint32_t rank, uint32_t level) {
    __typeof__(tracing->in) *in = &tracing->in;
    uint32_t node = AT(in->nodes, rank);
    bool is_root = AT(in->parents, rank) == NONE, are_guesses = KEY_AT(in->types, node) == TEMPORARIES_TYPE;
    for (uint32_t edge = AT(in->first_edges, node); edge < AT(in->first_edges, node + 1); edge++) {
        uint32_t child = AT(in->targets, edge), state = AT(in->ranks, child);
        if (state < UNREACHED || (are_guesses && state == UNREACHED)) continue;
        uint32_t least = AT(in->type_levels, KEY_AT(in->types, child));
        if (least == UNLESS_NAMED_BY_A_ROOT) least = is_root ? 0 : LEVELS - 1;
        if (Py_MAX(least, AT(in->flag_levels, KEY_AT(in->flags, child) % in->flag_levels.count)) <= level)
            reach(tracing, child, rank);
    }
}

static void expand(Tracing *tracing, uint32_t level) {
    while (tracing->expanded < tracing->reached) expand_one(tracing, tracing->expanded++, level);
}

static void count_unexplained(Tracing *tracing) {
    __typeof__(tracing->in) *in = &tracing->in;
    for (Py_ssize_t node = 0; node < in->ranks.count; node++)
        AT(in->ranks, node) = UNREACHED | (AT(in->references, node) & 0xFFFFFF);
    for (Py_ssize_t edge = 0; edge < in->targets.count; edge++) AT(in->ranks, AT(in->targets, edge))--;
    for (Py_ssize_t root = 0; root < in->roots.count / 3; root++) {
        uint32_t node = ROOT(*in, root, 0), end = KEY_AT(in->types, node) == TEMPORARIES_TYPE ? AT(in->first_edges, node + 1) : 0;
        for (uint32_t edge = AT(in->first_edges, node); edge < end; edge++) AT(in->ranks, AT(in->targets, edge))++;
    }
    for (Py_ssize_t node = 0; node < in->ranks.count; node++) /* a borrowed reference is an edge too */
        AT(in->ranks, node) = Py_MAX(AT(in->ranks, node), UNREACHED);
}

static void trace_all(Tracing *tracing, uint32_t *ends) {
    __typeof__(tracing->in) *in = &tracing->in;
    count_unexplained(tracing);
    Py_ssize_t root = 0;
    for (uint32_t level = 0; level < LEVELS; level++) {
        uint32_t earlier = tracing->reached;
        for (; root < in->roots.count / 3 && ROOT(*in, root, 1) == level; root++) {
            if (AT(in->ranks, ROOT(*in, root, 0)) >= UNREACHED) reach(tracing, ROOT(*in, root, 0), NONE);
            if (!ROOT(*in, root, 2)) expand(tracing, level);
        }
        expand(tracing, level);
        for (uint32_t rank = 0; rank < earlier; rank++) expand_one(tracing, rank, level); /* what was put off */
        expand(tracing, level);
        *ends++ = tracing->reached;
    }
    /* The collector's own test: an object with a reference from outside the heap is alive. Those that no object refers
     * to go first, since only of them can a scan for pointers tell that they are lost. */
    for (int pass = 0; pass < 2; pass++) {
        for (Py_ssize_t node = 0; node < in->ranks.count; node++) {
            bool has_no_referrer = AT(in->ranks, node) == (UNREACHED | (AT(in->references, node) & 0xFFFFFF));
            if (AT(in->ranks, node) > UNREACHED && (pass || has_no_referrer)) reach(tracing, (uint32_t)node, NONE);
        }
        expand(tracing, LEVELS);
    }
    *ends = tracing->reached;
    for (Py_ssize_t node = 0; node < in->ranks.count; node++)
        if (AT(in->ranks, node) >= UNREACHED) reach(tracing, (uint32_t)node, NONE);
}

static PyObject *trace(PyObject *self, PyObject *arguments) {
    Tracing tracing = {0};
    Views views = {0};
    uint32_t ends[LEVELS + 1];
    if (!ACQUIRE(arguments, tracing.in, 3, views)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    trace_all(&tracing, ends);
    Py_END_ALLOW_THREADS
    return release(&views, Py_BuildValue("IIIII", ends[0], ends[1], ends[2], ends[3], ends[4]));
}

static PyObject *weigh(PyObject *self, PyObject *arguments) {
    struct {
        Array nodes, keys, weights, totals;
    } in;
    Views views = {0};
    if (!ACQUIRE(arguments, in, 1, views)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t rank = 0; rank < in.nodes.count; rank++) {
        uint32_t node = AT(in.nodes, rank);
        REAL_AT(in.totals, rank) += REAL_AT(in.weights, in.keys.count ? KEY_AT(in.keys, node) % in.weights.count : node);
    }
    Py_END_ALLOW_THREADS
    return release(&views, Py_NewRef(Py_None));
}

/* Children of one parent are adjacent, and are summed as doubles: a float stops taking in small
 * amounts once it is large. */
static PyObject *add_upwards(PyObject *self, PyObject *arguments) {
    struct {
        Array parents, totals;
    } in;
    Views views = {0};
    if (!ACQUIRE(arguments, in, 1, views)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t rank = in.parents.count - 1; rank >= 0;) {
        uint32_t parent = AT(in.parents, rank);
        double sum = 0;
        for (; rank >= 0 && AT(in.parents, rank) == parent; rank--) sum += REAL_AT(in.totals, rank);
        if (parent != NONE) REAL_AT(in.totals, parent) += (float)sum;
    }
    Py_END_ALLOW_THREADS
    return release(&views, Py_NewRef(Py_None));
}

/* A long chain whose every link refers to one object would take quadratic time, so a walk upwards
 * and the number of passes are limited. An object may then stay with a parent that shares it. */
#define MOST_STEPS_UP 256
#define MOST_PASSES 4

static uint32_t common_ancestor(Array parents, uint32_t first, uint32_t second) {
    uint32_t given = first;
    for (int steps = 0; first != second; steps++) {
        if (first == NONE || second == NONE) return NONE;
        if (steps == MOST_STEPS_UP) return given;
        if (first > second) first = AT(parents, first);
        else second = AT(parents, second);
    }
    return first;
}

static PyObject *dominate(PyObject *self, PyObject *arguments) {
    struct {
        Array first_edges, targets, types, nodes, ranks, parents;
    } in;
    Views views = {0};
    if (!ACQUIRE(arguments, in, 1, views)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    for (int pass = 0, changes = 1; changes && pass < MOST_PASSES; pass++) {
        changes = 0;
        for (uint32_t rank = 0; rank < in.parents.count; rank++) {
            uint32_t node = AT(in.nodes, rank);
            if (KEY_AT(in.types, node) == TEMPORARIES_TYPE) continue;
            for (uint32_t edge = AT(in.first_edges, node); edge < AT(in.first_edges, node + 1); edge++) {
                uint32_t child = AT(in.ranks, AT(in.targets, edge));
                if (child >= in.parents.count) continue;
                uint32_t above = common_ancestor(in.parents, AT(in.parents, child), rank);
                changes |= above != AT(in.parents, child);
                AT(in.parents, child) = above;
            }
        }
    }
    Py_END_ALLOW_THREADS
    return release(&views, Py_NewRef(Py_None));
}

static PyObject *inherit(PyObject *self, PyObject *arguments) {
    struct {
        Array parents, marks;
    } in;
    Views views = {0};
    if (!ACQUIRE(arguments, in, 1, views)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t rank = 0; rank < in.parents.count; rank++)
        if (!AT(in.marks, rank) && AT(in.parents, rank) != NONE) AT(in.marks, rank) = AT(in.marks, AT(in.parents, rank));
    Py_END_ALLOW_THREADS
    return release(&views, Py_NewRef(Py_None));
}

static PyObject *largest(PyObject *self, PyObject *arguments) {
    struct {
        Array nodes, values, found;
    } in;
    Views views = {0};
    Py_ssize_t count = 0;
    if (!ACQUIRE(arguments, in, 1, views)) return NULL;
    /* Floats that are not negative are in the order of their bits, so one loop serves both kinds. */
#define VALUE(place) AT(in.values, in.nodes.count ? AT(in.nodes, place) : (place))
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t place = 0; place < (in.nodes.count ? in.nodes.count : in.values.count); place++) {
        uint32_t value = VALUE(place);
        if (!value || (count == in.found.count && (!count || value <= VALUE(AT(in.found, count - 1))))) continue;
        Py_ssize_t last = count < in.found.count ? count++ : count - 1, at = 0;
        for (Py_ssize_t end = last; at < end;) { /* its place is after those that are as large */
            Py_ssize_t middle = (at + end) / 2;
            if (VALUE(AT(in.found, middle)) < value) end = middle;
            else at = middle + 1;
        }
        if (at < last) memmove(&AT(in.found, at + 1), &AT(in.found, at), (last - at) * sizeof(uint32_t));
        AT(in.found, at) = (uint32_t)place;
    }
    Py_END_ALLOW_THREADS
    return release(&views, PyLong_FromSsize_t(count));
}

static PyObject *find(PyObject *self, PyObject *arguments) {
    PyObject *buffer;
    uint32_t value;
    Array values;
    Views views = {0};
    if (!PyArg_ParseTuple(arguments, "OI", &buffer, &value)) return NULL;
    PyObject *buffers = PyTuple_Pack(1, buffer);
    bool acquired = buffers && acquire(buffers, &values, 1, 0, &views);
    Py_XDECREF(buffers);
    if (!acquired) return NULL;
    Py_ssize_t place = 0;
    while (place < values.count && AT(values, place) != value) place++;
    return release(&views, PyLong_FromSsize_t(place));
}

static PyMethodDef methods[] = {
    {"trace", trace, METH_VARARGS, NULL},
    {"weigh", weigh, METH_VARARGS, NULL},
    {"add_upwards", add_upwards, METH_VARARGS, NULL},
    {"dominate", dominate, METH_VARARGS, NULL},
    {"inherit", inherit, METH_VARARGS, NULL},
    {"largest", largest, METH_VARARGS, NULL},
    {"find", find, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {.m_base = PyModuleDef_HEAD_INIT, .m_name = "_graph", .m_methods = methods};

PyMODINIT_FUNC PyInit__graph(void) { return PyModule_Create(&module); }
