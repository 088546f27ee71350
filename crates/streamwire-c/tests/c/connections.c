// Two ranks of a job, which also connect to each other, and a third process that connects and is killed.

#define _POSIX_C_SOURCE 200809L

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "expect.h"

#define PATIENT SETTINGS ",init_timeout=30"

enum { LONG = 1 << 18, ADDRESS = 64 };

// A secret is bytes, and does not end at a zero.
static const char KEY[] = {'a', 0, 'b'}, WRONG[] = {'a', 0, 'c'};

static void bad_arguments(void) {
  sw_listener_t *listener;
  sw_comm_t *comm;
  INVALID(sw_listen(SETTINGS, NULL, KEY, sizeof KEY, &listener), "address is NULL");
  INVALID(sw_listen(SETTINGS, "7000", KEY, sizeof KEY, &listener), "HOST:PORT");
  INVALID(sw_listen(SETTINGS, "127.0.0.1:0", KEY, 0, &listener), "1 to 4096 bytes");
  INVALID(sw_listen(SETTINGS, "127.0.0.1:0", NULL, 3, &listener), "secret is NULL");
  INVALID(sw_accept(NULL, 1, &comm), "listener is NULL");
  EXPECT(!listener && !comm && !sw_listener_address(NULL) && sw_listener_port(NULL) == -1);
  INVALID(sw_listener_free(NULL), "listener is NULL");
}

static sw_comm_t *visit(const char *address, int value) {
  sw_comm_t *comm;
  sw_status_t status;
  void *data;
  INVALID(sw_connect(PATIENT, address, WRONG, sizeof WRONG, &comm), "different secret");
  OK(sw_connect(PATIENT, address, KEY, sizeof KEY, &comm));
  EXPECT(sw_rank(comm) == 1 && sw_size(comm) == 2);
  OK(sw_alloc(comm, LONG, SW_HOST, &data));
  OK(sw_recv(comm, data, LONG, 0, 0, SW_THREAD, &status));
  EXPECT(status.path.kind == SW_PATH_DIRECT && all_are(data, LONG, value));
  return comm;
}

static sw_comm_t *welcome(const sw_listener_t *listener, int value) {
  sw_comm_t *comm;
  void *data;
  OK(sw_accept(listener, 30, &comm));
  EXPECT(sw_rank(comm) == 0 && sw_size(comm) == 2);
  OK(sw_alloc(comm, LONG, SW_HOST, &data));
  OK(sw_send(comm, memset(data, value, LONG), LONG, 1, 0, SW_THREAD));
  return comm;
}

static void outlives_a_killed_peer(const char *program, const sw_listener_t *listener) {
  pid_t child = fork();
  if (!child) _exit(execl(program, program, sw_listener_address(listener), (char *)NULL));
  sw_comm_t *comm = welcome(listener, 1);
  int status;
  FAILS(sw_recv(comm, NULL, 0, 1, 0, SW_THREAD, NULL), SW_ERROR_PEER_LOST, "rank 1 has died");
  EXPECT(waitpid(child, &status, 0) == child && WIFSIGNALED(status));
  OK(sw_close(comm));
}

int main(int argc, char **argv) {
  sw_comm_t *job, *comm;
  char address[ADDRESS] = "";
  if (argc == 2) {
    visit(argv[1], 1);
    raise(SIGKILL);
  }
  OK(sw_init(SETTINGS, &job));
  if (sw_rank(job) == 0) {
    OK(sw_recv(job, address, ADDRESS, 1, 0, SW_THREAD, NULL));
    comm = visit(address, 2);
  } else {
    sw_listener_t *listener;
    bad_arguments();
    OK(sw_listen(SETTINGS, "127.0.0.1:0", KEY, sizeof KEY, &listener));
    snprintf(address, ADDRESS, "127.0.0.1:%d", sw_listener_port(listener));
    EXPECT(!strcmp(address, sw_listener_address(listener)));
    FAILS(sw_accept(listener, 0, &comm), SW_ERROR_TIMEOUT, address);
    outlives_a_killed_peer(argv[0], listener);

    OK(sw_send(job, address, ADDRESS, 0, 0, SW_THREAD));
    comm = welcome(listener, 2);
    sw_comm_t *none;
    OK(sw_listener_close(listener));
    FAILS(sw_accept(listener, SW_FOREVER, &none), SW_ERROR_CLOSED, "the listener is closed");
    OK(sw_listener_free(&listener));
    EXPECT(!listener);
    OK(sw_listener_free(&listener));
  }
  OK(sw_barrier(comm, SW_THREAD));
  OK(sw_close(comm));
  OK(sw_barrier(job, SW_THREAD));
  OK(sw_close(job));
  return 0;
}
