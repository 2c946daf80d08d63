/* Growable arrays that bypass malloc, which would keep their pages and raise its mmap threshold. */
#include "heap.h"

#include "kernel.h"

#define GRAIN ((size_t)1 << 16)

bool column_reserve(Column *column, size_t capacity) {
    capacity = (capacity / GRAIN + 1) * GRAIN;
    char *data = column->data ? resize_pages(column->data, column->capacity, capacity) : map_pages(capacity);
    if (data == MAP_FAILED) return false;
#ifdef MADV_WIPEONFORK
    madvise(data, capacity, MADV_WIPEONFORK); /* a forked child would never free it */
#endif
    column->data = data;
    column->capacity = capacity;
    return true;
}

/* Pre-faults the pages for an empty column's first items, as huge pages if the kernel has them. That can be slow, so
 * call this without the GIL. */
void column_prepare(Column *column, size_t size) {
    if (!column_reserve(column, size)) return;
    madvise(column->data, column->capacity, MADV_HUGEPAGE);
    for (size_t at = 0; at < size; at += 4096) ((volatile char *)column->data)[at] = 0;
    madvise(column->data, column->capacity, MADV_NOHUGEPAGE);
}

void column_free(Column *column) {
    if (column->data) unmap_pages(column->data, column->capacity);
    *column = (Column){0};
}

typedef struct {
    PyObject_HEAD
    Column column;
} Exported;

static int get_buffer(PyObject *self, Py_buffer *view, int flags) {
    Column *column = &((Exported *)self)->column;
    return PyBuffer_FillInfo(view, self, column->data, (Py_ssize_t)column->size, 1, flags);
}

static void destroy(PyObject *self) {
    column_free(&((Exported *)self)->column);
    PyObject_Free(self);
}

static Py_ssize_t length_of(PyObject *self) { return (Py_ssize_t)((Exported *)self)->column.size; }

static PyTypeObject exported_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "leakwatch.probes._native.Column",
    .tp_basicsize = sizeof(Exported),
    .tp_dealloc = destroy,
    .tp_as_sequence = &(PySequenceMethods){.sq_length = length_of},
    .tp_as_buffer = &(PyBufferProcs){.bf_getbuffer = get_buffer},
    .tp_flags = Py_TPFLAGS_DEFAULT,
};

bool column_init(void) { return !PyType_Ready(&exported_type); }

/* Hands the mapping over to a Python buffer, after trimming its unused pages. */
PyObject *column_export(Column *column) {
    if (!column_reserve(column, column->size)) return PyErr_NoMemory();
    Exported *exported = PyObject_New(Exported, &exported_type);
    if (!exported) return NULL;
    exported->column = *column;
    *column = (Column){0};
    return (PyObject *)exported;
}
