/* Saves and restores vector state on the stack, which the runtime does, and through another register, which the
 * translator emulates. The two must agree byte for byte. */
#include <cpuid.h>
#include <stdint.h>

#include "check.h"

enum { LEN = 4096, SSE_AND_AVX = 6 };

struct area {
    unsigned char bytes[LEN];
} __attribute__((aligned(64)));

/* Loads `state` and saves it over `area`, with the instructions' operands based on these registers. */
#define TRANSFER(name, load_base, save, save_base)                                       \
    static void name(const struct area *state, struct area *area, uint32_t mask) {       \
        static struct area initial;                                                      \
        __asm__ volatile("mov %%rsp, %%r8; xor %%edx, %%edx\n"                           \
                         "mov %1, %%rsp; mov %1, %%r9; xrstor (%%" #load_base ")\n"      \
                         "mov %2, %%rsp; mov %2, %%r9; " #save " (%%" #save_base ")\n"   \
                         "mov %%r8, %%rsp; movl $0x1f80, 24(%3); xrstor (%3)"            \
                         :                                                               \
                         : "a"(mask), "r"(state), "r"(area), "r"(&initial)               \
                         : "rdx", "r8", "r9", "memory");                                 \
    }

TRANSFER(emulated, r9, xsave, r9)
TRANSFER(quick_load, rsp, xsave, r9)
TRANSFER(quick_save, r9, xsave, rsp)
TRANSFER(emulated_compact, r9, xsavec, r9)
TRANSFER(quick_load_compact, rsp, xsavec, r9)
TRANSFER(quick_save_compact, r9, xsavec, rsp)

typedef void transfer(const struct area *, struct area *, uint32_t);

static void compare(const struct area *state, transfer *first, transfer *second, uint32_t mask, struct area *saved) {
    static struct area other;
    for (struct area *area = saved; area; area = area == saved ? &other : NULL) {
        memset(area, 0xa5, LEN);
        memset(area->bytes + 512, 0, 64);
        (area == saved ? first : second)(state, area, mask);
    }
    CHECK(memcmp(saved, &other, LEN) == 0);
}

int main(void) {
    static struct area state, saved, again;
    unsigned a, b, c, d;
    __cpuid_count(0xd, 0, a, b, c, d);
    uint64_t offered = a & SSE_AND_AVX;
    __cpuid_count(0xd, 1, a, b, c, d);
    int has_xsavec = a >> 1 & 1;
    for (unsigned choice = 0; choice < 64; choice++) {
        uint32_t mask = choice & 32 ? 0xee : 2, mxcsr = choice & 16 ? 0x9f81 : 0x1f80;
        uint64_t in_use = choice & offered;
        memset(&state, 0, LEN);
        memcpy(state.bytes + 24, &mxcsr, sizeof mxcsr);
        memcpy(state.bytes + 512, &in_use, sizeof in_use);
        state.bytes[160 + 3 * choice] = choice & 1;
        state.bytes[576 + 3 * choice] = choice & 8;
        compare(&state, emulated, quick_load, mask, &saved);
        compare(&state, emulated, quick_save, mask, &saved);
        if (has_xsavec) {
            compare(&state, emulated_compact, quick_save_compact, mask, &saved);
            compare(&saved, emulated_compact, quick_load_compact, mask, &again);
        }
    }
}
