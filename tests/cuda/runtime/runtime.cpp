// A stand-in for the part of libcudart that PyTorch calls, over the stand-in driver.
//
// Memory, copies, fills, streams, events and graphs go to the driver, whose codes are the
// runtime's too. A kernel takes its place in its stream, and computes nothing.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>
#include <utility>

#include "../stand_in/stand_in.h"

namespace {

constexpr int MAX_GPUS = 16;

thread_local cudaError_t last_error;
// PyTorch asks for it at every allocation, where the real runtime answers without the driver.
thread_local int current_gpu;

cudaError_t outcome(CUresult code) {
    const auto error = static_cast<cudaError_t>(code);
    if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
    return error;
}

CUresult start() {
    static const CUresult started = cuInit(0);
    return started;
}

// Null if there is no such GPU.
CUcontext primary_context(int gpu) {
    static std::array<CUcontext, MAX_GPUS> contexts;
    static std::array<std::once_flag, MAX_GPUS> retained;
    if (gpu < 0 || gpu >= MAX_GPUS || start() != CUDA_SUCCESS) return nullptr;
    std::call_once(retained[gpu], [&] { cuDevicePrimaryCtxRetain(&contexts[gpu], gpu); });
    return contexts[gpu];
}

// As the real runtime does, gives a thread a context when it first needs one.
void enter() {
    thread_local bool entered;
    if (!entered) entered = cuCtxSetCurrent(primary_context(current_gpu)) == CUDA_SUCCESS;
}

CUdeviceptr on_gpu(const void *pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

CUresult launch(cudaStream_t stream) { return cuMemsetD8Async(0, 0, 0, stream); }

CUresult copy(void *target, const void *source, size_t size, cudaStream_t stream) {
    cudaPointerAttributes to, from;
    cudaPointerGetAttributes(&to, target);
    cudaPointerGetAttributes(&from, source);
    if (to.type != cudaMemoryTypeDevice) {
        return cuMemcpyDtoHAsync(target, on_gpu(source), size, stream);
    }
    if (from.type != cudaMemoryTypeDevice) {
        return cuMemcpyHtoDAsync(on_gpu(target), source, size, stream);
    }
    return cuMemcpyDtoDAsync(on_gpu(target), on_gpu(source), size, stream);
}

CUresult then_wait(CUresult queued) { return queued ? queued : cuStreamSynchronize(nullptr); }

CUresult free_after_all_work(void *pointer) {
    if (!pointer) return CUDA_SUCCESS;
    const CUresult waited = cuCtxSynchronize();
    return waited ? waited : cuMemFree(on_gpu(pointer));
}

CUresult missing_function() { return CUDA_ERROR_NOT_SUPPORTED; }

} // namespace

// Defines a function that makes a call to the driver, in the thread's context.
#define FORWARD(function, call) \
    cudaError_t function { return enter(), outcome(call); }
// Defines a function that only writes its results.
#define ANSWER(function, ...) \
    cudaError_t function { return __VA_ARGS__, cudaSuccess; }

extern "C" {

// Errors and versions.

cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
ANSWER(cudaDriverGetVersion(int *version), *version = CUDART_VERSION)
ANSWER(cudaRuntimeGetVersion(int *version), *version = CUDART_VERSION)

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult *status) {
    static void *const driver = dlopen("libcuda.so", RTLD_NOW);
    const char *settings = std::getenv("PYTORCH_CUDA_ALLOC_CONF");
    if (settings && std::strstr(settings, "expandable_segments:True")) {
        stand_in_set("careful mapping", 0);
    }
    *function = dlsym(driver, (std::string(name) + "_v2").c_str());
    if (!*function) *function = dlsym(driver, name);
    if (!*function) *function = reinterpret_cast<void *>(missing_function);
    if (status) *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

// GPUs.

cudaError_t cudaGetDeviceCount(int *count) {
    return outcome(start() ? start() : cuDeviceGetCount(count));
}

cudaError_t cudaSetDevice(int gpu) {
    const CUcontext context = primary_context(gpu);
    if (!context) return outcome(CUDA_ERROR_INVALID_DEVICE);
    current_gpu = gpu;
    return outcome(cuCtxSetCurrent(context));
}

// Those of an A100, but for the name and the memory.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *it, int gpu) {
    *it = {};
    it->major = 8, it->multiProcessorCount = 108, it->warpSize = 32, it->unifiedAddressing = 1;
    it->maxThreadsPerBlock = 1024, it->maxThreadsPerMultiProcessor = 2048;
    it->maxBlocksPerMultiProcessor = 32, it->l2CacheSize = 40 << 20;
    it->regsPerBlock = it->regsPerMultiprocessor = 65536;
    it->sharedMemPerBlock = 48 << 10, it->sharedMemPerBlockOptin = 163 << 10;
    it->sharedMemPerMultiprocessor = 164 << 10;
    it->maxThreadsDim[0] = it->maxThreadsDim[1] = 1024, it->maxThreadsDim[2] = 64;
    it->maxGridSize[0] = INT32_MAX, it->maxGridSize[1] = it->maxGridSize[2] = 65535;
    const CUresult named = start() ? start() : cuDeviceGetName(it->name, sizeof it->name, gpu);
    return outcome(named ? named : cuDeviceTotalMem(&it->totalGlobalMem, gpu));
}

ANSWER(cudaGetDevice(int *gpu), enter(), *gpu = current_gpu)
ANSWER(cudaDeviceGetAttribute(int *value, cudaDeviceAttr, int), *value = 1)
ANSWER(cudaDeviceGetStreamPriorityRange(int *least, int *greatest), *least = 0, *greatest = -5)
FORWARD(cudaDeviceSynchronize(), cuCtxSynchronize())
FORWARD(cudaDeviceCanAccessPeer(int *can, int gpu, int peer), cuDeviceCanAccessPeer(can, gpu, peer))
FORWARD(cudaDeviceEnablePeerAccess(int peer, unsigned flags),
        cuCtxEnablePeerAccess(primary_context(peer), flags))

// Memory.

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *it, const void *pointer) {
    CUpointer_attribute kinds[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    void *values[] = {&it->type, &it->device};
    it->devicePointer = it->hostPointer = const_cast<void *>(pointer);
    return enter(), outcome(cuPointerGetAttributes(2, kinds, values, on_gpu(pointer)));
}

FORWARD(cudaMemGetInfo(size_t *free, size_t *total), cuMemGetInfo(free, total))
FORWARD(cudaMalloc(void **pointer, size_t size),
        cuMemAlloc(reinterpret_cast<CUdeviceptr *>(pointer), size))
FORWARD(cudaFree(void *pointer), free_after_all_work(pointer))
FORWARD(cudaHostAlloc(void **pointer, size_t size, unsigned flags),
        cuMemHostAlloc(pointer, size, flags))
FORWARD(cudaFreeHost(void *pointer), cuMemFreeHost(pointer))
FORWARD(cudaMemsetAsync(void *target, int value, size_t size, cudaStream_t stream),
        cuMemsetD8Async(on_gpu(target), value, size, stream))
FORWARD(cudaMemset(void *target, int value, size_t size),
        cuMemsetD8Async(on_gpu(target), value, size, nullptr))
FORWARD(cudaMemcpyAsync(void *target, const void *source, size_t size, cudaMemcpyKind,
                        cudaStream_t stream),
        copy(target, source, size, stream))
FORWARD(cudaMemcpy(void *target, const void *source, size_t size, cudaMemcpyKind),
        then_wait(copy(target, source, size, nullptr)))
FORWARD(cudaMemcpyPeerAsync(void *target, int to, const void *source, int from, size_t size,
                            cudaStream_t stream),
        cuMemcpyPeerAsync(on_gpu(target), primary_context(to), on_gpu(source),
                          primary_context(from), size, stream))

// Streams and events.

FORWARD(cudaStreamCreate(cudaStream_t *stream), cuStreamCreate(stream, 0))
FORWARD(cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags),
        cuStreamCreate(stream, flags))
