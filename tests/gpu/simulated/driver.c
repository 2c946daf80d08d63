// The CUDA driver's calls for contexts and for expandable segments.
#include <cuda.h>

#include "device.h"

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
    if (device < 0 || device >= device_count()) return CUDA_ERROR_INVALID_DEVICE;
    *flags = 0;
    *is_active = device_has_context(device);
    return CUDA_SUCCESS;
}

// PyTorch only checks that there is one.
CUresult cuCtxGetCurrent(CUcontext *context) {
    static char placeholder;
    *context = (CUcontext)&placeholder;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = "error in the simulated driver";
    return CUDA_SUCCESS;
}

// Expandable segments are not simulated. Older releases of PyTorch look these up all the same, when
// they run out of memory.
#define UNSUPPORTED(name, ...) \
    CUresult name(__VA_ARGS__) { return CUDA_ERROR_NOT_SUPPORTED; }

UNSUPPORTED(cuMemAddressReserve, CUdeviceptr *start, size_t bytes, size_t alignment,
            CUdeviceptr hint, unsigned long long flags)
UNSUPPORTED(cuMemAddressFree, CUdeviceptr start, size_t bytes)
UNSUPPORTED(cuMemCreate, CUmemGenericAllocationHandle *handle, size_t bytes,
            const CUmemAllocationProp *properties, unsigned long long flags)
UNSUPPORTED(cuMemRelease, CUmemGenericAllocationHandle handle)
UNSUPPORTED(cuMemMap, CUdeviceptr start, size_t bytes, size_t offset,
            CUmemGenericAllocationHandle handle, unsigned long long flags)
UNSUPPORTED(cuMemUnmap, CUdeviceptr start, size_t bytes)
UNSUPPORTED(cuMemSetAccess, CUdeviceptr start, size_t bytes, const CUmemAccessDesc *access,
            size_t count)
