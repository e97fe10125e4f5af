/* Loads a copy of the library in its second argument, while that copy's file can change. */
#include <dlfcn.h>

#include "common.h"

int main(int argc, char **argv) {
    CHECK_EQ(argc, 3);
    int source = CHECK_OK(open(argv[2], O_RDONLY));
    int fd = CHECK_OK(open("copy.so", O_RDWR | O_CREAT, 0700));
    off_t len = size_of(source);
    const char *bytes = map(source, len, PROT_READ, MAP_PRIVATE, 0);
    if (strcmp(argv[1], "stored") == 0) {
        CHECK_OK(ftruncate(fd, len + 1));
        memset(memcpy(map(fd, len + 1, READ_WRITE, MAP_SHARED, 0), bytes, len) + len, 1, 1);
    } else {
        CHECK_EQ(write(fd, bytes, len), len);
    }
    int (*twice)(int) = dlsym(dlopen("./copy.so", RTLD_NOW), "twice");
    CHECK_EQ(twice(1), 2);
    CHECK_EQ(pwrite(fd, "x", 1, len), 1);
    CHECK_EQ(twice(4) + twice(5), 18);
}
