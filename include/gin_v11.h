/* The GIN table, version 11: NCCL 2.28.7 to 2.29.7. Each group is one context. */
#pragma once

#include <stdbool.h>

#include "net_v11.h"

/* The `netDeviceType` of a plugin that NCCL's proxy thread drives, and its version. */
#define NCCL_NET_DEVICE_GIN_PROXY 2
#define NCCL_GIN_PROXY_VERSION 100

/* Bits of a registration's `flags`. */
#define NCCL_NET_MR_FLAG_FORCE_SO 1
#define NCCL_NET_MR_FLAG_SIGNAL_NEVER_RESET 2

/* An increment adds 1 whatever `value` holds. */
#define NCCL_NET_SIGNAL_OP_INC 1
#define NCCL_NET_SIGNAL_OP_ADD 2

typedef struct {
  const char *name;
  ncclResult_t (*init)(void **ctx, uint64_t commId, ncclDebugLogger_t logger);
  ncclResult_t (*devices)(int *count);
  ncclResult_t (*getProperties)(int dev, ncclNetProperties_v11_t *properties);
  ncclResult_t (*listen)(void *ctx, int dev, void *handle, void **listener);
  ncclResult_t (*connect)(void *ctx, void **handles, int ranks, int rank, void *listener,
                          void **group);
  ncclResult_t (*createContext)(void *group, int signals, int counters, void **contexts,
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
                       void *to, uint32_t peer, void **request);
  ncclResult_t (*iputSignal)(void *group, uint64_t fromOffset, void *from, size_t size,
                             uint64_t toOffset, void *to, uint32_t peer, uint64_t signalOffset,
                             void *signal, uint64_t value, uint32_t op, void **request);
  ncclResult_t (*test)(void *group, void *request, int *done);
  ncclResult_t (*ginProgress)(void *group);
  ncclResult_t (*queryLastError)(void *contexts, bool *failed);
  ncclResult_t (*finalize)(void *ctx);
} ncclGin_v11_t;