FORWARD(cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int),
        cuStreamCreate(stream, flags))
FORWARD(cudaStreamDestroy(cudaStream_t stream), cuStreamDestroy(stream))
FORWARD(cudaStreamQuery(cudaStream_t stream), cuStreamQuery(stream))
FORWARD(cudaStreamSynchronize(cudaStream_t stream), cuStreamSynchronize(stream))
FORWARD(cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags),
        cuStreamWaitEvent(stream, event, flags))
ANSWER(cudaStreamGetPriority(cudaStream_t, int *priority), *priority = 0)
FORWARD(cudaEventCreate(cudaEvent_t *event), cuEventCreate(event, 0))
FORWARD(cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags), cuEventCreate(event, flags))
FORWARD(cudaEventDestroy(cudaEvent_t event), cuEventDestroy(event))
FORWARD(cudaEventRecord(cudaEvent_t event, cudaStream_t stream), cuEventRecord(event, stream))
FORWARD(cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned),
        cuEventRecord(event, stream))
FORWARD(cudaEventQuery(cudaEvent_t event), cuEventQuery(event))
FORWARD(cudaEventSynchronize(cudaEvent_t event), cuEventSynchronize(event))
ANSWER(cudaEventElapsedTime(float *milliseconds, cudaEvent_t, cudaEvent_t), *milliseconds = 0)

