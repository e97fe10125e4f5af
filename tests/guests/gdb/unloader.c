/* Loads the three libraries that its arguments name, and unloads the first before the third comes. */
#include <dlfcn.h>
#include <vassert.h>

#include "check.h"

__thread int mine = 5;

static void *load(const char *path, int value) {
    void *library = dlopen(path, RTLD_NOW);
    CHECK(library);
    ((void (*)(int))dlsym(library, "set_theirs"))(value);
    return library;
}

int main(int argc, char **argv) {
    CHECK_EQ(argc, 4);
    void *first = load(argv[1], 11);
    load(argv[2], 22);
    CHECK_EQ(dlclose(first), 0);
    VASSERT(!"the first library's module id is unused");
    load(argv[3], 33);
    VASSERT(!"the third library has it");
}
