/* Has remu's entry point. It stores its arguments where the prologue's first user SGPRs point, or fails as remu does. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

enum { FIRST_USER_SGPR = 0xBE8000FF, UNKNOWN = 0x7E004300, CAPACITY = 64 };

int32_t run_asm(const uint32_t *code, uint32_t size, uint32_t gx, uint32_t gy, uint32_t gz, uint32_t lx, uint32_t ly,
                uint32_t lz, const uint64_t *arguments) {
    uint32_t *out = 0, facts[] = {size, gx, gy, gz, lx, ly, lz};
    for (uint32_t at = 0; at < size / 4; at++) {
        if (code[at] == FIRST_USER_SGPR) out = (uint32_t *)(code[at + 1] | (uint64_t)code[at + 3] << 32);
        if (code[at] == UNKNOWN) {
            printf("%08X\n", code[at]);
            fflush(stdout);
            out[0] = 1;
            return 1;
        }
    }
    memcpy(out, facts, sizeof facts);
    memcpy(out + 8, code, size < CAPACITY ? size : CAPACITY);
    return 0;
}
