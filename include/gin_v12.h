/* The GIN table, version 12: NCCL 2.29.7. A group may have many contexts. */
#pragma once

#include "gin_v11.h"

typedef struct {
  const char *name;
  ncclResult_t (*init)(void **ctx, uint64_t commId, ncclDebugLogger_t logger);
  ncclResult_t (*devices)(int *count);
  ncclResult_t (*getProperties)(int dev, ncclNetProperties_v11_t *properties);
  ncclResult_t (*listen)(void *ctx, int dev, void *handle, void **listener);
  ncclResult_t (*connect)(void *ctx, void **handles, int ranks, int rank, int contexts,
                          int queueDepth, void *listener, void **group);
  ncclResult_t (*createContext)(void *group, int signals, int counters, int count, void **contexts,
                                ncclNetDeviceHandle_t **offload);
  ncclResult_t (*regMrSym)(void *group, void *data, size_t size, int kind, uint64_t flags,
                           void **window, void **forKernels);
  ncclResult_t (*regMrSymDmaBuf)(void *group, void *data, size_t size, int kind, uint64_t offset,
                                 int fd, uint64_t flags, void **window, void **forKernels);
  ncclResult_t (*deregMrSym)(void *group, void *window);
  ncclResult_t (*destroyContext)(void *contexts);
  ncclResult_t (*closeColl)(void *group);
  ncclResult_t (*closeListen)(void *listener);
  ncclResult_t (*iput)(void *group, uint64_t fromOffset, void *from, size_t size, uint64_t toOffset,
                       void *to, uint32_t peer, int context, void **request);
  ncclResult_t (*iputSignal)(void *group, uint64_t fromOffset, void *from, size_t size,
                             uint64_t toOffset, void *to, uint32_t peer, uint64_t signalOffset,
                             void *signal, uint64_t value, uint32_t op, int context,
                             void **request);
  ncclResult_t (*test)(void *group, void *request, int *done);
  ncclResult_t (*ginProgress)(void *group);
  ncclResult_t (*queryLastError)(void *contexts, bool *failed);
  ncclResult_t (*finalize)(void *ctx);
} ncclGin_v12_t;
