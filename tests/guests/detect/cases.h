/* What the programs with planted bugs share. Each case is a function that has one bug if its
 * argument is true, and none otherwise (the mended twin).
 *
 *     PROGRAM CASE bug       one case, with its bug
 *     PROGRAM CASE mended    its twin
 *     PROGRAM all bug        every case with its bug, each in a child of its own, in turn
 *     PROGRAM all mended     every twin, in one process
 *
 * A trailing comment gives the kind of finding and the case's name on the line that must be in the
 * backtrace: of the bad access or free, of a leak's allocation, or of each access of a race.
 * The Rust programs follow the same rules. */
#ifndef HINDSIGHT_TEST_CASES_H
#define HINDSIGHT_TEST_CASES_H

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* A function that keeps its own frame and lines: never inlined, cloned or merged with another. */
#define SEPARATE static __attribute__((noipa))

/* Memory accesses stay on their side of this, and a call before it is no tail call. */
#define barrier() __asm__ volatile("" ::: "memory")

/* The value is computed, and whatever it points to counts as read and written. */
#define escape(value) __asm__ volatile("" : : "r"(value) : "memory")

/* The value is stored, so that not even a binary translator can drop its load as dead. */
#define use(value)                           \
    do {                                     \
        volatile long used_ = (long)(value); \
        (void)used_;                         \
    } while (0)

/* The same integer or pointer, about which the optimiser knows nothing. */
#define opaque(value)                                      \
    ({                                                     \
        __typeof__((value) + 0) opaque_ = (value);         \
        __asm__ volatile("" : "+r"(opaque_) : : "memory"); \
        opaque_;                                           \
    })

/* Exits with status 1 unless the condition holds. */
#define REQUIRE(condition) \
    ((condition) ? (void)0 : (dprintf(2, "%s:%d: %s\n", __FILE__, __LINE__, #condition), _exit(1)))

struct test_case {
    const char *name;
    void (*run)(bool bug);
};

#define CASE(function) {#function, function}
#define RUN_CASES(argc, argv, cases) run_cases(argc, argv, cases, sizeof cases / sizeof *cases)

/* Wipes the frames of calls that have returned, where stale pointers would hide a leak. */
SEPARATE void wipe_stack(void) {
    char below[8192];
    memset(below, 0, sizeof below);
    escape(below);
}

SEPARATE void run_case(const struct test_case *test, bool bug) {
    test->run(bug);
    wipe_stack();
    barrier();
}

static int run_cases(int argc, char **argv, const struct test_case *cases, size_t count) {
    if (argc != 3 || (strcmp(argv[2], "bug") && strcmp(argv[2], "mended"))) {
        fprintf(stderr, "usage: %s CASE|all bug|mended\n", argv[0]);
        return 2;
    }
    bool all = !strcmp(argv[1], "all"), bug = !strcmp(argv[2], "bug"), found = false;
    for (size_t i = 0; i < count; i++) {
        if (!all && strcmp(argv[1], cases[i].name)) continue;
        found = true;
        if (all && bug) {
            pid_t child = fork();
            REQUIRE(child >= 0);
            if (child == 0) {
                run_case(&cases[i], true);
                exit(0);
            }
            REQUIRE(waitpid(child, NULL, 0) == child);
        } else {
            run_case(&cases[i], bug);
        }
    }
    if (!found) fprintf(stderr, "no case is named %s\n", argv[1]);
    return found ? 0 : 2;
}

#endif
