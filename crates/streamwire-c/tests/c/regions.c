// Three processes: the others access rank 0's regions, from their threads and on CPU streams.

#include <sched.h>

#include "expect.h"

enum { RANKS = 3, EACH = 100000, NBYTES = RANKS * EACH, SIGNALS = 4 };

static sw_comm_t *comm;
static int rank;

// Rank 0 has the region, and each of the others an attachment.
typedef struct {
  sw_region_t *region;
  sw_remote_t *remote;
  sw_key_t key;
} shared_t;

static void finish(sw_stream_t stream) { OK(sw_wait_for(NULL, SW_THREAD, stream)); }

static void meet(void) { OK(sw_barrier(comm, SW_THREAD)); }

static shared_t share(unsigned char *memory, sw_permission_t permission, sw_stream_t stream) {
  shared_t shared = {NULL, NULL, {{0}}};
  if (rank == 0) {
    OK(sw_register(comm, memory, NBYTES, permission, SIGNALS, stream, &shared.region));
    OK(sw_region_key(shared.region, &shared.key));
  }
  OK(sw_broadcast(comm, &shared.key, SW_KEY_LEN, 0, SW_THREAD));
  if (rank != 0) OK(sw_attach(comm, &shared.key, &shared.remote));
  meet();
  return shared;
}

static void unshare(shared_t *shared) {
  meet();
  OK(sw_detach(&shared->remote));
  if (rank == 0) OK(sw_region_close(shared->region));
  OK(sw_region_free(&shared->region));
  EXPECT(!shared->remote && !shared->region);
}

static int fill_with_sevens(void *memory) {
  for (int i = 0; i < 1000; i++) sched_yield();
  memset(memory, 7, NBYTES);
  return 0;
}

static void puts_and_gets(unsigned char *memory, sw_stream_t stream) {
  unsigned char *own = memory + rank * EACH;
  memset(memory, 0, NBYTES);
  if (rank == 0 && stream.kind == SW_STREAM_CPU) OK(sw_cpu_stream_run(stream, fill_with_sevens, memory));
  if (rank == 0 && stream.kind != SW_STREAM_CPU) fill_with_sevens(memory);
  shared_t shared = share(memory, SW_READ_WRITE, stream);
  if (rank != 0) {
    sw_remote_info_t info = {.struct_size = sizeof info};
    OK(sw_remote_info(shared.remote, &info));
    EXPECT(info.owner == 0 && info.nbytes == NBYTES && info.signals == SIGNALS && info.memory == SW_HOST);
    EXPECT(info.permission == SW_READ_WRITE && (info.path.kind == SW_PATH_DIRECT || info.path.kind == SW_PATH_STAGED));
    OK(sw_get(shared.remote, own, EACH, rank * EACH, NULL, stream));
    finish(stream);
    EXPECT(all_are(own, EACH, 7));
  }
  for (int round = 0; round < 6; round++) {
    if (rank == 0) {
      if (round % 3 == 2) meet();
      else OK(sw_region_wait(shared.region, 1, RANKS - 1, SW_ANY, stream));
      finish(stream);
      for (int peer = 1; peer < RANKS; peer++) EXPECT(all_are(memory + peer * EACH, EACH, 10 * round + peer));
      EXPECT(all_are(memory, EACH, 7));
    } else {
      memset(own, 10 * round + rank, EACH);
      if (round % 3 == 0) OK(sw_put_signal(shared.remote, own, EACH, rank * EACH, NULL, 1, stream));
      else OK(sw_put(shared.remote, own, EACH, rank * EACH, NULL, stream));
      if (round % 3 == 1) OK(sw_signal(shared.remote, 1, stream));
      if (round % 3 == 2) OK(sw_flush(shared.remote, stream));
      finish(stream);
      if (round % 3 == 2) meet();
    }
    meet();
  }
  unshare(&shared);
}

static void any_signal(unsigned char *memory) {
  const size_t signals[] = {3, 2, 1};
  size_t came = SIGNALS;
  int found = -1;
  shared_t shared = share(memory, SW_READ, SW_THREAD);
  for (int giver = 1; giver < RANKS; giver++) {
    if (rank == 0) {
      OK(sw_region_test_any(shared.region, signals, 3, 1, SW_ANY, &found, NULL));
      EXPECT(found == 0);
    }
    meet();
    for (int i = 0; i < 3 && rank == giver; i++) OK(sw_signal(shared.remote, rank, SW_THREAD));
    if (rank == 0) {
      OK(sw_region_wait_any(shared.region, signals, 3, 2, SW_ANY, &came));
      EXPECT(came == (size_t)giver);
      came = SIGNALS;
      for (; !found; sched_yield()) OK(sw_region_test_any(shared.region, signals, 3, 1, giver, &found, &came));
      EXPECT(came == (size_t)giver);
    }
  }
  unshare(&shared);
}

