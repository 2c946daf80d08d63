/* Reads the interpreter's frames in place. The public API would create frame objects, which
 * needs the GIL and can start a collection in the middle of a realloc. */
#define Py_BUILD_CORE_MODULE 1
#include <Python.h>
#include <frameobject.h>

#include "sampler.h"

#if PY_VERSION_HEX >= 0x030E0000 || defined(Py_GIL_DISABLED)
#error "the sampler knows the frames of CPython 3.10 to 3.13, with the GIL"
#elif PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_frame.h>
typedef _PyInterpreterFrame RawFrame;
#define OUTER(frame) ((frame)->previous)
#define OFFSET(frame) _PyInterpreterFrame_LASTI(frame)
#define INCOMPLETE(frame) _PyFrame_IsIncomplete(frame)
#define RAW(object) ((object)->f_frame)
#define LOCALS(frame) ((frame)->localsplus)
#else
typedef PyFrameObject RawFrame;
#define OUTER(frame) ((frame)->f_back)
#define OFFSET(frame) ((frame)->f_lasti)
#define INCOMPLETE(frame) false
#define RAW(object) (object)
#define LOCALS(frame) ((frame)->f_localsplus)
#endif

#if PY_VERSION_HEX >= 0x030D0000
#define INNERMOST(state) ((state)->current_frame)
#define CODE(frame) ((PyCodeObject *)(frame)->f_executable)
#define FINALIZING() Py_IsFinalizing()
#else
#define CODE(frame) ((frame)->f_code)
#define FINALIZING() _Py_IsFinalizing()
#if PY_VERSION_HEX >= 0x030B0000
#define INNERMOST(state) ((state)->cframe ? (state)->cframe->current_frame : NULL)
#else
#define INNERMOST(state) ((state)->frame)
#endif
#endif

static Text text_of(PyObject *string) {
    return (Text){PyUnicode_DATA(string), (int32_t)PyUnicode_GET_LENGTH(string),
                  (int32_t)PyUnicode_KIND(string)};
}

static uint64_t mix(uint64_t key, uint64_t value) {
    key = spread(key ^ value);
    return key ^ (key >> 29);
}

/* A code object's address gets reused, so the key takes in its name, place and file's ending. */
uint64_t stack_frame_key(const Stack *stack, int index) {
    PyCodeObject *code = stack->frames[index].code;
    Text file = text_of(code->co_filename);
    size_t size = (size_t)file.length * (size_t)file.kind;
    uint64_t ending = size;
    if (size >= sizeof ending) memcpy(&ending, (const char *)file.data + size - 8, 8);
    uint64_t key = mix((uintptr_t)code, (uint64_t)((PyASCIIObject *)code->co_name)->hash);
    key = mix(key, (uintptr_t)code->co_filename ^ spread(ending));
    return mix(key, (uint64_t)code->co_firstlineno << 32 | (uint32_t)stack->frames[index].offset);
}

/* A thread's own frames stand still while it is in a hook, whether or not it has the GIL. */
void stack_capture(Stack *stack) {
    stack->depth = 0;
    stack->key = 0;
    /* At shutdown the states of daemon threads are freed while those threads still run. */
    PyThreadState *state = FINALIZING() ? NULL : PyGILState_GetThisThreadState();
    if (!state) return;
    for (RawFrame *frame = INNERMOST(state); frame && stack->depth < MAX_DEPTH;
         frame = OUTER(frame)) {
        if (INCOMPLETE(frame)) continue;
        stack->frames[stack->depth].code = CODE(frame);
        stack->frames[stack->depth].offset = OFFSET(frame);
        stack->key = mix(stack->key, stack_frame_key(stack, stack->depth++));
    }
}

void stack_describe(const Stack *stack, int index, Frame *frame) {
    PyCodeObject *code = stack->frames[index].code;
    frame->file = text_of(code->co_filename);
    frame->function = text_of(code->co_name);
    /* Offsets count two-byte instructions. */
    frame->line = PyCode_Addr2Line(code, stack->frames[index].offset * 2);
}

/* Before 3.13, `f_locals` leaves a copy of the locals on the frame, which keeps them alive. */
PyObject *frame_local(PyFrameObject *frame, Py_ssize_t index) {
    PyObject *value = LOCALS(RAW(frame))[index];
    return Py_NewRef(value ? value : Py_None);
}

Py_ssize_t frame_local_count(PyFrameObject *frame) {
    PyCodeObject *code = CODE(RAW(frame));
#if PY_VERSION_HEX >= 0x030B0000
    return code->co_nlocalsplus;
#else
    return code->co_nlocals + PyTuple_GET_SIZE(code->co_cellvars) +
           PyTuple_GET_SIZE(code->co_freevars);
#endif
}
