// NVML, the library behind nvidia-smi. PyTorch counts devices with it, and asks it who is using a
// device that has run out of memory. Older releases fail at that point if it is missing.
#include "device.h"

enum { SUCCESS = 0, NOT_SUPPORTED = 3 };

int nvmlInit(void) { return SUCCESS; }
int nvmlInit_v2(void) { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = (unsigned)device_count();
    return SUCCESS;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, void **handle) {
    *handle = NULL;
    return SUCCESS;
}

// The list is empty, as it often is inside a container.
int nvmlDeviceGetComputeRunningProcesses(void *handle, unsigned *count, void *processes) {
    *count = 0;
    return SUCCESS;
}

// PyTorch requires these to exist, though it calls them only for links between devices.
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
int nvmlSystemGetCudaDriverVersion_v2(void) { return NOT_SUPPORTED; }
