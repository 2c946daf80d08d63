/* Allocates a heap copy, and turns it into the arrays and names that Python is given. */
#include "copy.h"

#define MOST_PREPARED 1000000

static PyObject *type_row(Copy *copy, PyTypeObject *type) {
    bool is_heap = type->tp_flags & Py_TPFLAGS_HEAPTYPE;
    PyObject *members = is_heap ? type->tp_dict : NULL, *named = string_entry(members, "__module__");
    const char *dot = strrchr(type->tp_name, '.');
    PyObject *module = named ? text_copy(named)
                       : dot ? PyUnicode_DecodeUTF8(type->tp_name, dot - type->tp_name, "replace")
                             : PyUnicode_FromString(is_heap ? "" : "builtins");
    PyObject *bases = PyList_New(0), *order = type->tp_mro;
    for (Py_ssize_t at = 0; bases && order && at < PyTuple_GET_SIZE(order) - 1; at++) {
        uint32_t number = copy_number_type(copy, (PyTypeObject *)PyTuple_GET_ITEM(order, at));
        if (number && !append_new(bases, PyLong_FromLong(number))) Py_CLEAR(bases);
    }
    PyObject *constructor = members ? PyDict_GetItemString(members, "__new__") : NULL;
    return Py_BuildValue("KNNNiiin", (unsigned long long)(uintptr_t)type, module, type_name(type), bases,
                         is_heap, !is_heap || (constructor && PyCFunction_Check(constructor)),
                         members && PyDict_GetItemString(members, "__del__"), type->tp_basicsize);
}

static PyObject *root_row(const Root *root) {
    if (root->kind == MODULE_ROOT)
        return Py_BuildValue("IiN", root->node, root->kind, text_copy(root->module_name));
    const FramePlace *place = &root->place;
    PyObject *module_file = string_entry(place->globals, "__file__");
    return Py_BuildValue("IiNklKNN", root->node, root->kind, text_copy(place->code->co_name),
                         place->thread, place->depth, (unsigned long long)(uintptr_t)place->code,
                         text_copy(place->code->co_filename),
                         text_copy(module_file ? module_file : place->code->co_filename));
}

/* The names of the types and roots. They must be read before any other Python code has run. */
static PyObject *names(Copy *copy) {
    PyObject *types = PyList_New(0), *roots = PyList_New(0);
    for (size_t at = FIRST_REAL_TYPE; types && at < COUNT(copy->types, Type); at++)
        if (!append_new(types, type_row(copy, ITEMS(copy->types, Type)[at].type))) Py_CLEAR(types);
    for (size_t at = 0; types && roots && at < COUNT(copy->roots, Root); at++) {
        const Root *root = &ITEMS(copy->roots, Root)[at];
        if (root->node != UINT32_MAX && !append_new(roots, root_row(root))) Py_CLEAR(roots);
    }
    return Py_BuildValue("NN", types, roots);
}

/* Turns each edge's address into a node's number, without the GIL. It drops edges that lead to no node, and edges to a
 * module's globals, which every function has and which are a root anyway. */
static bool resolve(Copy *copy) {
    size_t count = COUNT(copy->nodes, Node), slots = count + count / 2 + 1, kept = 0;
    Column memory = {0};
    Node *end = column_add(&copy->nodes, sizeof *end), *nodes = ITEMS(copy->nodes, Node);
    uint32_t *index = end ? column_add(&memory, slots * sizeof *index) : NULL; /* position + 1 */
    if (!index) return false;
    Edge *edges = ITEMS(copy->edges, Edge);
    end->first_edge = (uint32_t)COUNT(copy->edges, Edge);
#define HOME(address) ((spread(address) >> 32) * slots >> 32)
    for (size_t at = 0; at < count; at++) {
        if (at + AHEAD < count) __builtin_prefetch(&index[HOME((uint64_t)nodes[at + AHEAD].address)]);
        if (nodes[at].type < FIRST_REAL_TYPE || nodes[at].flags & MODULE_GLOBALS) continue;
        size_t slot = HOME((uint64_t)nodes[at].address);
        while (index[slot]) slot = (slot + 1) % slots;
        index[slot] = (uint32_t)at + 1;
    }
    for (size_t at = 0; at < count; at++) {
        size_t edge = nodes[at].first_edge;
        for (nodes[at].first_edge = (uint32_t)kept; edge < nodes[at + 1].first_edge; edge++) {
            uint64_t word = edges[edge].unresolved;
            size_t slot = HOME(word >> 16);
            while (index[slot] && nodes[index[slot] - 1].address != word >> 16) slot = (slot + 1) % slots;
            if (index[slot]) edges[kept++] = (Edge){.target = index[slot] - 1, .position = word & 0xFFFF};
        }
    }
    end->first_edge = (uint32_t)kept;
    copy->edges.size = kept * sizeof *edges;
    column_free(&memory);
    return true;
}

