/* Follows a few paths from a heap copy through the live heap, to get their names and present figures. An address from
 * the copy may be stale, so it is only compared: each step is found among its parent's children. */
#include "heap.h"

/* Only this many of a container's entries are looked at. */
#define MOST_CHILDREN 20000
#define MOST_KEY_PARTS 4

/* The order is that of `Link` in heap.py. */
typedef enum { UNNAMED, ATTRIBUTE, KEY, INDEX, NAMESPACE, CLOSURE_CELL } Link;

typedef struct {
    PyObject *object, *key;
    Py_ssize_t position;
} Child;

/* Where a root or a path step leads now. All NULL if it leads nowhere. */
typedef struct {
    PyObject *object;
    PyObject *parent;
    RunningFrame *frame;
    bool is_temporaries, is_from_lists;
} Place;

typedef struct {
    FramePlace frame; /* its thread, depth and code are known beforehand */
    RootKind kind;
    Py_ssize_t root;
} SoughtFrame;

/* An address that may be stale. It is used only once the collector is found to track an object there. */
typedef struct {
    PyObject *address;
    bool is_confirmed;
} Guess;

typedef struct {
    Layouts layouts;
    Column places, children, frames, guesses;
    size_t unconfirmed;
    Py_ssize_t listed; /* the place whose children these are */
    Child moved;       /* what `find_moved_attribute` found last */
    Deadline deadline;
} Follower;

static int add_child(PyObject *object, Py_ssize_t position, PyObject *key, void *context) {
    Column *children = context;
    Child *child = column_add(children, sizeof *child);
    if (child) *child = (Child){object, key, position};
    return !child || COUNT(*children, Child) >= MOST_CHILDREN;
}

static int add_guess(PyObject *address, Py_ssize_t position, PyObject *key, void *context) {
    Guess *guess = column_add(&((Follower *)context)->guesses, sizeof *guess);
    if (guess) guess->address = address;
    return !guess;
}

/* If an address is listed twice, this returns the same entry each time. */
static Guess *guess_at(const Follower *follower, PyObject *address) {
    size_t count = COUNT(follower->guesses, Guess);
    return count ? bsearch(&(Guess){.address = address}, follower->guesses.data, count, sizeof(Guess), by_address) : NULL;
}

static bool is_confirmed(const Follower *follower, PyObject *address) {
    const Guess *guess = guess_at(follower, address);
    return guess && guess->is_confirmed;
}

static int confirm(PyObject *object, void *context) {
    Follower *follower = context;
    Guess *guess = guess_at(follower, object);
    if (guess) guess->is_confirmed = true, follower->unconfirmed--;
    return !follower->unconfirmed || is_late(&follower->deadline);
}

static void confirm_guesses(Follower *follower) {
    if (!(follower->unconfirmed = COUNT(follower->guesses, Guess))) return;
    qsort(follower->guesses.data, follower->unconfirmed, sizeof(Guess), by_address);
    each_tracked(confirm, follower);
}

static int add_if_confirmed(PyObject *object, Py_ssize_t position, PyObject *key, void *context) {
    Follower *follower = context;
    return is_confirmed(follower, object) && add_child(object, position, NULL, &follower->children);
}

static void list_children(Follower *follower, Py_ssize_t parent) {
    const Place *place = &ITEMS(follower->places, Place)[parent];
    if (follower->listed == parent) return;
    follower->listed = parent;
    follower->children.size = 0;
    if (place->is_temporaries) frame_each_temporary(place->frame, add_if_confirmed, follower);
    else if (place->frame) frame_each_local(place->frame, add_child, &follower->children);
    else if (place->object)
        each_child(place->object, place->is_from_lists, layout_of(&follower->layouts, Py_TYPE(place->object)),
                   add_child, &follower->children);
}

/* Finds the child that a step meant. For a variable or attribute the position wins, since it may have a new value. For
 * a container's entry the address wins, since it may have moved. */
static const Child *find_child(const Follower *follower, bool are_entries, Py_ssize_t position,
                               PyObject *address, PyTypeObject *type) {
    const Child *same_object = NULL, *same_position = NULL;
    for (size_t at = 0; at < COUNT(follower->children, Child); at++) {
        const Child *child = &ITEMS(follower->children, Child)[at];
        if (child->object != address && (child->position != position || position == NO_POSITION)) continue;
        if (Py_TYPE(child->object) != type) continue;
        if (child->object == address && child->position == position) return child;
        if (child->object == address && !same_object) same_object = child;
        if (child->object != address && !same_position) same_position = child;
    }
    return same_object && (are_entries || !same_position) ? same_object : same_position;
}

