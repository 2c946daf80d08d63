/* One object's references and figures, read without running any of the program's code. */
#include "heap.h"

/* The start of NumPy's PyArrayObject_fields and PyArray_Descr, the same in NumPy 1 and 2. */
typedef struct {
    PyObject_HEAD
    char *data;
    int dimension_count;
    Py_ssize_t *dimensions, *strides;
    PyObject *base;
    struct {
        PyObject_HEAD
        PyTypeObject *scalar_type;
        char kind;
    } *element;
    int flags;
} Array;

/* The start of `arrayobject` in CPython's arraymodule.c. */
typedef struct {
    PyObject_VAR_HEAD
    char *items;
    Py_ssize_t allocated;
    struct {
        char code;
        int item_bytes;
    } *element;
} TypedArray;

#define MOST_NAMES 500
/* A container's elements are taken to be of one type if the first so many are. */
#define ELEMENTS_COMPARED 16

enum { CONTIGUOUS = 0x3, OWNS_DATA = 0x4 };

int layouts_parse(PyObject *rows, void *result) {
    Layouts *layouts = result;
    if (!PyList_Check(rows) || (layouts->count = PyList_GET_SIZE(rows)) > MOST_LAYOUTS) {
        PyErr_SetString(PyExc_TypeError, "expected a short list of layouts");
        return 0;
    }
    for (Py_ssize_t at = 0; at < layouts->count; at++) {
        Layout *layout = &layouts->items[at];
        Route *routes[] = {&layout->length,  &layout->capacity, &layout->bytes, &layout->data,
                           &layout->storage, &layout->device,   &layout->graph, &layout->trainable,
                           &layout->gradient_data, &layout->gradient_bytes, &layout->identity,
                           &layout->gradient_identity, &layout->dimensions, &layout->element_type};
        PyObject *words[Py_ARRAY_LENGTH(routes)];
        if (!PyArg_ParseTuple(PyList_GET_ITEM(rows, at), "O!iSSSSSSSSSSSSSS", &PyType_Type, &layout->base,
                              &layout->kind, &words[0], &words[1], &words[2], &words[3], &words[4], &words[5],
                              &words[6], &words[7], &words[8], &words[9], &words[10], &words[11], &words[12], &words[13]))
            return 0;
        for (size_t each = 0; each < Py_ARRAY_LENGTH(routes); each++) {
            routes[each]->count = (uint8_t)Py_MIN(PyBytes_GET_SIZE(words[each]), 7);
            memcpy(routes[each]->words, PyBytes_AS_STRING(words[each]), routes[each]->count);
        }
    }
    return 1;
}

/* `tp_base` is the base whose memory an instance begins with, whatever else it inherits from. */
const Layout *layout_of(const Layouts *layouts, PyTypeObject *type) {
    for (; type; type = type->tp_base)
        for (Py_ssize_t at = 0; at < layouts->count; at++)
            if (layouts->items[at].base == type) return &layouts->items[at];
    return NULL;
}

static intptr_t read_route(PyObject *object, const Route *route, intptr_t if_none) {
    intptr_t value = (intptr_t)object;
    for (int at = 0; value && at < route->count; at++) value = ((intptr_t *)value)[route->words[at]];
    return route->count ? value : if_none;
}

static Py_ssize_t array_count(const Array *array) {
    Py_ssize_t count = 1;
    for (int axis = 0; axis < array->dimension_count; axis++) count *= array->dimensions[axis];
    return count;
}

int typed_array_item_bytes(PyObject *object) { return ((TypedArray *)object)->element->item_bytes; }

/* For a dense array, as one that owns its data is. Its widest axis spans all of it. */
static Py_ssize_t array_bytes(const Array *array) {
    Py_ssize_t bytes = 0;
    for (int axis = 0; axis < array->dimension_count; axis++)
        bytes = Py_MAX(bytes, array->dimensions[axis] * array->strides[axis]);
    return array_count(array) ? bytes : 0;
}

