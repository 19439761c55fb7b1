// What a second process sees of a GPU in exclusive-process mode: it is listed, but cannot be opened.
// Put this library in LD_PRELOAD, and every process that starts from then on is such a second one.
constexpr int DEVICES_UNAVAILABLE = 46;

extern "C" int cudaSetDevice() { return DEVICES_UNAVAILABLE; }
extern "C" int cudaMalloc() { return DEVICES_UNAVAILABLE; }