static void timeout(unsigned char *memory, sw_stream_t stream) {
  shared_t shared = share(memory, SW_READ, SW_THREAD);
  if (rank == 0) {
    OK(sw_region_set_timeout(shared.region, 0.05));
    OK(sw_region_wait(shared.region, 0, 1, SW_NULL, stream));
    sw_result_t result = sw_region_wait(shared.region, 0, 1, 1, stream);
    FAILS(result ? result : sw_wait_for(NULL, SW_THREAD, stream), SW_ERROR_TIMEOUT, "not given in time");
    OK(sw_region_set_timeout(shared.region, 30));
  }
  unshare(&shared);
}

static void wrong_accesses(unsigned char *memory, sw_stream_t stream) {
  sw_layout_t *backwards, *twice;
  OK(sw_layout_strided(1, 1, (size_t[]){4}, (ptrdiff_t[]){-1}, &backwards));
  OK(sw_layout_indexed(1, (size_t[]){0, 1}, 2, 2, &twice));
  memset(memory, rank, NBYTES);
  shared_t readable = share(memory, SW_READ, SW_THREAD), writable = share(memory, SW_WRITE, SW_THREAD);
  sw_remote_t *remote = writable.remote;
  if (rank != 0) {
    sw_remote_handle handle;
    INVALID(sw_put(readable.remote, memory, 4, 0, NULL, stream), "no permission to write");
    INVALID(sw_get(remote, memory, 4, 0, NULL, stream), "no permission to read");
    INVALID(sw_get(readable.remote, memory, 4, NBYTES - 3, NULL, stream), "out of bounds");
    INVALID(sw_get(readable.remote, memory, sw_select(twice), 0, NULL, stream), "overlaps itself");
    INVALID(sw_put(remote, memory, 4, NBYTES - 3, NULL, stream), "out of bounds");
    INVALID(sw_put(remote, memory, 4, SIZE_MAX, NULL, stream), "out of bounds");
    INVALID(sw_put(remote, memory, 4, SIZE_MAX, backwards, stream), "out of bounds");
    INVALID(sw_put(remote, memory, 4, NBYTES, backwards, stream), "out of bounds");
    INVALID(sw_put(remote, memory, 4, 2, backwards, stream), "3 bytes below offset 2");
    INVALID(sw_put(remote, memory, 5, 3, backwards, stream), "the region's layout 4");
    INVALID(sw_put(remote, memory, 4, 0, twice, stream), "overlaps itself");
    INVALID(sw_put(remote, NULL, 4, 0, NULL, stream), "is NULL");
    INVALID(sw_put_signal(remote, memory, 4, 0, NULL, SIGNALS, stream), "signal");
    INVALID(sw_signal(remote, SIZE_MAX, stream), "signal");
    INVALID(sw_signal(remote, 0, sw_cuda_stream(NULL)), "uses no GPU");
    INVALID(sw_remote_device_handle(remote, &handle), "only device memory");
    INVALID(sw_remote_info(remote, &(sw_remote_info_t){0}), "struct_size");
    INVALID(sw_remote_set_timeout(remote, -1), "timeout");
    OK(sw_remote_set_timeout(remote, 20));
    OK(sw_signal(remote, 0, stream));
    finish(stream);
  } else {
    size_t came;
    sw_region_handle handle;
    INVALID(sw_region_wait(writable.region, SIGNALS, 1, SW_ANY, stream), "signal");
    INVALID(sw_region_wait(writable.region, 0, 1, RANKS, stream), "rank");
    INVALID(sw_region_wait(writable.region, 0, 1, -1, stream), "cannot be -1");
    INVALID(sw_region_wait_any(writable.region, NULL, 0, 1, SW_ANY, &came), "empty");
    INVALID(sw_region_wait_any(writable.region, NULL, 1, 1, SW_ANY, &came), "signals is NULL");
    INVALID(sw_region_device_handle(writable.region, &handle), "device memory");
    OK(sw_region_wait(writable.region, 0, RANKS - 1, SW_ANY, SW_THREAD));
  }
  EXPECT(all_are(memory, NBYTES, rank));
  unshare(&readable);
  unshare(&writable);
  OK(sw_layout_free(&backwards));
  OK(sw_layout_free(&twice));
}

// The owner closes while the others are putting, and then has the memory to itself.
static void revocation(unsigned char *memory) {
  sw_remote_t *late;
  memset(memory, rank, NBYTES);
  shared_t shared = share(memory, SW_WRITE, SW_THREAD);
  if (rank == 0) {
    OK(sw_region_wait(shared.region, 0, 10, SW_ANY, SW_THREAD));
    OK(sw_region_close(shared.region));
    memset(memory, 0, NBYTES);
    FAILS(sw_region_wait(shared.region, 0, 1, SW_ANY, SW_THREAD), SW_ERROR_CLOSED, "closed");
  } else {
    sw_result_t result;
    while ((result = sw_put_signal(shared.remote, memory, NBYTES, 0, NULL, 0, SW_THREAD)) == SW_OK) sched_yield();
    FAILS(result, SW_ERROR_CLOSED, "revokes its key");
    FAILS(sw_attach(comm, &shared.key, &late), SW_ERROR_CLOSED, "revokes its key");
    shared.key.bytes[SW_KEY_LEN / 2] ^= 1;
    INVALID(sw_attach(comm, &shared.key, &late), "damaged");
    EXPECT(!late);
  }
  unshare(&shared);
  EXPECT(all_are(memory, NBYTES, rank));
}

