// Queries, settings, and wrong arguments.

#include <math.h>

#include "expect.h"

static int nothing(void *data) { return data != NULL; }

static int copy_own(const void *mine, void *all, size_t nbytes, void *data) {
  memcpy(all, mine, nbytes);
  return data ? 7 : 0;
}

static sw_result_t misbehave(sw_comm_t *comm, void *result) {
  INVALID(sw_close(comm), "belongs to sw_threads");
  INVALID(sw_release(comm), "belongs to sw_threads");
  if (sw_rank(comm) == 0) return SW_OK;
  return result ? *(sw_result_t *)result : sw_send(comm, "", 0, 9, 0, SW_THREAD);
}

static void joining(void) {
  sw_comm_t *comm = (sw_comm_t *)&comm;
  INVALID(sw_init("egine=auto", &comm), "\"egine\" is not a setting");
  EXPECT(!comm);
  INVALID(sw_init("timeout", &comm), "timeout must be");
  INVALID(sw_init("engine=\xff", &comm), "engine must be");
  INVALID(sw_init(SETTINGS, NULL), "init: comm is NULL");

  INVALID(sw_join(SETTINGS, 0, 1, NULL, NULL, &comm), "allgather is NULL");
  INVALID(sw_join(SETTINGS, 0, 0, copy_own, NULL, &comm), "1 to 65536 ranks");
  INVALID(sw_join(SETTINGS, -1, 1, copy_own, NULL, &comm), "rank cannot be -1");
  INVALID(sw_join(SETTINGS, 1, 1, copy_own, NULL, &comm), "calls itself rank 1");
  FAILS(sw_join(SETTINGS, 0, 1, copy_own, &comm, &comm), SW_ERROR_SYSTEM, "returned 7");
  OK(sw_join(SETTINGS, 0, 1, copy_own, NULL, &comm));
  OK(sw_release(comm));

  sw_result_t own = 99;
  INVALID(sw_threads(SETTINGS, -2, misbehave, NULL), "ranks cannot be -2");
  INVALID(sw_threads(SETTINGS, 2, NULL, NULL), "body is NULL");
  INVALID(sw_threads(SETTINGS, 2, misbehave, NULL), "there is no rank 9");
  FAILS(sw_threads(SETTINGS, 2, misbehave, &own), 99, "rank 1 returned 99");
}

static void queries(sw_comm_t *comm) {
  const char *value;
  EXPECT(sw_rank(comm) == 0 && sw_size(comm) == 1 && sw_local_rank(comm) == 0 && sw_device(comm) == -1);
  EXPECT(!strcmp(sw_version(), SW_VERSION) && sw_protocol_version() > 0);
  EXPECT(!strcmp(sw_result_name(SW_ERROR_TIMEOUT), "SW_ERROR_TIMEOUT") && strstr(sw_result_name(-5), "unknown"));
  OK(sw_setting(comm, "eager_limit", &value));
  EXPECT(!strcmp(value, "4 KiB"));
  INVALID(sw_setting(comm, "speed", &value), "is not a setting");
  INVALID(sw_setting(comm, NULL, &value), "name is NULL");

  int count = -1;
  sw_gpu_info_t info = {.struct_size = sizeof info};
  if (sw_gpu_count(&count) == SW_OK) {
    OK(sw_gpu_info(0, &info));
    EXPECT(!strncmp(info.uuid, "GPU-", 4) && info.sms > 0);
    INVALID(sw_gpu_info(count, &info), "there is no GPU");
  } else {
    EXPECT(count == 0 && sw_gpu_info(0, &info) == SW_ERROR_CUDA);
  }
}

static void structs_of_other_releases(sw_comm_t *comm) {
  sw_route_t older = {.struct_size = offsetof(sw_route_t, send_first)};
  OK(sw_path(comm, 0, SW_MEMORY_HOST, SW_MEMORY_HOST, 8, &older));
  EXPECT(!strcmp(older.link, "same process") && !older.engine && !older.send_first.text);

  struct {
    sw_route_t route;
    int added;
  } newer = {{.struct_size = sizeof newer}, 5};
  OK(sw_path(comm, 0, SW_MEMORY_HOST, SW_MEMORY_HOST, 8, &newer.route));
  EXPECT(newer.route.struct_size == sizeof(sw_route_t) && newer.added == 5);
  EXPECT(newer.route.send_first.kind == SW_PATH_INLINE);

  older.struct_size = 0;
  INVALID(sw_path(comm, 0, SW_MEMORY_HOST, SW_MEMORY_HOST, 8, &older), "struct_size");
  INVALID(sw_path(comm, 0, SW_MEMORY_HOST, SW_MEMORY_HOST, 8, NULL), "route is NULL");
  INVALID(sw_path(comm, 0, SW_DEVICE, SW_MEMORY_HOST, 8, &newer.route), "SW_MEMORY_");
}

