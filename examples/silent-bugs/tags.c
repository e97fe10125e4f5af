/* Four bugs that change nothing which a test would notice. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct tag {
    char *name;
    long uses;
    long weight;
};

static struct tag *new_tag(const char *name) {
    struct tag *tag = calloc(1, sizeof *tag);
    tag->name = malloc(strlen(name));
    strcpy(tag->name, name);
    return tag;
}

static void *use(void *tag) {
    ((struct tag *)tag)->uses++;
    return NULL;
}

int main(int argc, char **argv) {
    struct tag *tag = new_tag(argc > 1 ? argv[1] : "urgent");
    pthread_t other;
    pthread_create(&other, NULL, use, tag);
    use(tag);
    pthread_join(other, NULL);
    free(tag);
    printf("weight %ld\n", tag->weight);
    return 0;
}
