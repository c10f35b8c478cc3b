// What the released manual's fragments of C leave to the reader. `check` cuts the fragments out.
#include "expect.h"

// The stand-in's driver takes the place of CUDA's runtime.
int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int gpu);
int cuCtxSetCurrent(void *context);
int cuStreamCreate(void **stream, unsigned flags);
int cuStreamBeginCapture_v2(void *stream, int mode);
int cuStreamEndCapture(void *stream, void **graph);
enum { NON_BLOCKING = 1, cudaStreamCaptureModeThreadLocal = 1 };
#define cudaStreamBeginCapture(...) EXPECT(cuStreamBeginCapture_v2(__VA_ARGS__) == 0)
#define cudaStreamEndCapture(...) EXPECT(cuStreamEndCapture(__VA_ARGS__) == 0)

static void graphs(void) {
    const size_t size = 4096;
    da_device *device;
    da_pool *pool, *memory;
    da_capture *capture;
    void *context, *stream, *scratch, *graph;
    EXPECT(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));
    EXPECT(!cuStreamCreate(&stream, NON_BLOCKING));
    OK(da_device_open("cuda:0", NULL, &device));
    OK(da_pool_create(device, 0, &pool));
#include "graphs.inc"
    // The fragment checks no status, and any call that failed would have left its message.
    EXPECT(!*da_last_error() && scratch && graph);
}

typedef struct {
    void (*AddSessionConfigEntry)(void *options, const char *key, const char *value);
    void (*DisableMemPattern)(void *options);
} OrtApi;

// This one is only compiled and linked: the runtime's wheel has no headers.
void onnxruntime(da_pool *pool, const void *OrtGetApiBase(void), const OrtApi *api, void *options) {
#include "onnxruntime.inc"
}

int main(void) {
    graphs();
    return 0;
}
