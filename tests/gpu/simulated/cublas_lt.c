// cuBLASLt, which multiplies matrices for linear layers. Its header comes only in a wheel of
// hundreds of megabytes, so its types appear here as plain pointers.

// PyTorch gives up if no algorithm is on offer.
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c,
                                   void *d, void *preference, int wanted, void *algorithms,
                                   int *algorithm_count) {
    *algorithm_count = 1;
    return 0;
}