/* Since 3.11 an instance refers to its attributes directly, until `vars`, `copy` or `pickle` asks for its `__dict__`.
 * If that happened after the copy, they are now one step further away. */
static const Child *find_moved_attribute(Follower *follower, PyObject *owner, PyObject *address, PyTypeObject *type) {
    PyObject *dict = namespace_of(owner), *key, *value;
    for (Py_ssize_t next = 0; dict && PyDict_Check(dict) && next < MOST_CHILDREN && PyDict_Next(dict, &next, &key, &value);)
        if (value == address && Py_TYPE(value) == type) {
            follower->moved = (Child){value, key, NO_POSITION};
            return &follower->moved;
        }
    return NULL;
}

/* A key as plain data. Unless it is a number, a string or a tuple of those, it becomes its type and address. */
static PyObject *plain_key(PyObject *key, bool is_part) {
    if (PyUnicode_CheckExact(key)) return text_copy(key);
    if (key == Py_None || PyBool_Check(key) || PyLong_CheckExact(key) || PyFloat_CheckExact(key))
        return Py_NewRef(key);
    if (is_part || !PyTuple_CheckExact(key))
        return Py_BuildValue("[NK]", type_name(Py_TYPE(key)), (unsigned long long)(uintptr_t)key);
    PyObject *parts = PyTuple_New(Py_MIN(PyTuple_GET_SIZE(key), MOST_KEY_PARTS));
    for (Py_ssize_t at = 0; parts && at < PyTuple_GET_SIZE(parts); at++) {
        PyObject *part = plain_key(PyTuple_GET_ITEM(key, at), true);
        if (part) PyTuple_SET_ITEM(parts, at, part);
        else Py_CLEAR(parts);
    }
    return parts;
}

typedef struct {
    PyObject *value;
    const char *name;
} NameSearch;

static int is_sought(const char *name, PyObject *value, void *context) {
    NameSearch *search = context;
    if (value == search->value) search->name = name;
    return value == search->value;
}

static PyObject *link_to(const Place *place, const Child *child) {
    PyObject *parent = place->object, *key = child->key, *value;
    RunningFrame *frame = parent && is_generator(parent) ? generator_frame(parent) : place->frame;
    if (frame) {
        PyObject *name = place->is_temporaries ? NULL : frame_local_name(frame, child->position);
        return name ? Py_BuildValue("iN", ATTRIBUTE, text_copy(name)) : Py_BuildValue("is", UNNAMED, NULL);
    }
    if (key) return Py_BuildValue("iN", PyDict_CheckExact(parent) ? KEY : ATTRIBUTE, plain_key(key, false));
    PyObject *function = place->parent;
    if (function && has_code(function) && PyFunction_GET_CLOSURE(function) == parent) {
        PyObject *names = PyObject_GetAttrString(PyFunction_GET_CODE(function), "co_freevars");
        PyObject *name = names ? PyTuple_GetItem(names, child->position) : NULL;
        PyObject *link = name ? Py_BuildValue("iO", CLOSURE_CELL, name) : NULL;
        Py_XDECREF(names);
        return link;
    }
    if (PyList_CheckExact(parent) || PyTuple_CheckExact(parent))
        return Py_BuildValue("in", INDEX, child->position);
    if (child->object == namespace_of(parent)) return Py_BuildValue("is", NAMESPACE, NULL);
    NameSearch search = {child->object, NULL};
    if (each_direct_attribute(parent, is_sought, &search)) return Py_BuildValue("is", ATTRIBUTE, search.name);
    for (Py_ssize_t next = 0; PyDict_Check(parent) && next < MOST_CHILDREN && PyDict_Next(parent, &next, &key, &value);)
        if (value == child->object) return Py_BuildValue("iN", KEY, plain_key(key, false));
    if (!strcmp(Py_TYPE(parent)->tp_name, "collections.deque")) /* since 3.12 it lists its type first */
        return Py_BuildValue("in", INDEX, child->position - FIRST_FIELD_POSITION * (PY_VERSION_HEX >= 0x030C0000));
    return Py_BuildValue("is", UNNAMED, NULL);
}

typedef struct {
    const Layouts *layouts;
    PyObject *numbers, *lengths, *methods;
} Members;

static int note_member(const char *name, PyObject *value, void *context) {
    Members *members = context;
    if (PyLong_CheckExact(value) || PyFloat_CheckExact(value) || PyBool_Check(value))
        return PyDict_SetItemString(members->numbers, name, value);
    if (has_code(value) && strcmp(name, "__init__")) {
        PyObject *names = ((PyCodeObject *)PyFunction_GET_CODE(value))->co_names;
        for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(names); at++)
            if (!PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(names, at), "len"))
                return PyList_Append(members->methods, names);
    }
    Py_ssize_t length = figures_of(value, layout_of(members->layouts, Py_TYPE(value))).length;
    if (length < 0) return 0;
    PyObject *number = PyLong_FromSsize_t(length);
    int failed = !number || PyDict_SetItemString(members->lengths, name, number);
    Py_XDECREF(number);
    return failed;
}

