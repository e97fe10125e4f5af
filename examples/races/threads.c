// Many threads each take a ticket, after some work of their own. Two must never get the same.
// Usage: threads COUNT [mended]
#include <pthread.h>
#include <stdlib.h>

enum { MOST = 1000 };

static volatile int next_ticket;
static int holders[MOST], is_mended;

static void *take_ticket(void *unused) {
    for (volatile int round = 0; round < 2000; round++) {}
    int ticket = is_mended ? __sync_fetch_and_add(&next_ticket, 1) : next_ticket++;
    __sync_fetch_and_add(&holders[ticket], 1);
    return unused;
}

int main(int count, char **words) {
    pthread_t threads[MOST];
    int wanted = count > 1 ? atoi(words[1]) : 0;
    if (wanted < 1 || wanted > MOST) return 2;
    is_mended = count > 2;
    for (int index = 0; index < wanted; index++) pthread_create(&threads[index], NULL, take_ticket, NULL);
    for (int index = 0; index < wanted; index++) pthread_join(threads[index], NULL);
    for (int index = 0; index < wanted; index++)
        if (holders[index] != 1) return 1;
}
