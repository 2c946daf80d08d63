/* Our own threads, and the address space that we take. */
#ifndef LEAKWATCH_THREADS_H
#define LEAKWATCH_THREADS_H

#include "heap.h"

#pragma GCC visibility push(hidden)

bool threads_init(void);
/* `function` must call `thread_begin` first, and `thread_end` last. */
bool thread_start(pthread_t *thread, void *(*function)(void *), void *argument);
void thread_begin(void);
void thread_end(void);
bool start_python_thread(PyObject *function); /* needs the GIL */
size_t own_address_space(void);

#pragma GCC visibility pop
#endif
