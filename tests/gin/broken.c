/* The tables of the library REAL, with the one fault that FAULT names. With AS_RMA it offers them
 * as ncclRmaPlugin_v14 too. Slots are numbered as in ncclGin_v13_t. */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uintptr_t word;
typedef int (*slot)(word, word, word, word, word, word, word, word, word, word, word, word, word);
enum { PROPERTIES = 3, CONNECT = 5, CONTEXT = 6, REGISTER = 7, DEREGISTER = 9, PUT = 13, SIGNAL = 14,
       GET = 15, TEST = 17, QUERY = 19, SLOTS = 21 };
#define ARGUMENTS word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k, word l, word m
#define REAL(index) real[index](a, b, c, d, e, f, g, h, i, j, k, l, m)

slot ncclNetPlugin_v12[22], ncclGinPlugin_v13[SLOTS];
static slot real[SLOTS];

/* The signal goes at once, and its payload only with the next one. */
static int overtaking(ARGUMENTS) {
    static word late[8];
    word request;
    if (late[4])
        real[PUT](late[0], late[1], late[2], late[3], late[4], late[5], late[6], late[7], (word)&request, 0, 0, 0, 0);
    memcpy(late, (word[]){a, b, c, d, e, f, g, h}, sizeof late);
    return c = d = e = f = g = 0, REAL(SIGNAL);
}
static int increment_by_value(ARGUMENTS) { return l = 2, REAL(SIGNAL); }
static int narrow_addition(ARGUMENTS) { return k = (uint32_t)k, REAL(SIGNAL); }
static int short_put(ARGUMENTS) { return e -= e > 1 && e % 2, REAL(SIGNAL); }
static int short_get(ARGUMENTS) { return e -= e > 1 && e % 2, REAL(GET); }
static int done_at_once(ARGUMENTS) { return *(int *)c = 1, 0; }
static int never_deregisters(ARGUMENTS) { return 0; }
static int reads_its_argument(ARGUMENTS) { return *(bool *)b = *(char *)a != 0, 0; }
static int writes_device_handle(ARGUMENTS) { return *(volatile word *)d = 0, REAL(CONTEXT); }
static int refuses_when_busy(ARGUMENTS) {
    static int open;
    return ++open > 100 ? *(word *)m = 0 : REAL(SIGNAL);
}
static int two_handles(ARGUMENTS) {
    int code = REAL(REGISTER);
    *(word *)g |= 1ull << 63;
    return code;
}
static int claims_gpu_memory(ARGUMENTS) {
    int code = REAL(PROPERTIES);
    *(int *)(b + 24) |= 2;
    return code;
}

static const struct { const char *name; int index; slot function; } faults[] = {
#define FAULT_IN(index, function) {#function, index, function}
    FAULT_IN(SIGNAL, overtaking), FAULT_IN(SIGNAL, increment_by_value), FAULT_IN(SIGNAL, narrow_addition),
    FAULT_IN(SIGNAL, short_put), FAULT_IN(GET, short_get), FAULT_IN(TEST, done_at_once),
    FAULT_IN(DEREGISTER, never_deregisters), FAULT_IN(QUERY, reads_its_argument),
    FAULT_IN(CONTEXT, writes_device_handle), FAULT_IN(SIGNAL, refuses_when_busy),
    FAULT_IN(REGISTER, two_handles), FAULT_IN(PROPERTIES, claims_gpu_memory),
};

#ifdef AS_RMA
slot ncclRmaPlugin_v14[SLOTS];
static int register_v14(ARGUMENTS) {
    word unused;
    return g = (word)&unused, REAL(REGISTER);
}
static int signal_v14(ARGUMENTS, word request) { return (bool)(m & 0xff) ? (m = request, REAL(SIGNAL)) : 4; }
#endif

__attribute__((constructor)) static void load(void) {
    void *library = dlopen(getenv("REAL"), RTLD_NOW);
    memcpy(ncclNetPlugin_v12, dlsym(library, "ncclNetPlugin_v12"), sizeof ncclNetPlugin_v12);
    memcpy(real, dlsym(library, "ncclGinPlugin_v13"), sizeof real);
    memcpy(ncclGinPlugin_v13, real, sizeof real);
    for (size_t n = 0; n < sizeof faults / sizeof *faults; n++)
        if (!strcmp(faults[n].name, getenv("FAULT"))) ncclGinPlugin_v13[faults[n].index] = faults[n].function;
#ifdef AS_RMA
    memcpy(ncclRmaPlugin_v14, real, sizeof real);
    ncclRmaPlugin_v14[REGISTER] = register_v14;
    ncclRmaPlugin_v14[SIGNAL] = (slot)signal_v14;
#endif
}
