/* Bugs in the blocks of two allocators of the program's own. The rules are those of cases.h. */
#include "cases.h"

struct arena {
    size_t used;
    char bytes[4096];
};

SEPARATE void *arena_get(struct arena *arena, size_t size) {
    void *block = arena->bytes + arena->used;
    arena->used += (size + 7) & ~7ul;
    return block;
}

SEPARATE void arena_reset(struct arena *arena) { arena->used = 0; }

static union cell {
    union cell *next;
    char bytes[32];
} cells[8], *free_cells;
static int cells_used;

SEPARATE void *cell_get(size_t size) {
    union cell *cell = free_cells ? free_cells : &cells[cells_used++];
    REQUIRE(size <= sizeof *cell);
    if (free_cells) free_cells = cell->next;
    return cell;
}

SEPARATE void cell_put(void *block) {
    ((union cell *)block)->next = free_cells;
    free_cells = block;
}

SEPARATE void into_padding(bool bug) {
    struct arena *arena = calloc(1, sizeof *arena);
    char *first = arena_get(arena, 5), *second = arena_get(arena, 8);
    first[4 + bug] = second[0]; // FINDS heap-overflow into_padding
    escape(first);
    free(arena);
}

SEPARATE void copy_into_neighbour(bool bug) {
    struct arena *arena = calloc(1, sizeof *arena);
    char *first = arena_get(arena, 16);
    escape(arena_get(arena, 16));
    memset(first, 1, opaque(16 + bug)); // FINDS heap-overflow copy_into_neighbour
    escape(first);
    arena_reset(arena);
    memset(arena->bytes, 0, opaque(64));
    escape(arena);
    free(arena);
}

SEPARATE void after_the_arena(bool bug) {
    struct arena *arena = calloc(1, sizeof *arena);
    char *block = arena_get(arena, 100);
    if (bug) free(arena);
    use(block[50]); // FINDS use-after-free after_the_arena
    if (!bug) free(arena);
}

SEPARATE void cell_after_put(bool bug) {
    char *block = cell_get(20);
    cell_put(block);
    if (!bug) block = cell_get(30);
    use(block[10]); // FINDS use-after-free cell_after_put
}

SEPARATE void cell_put_twice(bool bug) {
    char *block = cell_get(20);
    if (bug) cell_put(block);
    cell_put(block); // FINDS invalid-free cell_put_twice
    barrier();
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(into_padding),   CASE(copy_into_neighbour), CASE(after_the_arena),
        CASE(cell_after_put), CASE(cell_put_twice),
    };
    return RUN_CASES(argc, argv, cases);
}