// Graphs.

FORWARD(cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode),
        cuThreadExchangeStreamCaptureMode(reinterpret_cast<CUstreamCaptureMode *>(mode)))
FORWARD(cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode),
        cuStreamBeginCapture(stream, static_cast<CUstreamCaptureMode>(mode)))
FORWARD(cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph),
        cuStreamEndCapture(stream, graph))
FORWARD(cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status),
        cuStreamIsCapturing(stream, reinterpret_cast<CUstreamCaptureStatus *>(status)))
FORWARD(cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status,
                                 unsigned long long *id, cudaGraph_t *graph,
                                 const cudaGraphNode_t **ends, const cudaGraphEdgeData **edges,
                                 size_t *count),
        cuStreamGetCaptureInfo(stream, reinterpret_cast<CUstreamCaptureStatus *>(status),
                               reinterpret_cast<cuuint64_t *>(id), graph, ends,
                               reinterpret_cast<const CUgraphEdgeData **>(edges), count))
FORWARD(cudaGraphNodeGetDependencies(cudaGraphNode_t node, cudaGraphNode_t *earlier,
                                     cudaGraphEdgeData *edges, size_t *count),
        cuGraphNodeGetDependencies(node, earlier, reinterpret_cast<CUgraphEdgeData *>(edges),
                                   count))
FORWARD(cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count),
        cuGraphGetNodes(graph, nodes, count))
FORWARD(cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph,
                             unsigned long long flags),
        cuGraphInstantiateWithFlags(executable, graph, flags))
FORWARD(cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                      unsigned long long flags),
        cuGraphInstantiateWithFlags(executable, graph, flags))
FORWARD(cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream),
        cuGraphLaunch(executable, stream))
FORWARD(cudaGraphDestroy(cudaGraph_t graph), cuGraphDestroy(graph))
FORWARD(cudaGraphExecDestroy(cudaGraphExec_t executable), cuGraphExecDestroy(executable))

// Kernels.

ANSWER(__cudaGetKernel(const void **kernel, const void *function), *kernel = function)
FORWARD(__cudaLaunchKernel(cudaKernel_t, dim3, dim3, void **, size_t, cudaStream_t stream),
        launch(stream))
FORWARD(cudaLaunchKernel(const void *, dim3, dim3, void **, size_t, cudaStream_t stream),
        launch(stream))
FORWARD(cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *, void **),
        launch(config->stream))
ANSWER(cudaFuncSetAttribute(const void *, cudaFuncAttribute, int), void())
ANSWER(cudaFuncGetAttributes(cudaFuncAttributes *it, const void *), *it = {},
       it->maxThreadsPerBlock = 1024, it->ptxVersion = it->binaryVersion = 80)
ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *, int, size_t),
       *blocks = 1)
ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *, int,
                                                              size_t, unsigned),
       *blocks = 1)

} // extern "C"
