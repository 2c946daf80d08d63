/* What the unwinder's two files share. */
#ifndef LEAKWATCH_UNWIND_H
#define LEAKWATCH_UNWIND_H

#include "sampler.h"

#include <sys/types.h>

#pragma GCC visibility push(hidden)

/* Reads this process's memory through the kernel, which answers a bad address with an error. */
typedef struct {
    pid_t pid;
    bool has_failed; /* after a failure, every read gives zeros */
    uintptr_t position, window_start, window_end;
    uint8_t window[256];
} Reader;

uint64_t read_unsigned(Reader *reader, size_t size);

/* How to get from a frame to its caller's. The caller's stack pointer, DWARF's "canonical frame address", is at an
 * offset from one of two registers. The return address and frame pointer are saved at offsets from that. */
typedef union {
    struct {
        uint64_t is_from_frame_pointer : 1;
        int64_t offset : 23;
        int64_t return_address_at : 20; /* 0 where the stack ends, or cannot be followed */
        int64_t frame_pointer_at : 20;  /* 0 if it is unchanged */
    };
    uint64_t bits;
} UnwindRule;

UnwindRule unwind_rule_at(Reader *reader, uintptr_t eh_frame_header, uintptr_t address);

#pragma GCC visibility pop
#endif
