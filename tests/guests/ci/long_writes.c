/* Appends long records in every way to the file that is named, which is also standard output.
 * With no argument it sends itself a long datagram instead, if the host lets it. */
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include "check.h"

enum { LEN = 3000000 };

static char record[LEN];

static void pass_datagram(void) {
    int ends[2], room = 2 * LEN;
    CHECK_OK(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends));
    if (setsockopt(ends[0], SOL_SOCKET, SO_SNDBUFFORCE, &room, sizeof room) == 0 &&
        send(ends[0], record, LEN, 0) == LEN) {
        CHECK_EQ(recv(ends[1], record, LEN, 0), LEN);
        if (send(ends[0], record, LEN, 0) == LEN) CHECK_EQ(read(ends[1], record, LEN), LEN);
    }
}

int main(int argc, char **argv) {
    memset(record, 'A', LEN);
    if (argc == 1)
        return pass_datagram(), 0;
    int appending = CHECK_OK(open(argv[1], O_WRONLY | O_APPEND));
    int plain = CHECK_OK(open(argv[1], O_WRONLY));
    struct iovec halves[] = {{record, LEN / 2}, {record, LEN / 2}};
    for (int round = 0; round < 3; round++) {
        CHECK_EQ(write(appending, record, LEN), LEN);
        CHECK_EQ(writev(appending, halves, 2), LEN);
        CHECK_EQ(pwrite(appending, record, LEN, 0), LEN);
        CHECK_EQ(pwritev2(plain, halves, 2, 0, RWF_APPEND), LEN);
        CHECK_EQ(write(1, record, LEN), LEN);
    }
}
