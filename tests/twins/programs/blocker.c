/* blocker CALL REASON: wait in a system call while a child runs `pause REASON`.
   Like many real programs it has no signal handler, and so does not expect EINTR. */
#define _GNU_SOURCE
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

static int block(const char *call, int fd, const sigset_t *wake) {
    char byte;
    if (!strcmp(call, "sigtimedwait")) return sigtimedwait(wake, NULL, &(struct timespec){3600, 0});
    if (!strcmp(call, "poll")) return poll(&(struct pollfd){fd, POLLIN, 0}, 1, 3600000);
    if (!strcmp(call, "epoll_wait")) {
        struct epoll_event event = {.events = EPOLLIN};
        int set = epoll_create1(0);
        epoll_ctl(set, EPOLL_CTL_ADD, fd, &event);
        return epoll_wait(set, &event, 1, -1);
    }
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){3600, 0}, sizeof(struct timeval));
    return strcmp(call, "read") ? recv(fd, &byte, 1, 0) : read(fd, &byte, 1);
}

int main(int count, char **words) {
    int pair[2];
    sigset_t wake;
    if (count != 3 || socketpair(AF_UNIX, SOCK_STREAM, 0, pair)) return 2;
    sigemptyset(&wake);
    sigaddset(&wake, SIGUSR2);
    sigprocmask(SIG_BLOCK, &wake, NULL);
    printf("waiting in %s\n", words[1]);
    fflush(stdout);
    pid_t parent = getpid();
    if (!fork()) {
        if (!fork()) return execlp("pause", "pause", words[2], NULL);
        wait(NULL);
        return write(pair[1], "x", 1) != 1 || kill(parent, SIGUSR2);
    }
    int failed = block(words[1], pair[0], &wake) < 0;
    if (failed) perror(words[1]);
    else puts("answered");
    wait(NULL);
    return failed;
}
