/* As the libcuda.so in the CUDA toolkit's stubs folder, which is only for linking: it fails with CUDA_ERROR_STUB_LIBRARY. */
int cuInit(unsigned flags) { return 34; }
