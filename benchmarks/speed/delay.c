/* A TCP proxy that holds every reply back, as a network between two machines would.
 *
 *     delay PORT MICROSECONDS
 *
 * Standard input is a listening socket. Each of its connections is joined to PORT on loopback.
 * The whole round trip is added on the way back, which a client cannot tell from half each way.
 * A reply is timed from its own arrival, so replies that follow closely do not wait for each other.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

struct piece { struct piece *next; long long due; ssize_t size; char data[]; };
struct link { int client, server; };

static long long delay_ns;

static long long now_ns(void) {
    struct timespec at;
    clock_gettime(CLOCK_MONOTONIC, &at);
    return at.tv_sec * 1000000000LL + at.tv_nsec;
}

static void *pass_requests(void *argument) {
    struct link *link = argument;
    char data[1 << 16];
    ssize_t size;
    while ((size = read(link->client, data, sizeof data)) > 0)
        if (send(link->server, data, size, MSG_NOSIGNAL) < 0) break;
    shutdown(link->server, SHUT_WR);
    return NULL;
}

static void delay_replies(struct link *link) {
    struct piece *first = NULL, *last = NULL;
    struct pollfd source = {link->server, POLLIN, 0};
    char data[1 << 16];
    while (first || source.fd >= 0) {
        long long left = first ? first->due - now_ns() : 0;
        if (first && left <= 0) {
            struct piece *sent = first;
            send(link->client, sent->data, sent->size, MSG_NOSIGNAL);
            first = sent->next;
            free(sent);
            continue;
        }
        struct timespec wait = {left / 1000000000, left % 1000000000};
        if (ppoll(&source, 1, first ? &wait : NULL, NULL) <= 0) continue;
        ssize_t size = read(source.fd, data, sizeof data);
        if (size <= 0) {
            source.fd = -1; /* ppoll now only waits for the pieces that are left. */
            continue;
        }
        struct piece *piece = malloc(sizeof *piece + size);
        *piece = (struct piece){NULL, now_ns() + delay_ns, size};
        memcpy(piece->data, data, size);
        if (first) last->next = piece; else first = piece;
        last = piece;
    }
}

static void *serve(void *argument) {
    struct link *link = argument;
    pthread_t requests;
    pthread_create(&requests, NULL, pass_requests, link);
    delay_replies(link);
    shutdown(link->client, SHUT_RDWR);
    pthread_join(requests, NULL);
    close(link->client);
    close(link->server);
    free(link);
    return NULL;
}

int main(int count, char **words) {
    if (count != 3) return 2;
    struct sockaddr_in target = {AF_INET, htons(atoi(words[1])), {htonl(INADDR_LOOPBACK)}, {0}};
    delay_ns = atoll(words[2]) * 1000;
    prctl(PR_SET_TIMERSLACK, 1); /* By default a timer may fire 50 µs late. */
    for (int client, on = 1; (client = accept(STDIN_FILENO, NULL, NULL)) >= 0;) {
        struct link *link = malloc(sizeof *link);
        *link = (struct link){client, socket(AF_INET, SOCK_STREAM, 0)};
        if (connect(link->server, (struct sockaddr *)&target, sizeof target)) return 1;
        setsockopt(link->client, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
        setsockopt(link->server, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
        pthread_t thread;
        pthread_create(&thread, NULL, serve, link);
        pthread_detach(thread);
    }
    return 1;
}