static int note_members(PyObject *dict, Members *members) {
    PyObject *key, *value;
    for (Py_ssize_t next = 0; dict && PyDict_Check(dict) && next < 1000 && PyDict_Next(dict, &next, &key, &value);)
        if (PyUnicode_CheckExact(key) && PyUnicode_IS_COMPACT_ASCII(key) &&
            note_member(PyUnicode_DATA(key), value, members))
            return 1;
    return 0;
}

/* The attributes that may tell a buffer's count and capacity: see `Members` in heap.py. */
static PyObject *members_of(PyObject *object, const Layouts *layouts) {
    Members members = {layouts, PyDict_New(), PyDict_New(), PyList_New(0)};
    PyObject *result = Py_BuildValue("NNN", members.numbers, members.lengths, members.methods);
    PyObject *order = Py_TYPE(object)->tp_mro;
    bool failed = !result;
    for (Py_ssize_t at = order ? PyTuple_GET_SIZE(order) : 0; !failed && at--;) {
        PyTypeObject *base = (PyTypeObject *)PyTuple_GET_ITEM(order, at);
        failed = base->tp_flags & Py_TPFLAGS_HEAPTYPE && note_members(base->tp_dict, &members);
    }
    if (failed || note_members(PyDict_CheckExact(object) ? object : namespace_of(object), &members) ||
        each_direct_attribute(object, note_member, &members))
        Py_CLEAR(result);
    return result;
}

static PyObject *step_row(const Follower *follower, const Place *parent, const Child *child, bool wants_members) {
    PyObject *object = child->object;
    Figures figures = figures_of(object, layout_of(&follower->layouts, Py_TYPE(object)));
    RunningFrame *frame = is_generator(object) ? generator_frame(object) : NULL;
    PyCodeObject *code = frame ? frame_code(frame) : NULL;
    return Py_BuildValue(
        "KNnnnKiiNNN", (unsigned long long)(uintptr_t)object, link_to(parent, child), figures.length,
        figures.capacity, figures.buffer_bytes, (unsigned long long)figures.data, figures.on_device,
        figures.has_graph,
        code ? Py_BuildValue("NN", text_copy(code->co_filename), text_copy(code->co_name)) : Py_NewRef(Py_None),
        wants_members ? members_of(object, &follower->layouts) : Py_NewRef(Py_None),
        elements_of(object, layout_of(&follower->layouts, Py_TYPE(object))));
}

static int by_frame(const void *first, const void *second) {
    const FramePlace *a = &((const SoughtFrame *)first)->frame, *b = &((const SoughtFrame *)second)->frame;
    if (a->thread != b->thread) return a->thread > b->thread ? 1 : -1;
    return (a->depth > b->depth) - (a->depth < b->depth);
}

static int match_frame(const FramePlace *frame, void *context) {
    Follower *follower = context;
    const SoughtFrame key = {.frame = *frame}, *first = ITEMS(follower->frames, SoughtFrame);
    const SoughtFrame *end = first + COUNT(follower->frames, SoughtFrame);
    const SoughtFrame *sought = bsearch(&key, first, (size_t)(end - first), sizeof key, by_frame);
    while (sought && sought > first && !by_frame(sought - 1, &key)) sought--; /* one frame has up to three roots */
    for (; sought && sought < end && !by_frame(sought, &key); sought++) {
        Place *place = &ITEMS(follower->places, Place)[sought->root];
        if (sought->frame.code != frame->code) continue;
        if (sought->kind == GLOBALS_ROOT) place->object = frame->globals;
        else *place = (Place){.frame = frame->frame, .is_temporaries = sought->kind == TEMPORARIES_ROOT};
        if (place->is_temporaries) frame_each_temporary(frame->frame, add_guess, follower);
    }
    return is_late(&follower->deadline);
}

