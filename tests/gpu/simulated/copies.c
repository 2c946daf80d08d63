// The CUDA runtime's copies, which decide what values a program sees. A device stores nothing, so
// whatever is read from it is made up, in a way that lets training code carry on:
//
// - A few bytes that a thread has just written come back intact. Frameworks pass sizes that way.
// - Otherwise a single byte is 1, so that checks such as `torch.isfinite(x).all()` pass.
// - Anything else is 0.
#include <cuda_runtime_api.h>
#include <string.h>

#include "device.h"

static _Thread_local struct {
    const void *destination;
    size_t bytes;
    unsigned char content[64];  // enough for a shape of eight dimensions
} latest_write;

static bool is_on_device(const void *address) {
    int owner;
    return device_find_owner(address, &owner) && owner != HOST;
}

static void write_to_device(void *destination, const void *source, size_t bytes) {
    if (bytes > sizeof latest_write.content) return;
    latest_write.destination = destination;
    latest_write.bytes = bytes;
    memcpy(latest_write.content, source, bytes);
}

static void read_from_device(void *destination, const void *source, size_t bytes) {
    if (source == latest_write.destination && bytes == latest_write.bytes) {
        memcpy(destination, latest_write.content, bytes);
    } else {
        memset(destination, bytes == 1 ? 1 : 0, bytes);
    }
}

cudaError_t cudaMemcpy(void *destination, const void *source, size_t bytes,
                       enum cudaMemcpyKind kind) {
    if (kind == cudaMemcpyDeviceToDevice) return cudaSuccess;
    bool is_write = is_on_device(destination), is_read = is_on_device(source);
    if (is_write && !is_read) write_to_device(destination, source, bytes);
    if (is_read && !is_write) read_from_device(destination, source, bytes);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *destination, const void *source, size_t bytes,
                            enum cudaMemcpyKind kind, cudaStream_t stream) {
    return cudaMemcpy(destination, source, bytes, kind);
}
