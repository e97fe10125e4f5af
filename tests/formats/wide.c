/* Every register across a signal, AVX's included, both segment bases, and an event too large for two chunks. */
#include <asm/prctl.h>

#include "raising.h"

static char zeros[17 << 20];
static const long pattern[4] = {1, 2, 3, 4};

/* Returning from it sets every register that it has changed. */
void change_all(void);
__asm__("change_all: not %rbp; not %r8; not %r9; not %r10; not %r12; not %r13; not %r14; not %r15; ret");

int run(void) {
    long kept[4], through_fs, through_gs;
    catch_faults();
    __asm__ volatile("vmovdqu %0, %%ymm9" : : "m"(pattern));
    struct sigaction action = {(__sighandler_t)(void *)change_all, SA_RESTORER, restore, 0};
    CALL(rt_sigaction, SIGALRM, &action, 0, 8);
    CALL(kill, CALL(getpid, 0), SIGALRM);
    RAISE(SIGILL, "signal", "ud2");
    __asm__ volatile("vmovdqu %%ymm9, %0" : "=m"(kept));
    CHECK(kept[0] == 1 && kept[3] == 4);

    CALL(arch_prctl, ARCH_SET_FS, &pattern[1]);
    CALL(arch_prctl, ARCH_SET_GS, &pattern[2]);
    __asm__ volatile("mov %%fs:0, %0; mov %%gs:0, %1" : "=r"(through_fs), "=r"(through_gs));
    CHECK(through_fs == 2 && through_gs == 3);
    SAY("segments");

    zeros[sizeof zeros - 1] = 1;
    CHECK(CALL(read, CALL(open, "/dev/zero", 0), zeros, sizeof zeros) == sizeof zeros);
    CHECK(zeros[sizeof zeros - 1] == 0);
    SAY("pieces");
    return 0;
}
