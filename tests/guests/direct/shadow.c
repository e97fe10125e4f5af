/* CASE FILE: computes for long stretches beside a shared mapping of a file, which it uses now and then. */
#include <asm/hwcap2.h>
#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/auxv.h>
#include <sys/mman.h>

#include "check.h"

enum { LEN = 4096, ROUNDS = 6 };

static volatile int *shared;
static volatile unsigned long progress;
static int file, own[8];

static void compute(void) {
    for (int round = 0; round < 30000000; round++) progress++;
}

/* Has the test, which is an outsider, store this to the file. */
static void change(int value) {
    printf("%d\n", value);
    fflush(stdout);
    for (int found = 0; found != value; usleep(1000)) CHECK_EQ(pread(file, &found, sizeof found, 0), sizeof found);
}

static int load(void) {
    return shared[0];
}

/* The same instruction with the same general registers, and only its last round comes to the mapping. */
static int gather(void) {
    static long addresses[4], chosen[4];
    static int rounds, found[4];
    for (int lane = 0; lane < 4; lane++) addresses[lane] = chosen[lane] = (long)&own[lane];
    chosen[1] = (long)shared, rounds = 3;
    __asm__ volatile("1: mov %[rounds], %%eax; mov (%[chosen], %%rax, 8), %%rax; mov %%rax, 16(%[addresses])\n"
                     "xor %%eax, %%eax; vmovdqu (%[addresses]), %%ymm1; vpcmpeqd %%xmm2, %%xmm2, %%xmm2\n"
                     "vpgatherqd %%xmm2, (%%rax, %%ymm1), %%xmm0; vmovdqu %%xmm0, %[found]; vzeroupper\n"
                     "decl %[rounds]; jnz 1b"
                     : [rounds] "+m"(rounds), [found] "=m"(found)
                     : [addresses] "r"(addresses), [chosen] "r"(chosen)
                     : "rax", "xmm0", "xmm1", "xmm2", "memory");
    return found[2];
}

/* The same, where only a segment's base tells the rounds apart. */
static int based(void) {
    static long bases[4];
    static int rounds, found;
    if (!(getauxval(AT_HWCAP2) & HWCAP2_FSGSBASE)) return load();
    bases[3] = bases[2] = (long)own, bases[1] = (long)shared, rounds = 3;
    __asm__ volatile("1: mov %[rounds], %%eax; mov (%[bases], %%rax, 8), %%rax; wrgsbase %%rax; xor %%eax, %%eax\n"
                     "mov %%gs:0, %%eax; mov %%eax, %[found]; decl %[rounds]; jnz 1b"
                     : [rounds] "+m"(rounds), [found] "=m"(found)
                     : [bases] "r"(bases)
                     : "rax", "memory");
    return found;
}

/* The processor may go over to MMX before it faults. */
static int mmx(void) {
    __asm__ volatile("pcmpeqb %%mm1, %%mm1; emms; fld1; maskmovq %%mm1, %%mm1; emms" : : "D"(shared + 2) : "memory");
    return load();
}

static int copy(void) {
    static int whole[LEN / sizeof(int)];
    void *to = whole, *from = (void *)shared;
    unsigned long count = LEN;
    __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(count) : : "memory");
    return whole[0];
}

static int add(void) {
    return __atomic_fetch_add(shared, 0, __ATOMIC_SEQ_CST);
}

static char *below;

/* It starts in the private page that lies right below the mapping. */
static int cross(void) {
    static int whole[2 * LEN / sizeof(int)];
    void *to = whole, *from = below;
    unsigned long count = 2 * LEN;
    __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(count) : : "memory");
    return whole[LEN / sizeof(int)];
}

static sigjmp_buf rescue;

static void leave(int signal) {
    siglongjmp(rescue, signal);
}

/* Its count would take it over the mapping, but it faults before that. */
static int overrun(void) {
    if (!sigsetjmp(rescue, 1)) {
        compute();
        void *to = below;
        unsigned long count = 1ul << 40;
        __asm__ volatile("rep stosb" : "+D"(to), "+c"(count) : "a"(1) : "memory");
    }
    return load();
}

static void *wake_often(void *unused) {
    for (;;) usleep(300000);
    return unused;
}

int main(int count, char **arguments) {
    static const struct {
        const char *name;
        int (*use)(void);
    } cases[] = {
        {"load", load}, {"gather", gather}, {"based", based},     {"mmx", mmx},        {"copy", copy},
        {"add", add},   {"cross", cross},   {"overrun", overrun}, {"contested", load},
    };
    CHECK_EQ(count, 3);
    int (*use)(void) = NULL;
    file = CHECK_OK(open(arguments[2], O_RDWR));
    for (unsigned i = 0; i < sizeof cases / sizeof *cases; i++)
        if (!strcmp(arguments[1], cases[i].name)) use = cases[i].use;
    char *place = NULL;
    if (use == cross || use == overrun) {
        below = CHECK_OK(mmap(0, 5 * LEN, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
        CHECK_OK(mprotect(below, LEN, PROT_READ | PROT_WRITE));
        place = below + (use == cross ? LEN : 2 * LEN);
        signal(SIGSEGV, leave);
    }
    shared = CHECK_OK(mmap(place, LEN, PROT_READ | PROT_WRITE, MAP_SHARED | (place ? MAP_FIXED : 0), file, 0));
    if (!strcmp(arguments[1], "contested")) {
        /* The thread needs anchors, while another process keeps changing the mapping. */
        int parent = getpid();
        if (!CHECK_OK(fork())) {
            while (getppid() == parent) shared[1]++, usleep(100);
            return 0;
        }
        pthread_t thread;
        CHECK_EQ(pthread_create(&thread, NULL, wake_often, NULL), 0);
    }
    for (int round = 1; round <= ROUNDS; round++) {
        change(round);
        compute();
        CHECK_EQ(use(), round);
    }
    return 0;
}
