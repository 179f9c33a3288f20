/* The net table, version 6: NCCL 2.13 and later. */
#pragma once

#include "common.h"

typedef struct {
  const char *name;
  const char *pciPath;
  uint64_t guid;
  int ptrSupport;
  int speed; /* Mbit/s */
  int port;
  float latency; /* microseconds */
  int maxComms;
  int maxRecvs;
} ncclNetProperties_v6_t;

typedef struct {
  const char *name;
  ncclResult_t (*init)(ncclDebugLogger_t logger);
  ncclResult_t (*devices)(int *count);
  ncclResult_t (*getProperties)(int dev, ncclNetProperties_v6_t *properties);
  ncclResult_t (*listen)(int dev, void *handle, void **listener);
  ncclResult_t (*connect)(int dev, void *handle, void **comm);
  ncclResult_t (*accept)(void *listener, void **comm);
  ncclResult_t (*regMr)(void *comm, void *data, int size, int kind, void **region);
  ncclResult_t (*regMrDmaBuf)(void *comm, void *data, size_t size, int kind, uint64_t offset,
                              int fd, void **region);
  ncclResult_t (*deregMr)(void *comm, void *region);
  ncclResult_t (*isend)(void *comm, void *data, int size, int tag, void *region, void **request);
  ncclResult_t (*irecv)(void *comm, int n, void **data, int *sizes, int *tags, void **regions,
                        void **request);
  ncclResult_t (*iflush)(void *comm, int n, void **data, int *sizes, void **regions,
                         void **request);
  ncclResult_t (*test)(void *request, int *done, int *sizes);
  ncclResult_t (*closeSend)(void *comm);
  ncclResult_t (*closeRecv)(void *comm);
  ncclResult_t (*closeListen)(void *listener);
} ncclNet_v6_t;
