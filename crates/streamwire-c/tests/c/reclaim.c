// A receive times out while a copy into its buffer is held up, at a page of the source that cannot be read.

#define _DEFAULT_SOURCE
#include <semaphore.h>
#include <signal.h>
#include <sys/mman.h>

#include "expect.h"

enum { LONG = 8 << 20, PAGE = 64 << 10 };

static unsigned char *source;
static sem_t posted, trapped, freed;

static void hold_the_copy(int signal) {
  (void)signal;
  sem_post(&trapped);
  while (sem_wait(&freed)) continue;
}

static void protect(int access) { EXPECT(mprotect(source + LONG / 2, PAGE, access) == 0); }

static void send_in_vain(sw_comm_t *comm, int persistent) {
  sw_persistent_t *request;
  sem_wait(&posted);
  if (!persistent) {
    FAILS(sw_send(comm, source, LONG, 1, 5, SW_THREAD), SW_ERROR_ABORTED, "rank 1 gave");
    return;
  }
  OK(sw_send_init(comm, source, LONG, 1, 5, &request));
  sw_result_t started = sw_start(request, SW_THREAD);
  FAILS(started ? started : sw_persistent_wait(request, SW_THREAD), SW_ERROR_ABORTED, "rank 1 gave");
  OK(sw_persistent_free(&request));
}

static void receive_in_vain(sw_comm_t *comm, int persistent, unsigned char *data) {
  sw_persistent_t *round = NULL;
  sw_request_t *request = NULL;
  sw_comm_t *hasty;
  OK(persistent ? sw_recv_init(comm, data, LONG, 0, 5, &round) : sw_irecv(comm, data, LONG, 0, 5, SW_THREAD, &request));
  if (persistent) OK(sw_start(round, SW_THREAD));
  // This thread keeps out of the library meanwhile, so that the copy is another's.
  sem_post(&posted);
  sem_wait(&trapped);

  OK(persistent ? sw_persistent_set_timeout(round, 0.01) : sw_request_set_timeout(request, 0.01));
  FAILS(persistent ? sw_persistent_wait(round, SW_THREAD) : sw_wait(&request, NULL), SW_ERROR_TIMEOUT, "call reclaim");
  OK(sw_with_timeout(comm, 0.05, &hasty));
  FAILS(sw_reclaim(hasty), SW_ERROR_TIMEOUT, "from rank 0 with tag 5: it has failed, and its buffer is still in use");
  OK(sw_release(hasty));

  protect(PROT_READ);
  sem_post(&freed);
  OK(sw_reclaim(comm));
  memset(data, 7, LONG);
  OK(sw_persistent_free(&round));
}

static sw_result_t held_up(sw_comm_t *comm, void *persistent) {
  unsigned char *data = calloc(1, LONG);
  INVALID(sw_reclaim(NULL), "comm");
  OK(sw_barrier(comm, SW_THREAD));
  if (sw_rank(comm) == 0) send_in_vain(comm, *(int *)persistent);
  else receive_in_vain(comm, *(int *)persistent, data);
  OK(sw_reclaim(comm));
  OK(sw_barrier(comm, SW_THREAD));
  EXPECT(sw_rank(comm) == 0 || all_are(data, LONG, 7));
  free(data);
  return SW_OK;
}

int main(void) {
  source = mmap(NULL, LONG, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  EXPECT(source != MAP_FAILED && signal(SIGSEGV, hold_the_copy) != SIG_ERR);
  EXPECT(!sem_init(&posted, 0, 0) && !sem_init(&trapped, 0, 0) && !sem_init(&freed, 0, 0));
  for (int persistent = 0; persistent < 2; persistent++) {
    protect(PROT_NONE);
    OK(sw_threads(SETTINGS, 2, held_up, &persistent));
  }
  return 0;
}
