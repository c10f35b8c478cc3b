// ONNX Runtime's Python module exports none of its C interface, but it passes that interface to
// each library of custom operators that it loads. This one has no operators, and only keeps it.

const void *api_base;

void *RegisterCustomOps(void *options, const void *base) {
    (void)options;
    api_base = base;
    return 0;
}
