// The state of the simulated devices, which all the stand-in libraries share.
#pragma once

#include <stdbool.h>
#include <stddef.h>

// Stands in place of a device's index, for pinned memory.
#define HOST (-1)

int device_count(void);
size_t device_total_bytes(void);
size_t device_free_bytes(int device);

// As in CUDA, a device has no context until a call needs one.
void device_create_context(int device);
bool device_has_context(int device);

// Returns NULL if there is no room.
void *device_allocate(int device, size_t bytes);
void device_release(void *address);
// Returns false if the address is in no allocation.
bool device_find_owner(const void *address, int *device);
