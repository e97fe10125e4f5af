/* Bugs behind instructions and control flow that the trace treats specially. The rules are those of
 * cases.h. */
#define _GNU_SOURCE
#include <immintrin.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/time.h>

#include "cases.h"

SEPARATE void repeated_store(bool bug) {
    char *block = malloc(40), *at = block;
    size_t count = 5 + bug;
    __asm__ volatile("rep stosq" : "+D"(at), "+c"(count) : "a"(0x21) : "memory"); // FINDS heap-overflow repeated_store
    free(block);
}

SEPARATE void repeated_load_backward(bool bug) {
    char *block = calloc(1, 40), *from = block + 39, room[64], *to = room + 63;
    size_t count = 40 + bug;
    __asm__ volatile("std; rep movsb; cld" : "+S"(from), "+D"(to), "+c"(count) : : "memory"); // FINDS heap-overflow repeated_load_backward
    free(block);
}

SEPARATE void masked_store(bool bug) {
    char *block = malloc(5), mask[16] = {-1, -1, -1, -1, -1, -bug};
    _mm_maskmoveu_si128(_mm_setzero_si128(), _mm_loadu_si128(opaque((__m128i *)mask)), block); // FINDS heap-overflow masked_store
    escape(block);
    free(block);
}

SEPARATE void bit_past_end(bool bug) {
    long *block = calloc(1, 16);
    __asm__ volatile("btsq %1, (%0)" : : "r"(block), "r"(127L + bug) : "memory", "cc"); // FINDS heap-overflow bit_past_end
    free(block);
}

SEPARATE void nothing(void) { barrier(); }

SEPARATE void call_through_freed(bool bug) {
    void (**table)(void) = malloc(64);
    table[4] = nothing;
    escape(table);
    if (bug) free(table);
    __asm__ volatile("sub $128, %%rsp; call *32(%0); add $128, %%rsp" : : "r"(table) : "memory"); // FINDS use-after-free call_through_freed
    if (!bug) free(table);
}

/* The block is unmapped, so the access faults. */
SEPARATE void faults_after_free(bool bug) {
    char *block = opaque((char *)calloc(1, 40 << 20));
    if (bug) free(block);
    use(block[1 << 20]); // FINDS use-after-free faults_after_free
    free(block);
}

/* The finding lies millions of records into a run with no event, with the stack growing meanwhile. */
SEPARATE long descend(volatile long *block, int depth) {
    volatile char frame[4096];
    frame[0] = 1;
    for (int turn = 0; turn < 3000; turn++) block[turn % 8]++;
    return depth ? descend(block, depth - 1) + frame[0] : 0;
}

SEPARATE void late_in_a_long_run(bool bug) {
    long *block = calloc(8, sizeof *block);
    use(descend(block, 300));
    use(block[7 + bug]); // FINDS heap-overflow late_in_a_long_run
    free(block);
}

static sigjmp_buf back;

static void jump_back(int signal) { siglongjmp(back, signal); }

/* Measuring the string for the hook faults, as the function then does. */
SEPARATE void after_a_fault_in_strlen(bool bug) {
    char *volatile block = malloc(3), *page = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    signal(SIGSEGV, jump_back);
    if (!sigsetjmp(back, 1)) use(strlen(page));
    signal(SIGSEGV, SIG_DFL);
    use(block[2 + bug]); // FINDS heap-overflow after_a_fault_in_strlen
    free(block);
}

static void return_at_once(int signal, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    registers[REG_RIP] = *(greg_t *)registers[REG_RSP];
    registers[REG_RSP] += 8;
}

SEPARATE void after_a_handler_ends_strlen(bool bug) {
    char *volatile block = malloc(3), *page = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = return_at_once, .sa_flags = SA_SIGINFO | SA_RESETHAND}, NULL);
    volatile size_t len = strlen(page);
    len = block[2 + bug]; // FINDS heap-overflow after_a_handler_ends_strlen
    free(block);
}

static volatile sig_atomic_t alarms;

static void count_alarm(int signal) { alarms += signal == SIGALRM; }

/* Handlers on a stack above the thread's own interrupt malloc and free. */
SEPARATE void among_signals(bool bug) {
    char other[1 << 16];
    stack_t stack = {.ss_sp = other, .ss_size = sizeof other};
    REQUIRE(sigaltstack(&stack, NULL) == 0);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = count_alarm, .sa_flags = SA_ONSTACK | SA_RESTART}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, NULL);
    for (char *block; alarms < 20; free(block)) {
        block = opaque((char *)malloc(24));
        block[23] = 1;
        escape(block);
    }
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL);
    char *block = opaque((char *)malloc(24));
    use(block[23 + bug]); // FINDS heap-overflow among_signals
    free(block);
}

/* A realloc that fails leaves the block as it was. */
SEPARATE void failed_realloc(bool bug) {
    char *block = opaque((char *)calloc(1, 10));
    REQUIRE(realloc(opaque(block), opaque((size_t)1 << 60)) == NULL);
    use(block[9 + bug]); // FINDS heap-overflow failed_realloc
    free(block);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(repeated_store),     CASE(repeated_load_backward),  CASE(masked_store),
        CASE(bit_past_end),       CASE(call_through_freed),      CASE(faults_after_free),
        CASE(late_in_a_long_run), CASE(after_a_fault_in_strlen), CASE(among_signals),
        CASE(failed_realloc),     CASE(after_a_handler_ends_strlen),
    };
    return RUN_CASES(argc, argv, cases);
}