static int count_down(PyObject *object, void *left) { return !--*(size_t *)left; }

/* Pre-faults the columns without the GIL, since page faults would be a quarter of the pause. It takes only pages that
 * are sure to be used: a framework's heap has about 1.3 nodes and 3 edges per tracked object. */
static void prepare(Copy *copy) {
    size_t most = Py_MIN(copy->most_bytes / (sizeof(Node) + 3 * sizeof(Edge) + ANALYSIS_BYTES) + 1, MOST_PREPARED);
    size_t left = most;
    each_tracked(count_down, &left);
    Py_BEGIN_ALLOW_THREADS
    column_prepare(&copy->tables, sizeof *copy->table);
    column_prepare(&copy->nodes, (most - left) * sizeof(Node));
    column_prepare(&copy->edges, (most - left) * sizeof(Edge) * 2);
    Py_END_ALLOW_THREADS
}

static PyObject *take_and_export(Copy *copy, PyObject *modules, PyObject *users, double seconds) {
    if (!copy->is_users_only) prepare(copy);
    copy->deadline = thread_seconds() + seconds;
    copy->table = column_add(&copy->tables, sizeof *copy->table);
    if (!copy->table || !column_add(&copy->types, FIRST_REAL_TYPE * sizeof(Type)) ||
        !column_reserve(&copy->blocks, 2 * MAX_BLOCKS * sizeof(Block)))
        return PyErr_NoMemory();
    PyObject *named;
    WITHOUT_COLLECTIONS(copy_take(copy, modules, users); named = names(copy));
    if (!named) return NULL;
    bool resolved;
    Py_BEGIN_ALLOW_THREADS
    column_free(&copy->leaves);
    column_free(&copy->tables);
    column_free(&copy->roots);
    resolved = resolve(copy);
    Py_END_ALLOW_THREADS
    if (!resolved) return Py_DECREF(named), PyErr_NoMemory();
    return Py_BuildValue("NNNNNNNNNO", column_export(&copy->nodes), column_export(&copy->edges),
                         column_export(&copy->blocks), column_export(&copy->hits), column_export(&copy->device_tensors),
                         column_export(&copy->handles), column_export(&copy->buffers), column_export(&copy->shared), named,
                         copy->is_cut_short ? Py_False : Py_True);
}

PyObject *copy_heap(PyObject *self, PyObject *arguments) {
    Copy copy = {0};
    PyObject *modules, *users, *pages;
    double seconds;
    Py_ssize_t most_bytes;
    int of_coarse_table;
    if (!PyArg_ParseTuple(arguments, "O!O!O&dnpOp", &PyDict_Type, &modules, &PyList_Type, &users,
                          layouts_parse, &copy.layouts, &seconds, &most_bytes, &of_coarse_table, &pages, &copy.is_users_only) ||
        !(copy.self_name = PyUnicode_InternFromString("self")))
        return NULL;
    if (!pages_parse(pages, &copy.pages)) return Py_DECREF(copy.self_name), NULL;
    copy.samples = of_coarse_table ? &coarse_table : &trace;
    copy.most_bytes = (size_t)Py_MAX(most_bytes, 0);
    bool was_skipping = this_thread.skips_sampling; /* in a check, this thread's allocations are sampled */
    this_thread.skips_sampling = true;
    PyObject *result = take_and_export(&copy, modules, users, seconds);
    this_thread.skips_sampling = was_skipping;
    Column *columns[] = {&copy.nodes, &copy.edges,  &copy.types,          &copy.leaves,    &copy.roots,
                         &copy.hits,  &copy.blocks, &copy.device_tensors, &copy.postponed, &copy.tables,
                         &copy.handles, &copy.buffers, &copy.shared};
    for (size_t at = 0; at < Py_ARRAY_LENGTH(columns); at++) column_free(columns[at]);
    Py_DECREF(copy.self_name);
    pages_release(&copy.pages);
    return result;
}
