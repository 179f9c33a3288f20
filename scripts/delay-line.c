// A long cable for kernels without netem: two TAP devices, with each packet held back on its way
// from one to the other. Segmentation offload is on, so one core carries well over 10 Gbit/s.
//
//   delay-line NAME NAME MICROSECONDS BYTES
//
// The delay is one way, and BYTES is what each way can hold: more is dropped. It prints a line
// once the devices exist, and ends with its standard input.
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

enum { LARGEST = 66 << 10, SECOND = 1000000000 };
typedef struct { long due, size; char bytes[]; } Packet;
typedef struct { int from, to; char *ring; } Way;
static long delay, room;

static long now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * SECOND + t.tv_nsec;
}

// Where the next packet starts. None wraps round the ring's end.
static long after(long at, const Packet *packet) {
  at += sizeof *packet + (packet->size + 15) / 16 * 16;
  return at % room + LARGEST > room ? at - at % room + room : at;
}

static void *carry(void *argument) {
  const Way *way = argument;
  for (long head = 0, tail = 0;;) {
    Packet *newest = (Packet *)(way->ring + tail % room), *oldest = (Packet *)(way->ring + head % room);
    int arrived = (newest->size = read(way->from, newest->bytes, LARGEST - 32)) > 0;
    if (arrived && tail - head < room - 3 * LARGEST) newest->due = now() + delay, tail = after(tail, newest);
    long wait = head == tail ? SECOND : oldest->due - now();
    if (wait <= 0) {
      (void)!write(way->to, oldest->bytes, oldest->size);
      head = after(head, oldest);
      if (head == tail) head = tail = 0;
    } else if (!arrived) {
      ppoll(&(struct pollfd){way->from, POLLIN, 0}, 1, &(struct timespec){wait / SECOND, wait % SECOND}, 0);
    }
  }
  return 0;
}

int main(int argc, char **argv) {
  if (argc != 5) return fprintf(stderr, "usage: %s NAME NAME MICROSECONDS BYTES\n", argv[0]), 2;
  delay = atol(argv[3]) * 1000;
  room = atol(argv[4]) / 16 * 16 + 4 * LARGEST;
  Way ways[2];
  for (int i = 0; i < 2; i++) {
    struct ifreq device = {.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR};
    strncpy(device.ifr_name, argv[1 + i], IFNAMSIZ - 1);
    int end = ways[i].from = ways[!i].to = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (end < 0 || ioctl(end, TUNSETIFF, &device) || ioctl(end, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6))
      return perror("/dev/net/tun"), 1;
    // A page fault would hold packets up.
    ways[i].ring = mmap(0, room, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (ways[i].ring == MAP_FAILED) return perror("mmap"), 1;
  }
  prctl(PR_SET_TIMERSLACK, 1);
  // A cable does not wait for a core. Only root is granted this.
  setpriority(PRIO_PROCESS, 0, -20);
  pthread_t thread;
  for (int i = 0; i < 2; i++) pthread_create(&thread, 0, carry, &ways[i]);
  puts("ready");
  fflush(stdout);
  while (getchar() != EOF) {}
}
