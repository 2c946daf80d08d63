/* Counts the nodes of a tensor's autograd graph. torch's getters are native, so in C the GIL is never released, and we
 * keep no node alive after the program has dropped it. */
#include "heap.h"

/* Steals the reference to `node`. The queue keeps each node alive, so that its address is not reused. */
static bool mark_seen(PyObject *seen, PyObject *queue, PyObject *node) {
    PyObject *address = node ? PyLong_FromVoidPtr(node) : NULL;
    int is_known = address ? node == Py_None || PySet_Contains(seen, address) : -1;
    bool worked = is_known == 1 || (!is_known && !PySet_Add(seen, address) && !PyList_Append(queue, node));
    Py_XDECREF(address);
    Py_XDECREF(node);
    return worked;
}

static PyObject *count_from(PyObject *getter, Py_ssize_t most, PyObject *tensor) {
    PyObject *seen = PySet_New(NULL), *queue = PyList_New(0);
    bool worked = seen && queue && mark_seen(seen, queue, PyObject_CallOneArg(getter, tensor));
    for (Py_ssize_t at = 0; worked && at < PyList_GET_SIZE(queue) && PyList_GET_SIZE(queue) < most; at++) {
        PyObject *edges = PyObject_GetAttrString(PyList_GET_ITEM(queue, at), "next_functions");
        worked = edges;
        for (Py_ssize_t each = 0; worked && PyTuple_Check(edges) && each < PyTuple_GET_SIZE(edges); each++)
            worked = mark_seen(seen, queue, Py_XNewRef(PyTuple_GetItem(PyTuple_GET_ITEM(edges, each), 0)));
        Py_XDECREF(edges);
    }
    PyObject *count = worked ? PyLong_FromSsize_t(Py_MIN(PyList_GET_SIZE(queue), most)) : NULL;
    Py_XDECREF(seen);
    Py_XDECREF(queue);
    return count;
}

PyObject *count_graph_nodes(PyObject *self, PyObject *arguments) {
    PyObject *getter, *tensor, *count;
    Py_ssize_t most;
    if (!PyArg_ParseTuple(arguments, "OnO", &getter, &most, &tensor)) return NULL;
    WITHOUT_COLLECTIONS(count = count_from(getter, most, tensor));
    return count;
}
