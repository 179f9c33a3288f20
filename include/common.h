/* What all versions of all tables share. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* "Not yet" is ncclSuccess with a null or zero output, never a code of its own. */
typedef enum {
  ncclSuccess = 0,
  ncclUnhandledCudaError = 1,
  ncclSystemError = 2,
  ncclInternalError = 3,
  ncclInvalidArgument = 4,
  ncclInvalidUsage = 5,
  ncclRemoteError = 6
} ncclResult_t;

/* Bytes that `listen` fills and NCCL carries to the peer's `connect`. */
#define NCCL_NET_HANDLE_MAXSIZE 128

/* Kinds of memory: one for a registration, a mask in a device's properties. */
#define NCCL_PTR_HOST 1
#define NCCL_PTR_CUDA 2
#define NCCL_PTR_DMABUF 4

/* Found in `*request` on entry to `irecv` when the GPU polls the buffer itself (from v9). */
#define NCCL_NET_OPTIONAL_RECV_COMPLETION 1

#define NCCL_LOG_WARN 2
#define NCCL_LOG_INFO 3
#define NCCL_LOG_TRACE 5

/* Bits of a log line's `subsystems`, which NCCL_DEBUG_SUBSYS filters. */
#define NCCL_INIT 0x1
#define NCCL_NET 0x10

typedef void (*ncclDebugLogger_t)(int level, unsigned long subsystems, const char *file, int line,
                                  const char *format, ...);

typedef ncclResult_t (*ncclProfilerCallback_t)(void **event, int action, void *parent,
                                               int64_t pluginId, void *description);

/* A communicator's wishes (from v10). A negative class means none. */
typedef struct {
  int trafficClass;
} ncclNetCommConfig_t;

/* For offload to the GPU (from v7). A host plugin never reads or writes one. */
typedef struct {
  int netDeviceType;
  int netDeviceVersion;
  void *handle;
  size_t size;
  int needsProxyProgress;
} ncclNetDeviceHandle_t;
