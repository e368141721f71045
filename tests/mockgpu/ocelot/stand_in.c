/* Has gpuocelot's entry point, and does what its first argument says in place of running PTX. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { REPORT, COPY, NOTHING, ABORT, EXIT, SPIN };

void ptx_run(const char *ptx, int count, void **args, int bx, int by, int bz, int gx, int gy, int gz, int shared) {
    uint64_t *target = args[1];
    switch ((uintptr_t)args[0]) {
    case REPORT: {
        uint64_t facts[] = {count, bx, by, bz, gx, gy, gz, shared, (uintptr_t)args[2], (uintptr_t)args[3], getpid()};
        memcpy(target, facts, sizeof facts);
        strcpy((char *)(target + 16), ptx);
        break;
    }
    case COPY:
        memcpy(target, args[2], (uintptr_t)args[3]);
        break;
    case NOTHING:
        return;
    case ABORT:
        *target = 1;
        fputs("no such opcode\n", stderr);
        abort();
    case EXIT:
        exit(0);
    case SPIN:
        *(volatile uint64_t *)target = 1;
        for (;;) pause();
    }
    *(uint64_t *)args[count - 1] += (uint64_t)bx * by * bz * gx * gy * gz;
}
