/* Reads an instance's attributes in place. Since 3.11, asking for `__dict__` creates one, which writes to the instance
 * and slows down every later use of its attributes. */
#define Py_BUILD_CORE_MODULE 1
#include "heap.h"

#include <structmember.h>
#if PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_dict.h>
#include <internal/pycore_object.h>

static bool is_managed(PyObject *object) { return Py_TYPE(object)->tp_flags & Py_TPFLAGS_MANAGED_DICT; }

/* An instance has either inline values, whose names are kept by its class, or a dict. This gives both. */
static PyObject *managed_dict(PyObject *object, PyDictValues **values) {
#if PY_VERSION_HEX >= 0x030D0000
    bool is_inline = Py_TYPE(object)->tp_flags & Py_TPFLAGS_INLINE_VALUES;
    *values = is_inline && _PyObject_InlineValues(object)->valid ? _PyObject_InlineValues(object) : NULL;
    return (PyObject *)_PyObject_ManagedDictPointer(object)->dict;
#elif PY_VERSION_HEX >= 0x030C0000
    PyDictOrValues either = *_PyObject_DictOrValuesPointer(object);
    *values = _PyDictOrValues_IsValues(either) ? _PyDictOrValues_GetValues(either) : NULL;
    return *values ? NULL : _PyDictOrValues_GetDict(either);
#else
    *values = *_PyObject_ValuesPointer(object);
    return *_PyObject_ManagedDictPointer(object);
#endif
}

static int each_inline_value(PyObject *object, VisitAttribute visit, void *context) {
    PyDictValues *values = NULL;
    if (is_managed(object)) managed_dict(object, &values);
    if (!values) return 0;
    PyDictKeysObject *keys = ((PyHeapTypeObject *)Py_TYPE(object))->ht_cached_keys;
    Py_ssize_t count = keys->dk_nentries;
#if PY_VERSION_HEX >= 0x030D0000
    count = Py_MIN(count, values->capacity);
#endif
    for (Py_ssize_t at = 0; at < count; at++) {
        const char *name = PyUnicode_AsUTF8(DK_UNICODE_ENTRIES(keys)[at].me_key);
        if (!name) PyErr_Clear();
        if (name && values->values[at] && visit(name, values->values[at], context)) return 1;
    }
    return 0;
}
#endif

/* Whether all of a dict's keys are strings, without reading them. False where Python does not record it. */
bool has_string_keys(PyObject *dict) {
#if PY_VERSION_HEX >= 0x030B0000
    return DK_IS_UNICODE(((PyDictObject *)dict)->ma_keys);
#else
    return false;
#endif
}

/* The dict of an instance's or a class's attributes, or NULL. */
PyObject *namespace_of(PyObject *object) {
#if PY_VERSION_HEX >= 0x030B0000
    PyDictValues *values;
    if (is_managed(object)) return managed_dict(object, &values);
#endif
    PyObject **place = _PyObject_GetDictPtr(object);
    return place ? *place : NULL;
}

/* Visits the attributes that are not in a dict: inline values, `__slots__` and a native type's members. */
int each_direct_attribute(PyObject *object, VisitAttribute visit, void *context) {
#if PY_VERSION_HEX >= 0x030B0000
    if (each_inline_value(object, visit, context)) return 1;
#endif
    for (PyTypeObject *type = Py_TYPE(object); type; type = type->tp_base) {
        for (const PyMemberDef *member = type->tp_members; member && member->name; member++) {
            if (member->type != T_OBJECT && member->type != T_OBJECT_EX) continue;
            PyObject *value = *(PyObject **)((char *)object + member->offset);
            if (value && visit(member->name, value, context)) return 1;
        }
    }
    if (!PyFunction_Check(object)) return 0;
    PyObject *defaults = PyFunction_GET_DEFAULTS(object), *named = PyFunction_GET_KW_DEFAULTS(object);
    return (defaults && visit("__defaults__", defaults, context)) ||
           (named && visit("__kwdefaults__", named, context));
}