static void wrong_arguments(unsigned char *memory) {
  sw_region_t *region;
  sw_remote_t *remote;
  sw_region_handle waiter;
  sw_remote_handle putter;
  sw_key_t key = {{0}};
  size_t signal = 0;
  int found;
  INVALID(sw_register(NULL, memory, 4, SW_READ, 0, SW_THREAD, &region), "comm is NULL");
  INVALID(sw_register(comm, NULL, 4, SW_READ, 0, SW_THREAD, &region), "is NULL");
  INVALID(sw_register(comm, memory, 4, 0, 0, SW_THREAD, &region), "permission is");
  INVALID(sw_register(comm, memory, 4, SW_READ, SIZE_MAX, SW_THREAD, &region), "signals");
  INVALID(sw_register(comm, memory, 4, SW_READ, 0, SW_THREAD, NULL), "region is NULL");
  INVALID(sw_region_key(region, &key), "region is NULL");
  INVALID(sw_region_key(region, NULL), "key is NULL");
  INVALID(sw_region_wait(region, 0, 1, 0, SW_THREAD), "region is NULL");
  INVALID(sw_region_wait_any(region, &signal, 1, 1, 0, &signal), "region is NULL");
  INVALID(sw_region_wait_any(region, &signal, 1, 1, 0, NULL), "signal is NULL");
  INVALID(sw_region_test_any(region, &signal, 1, 1, 0, &found, NULL), "region is NULL");
  INVALID(sw_region_test_any(region, &signal, 1, 1, 0, NULL, NULL), "found is NULL");
  INVALID(sw_region_device_handle(region, &waiter), "region is NULL");
  INVALID(sw_region_set_timeout(region, 1), "region is NULL");
  INVALID(sw_region_close(region), "region is NULL");
  INVALID(sw_region_free(NULL), "region is NULL");
  INVALID(sw_attach(NULL, &key, &remote), "comm is NULL");
  INVALID(sw_attach(comm, NULL, &remote), "key is NULL");
  INVALID(sw_attach(comm, &key, NULL), "remote is NULL");
  INVALID(sw_attach(comm, &key, &remote), "damaged");
  INVALID(sw_put(remote, memory, 4, 0, NULL, SW_THREAD), "remote is NULL");
  INVALID(sw_put_signal(remote, memory, 4, 0, NULL, 0, SW_THREAD), "remote is NULL");
  INVALID(sw_get(remote, memory, 4, 0, NULL, SW_THREAD), "remote is NULL");
  INVALID(sw_signal(remote, 0, SW_THREAD), "remote is NULL");
  INVALID(sw_flush(remote, SW_THREAD), "remote is NULL");
  INVALID(sw_remote_info(remote, NULL), "remote is NULL");
  INVALID(sw_remote_device_handle(remote, &putter), "remote is NULL");
  INVALID(sw_remote_set_timeout(remote, 1), "remote is NULL");
  INVALID(sw_detach(NULL), "remote is NULL");
}

// Rank 2 exits without closing, while it is attached.
static void a_lost_peer(unsigned char *memory) {
  shared_t shared = share(memory, SW_WRITE, SW_THREAD);
  if (rank == 0) {
    OK(sw_send(comm, NULL, 0, 2, 0, SW_THREAD));
    FAILS(sw_region_wait(shared.region, 0, 1, 2, SW_THREAD), SW_ERROR_PEER_LOST, "rank 2 has died");
    OK(sw_region_close(shared.region));
  } else {
    OK(rank == 1 ? sw_send(comm, NULL, 0, 2, 0, SW_THREAD) : sw_recv(comm, NULL, 0, 1, 0, SW_THREAD, NULL));
    if (rank == 2) exit(sw_recv(comm, NULL, 0, 0, 0, SW_THREAD, NULL));
  }
  OK(sw_detach(&shared.remote));
  OK(sw_region_free(&shared.region));
}

int main(void) {
  static unsigned char ordinary[NBYTES];
  void *allocated;
  sw_stream_t streams[2] = {SW_THREAD};
  OK(sw_init(SETTINGS, &comm));
  EXPECT(sw_size(comm) == RANKS);
  rank = sw_rank(comm);
  OK(sw_cpu_stream_create(&streams[1]));
  OK(sw_alloc(comm, NBYTES, SW_HOST, &allocated));
  unsigned char *memories[] = {ordinary, allocated};
  for (int i = 0; i < 2; i++) {
    for (int j = 0; j < 2; j++) {
      puts_and_gets(memories[i], streams[j]);
      wrong_accesses(memories[i], streams[j]);
    }
    any_signal(memories[i]);
    revocation(memories[i]);
    timeout(ordinary, streams[i]);
  }
  wrong_arguments(ordinary);
  a_lost_peer(ordinary);
  OK(sw_free(allocated));
  OK(sw_cpu_stream_destroy(&streams[1]));
  OK(sw_close(comm));
  return 0;
}
