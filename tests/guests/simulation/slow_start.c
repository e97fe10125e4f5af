/* A long start-up that no seed changes, and then a race. A file that it has mapped changes afterwards. */
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/random.h>

#include "check.h"

static volatile unsigned long total;

static void *add(void *unused) {
    for (int i = 0; i < 100; i++) total = total * 3 + 1;
    return unused;
}

int main(void) {
    int fd = CHECK_OK(open("/dev/shm/file", O_RDWR | O_CREAT, 0600));
    CHECK_EQ(write(fd, "?", 1), 1);
    char *view = CHECK_OK(mmap(NULL, 4096, PROT_READ, MAP_SHARED, fd, 0)), *heap = malloc(100);
    for (long i = 0; i < 30000000; i++) total += i;
    for (int i = 0; i < 8; i++) CHECK_OK(write(1, "starting\n", 9));

    CHECK_EQ(getrandom(heap, 1, 0), 1);
    CHECK_EQ(pwrite(fd, heap, 1, 0), 1);
    CHECK_EQ(*view, *heap);
    pthread_t thread;
    CHECK_EQ(pthread_create(&thread, NULL, add, NULL), 0);
    add(NULL);
    CHECK_EQ(pthread_join(thread, NULL), 0);
}
