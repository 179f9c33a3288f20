/* What a net plugin passes to ncclProfilerCallback_t. */
#pragma once

#include "common.h"

/* Values of `action`. */
#define NCCL_PROFILER_START 0
#define NCCL_PROFILER_STOP 1

/* The `pluginId` that announces the description below: kind 2 in the high half, version 1. */
#define NCCL_PROFILER_SOCKET_V1 0x20001

typedef struct {
  uint8_t kind; /* always 1 */
  struct {
    int fd;
    int receiving;
    size_t bytes;
  } transfer;
} ncclProfilerSocket_v1_t;
