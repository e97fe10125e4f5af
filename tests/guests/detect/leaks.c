/* Leaks in C. Most twins never free their block, but keep it reachable in just one way. */
#define _GNU_SOURCE
#include <pthread.h>
#include <semaphore.h>
#include <sys/mman.h>

#include "cases.h"

struct node {
    struct node *next;
    long value;
};

SEPARATE void lost_pointer(bool bug) {
    char *block = malloc(48); // FINDS leak lost_pointer
    escape(block);
    if (!bug) free(block);
}

/* The twin's block is reachable through a global. */
SEPARATE void overwritten_global(bool bug) {
    static char *volatile name;
    name = strdup(opaque("the first name")); // FINDS leak overwritten_global
    if (bug) name = "the second name";
    escape(name);
}

/* The head is lost directly, the rest through it. The twin's list hangs from a global. */
SEPARATE void lost_list(bool bug) {
    static struct node *kept;
    struct node *head = NULL;
    for (int i = 0; i < opaque(5); i++) {
        struct node *node = malloc(sizeof *node); // FINDS leak lost_list
        *node = (struct node){head, i};
        head = opaque(node);
    }
    if (!bug) kept = head;
    escape(&kept);
}

/* Every node has a pointer to it, but only from the ring. The twin's ring hangs from a global. */
SEPARATE void lost_cycle(bool bug) {
    static struct node *kept;
    struct node *first = NULL, *last = NULL;
    for (int i = 0; i < opaque(3); i++) {
        struct node *node = malloc(sizeof *node); // FINDS leak lost_cycle
        *node = (struct node){last, i};
        if (!first) first = node;
        first->next = last = opaque(node);
    }
    if (!bug) kept = first;
    escape(&kept);
}

SEPARATE void dropped_realloc(bool bug) {
    char *block = opaque((char *)malloc(16));
    char *grown = realloc(block, 4000); // FINDS leak dropped_realloc
    escape(grown);
    if (!bug) free(grown);
}

/* The only pointer to the inner block is left in a freed one. */
SEPARATE void owner_freed_first(bool bug) {
    char **owner = calloc(8, sizeof *owner);
    owner[5] = calloc(4, 8); // FINDS leak owner_freed_first
    escape(owner);
    if (!bug) free(owner[5]);
    free(owner);
}

/* The twin's block is reachable through the main thread's thread-local storage. */
SEPARATE void cleared_thread_local(bool bug) {
    static __thread char *volatile scratch;
    scratch = malloc(64); // FINDS leak cleared_thread_local
    if (bug) scratch = NULL;
    escape(scratch);
}

/* The twin's block is reachable through a pointer to its middle. */
SEPARATE void cleared_interior_pointer(bool bug) {
    static char *volatile cursor;
    cursor = (char *)malloc(96) + 40; // FINDS leak cleared_interior_pointer
    if (bug) cursor = NULL;
    escape(cursor);
}

/* The twin's block is reachable through an anonymous mapping. */
SEPARATE void unmapped_owner(bool bug) {
    char **table = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(table != MAP_FAILED);
    table[100] = malloc(80); // FINDS leak unmapped_owner
    escape(table);
    if (bug) REQUIRE(munmap(table, 4096) == 0);
}

static sem_t allocated;

SEPARATE void *hold_block(void *forever) {
    char *volatile block = malloc(112); // FINDS leak thread_ended
    sem_post(&allocated);
    while (forever) pause();
    escape(block);
    return NULL;
}

/* The twin's block is reachable through the stack of a thread that is still alive at exit. */
SEPARATE void thread_ended(bool bug) {
    pthread_t thread;
    REQUIRE(sem_init(&allocated, 0, 0) == 0);
    REQUIRE(pthread_create(&thread, NULL, hold_block, bug ? NULL : "forever") == 0);
    REQUIRE(sem_wait(&allocated) == 0);
    REQUIRE((bug ? pthread_join(thread, NULL) : pthread_detach(thread)) == 0);
}

static const struct test_case cases[] = {
    CASE(lost_pointer),
    CASE(overwritten_global),
    CASE(lost_list),
    CASE(lost_cycle),
    CASE(dropped_realloc),
    CASE(owner_freed_first),
    CASE(cleared_thread_local),
    CASE(cleared_interior_pointer),
    CASE(unmapped_owner),
    CASE(thread_ended),
};

int main(int argc, char **argv) { return RUN_CASES(argc, argv, cases); }
