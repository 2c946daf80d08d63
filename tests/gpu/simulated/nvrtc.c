// NVRTC, with which PyTorch compiles some kernels on first use, such as that of `lgamma`.
#include <stdlib.h>

// Keeps the empty kernels out of the user's cache, where a run on a real GPU might find them.
__attribute__((constructor)) static void disable_kernel_cache(void) {
    setenv("USE_PYTORCH_KERNEL_CACHE", "0", 1);
}

int nvrtcVersion(int *major, int *minor) {
    *major = MAJOR_VERSION;
    *minor = 0;
    return 0;
}

int nvrtcGetPTXSize(void *program, size_t *bytes) {
    *bytes = 1;
    return 0;
}

int nvrtcGetCUBINSize(void *program, size_t *bytes) { return nvrtcGetPTXSize(program, bytes); }