/* The offset of an instance within its allocated block. */
uint8_t header_bytes_of(PyTypeObject *type) {
    uint8_t bytes = PyType_IS_GC(type) ? 16 : 0;
#if PY_VERSION_HEX >= 0x030C0000
    if (type->tp_flags & Py_TPFLAGS_PREHEADER) bytes += 16;
#elif PY_VERSION_HEX >= 0x030B0000
    if (type->tp_flags & Py_TPFLAGS_MANAGED_DICT) bytes += 16;
#endif
    return bytes;
}

/* Before 3.12, an extension can make a string that has no characters until it is first used. Asking for such a string's
 * length fails an assertion. */
static bool is_ready(PyObject *text) {
#if PY_VERSION_HEX < 0x030C0000
    return PyUnicode_IS_READY(text);
#else
    return true;
#endif
}

Figures figures_of(PyObject *object, const Layout *layout) {
    Figures figures = {.length = -1, .capacity = -1, .buffer_bytes = -1};
    if (PyList_Check(object) || PyTuple_Check(object)) {
        figures.length = Py_SIZE(object);
    } else if (PyDict_Check(object)) {
        figures.length = PyDict_GET_SIZE(object);
    } else if (PyUnicode_Check(object)) {
        figures.buffer_bytes = is_ready(object) ? PyUnicode_GET_LENGTH(object) * PyUnicode_KIND(object) : 0;
    } else if (PyBytes_Check(object)) {
        figures.buffer_bytes = Py_SIZE(object);
    } else if (!layout) {
        if (PyAnySet_Check(object)) figures.length = PySet_GET_SIZE(object);
    } else if (layout->kind == NUMPY_ARRAY) {
        const Array *array = (Array *)object;
        figures.buffer_bytes = array->data && array->flags & OWNS_DATA ? array_bytes(array) : 0;
        bool is_view = array->base && PyObject_TypeCheck(array->base, layout->base);
        if (array->data && !(array->flags & OWNS_DATA) && array->flags & CONTIGUOUS && !is_view)
            figures.borrowed_bytes = (size_t)array_bytes(array);
        figures.data = (uintptr_t)array->data;
    } else if (layout->kind != PLAIN_VALUE) {
        figures.length = read_route(object, &layout->length, -1);
        figures.capacity = read_route(object, &layout->capacity, -1);
        figures.buffer_bytes = read_route(object, &layout->bytes, -1);
        figures.data = (uintptr_t)read_route(object, &layout->data, 0);
        figures.storage = (uintptr_t)read_route(object, &layout->storage, 0);
        figures.has_graph = read_route(object, &layout->graph, 0);
        /* A meta or fake tensor has a size, and no memory. */
        if (layout->data.count && !figures.data) figures.buffer_bytes = 0;
        intptr_t device = read_route(object, &layout->device, 0);
        figures.on_device = figures.data && (uint8_t)device;
        figures.is_for_device = figures.on_device || ((uint8_t)device && (int8_t)(device >> 8) >= 0);
    }
    return figures;
}

DeviceTensor device_tensor_of(PyObject *object, const Layout *layout, uint32_t node) {
#define READ(route) ((uint64_t)read_route(object, &layout->route, 0))
    DeviceTensor tensor = {READ(data), READ(bytes), READ(gradient_data), READ(gradient_bytes), READ(identity),
                           READ(gradient_identity), {0}, node, 0, UINT8_MAX, (uint8_t)(READ(device) >> 8), (uint8_t)READ(trainable)};
    Route to_size = layout->dimensions;
    uint64_t count = READ(dimensions);
    if (!to_size.count || count > MOST_SIZES) return tensor;
    for (; tensor.dimension_count < count; tensor.dimension_count++) {
        to_size.words[to_size.count - 1]++;
        tensor.sizes[tensor.dimension_count] = read_route(object, &to_size, 0);
    }
    tensor.element_type = (uint8_t)READ(element_type);
    return tensor;
}

