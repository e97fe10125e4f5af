/* What the guests that test mappings share. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "process/cases.h"

#define READ_WRITE (PROT_READ | PROT_WRITE)

static inline char *map(int fd, size_t len, int protection, int flags, off_t offset) {
    return CHECK_OK(mmap(NULL, len, protection, flags, fd, offset));
}

static inline off_t size_of(int fd) {
    struct stat status;
    CHECK_OK(fstat(fd, &status));
    return status.st_size;
}

static inline int exists(const char *name) { return access(name, F_OK) == 0; }

/* Says `step` on standard output, and waits until the test has made a file of that name. */
static inline void await(const char *step) {
    dprintf(1, "%s\n", step);
    while (!exists(step)) usleep(1000);
}

static inline void put_at(int fd, off_t offset, const char *text) {
    CHECK_EQ(pwrite(fd, text, strlen(text), offset), strlen(text));
}
