"""GPU memory. Nothing here imports a framework, starts CUDA, makes a context or waits for a device."""