/* Visits the newest items first, since those are the ones that were sampled. */
static int each_item(PyObject **items, Py_ssize_t count, Visit visit, void *context) {
    while (count--)
        if (items[count] && visit(items[count], count, NULL, context)) return 1;
    return 0;
}

static int each_entry(PyObject *dict, Visit visit, void *context) {
    PyObject *key, *value;
    Py_ssize_t of_keys = PyDict_GET_SIZE(dict) <= MOST_NAMES && has_string_keys(dict) ? NAME_POSITION : NO_POSITION;
    for (Py_ssize_t next = 0; PyDict_Next(dict, &next, &key, &value);)
        if (visit(value, next - 1, key, context) || visit(key, of_keys, NULL, context)) return 1;
    return 0;
}

/* An array's base and its object entries, which NumPy does not show to the collector. */
static int array_each_child(const Array *array, Visit visit, void *context) {
    if (array->base && visit(array->base, 0, NULL, context)) return 1;
    bool has_objects = array->data && array->flags & OWNS_DATA && array->flags & CONTIGUOUS &&
                       array->element->kind == 'O';
    return has_objects && each_item((PyObject **)array->data, array_count(array), visit, context);
}

typedef struct {
    Visit visit;
    void *context;
    PyObject *type;
    Py_ssize_t position;
} Traversal;

static int visit_next(PyObject *child, void *argument) {
    Traversal *traversal = argument;
    if (!child) return 0;
    Py_ssize_t position = traversal->position++;
    if (child == traversal->type) traversal->position = Py_MAX(position + 1, FIRST_FIELD_POSITION);
    return traversal->visit(child, position, NULL, traversal->context);
}

/* A fast path, since functions are a fifth of a framework's objects and mostly refer to plain text. */
static int function_each_child(const PyFunctionObject *function, Visit visit, void *context) {
    PyObject *texts[] = {function->func_code, function->func_name, function->func_qualname,
                         function->func_doc, function->func_module};
    PyObject *others[] = {function->func_globals,    function->func_closure,
                          function->func_defaults,   function->func_kwdefaults,
                          function->func_dict,       function->func_annotations,
#if PY_VERSION_HEX >= 0x030C0000
                          function->func_typeparams,
#endif
#if PY_VERSION_HEX >= 0x030E0000
                          function->func_annotate,
#endif
    };
    for (size_t at = 0; at < sizeof texts / sizeof *texts; at++)
        if (texts[at] && visit(texts[at], NAME_POSITION, NULL, context)) return 1;
    return each_item(others, sizeof others / sizeof *others, visit, context);
}

/* Pass `is_known_tracked` for an object that was found in the collector's lists. It may be half made, and
 * asking whether it is tracked runs its type's `tp_is_gc`, which crashes for a half-made greenlet. */
int each_child(PyObject *object, bool is_known_tracked, const Layout *layout, Visit visit, void *context) {
    if (PyList_CheckExact(object) || PyTuple_CheckExact(object))
        return each_item(PySequence_Fast_ITEMS(object), Py_SIZE(object), visit, context);
    if (PyDict_CheckExact(object)) return each_entry(object, visit, context);
    if (layout && layout->kind == NUMPY_ARRAY && array_each_child((Array *)object, visit, context))
        return 1;
    /* Any other object that the collector does not track may be half made, or half destroyed. */
    if (!is_known_tracked && !PyObject_GC_IsTracked(object)) return 0;
    if (PyFunction_Check(object)) return function_each_child((PyFunctionObject *)object, visit, context);
    if (is_generator(object)) return generator_each_child(object, visit, context);
    Traversal traversal = {visit, context, (PyObject *)Py_TYPE(object), 0};
    return Py_TYPE(object)->tp_traverse && Py_TYPE(object)->tp_traverse(object, visit_next, &traversal);
}

