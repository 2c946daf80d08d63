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
bool start_python_thread(PyObject *function);
/* For a thread of ours that has no GIL. `choose_function` is called with it, and gives a new reference or NULL. */
void become_python_thread(PyObject *(*choose_function)(void));
/* In a worker that has yet to be entered, starts the thread that will be the watch's. A hook may call this. */
void invitation_await(void); /* needs the GIL */
/* For a worker with no thread yet, which hooks no library that it has loaded since it began, and so may miss any rise. */
void recorder_wake_if_grown(void);
size_t own_address_space(void);

#pragma GCC visibility pop
#endif
