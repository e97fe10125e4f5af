/* Runs what direct execution must not, each time after a stretch that it may run, and prints the results. */
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <time.h>

#include "check.h"

#define STRING(text) #text
#define PAGE ".balign 4096, 0xcc\n"
#define BEGIN(name) STRING(name) ": .cfi_startproc\n"
#define END ".cfi_endproc\n"

/* Each function has pages of its own, takes a buffer in rdi and leaves a result in rax. */
#define PLACES(name, before, instruction, after)                                                         \
    long name##_plain(void *), name##_straddling(void *), name##_bare(void *), name##_hidden(void *);     \
    long name##_named(void *);                                                                           \
    __asm__(".pushsection .text.special, \"ax\"\n"                                                       \
            PAGE BEGIN(name##_plain) "push %rbx;" before ";" instruction ";" after "; pop %rbx; ret\n" END \
            PAGE BEGIN(name##_straddling) "push %rbx;" before "; jmp 1f\n" PAGE                          \
                ".skip 4095, 0x90\n 1:" instruction ";" after "; pop %rbx; ret\n" END                    \
            /* It has no unwind table, and bytes before it that mislead a sweep. */                      \
            PAGE ".byte 0x48, 0xb8\n" STRING(name##_bare) ": push %rbx;" before "; jmp 1f\n"             \
                ".byte 0x48, 0xb8\n 1:" instruction "; .skip 10, 0x90;" after "; pop %rbx; ret\n"        \
            /* It has only a symbol. */                                                                  \
            PAGE STRING(name##_named) ": push %rbx;" before ";" instruction ";" after "; pop %rbx; ret\n" \
                ".type " STRING(name##_named) ", @function; .size " STRING(name##_named) ", . - " STRING(name##_named) "\n" \
            /* It lies in the constant of a `movabs`, on another page than the branch to it. */          \
            PAGE BEGIN(name##_hidden) "push %rbx;" before "; jmp 1f\n" END                               \
            PAGE ".cfi_startproc\n .byte 0x48, 0xb8\n 1:" instruction "\n .org 1b + 8, 0x90\n"           \
                after "; pop %rbx; ret\n" END PAGE ".popsection");

#define SAVE "mov $3, %eax; xor %edx, %edx; fld1; fstp %st"
#define INSTRUCTIONS(EACH)                                                       \
    EACH(cpuid, "mov $1, %eax", "cpuid", "shl $32, %rbx; lea (%rbx,%rcx), %rax") \
    EACH(rdtsc, "", "rdtsc", "")                                                 \
    EACH(rdtscp, "", "rdtscp", "add %rcx, %rax")                                 \
    EACH(rdrand, "", "rdrand %rax", "")                                          \
    EACH(rdseed, "", "rdseed %rax", "")                                          \
    EACH(rdpid, "", "rdpid %rax", "")                                            \
    EACH(rdpmc, "xor %ecx, %ecx", "rdpmc", "")                                   \
    EACH(xgetbv, "xor %ecx, %ecx", "xgetbv", "")                                 \
    EACH(pushf, "cmp %eax, %eax", "pushfq", "pop %rax")                          \
    EACH(popf, "push $0x200202", "popfq", "mov $102, %eax; syscall; mov %r11, %rax") \
    EACH(fxsave, SAVE, "fxsave64 (%rdi)", "mov 8(%rdi), %rax")                   \
    EACH(fxrstor, "fxsave64 (%rdi); movl $1, 8(%rdi)", "fxrstor64 (%rdi)", "xor %eax, %eax") \
    EACH(xsave, SAVE, "xsave64 (%rdi)", "mov 512(%rdi), %rax")                   \
    EACH(xsavec, SAVE, "xsavec64 (%rdi)", "mov 512(%rdi), %rax")                 \
    EACH(xsaveopt, SAVE, "xsaveopt64 (%rdi)", "mov 512(%rdi), %rax")             \
    EACH(xrstor, "mov $0x200, %eax; xor %edx, %edx", "xrstor64 (%rdi)", "")      \
    EACH(fnstenv, SAVE, "fnstenv (%rdi)", "fldenv (%rdi); mov 12(%rdi), %rax")   \
    EACH(fnsave, SAVE, "fnsave (%rdi)", "mov 12(%rdi), %rax")                    \
    EACH(sgdt, "", "sgdt (%rdi)", "mov 2(%rdi), %rax")                           \
    EACH(sidt, "", "sidt (%rdi)", "mov 2(%rdi), %rax")                           \
    EACH(sldt, "", "sldt %eax", "")                                              \
    EACH(str, "", "str %eax", "")                                                \
    EACH(smsw, "", "smsw %eax", "")                                              \
    EACH(lsl, "mov $0x7b, %eax", "lsl %eax, %eax", "")                           \
    EACH(lar, "mov $0x7b, %eax", "lar %eax, %eax", "")                           \
    EACH(verr, "mov $0x7b, %eax", "verr %ax", "sete %al")                        \
    EACH(selector, "", "mov %cs, %eax", "")                                      \
    EACH(set_selector, "mov $0x2b, %eax", "mov %eax, %ds", "mov %ds, %eax")      \
    EACH(far_return, "push $0x33; lea 2f(%rip), %rax; push %rax", "lretq", "2: xor %eax, %eax") \
    EACH(long_syscall, "mov $110, %eax", ".byte 0x66; syscall", "xor %eax, %eax") \
    EACH(interrupt, "mov $20, %eax", "int $0x80", "xor %eax, %eax")              \
    EACH(long_int3, "", ".byte 0xcd, 3", "")                                     \
    EACH(int1, "", ".byte 0xf1", "")                                             \
    EACH(avx512, "", "kmovw %k1, %eax", "")                                      \
    EACH(sha, "xor %eax, %eax", "sha1nexte %xmm0, %xmm0", "")                    \
    /* These trap by themselves. */                                              \
    EACH(system_call, "mov $102, %eax", "syscall", "")                           \
    EACH(int3, "", "int3", "")                                                   \
    EACH(ud2, "", "ud2", "")                                                     \
    EACH(hlt, "", "hlt", "")                                                     \
    EACH(divide, "xor %ecx, %ecx", "div %ecx", "")                               \
    EACH(null, "xor %ecx, %ecx", "mov (%rcx), %eax", "")                         \
    EACH(wild_call, "mov $1, %eax; shl $60, %rax", "call *%rax", "")             \
    EACH(wild_return, "mov $1, %eax; shl $60, %rax; push %rax", "ret", "")       \
    EACH(null_call, "xor %eax, %eax", "call *%rax", "")

INSTRUCTIONS(PLACES)

long answer(void), own_bytes(void);
__asm__(".pushsection .text.special, \"ax\"\n" PAGE BEGIN(answer) "mov $42, %eax; nop; nop; ret\n" END
        PAGE BEGIN(own_bytes) "mov own_bytes(%rip), %rax; ret\n" END PAGE ".popsection");

static sigjmp_buf escape;

static void leave(int signal) {
    siglongjmp(escape, signal);
}

/* Long enough for the recorder to go direct again. */
static void compute(void) {
    for (volatile int i = 0; i < 100000; i++) {}
}

static void run(const char *name, const char *place, long (*function)(void *)) {
    static char buffer[4096] __attribute__((aligned(64)));
    int signal = sigsetjmp(escape, 1);
    if (signal == 0) {
        memset(buffer, 0, sizeof buffer);
        compute();
        long result = function(buffer);
        compute();
        printf("%s %s: %lx\n", name, place, result);
    } else {
        printf("%s %s: signal %d\n", name, place, signal);
    }
}

#define RUN(name, ...)                           \
    run(#name, "plain", name##_plain);           \
    run(#name, "straddling", name##_straddling); \
    run(#name, "bare", name##_bare);             \
    run(#name, "named", name##_named);           \
    run(#name, "hidden", name##_hidden);

static void instructions(void) {
    for (int signal = SIGILL; signal <= SIGSEGV; signal++)
        if (signal != SIGKILL) sigaction(signal, &(struct sigaction){.sa_handler = leave}, NULL);
    INSTRUCTIONS(RUN)
}

/* It comes so often that its page is made executable, with a mask or with the counter hidden. */
static void frequent_rdtsc(void) {
    unsigned long sum = 0;
    for (int i = 0; i < 1000; i++) {
        for (volatile int j = 0; j < 30000; j++) {}
        sum += rdtsc_plain(NULL) + rdtscp_plain(NULL) + time(NULL);
    }
    printf("%lx\n", sum);
}

static void rewritten(void) {
    compute();
    CHECK_EQ(answer(), 42);
    CHECK_EQ(own_bytes(), *(volatile long *)own_bytes);
    CHECK_OK(mprotect(answer, 4096, PROT_READ | PROT_WRITE | PROT_EXEC));
    memcpy((char *)answer + 5, "\x0f\x31", 2); /* rdtsc */
    for (int i = 0; i < 2; i++) {
        compute();
        printf("%lx\n", answer());
        CHECK_OK(mprotect(answer, 4096, PROT_READ | PROT_EXEC));
    }
}

static void not_executable(void) {
    compute();
    CHECK_EQ(answer(), 42);
    signal(SIGSEGV, leave);
    CHECK_OK(mprotect(answer, 4096, PROT_READ));
    if (sigsetjmp(escape, 1) == 0) {
        compute();
        CHECK_EQ(answer(), 0);
    }
}

static void vsyscall(void) {
    static time_t (*volatile legacy_time)(time_t *) = (void *)0xffffffffff600400;
    compute();
    time_t then = legacy_time(NULL);
    CHECK(labs(time(NULL) - then) < 60);
}

int main(int count, char **arguments) {
    CHECK_EQ(count, 2);
#define CASE(name) \
    if (!strcmp(arguments[1], #name)) return name(), 0;
    CASE(instructions)
    CASE(frequent_rdtsc)
    CASE(rewritten)
    CASE(not_executable)
    CASE(vsyscall)
    return 2;
}
