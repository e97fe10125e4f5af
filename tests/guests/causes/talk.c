// Writes lines to its output, to a log file and to a socket.
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv) {
    if (!fork()) {
        FILE *log = tmpfile();
        for (int job = 0; job < 9; job++) fprintf(log, "job %d is done\n", job); // to the log
        exit(dprintf(2, "the child ends\n") < 0);
    }
    wait(NULL);
    int count = argc > 1 ? atoi(argv[1]) : 9;
    for (int row = 0; row < count; row++) printf("row %d (of many)\n", row); // buffered
    puts("</script><img src=x onerror=\"document.title='owned'\"><!--");

    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    socklen_t len = sizeof address;
    int server = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0);
    char text[16];
    bind(server, (void *)&address, len);
    listen(server, 1);
    getsockname(server, (void *)&address, &len);
    connect(client, (void *)&address, len);
    write(client, "ping\n", 5);
    return read(accept(server, (void *)&address, &len), text, sizeof text) != 5;
}
