// Reports, counters, cancelling and aborting, between two ranks that are threads.

#include <pthread.h>

#include "expect.h"

enum { LONG = 1 << 20 };

static void await_words(sw_comm_t *comm, int json, const char *words) {
  const char *report = "";
  // A receive that is not ended times out, which ends the test.
  while (!strstr(report, words)) OK(sw_report(comm, json, &report));
}

static sw_result_t a_wrong_tag(sw_comm_t *comm, void *unused) {
  int value = 0;
  size_t count;
  sw_counter_t counters[2];
  (void)unused;
  if (sw_rank(comm) == 0) {
    for (int tag = 3; tag <= 4; tag++) OK(sw_recv(comm, &value, sizeof value, 1, tag, SW_THREAD, NULL));
    return SW_OK;
  }
  OK(sw_send(comm, &value, sizeof value, 0, 4, SW_THREAD));
  await_words(comm, 0, "rank 0 waits for tag 3 from rank 1, which has sent tag 4");
  await_words(comm, 1, "\"state\":\"waiting\"");
  OK(sw_send(comm, &value, sizeof value, 0, 3, SW_THREAD));

  OK(sw_counters(comm, NULL, 0, &count));
  EXPECT(count == 1);
  OK(sw_counters(comm, counters, 2, &count));
  EXPECT(counters[0].peer == 0 && counters[0].path.kind == SW_PATH_INLINE && counters[0].received == 0);
  EXPECT(counters[0].sent == 2 && counters[0].sent_bytes == 2 * sizeof value);
  INVALID(sw_counters(comm, NULL, 1, &count), "counters");
  INVALID(sw_report(comm, 0, NULL), "report");
  return SW_OK;
}

static sw_result_t cancelling(sw_comm_t *comm, void *unused) {
  int rank = sw_rank(comm), cancelled;
  unsigned char *data = malloc(LONG);
  sw_request_t *request;
  (void)unused;
  memset(data, 1 + rank, LONG);
  // Their tags differ.
  OK(rank == 0 ? sw_isend(comm, data, LONG, 1, 1, SW_THREAD, &request) : sw_irecv(comm, data, LONG, 0, 2, SW_THREAD, &request));
  OK(sw_cancel(&request, &cancelled));
  EXPECT(cancelled && !request && all_are(data, LONG, 1 + rank));
  OK(sw_cancel(&request, &cancelled));
  EXPECT(!cancelled);
  OK(sw_barrier(comm, SW_THREAD));

  if (rank == 0) memset(data, 3, LONG);
  OK(rank == 0 ? sw_isend(comm, data, LONG, 1, 1, SW_THREAD, &request) : sw_irecv(comm, data, LONG, 0, SW_ANY, SW_THREAD, &request));
  OK(sw_barrier(comm, SW_THREAD));
  OK(sw_cancel(&request, &cancelled));
  EXPECT(!cancelled && request);
  OK(sw_wait(&request, NULL));
  EXPECT(all_are(data, LONG, 3));
  free(data);
  return SW_OK;
}

static void *abort_the_waits(void *comm) {
  await_words(comm, 0, "wait cycle");
  OK(sw_abort(comm));
  return NULL;
}

static sw_result_t aborting(sw_comm_t *comm, void *unused) {
  pthread_t thread;
  (void)unused;
  if (sw_rank(comm) == 1) {
    FAILS(sw_recv(comm, NULL, 0, 0, 0, SW_THREAD, NULL), SW_ERROR_PEER_LOST, "rank 0");
    return SW_OK;
  }
  EXPECT(pthread_create(&thread, NULL, abort_the_waits, comm) == 0);
  FAILS(sw_recv(comm, NULL, 0, 1, 0, SW_THREAD, NULL), SW_ERROR_CLOSED, "left the job");
  EXPECT(pthread_join(thread, NULL) == 0);
  return SW_OK;
}

int main(void) {
  OK(sw_threads(SETTINGS, 2, a_wrong_tag, NULL));
  OK(sw_threads(SETTINGS, 2, cancelling, NULL));
  OK(sw_threads(SETTINGS, 2, aborting, NULL));
  return 0;
}
