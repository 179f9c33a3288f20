/* The net table, version 9: NCCL 2.24 and later. Adds fused devices and 64-bit message sizes. */
#pragma once

#include "common.h"

/* The plain devices that a device is made of. */
typedef struct {
  int ndevs;
  int devs[4];
} ncclNetVDeviceProps_v9_t;

typedef struct {
  const char *name;
  const char *pciPath;
  uint64_t guid;
  int ptrSupport;
  int regIsGlobal;
  int forceFlush;
  int speed; /* Mbit/s */
  int port;
  float latency; /* microseconds */
  int maxComms;
  int maxRecvs;
  int netDeviceType;
  int netDeviceVersion;
  ncclNetVDeviceProps_v9_t vProps;
  size_t maxP2pBytes;
  size_t maxCollBytes;
} ncclNetProperties_v9_t;

typedef struct {
  const char *name;
  ncclResult_t (*init)(ncclDebugLogger_t logger);
  ncclResult_t (*devices)(int *count);
  ncclResult_t (*getProperties)(int dev, ncclNetProperties_v9_t *properties);
  ncclResult_t (*listen)(int dev, void *handle, void **listener);
  ncclResult_t (*connect)(int dev, void *handle, void **comm, ncclNetDeviceHandle_t **offload);
  ncclResult_t (*accept)(void *listener, void **comm, ncclNetDeviceHandle_t **offload);
  ncclResult_t (*regMr)(void *comm, void *data, size_t size, int kind, void **region);
  ncclResult_t (*regMrDmaBuf)(void *comm, void *data, size_t size, int kind, uint64_t offset,
                              int fd, void **region);
  ncclResult_t (*deregMr)(void *comm, void *region);
  ncclResult_t (*isend)(void *comm, void *data, size_t size, int tag, void *region, void **request);
  ncclResult_t (*irecv)(void *comm, int n, void **data, size_t *sizes, int *tags, void **regions,
                        void **request);
  ncclResult_t (*iflush)(void *comm, int n, void **data, int *sizes, void **regions,
                         void **request);
  ncclResult_t (*test)(void *request, int *done, int *sizes);
  ncclResult_t (*closeSend)(void *comm);
  ncclResult_t (*closeRecv)(void *comm);
  ncclResult_t (*closeListen)(void *listener);
  ncclResult_t (*getDeviceMr)(void *comm, void *region, void **onDevice);
  ncclResult_t (*irecvConsumed)(void *comm, int n, void *request);
  ncclResult_t (*makeVDevice)(int *dev, ncclNetVDeviceProps_v9_t *parts);
} ncclNet_v9_t;
