// Two processes that return from main, and leave their last calls to an exit handler that is older than the library's.

#include <unistd.h>

#include "expect.h"

static sw_comm_t *comm;

static void finish(void) {
  int mine = sw_rank(comm), theirs = -1;
  sw_send_t send = {&mine, sizeof mine, 1 - mine, 0};
  sw_recv_t recv = {&theirs, sizeof theirs, 1 - mine, 0};
  if (sw_exchange(comm, &send, 1, &recv, 1, SW_THREAD, NULL) == SW_OK && theirs == 1 - mine && sw_close(comm) == SW_OK) return;
  fprintf(stderr, "in the exit handler: %s\n", sw_last_error_message());
  _exit(1);
}

int main(void) {
  EXPECT(atexit(finish) == 0);
  OK(sw_init(SETTINGS, &comm));
  OK(sw_barrier(comm, SW_THREAD));
  return 0;
}
