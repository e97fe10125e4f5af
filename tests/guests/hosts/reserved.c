/* Wild accesses to the range that Hindsight keeps for itself. Natively each of them faults.
 *
 *   reserved loads | stores          prints every page, of a sample, where the access succeeds
 *   reserved smash ADDRESS WORDS     stores to WORDS words, and exits with 0 if it survives
 *   reserved spin ADDRESS WORDS      does so for ever
 *   reserved assert ADDRESS WORDS    does so in an assertion, with mov if WORDS is 1 and else with rep */
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <vassert.h>

#include "check.h"

#define START 0x7e8000000000
#define END 0x7e8100000000
#define MIB (1L << 20)
#define OURS (END - 256 * MIB)
#define JUNK 0x4141414141414141

static sigjmp_buf faulted;
static void *volatile expected;

static void on_fault(int signal, siginfo_t *info, void *context) {
    CHECK_EQ(info->si_code, SEGV_MAPERR);
    CHECK_EQ(info->si_addr, expected);
    siglongjmp(faulted, 1);
}

/* The store changes nothing, so it is no harm where it succeeds. */
static void try(uintptr_t page, int stores) {
    expected = (void *)(page + 4088);
    if (sigsetjmp(faulted, 0)) return;
    if (stores)
        __asm__ volatile("lock addq $0, (%0)" ::"r"(expected) : "cc");
    else
        (void)*(volatile long *)expected;
    printf("%lx\n", page);
}

static void sample(int stores) {
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_NODEFER};
    CHECK_OK(sigaction(SIGSEGV, &action, NULL));
    for (uintptr_t page = START; page < END;) {
        try(page, stores);
        page += page < OURS ? 64 * MIB : page < OURS + 6 * MIB ? 4096 : MIB;
    }
}

static int smash(volatile uint64_t *words, long count) {
    for (long i = 0; i < count; i++) words[i] = JUNK;
    return 1;
}

static int fill(volatile uint64_t *words, long count) {
    __asm__ volatile("rep stosq" : "+D"(words), "+c"(count) : "a"(JUNK) : "memory");
    return 1;
}

int main(int argc, char **argv) {
    if (argc == 2) return sample(strcmp(argv[1], "stores") == 0), 0;
    CHECK_EQ(argc, 4);
    volatile uint64_t *words = (void *)strtoul(argv[2], NULL, 16);
    long count = atol(argv[3]);
    if (strcmp(argv[1], "assert") == 0) {
        VASSERT(count == 1 ? smash(words, count) : fill(words, count));
        return 0;
    }
    for (int spins = strcmp(argv[1], "spin") == 0; smash(words, count) && spins;) {}
    return 0;
}
