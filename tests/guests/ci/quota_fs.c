/* quota_fs DIRECTORY COMMAND...: runs COMMAND with a FUSE file system that acts as NFS over quota.
 * Every write succeeds, and the next close of any descriptor of that file fails with EDQUOT. Files
 * keep no data. Once the name "hang-up" has been looked up, it takes no more requests, and only
 * a fatal signal ends a caller's wait. Needs a mount namespace. */
#include <fcntl.h>
#include <linux/fuse.h>
#include <signal.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include "check.h"

enum { MOST_NODES = 256 };

static struct {
    mode_t mode;
    int is_dirty;
    unsigned parent;
    char name[256];
} nodes[MOST_NODES] = {[FUSE_ROOT_ID] = {S_IFDIR | 0700}};
static unsigned last_node = FUSE_ROOT_ID;
static int device;

static void reply(const struct fuse_in_header *request, int error, void *body, size_t len) {
    struct fuse_out_header header = {sizeof header + len, -error, request->unique};
    if (writev(device, (struct iovec[]){{&header, sizeof header}, {body, len}}, 2) < 0)
        CHECK_EQ(errno, ENOENT);
}

static struct fuse_attr attributes(unsigned node) {
    return (struct fuse_attr){.ino = node, .mode = nodes[node].mode, .nlink = 1, .blksize = 4096};
}

static struct fuse_entry_out entry(unsigned node) {
    return (struct fuse_entry_out){.nodeid = node, .entry_valid = 1000, .attr = attributes(node)};
}

static struct fuse_entry_out make(mode_t mode, unsigned parent, const char *name) {
    CHECK(++last_node < MOST_NODES);
    nodes[last_node].mode = mode;
    nodes[last_node].parent = parent;
    snprintf(nodes[last_node].name, sizeof nodes->name, "%s", name);
    return entry(last_node);
}

static void answer(const struct fuse_in_header *request) {
    const void *body = request + 1;
    unsigned node = request->nodeid;
    switch (request->opcode) {
    case FUSE_INIT: {
        struct fuse_init_out out = {.major = 7, .minor = 22, .max_write = 1 << 16};
        return reply(request, 0, &out, FUSE_COMPAT_22_INIT_OUT_SIZE);
    }
    case FUSE_GETATTR:
    case FUSE_SETATTR: {
        struct fuse_attr_out out = {.attr = attributes(node)};
        return reply(request, 0, &out, sizeof out);
    }
    case FUSE_LOOKUP:
        if (strcmp(body, "hang-up") == 0)
            for (reply(request, ENOENT, NULL, 0);;)
                pause();
        for (unsigned child = last_node; child > FUSE_ROOT_ID; child--) {
            struct fuse_entry_out out = entry(child);
            if (nodes[child].parent == node && strcmp(nodes[child].name, body) == 0)
                return reply(request, 0, &out, sizeof out);
        }
        return reply(request, ENOENT, NULL, 0);
    case FUSE_MKDIR: {
        struct fuse_entry_out out = make(S_IFDIR | 0700, node, body + sizeof(struct fuse_mkdir_in));
        return reply(request, 0, &out, sizeof out);
    }
    case FUSE_CREATE: {
        struct {
            struct fuse_entry_out entry;
            struct fuse_open_out open;
        } out = {make(S_IFREG | 0600, node, body + sizeof(struct fuse_create_in)), {0}};
        return reply(request, 0, &out, sizeof out);
    }
    case FUSE_OPEN:
        return reply(request, 0, &(struct fuse_open_out){0}, sizeof(struct fuse_open_out));
    case FUSE_WRITE: {
        struct fuse_write_out out = {.size = ((const struct fuse_write_in *)body)->size};
        nodes[node].is_dirty = 1;
        return reply(request, 0, &out, sizeof out);
    }
    case FUSE_FLUSH: {
        int error = nodes[node].is_dirty ? EDQUOT : 0;
        nodes[node].is_dirty = 0;
        return reply(request, error, NULL, 0);
    }
    case FUSE_RELEASE:
    case FUSE_RENAME:
    case FUSE_UNLINK:
        return reply(request, 0, NULL, 0);
    case FUSE_FORGET:
    case FUSE_BATCH_FORGET:
    case FUSE_INTERRUPT:
        return;
    default:
        return reply(request, ENOSYS, NULL, 0);
    }
}

int main(int argc, char **argv) {
    static _Alignas(8) char request[1 << 18];
    char options[100];
    CHECK(argc > 2);
    device = CHECK_OK(open("/dev/fuse", O_RDWR | O_CLOEXEC));
    sprintf(options, "fd=%d,rootmode=40000,user_id=%d,group_id=%d", device, getuid(), getgid());
    CHECK_OK(mount("quota", argv[1], "fuse", 0, options));
    if (CHECK_OK(fork()) != 0)
        CHECK_OK(execvp(argv[2], argv + 2));
    CHECK_OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
    while (read(device, request, sizeof request) > 0)
        answer((const struct fuse_in_header *)request);
}
