/* The starter uses only the limited API, so that one build serves every supported Python. */
#ifndef LEAKWATCH_STARTER_H
#define LEAKWATCH_STARTER_H

#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include <stdbool.h>

/* These need the GIL. */
void postpone_collections(void);
void resume_collections(void);
PyObject *new_resume_function(void);

#endif