static bool note_root(Follower *follower, PyObject *modules, PyObject *root, Py_ssize_t number) {
    PyObject *name;
    SoughtFrame given = {.root = number};
    Place *place = &ITEMS(follower->places, Place)[number];
    if (!PyArg_ParseTuple(root, "iUklK", &given.kind, &name, &given.frame.thread, &given.frame.depth, &given.frame.code))
        return false;
    if (given.kind == MODULE_ROOT) {
        place->object = module_namespace(modules, name);
    } else if (given.kind == GARBAGE_ROOT) { /* the `code` field holds the object's address */
        *place = (Place){.object = (PyObject *)given.frame.code, .is_from_lists = true};
        add_guess(place->object, 0, NULL, follower);
    } else {
        SoughtFrame *sought = column_add(&follower->frames, sizeof *sought);
        if (sought) *sought = given;
    }
    return true;
}

/* One pass over the frames and one along the collector's lists serve all the roots. */
static bool find_roots(Follower *follower, PyObject *modules, PyObject *roots) {
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(roots); at++)
        if (!note_root(follower, modules, PyList_GET_ITEM(roots, at), at)) return false;
    if (follower->frames.size) {
        qsort(follower->frames.data, COUNT(follower->frames, SoughtFrame), sizeof(SoughtFrame), by_frame);
        each_frame(match_frame, follower);
    }
    confirm_guesses(follower);
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(roots); at++) {
        Place *place = &ITEMS(follower->places, Place)[at];
        if (place->is_from_lists && !is_confirmed(follower, place->object)) place->object = NULL;
    }
    return true;
}

static const Child *take_step(Follower *follower, Py_ssize_t parent, Py_ssize_t position, PyObject *address, PyTypeObject *type) {
    list_children(follower, parent);
    PyObject *owner = ITEMS(follower->places, Place)[parent].object;
    bool are_entries = owner && !PyDict_CheckExact(owner) &&
                       figures_of(owner, layout_of(&follower->layouts, Py_TYPE(owner))).length >= 0;
    const Child *child = find_child(follower, are_entries, position, address, type);
    if (!owner || !follower->children.size || (child && child->object == address)) return child;
    const Child *moved = find_moved_attribute(follower, owner, address, type);
    return moved ? moved : child;
}

/* Steps that there is no time for lead nowhere. Finding the roots gets only half the time, to leave some for steps. */
static PyObject *follow_all(Follower *follower, PyObject *modules, PyObject *roots, PyObject *steps) {
    Py_ssize_t root_count = PyList_GET_SIZE(roots), count = root_count + PyList_GET_SIZE(steps);
    Place *places = column_add(&follower->places, (size_t)(count + 1) * sizeof *places);
    if (!places) return PyErr_NoMemory();
    double end = thread_seconds() + LONGEST_SEARCH_SECONDS;
    follower->deadline = deadline_in(LONGEST_SEARCH_SECONDS / 2);
    if (!find_roots(follower, modules, roots)) return NULL;

    PyObject *rows = PyList_New(0);
    for (Py_ssize_t at = root_count; rows && at < count; at++) {
        Py_ssize_t parent, position;
        PyObject *address;
        PyTypeObject *type;
        int wants_members;
        if (!PyArg_ParseTuple(PyList_GET_ITEM(steps, at - root_count), "nnKKp", &parent, &position,
                              &address, &type, &wants_members))
            return Py_DECREF(rows), NULL;
        if (parent < 0 || parent >= at)
            return Py_DECREF(rows), PyErr_Format(PyExc_ValueError, "a step must come after its parent");
        const Child *child = thread_seconds() < end ? take_step(follower, parent, position, address, type) : NULL;
        if (child) places[at] = (Place){.object = child->object, .parent = places[parent].object, .is_from_lists = places[parent].is_temporaries};
        if (!append_new(rows, child ? step_row(follower, &places[parent], child, wants_members) : Py_NewRef(Py_None)))
            Py_CLEAR(rows);
    }
    return rows;
}

PyObject *follow(PyObject *self, PyObject *arguments) {
    Follower follower = {.listed = -1};
    PyObject *modules, *roots, *steps, *question = NULL, *result;
    if (!PyArg_ParseTuple(arguments, "O!O&O!O!|O", &PyDict_Type, &modules, layouts_parse, &follower.layouts,
                          &PyList_Type, &roots, &PyList_Type, &steps, &question))
        return NULL;
    WITHOUT_COLLECTIONS(result = follow_all(&follower, modules, roots, steps));
    if (result && question) {
        Py_ssize_t count = PyList_GET_SIZE(roots) + PyList_GET_SIZE(steps);
        PyObject *last = count ? Py_XNewRef(ITEMS(follower.places, Place)[count - 1].object) : NULL;
        Py_SETREF(result, last ? PyObject_CallOneArg(question, last) : Py_NewRef(Py_None));
        Py_XDECREF(last);
    }
    column_free(&follower.places);
    column_free(&follower.children);
    column_free(&follower.frames);
    column_free(&follower.guesses);
    return result;
}
