// The functions of cuBLAS that PyTorch and candle call to multiply matrices. They succeed and compute
// nothing, so that a model can be run for the memory that it takes.

#define SUCCEED(function) \
    extern "C" int function() { return 0; }

extern "C" int cublasCreate_v2(void **handle) { return *handle = new char, 0; }
extern "C" int cublasGetMathMode(void *, int *mode) { return *mode = 0; }
extern "C" int cublasGetPointerMode_v2(void *, int *mode) { return *mode = 0; }

// Finds one algorithm, and leaves it as the caller initialised it.
extern "C" int cublasLtMatmulAlgoGetHeuristic(void *, void *, void *, void *, void *, void *,
                                              void *, int, void *, int *found) {
    return *found = 1, 0;
}

SUCCEED(cublasDestroy_v2)
SUCCEED(cublasSetMathMode)
SUCCEED(cublasSetPointerMode_v2)
SUCCEED(cublasSetSmCountTarget)
SUCCEED(cublasSetStream_v2)
SUCCEED(cublasSetWorkspace_v2)
SUCCEED(cublasDgemmStridedBatched)
SUCCEED(cublasGemmEx)
SUCCEED(cublasGemmStridedBatchedEx)
SUCCEED(cublasLtMatmul)
SUCCEED(cublasSdot_v2)
SUCCEED(cublasSgemm_v2)
SUCCEED(cublasSgemmEx)
SUCCEED(cublasSgemmStridedBatched)
SUCCEED(cublasSgemv_v2)