static void transfers(sw_comm_t *comm) {
  char bytes[8] = "";
  int flag;
  size_t index;
  sw_request_t *request = (sw_request_t *)&request;
  sw_comm_t *timed;
  EXPECT(sw_rank(NULL) == -1 && sw_size(NULL) == -1 && sw_local_rank(NULL) == -1 && sw_device(NULL) == -1);
  INVALID(sw_send(NULL, bytes, 8, 0, 0, SW_THREAD), "send: comm is NULL");
  EXPECT(sw_last_error_peer() == SW_NULL && sw_last_error_tag() == SW_NULL);
  INVALID(sw_send(comm, NULL, 8, 0, 0, SW_THREAD), "the buffer is NULL");
  INVALID(sw_send(comm, bytes, SIZE_MAX, 0, 0, SW_THREAD), "cannot have a length");
  INVALID(sw_send(comm, bytes, 8, 1, 0, SW_THREAD), "there is no rank 1");
  INVALID(sw_send(comm, bytes, 8, SW_ANY, 0, SW_THREAD), "to SW_ANY");
  INVALID(sw_send(comm, bytes, 8, 0, SW_ANY, SW_THREAD), "tag SW_ANY");
  INVALID(sw_send(comm, bytes, 8, 0, (int64_t)UINT32_MAX + 1, SW_THREAD), "a tag is 0 to");
  INVALID(sw_recv(comm, bytes, 8, -1, 0, SW_THREAD, NULL), "the peer cannot be -1");
  INVALID(sw_recv(comm, bytes, 8, 0, -1, SW_THREAD, NULL), "a tag is 0 to");
  INVALID(sw_recv_with_receipt(comm, bytes, 8, 0, 0, SW_THREAD, NULL), "receipt is NULL");
  INVALID(sw_isend(comm, bytes, 8, 0, 0, SW_THREAD, NULL), "request is NULL");
  INVALID(sw_irecv(comm, NULL, 8, 0, 0, SW_THREAD, &request), "the buffer is NULL");
  EXPECT(!request);

  sw_send_t sends[] = {{bytes, 8, 0, 0}, {bytes, 8, -3, 0}};
  sw_recv_t overlapping = {bytes + 4, 4, 0, 0};
  INVALID(sw_exchange(comm, NULL, 1, NULL, 0, SW_THREAD, NULL), "sends is NULL");
  INVALID(sw_exchange(comm, sends, 2, NULL, 0, SW_THREAD, NULL), "the peer cannot be -3");
  INVALID(sw_exchange(comm, sends, 1, &overlapping, 1, SW_THREAD, NULL), "overlaps");
  INVALID(sw_exchange_with_receipts(comm, NULL, 0, &overlapping, 1, SW_THREAD, NULL), "receipts is NULL");
  OK(sw_try_probe(comm, SW_ANY, SW_ANY, &flag, NULL));
  EXPECT(!flag);

  INVALID(sw_try_probe(comm, 0, 0, NULL, NULL), "found is NULL");
  INVALID(sw_wait(NULL, NULL), "request is NULL");
  INVALID(sw_test(&request, NULL, NULL), "over is NULL");
  INVALID(sw_wait_any(NULL, 2, &index, NULL), "requests is NULL");
  INVALID(sw_wait_all(NULL, 2, NULL), "requests is NULL");
  INVALID(sw_request_set_timeout(NULL, 1), "request is NULL");
  INVALID(sw_receipt_status(NULL, NULL), "receipt is NULL");
  INVALID(sw_with_timeout(comm, -1, &timed), "a timeout is");
  INVALID(sw_with_timeout(comm, NAN, &timed), "a timeout is");
  INVALID(sw_check(NULL), "comm is NULL");
  INVALID(sw_close(NULL), "comm is NULL");
  OK(sw_release(NULL));
}

static void streams(sw_comm_t *comm) {
  sw_stream_t stream, unknown = {7, NULL};
  INVALID(sw_barrier(comm, unknown), "7 is not a kind of stream");
  INVALID(sw_barrier(comm, sw_cuda_stream(0)), "uses no GPU");
  INVALID(sw_cpu_stream_create(NULL), "stream is NULL");
  INVALID(sw_cpu_stream_run(SW_THREAD, nothing, NULL), "needs a CPU stream");
  OK(sw_cpu_stream_create(&stream));
  INVALID(sw_cpu_stream_run(stream, NULL, NULL), "task is NULL");
  INVALID(sw_host_task(comm, stream, SW_THREAD, nothing, NULL), "needs a CPU stream");
  INVALID(sw_wait_for(NULL, stream, sw_cuda_stream(0)), "comm is NULL");
  OK(sw_cpu_stream_destroy(&stream));
  INVALID(sw_cpu_stream_destroy(&stream), "has been destroyed");
  INVALID(sw_barrier(comm, stream), "has been destroyed");
}

static void memory(sw_comm_t *comm) {
  void *pointer;
  INVALID(sw_alloc(comm, 8, 9, &pointer), "SW_HOST or SW_DEVICE");
  INVALID(sw_alloc(comm, 8, SW_DEVICE, &pointer), "uses no GPU");
  INVALID(sw_alloc(comm, SIZE_MAX, SW_HOST, &pointer), "cannot be addressed");
  INVALID(sw_alloc(comm, 8, SW_HOST, NULL), "pointer is NULL");
  OK(sw_alloc(comm, 4096, SW_HOST, &pointer));
  INVALID(sw_send(comm, (char *)pointer + 1, 4096, 0, 0, SW_THREAD), "past the end");
  INVALID(sw_free((char *)pointer + 1), "not from sw_alloc");
  OK(sw_free(pointer));
  INVALID(sw_free(pointer), "freed already");
  OK(sw_free(NULL));
}

int main(void) {
  sw_comm_t *comm, *other;
  void *outlasting;
  EXPECT(!*sw_last_error_message());
  joining();
  OK(sw_init(SETTINGS ", eager_limit = 4K,", &comm));
  queries(comm);
  structs_of_other_releases(comm);
  transfers(comm);
  streams(comm);
  memory(comm);

  OK(sw_with_timeout(comm, SW_FOREVER, &other));
  OK(sw_alloc(comm, 100, SW_HOST, &outlasting));
  OK(sw_close(comm));
  FAILS(sw_send(other, "", 0, 0, 0, SW_THREAD), SW_ERROR_CLOSED, "closed");
  EXPECT(all_are(outlasting, 100, 0));
  OK(sw_free(outlasting));
  OK(sw_release(other));
  return 0;
}