typedef struct {
    PyObject *container;
    PyTypeObject *type; /* NULL if they differ */
    int count;
} CommonType;

static int note_element(PyObject *child, Py_ssize_t position, PyObject *key, void *context) {
    CommonType *common = context;
    if (position < 0 || position == NO_POSITION || child == (PyObject *)Py_TYPE(common->container)) return 0; /* a key, or its class */
    common->type = !common->count++ || common->type == Py_TYPE(child) ? Py_TYPE(child) : NULL;
    return !common->type || common->count == ELEMENTS_COMPARED;
}

PyObject *elements_of(PyObject *object, const Layout *layout) {
    if (layout && layout->kind == NUMPY_ARRAY && ((Array *)object)->data) {
        const Array *array = (Array *)object;
        return Py_BuildValue("NN", type_name(array->element->scalar_type),
                             PyBytes_FromStringAndSize((char *)array->dimensions, array->dimension_count * (Py_ssize_t)sizeof(Py_ssize_t)));
    }
    if (layout && layout->dimensions.count) {
        DeviceTensor tensor = device_tensor_of(object, layout, 0);
        return Py_BuildValue("iN", tensor.element_type, PyBytes_FromStringAndSize((char *)tensor.sizes, tensor.dimension_count * (Py_ssize_t)sizeof *tensor.sizes));
    }
    CommonType common = {object, NULL, 0};
    if (figures_of(object, layout).length > 0) each_child(object, false, layout, note_element, &common);
    return Py_BuildValue("NO", common.type ? type_name(common.type) : Py_NewRef(Py_None), Py_None);
}

/* Copies a string, since taking a reference to the program's would write to its page. */
PyObject *text_copy(PyObject *text) {
    if (!is_ready(text)) return PyUnicode_New(0, 0);
    return PyUnicode_FromKindAndData(PyUnicode_KIND(text), PyUnicode_DATA(text),
                                     Py_MIN(PyUnicode_GET_LENGTH(text), 4096));
}

PyObject *type_name(PyTypeObject *type) {
    if (type->tp_flags & Py_TPFLAGS_HEAPTYPE) return text_copy(((PyHeapTypeObject *)type)->ht_name);
    const char *dot = strrchr(type->tp_name, '.');
    return PyUnicode_FromFormat("%s", dot ? dot + 1 : type->tp_name);
}

/* The value under a name, if it is a string. */
PyObject *string_entry(PyObject *dict, const char *name) {
    PyObject *value = dict && PyDict_Check(dict) ? PyDict_GetItemString(dict, name) : NULL;
    return value && PyUnicode_Check(value) ? value : NULL;
}

/* A module's globals, or NULL: `sys.modules` may hold anything. */
PyObject *module_namespace(PyObject *modules, PyObject *name) {
    PyObject *module = PyUnicode_CheckExact(name) ? PyDict_GetItem(modules, name) : NULL;
    return module && PyModule_Check(module) ? namespace_of(module) : NULL;
}

/* Steals the reference to `item`, which may be NULL after an error. */
bool append_new(PyObject *list, PyObject *item) {
    bool appended = item && !PyList_Append(list, item);
    Py_XDECREF(item);
    return appended;
}

static PyObject *module_rows(PyObject *modules) {
    PyObject *rows = PyList_New(0), *name, *module;
    for (Py_ssize_t next = 0; rows && PyDict_Next(modules, &next, &name, &module);) {
        PyObject *file = string_entry(module_namespace(modules, name), "__file__");
        if (file && !append_new(rows, Py_BuildValue("NN", text_copy(name), text_copy(file))))
            Py_CLEAR(rows);
    }
    return rows;
}

PyObject *list_modules(PyObject *self, PyObject *modules) {
    if (!PyDict_Check(modules)) return PyErr_Format(PyExc_TypeError, "expected sys.modules");
    PyObject *rows;
    WITHOUT_COLLECTIONS(rows = module_rows(modules));
    return rows;
}
