/* How the NIC reaches memory. Like a real one, it fills each 128-byte line in ascending order. */
#include "stand_in.h"
#include <dlfcn.h>

#define GPU (1ull << 62) /* set in a host address, as in gin/libcuda.c */
#define TRY(name, ...) ((int (*)())dlsym(driver, #name))(__VA_ARGS__)
#define CALL(name, ...) RULE(TRY(name, __VA_ARGS__) == 0)
enum { LINE = 128, BOUNCE = 1 << 20, HOST = 1, DEVICE = 2, MEMORY_TYPE = 2, RELAXED = 2 };

static void *driver, *context, *stream;
static char *bounce;

struct place locate(uint64_t address) {
    if (!getenv("STAND_IN_CUDA")) return (struct place){(char *)(address & ~GPU)};
    int kind = HOST;
    RULE((driver = dlopen("libcuda.so.1", RTLD_NOW)));
    TRY(cuPointerGetAttribute, &kind, MEMORY_TYPE, address);
    /* In the application's context a copy can wait for the kernel that waits for it. */
    if (kind == DEVICE && !context) {
        int mode = RELAXED;
        CALL(cuThreadExchangeStreamCaptureMode, &mode);
        CALL(cuCtxCreate_v2, &context, 0, 0);
        CALL(cuStreamCreate, &stream, 1);
        CALL(cuMemHostAlloc, &bounce, (size_t)BOUNCE, 1);
        CALL(cuCtxPopCurrent_v2, NULL);
        CALL(cuThreadExchangeStreamCaptureMode, &mode);
    }
    return (struct place){(char *)address, kind == DEVICE};
}

/* Copies `width` bytes at `offset` of each line. */
static void upload_column(char *to, size_t lines, size_t offset, size_t width) {
    struct side { size_t x, y; int kind; char *host, *device; void *array; size_t pitch; };
    struct { struct side from, to; size_t width, height; } rows = {
        {.kind = HOST, .host = bounce + offset, .pitch = LINE},
        {.kind = DEVICE, .device = to + offset, .pitch = LINE}, width, lines};
    CALL(cuMemcpy2DAsync_v2, &rows, stream);
}

static void move_through_gpu(struct place to, struct place from, size_t len) {
    int mode = RELAXED;
    CALL(cuCtxPushCurrent_v2, context);
    CALL(cuThreadExchangeStreamCaptureMode, &mode);
    if (from.on_gpu) CALL(cuMemcpyDtoHAsync_v2, bounce, from.at, len, stream);
    else memcpy(bounce, from.at, len);
    size_t whole = (uintptr_t)to.at % LINE ? 0 : len / LINE * LINE;
    if (to.on_gpu && whole) {
        upload_column(to.at, whole / LINE, 0, LINE - 8);
        upload_column(to.at, whole / LINE, LINE - 8, 8);
    }
    if (to.on_gpu && whole < len) CALL(cuMemcpyHtoDAsync_v2, to.at + whole, bounce + whole, len - whole, stream);
    CALL(cuStreamSynchronize, stream);
    if (!to.on_gpu) memcpy(to.at, bounce, len);
    CALL(cuThreadExchangeStreamCaptureMode, &mode);
    CALL(cuCtxPopCurrent_v2, NULL);
}

void move(struct place to, struct place from, size_t len) {
    if (to.on_gpu || from.on_gpu) {
        for (size_t step; len; len -= step, to.at += step, from.at += step)
            move_through_gpu(to, from, step = len < BOUNCE ? len : BOUNCE);
    } else if (((uintptr_t)to.at | (uintptr_t)from.at | len) % 8) {
        memmove(to.at, from.at, len);
    } else {
        for (size_t i = 0; i < len / 8; i++)
            __atomic_store_n((uint64_t *)to.at + i, ((uint64_t *)from.at)[i], __ATOMIC_RELEASE);
    }
}
