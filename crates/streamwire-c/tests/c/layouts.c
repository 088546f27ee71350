// Each kind of layout in each kind of transfer, of one rank with itself, from its thread and on a CPU stream.

#include "expect.h"

enum { ROWS = 300, COLUMNS = 200, CELLS = ROWS * COLUMNS, UNTOUCHED = -1, KINDS = 5, FORMS = 7 };

// A layout of half of the cells, with the cell that its pointer is at, and the cells that it should select.
typedef struct {
  sw_layout_t *layout;
  size_t anchor;
  size_t cells[CELLS / 2];
} selection_t;

static selection_t selections[KINDS];

static void make_selections(void) {
  static size_t starts[CELLS / 4];
  static sw_block_t blocks[CELLS / 8];
  const size_t half[] = {COLUMNS / 2, ROWS}, shape[] = {ROWS, COLUMNS}, corner[] = {0, 7}, box[] = {ROWS, COLUMNS / 2};
  const size_t row[] = {CELLS / 2};
  const ptrdiff_t transposed[] = {2, COLUMNS}, backwards[] = {-2};
  for (size_t i = 0; i < CELLS / 4; i++) starts[i] = 4 * (i * 7 % (CELLS / 4)) + 1;
  // Of 1 and 7 cells by turns, from the top down.
  for (size_t i = 0; i < CELLS / 8; i++) blocks[i] = (sw_block_t){CELLS - 8 * (i + 1), i % 2 ? 7 : 1};
  OK(sw_layout_strided(sizeof(int), 2, half, transposed, &selections[0].layout));
  OK(sw_layout_strided(sizeof(int), 1, row, backwards, &selections[1].layout));
  OK(sw_layout_subarray(sizeof(int), 2, shape, corner, box, &selections[2].layout));
  OK(sw_layout_indexed(sizeof(int), starts, CELLS / 4, 2, &selections[3].layout));
  OK(sw_layout_blocks(sizeof(int), blocks, CELLS / 8, &selections[4].layout));
  selections[1].anchor = CELLS - 1;
  for (size_t i = 0; i < CELLS / 2; i++) {
    selections[0].cells[i] = i / ROWS * 2 + i % ROWS * COLUMNS;
    selections[1].cells[i] = CELLS - 1 - 2 * i;
    selections[2].cells[i] = i / (COLUMNS / 2) * COLUMNS + 7 + i % (COLUMNS / 2);
    selections[3].cells[i] = starts[i / 2] + i % 2;
    selections[4].cells[i] = i % 8 ? blocks[i / 8 * 2 + 1].start + i % 8 - 1 : blocks[i / 8 * 2].start;
  }
  for (int kind = 0; kind < KINDS; kind++) EXPECT(sw_layout_nbytes(selections[kind].layout) == CELLS / 2 * sizeof(int));
}

static void finish(sw_stream_t stream) { OK(sw_wait_for(NULL, SW_THREAD, stream)); }

static void transfer(sw_comm_t *comm, int form, sw_send_t send, sw_recv_t recv, sw_stream_t stream) {
  sw_request_t *request;
  sw_persistent_t *pair[2] = {NULL, NULL};
  sw_status_t status;
  switch (form) {
    case 0:
      OK(sw_copy(comm, send.data, send.nbytes, recv.data, recv.nbytes, stream));
      break;
    case 1:
      OK(sw_exchange(comm, &send, 1, &recv, 1, stream, &status));
      EXPECT(status.nbytes == CELLS / 2 * sizeof(int));
      break;
    case 2:
      OK(sw_irecv(comm, recv.data, recv.nbytes, 0, 0, stream, &request));
      OK(sw_send(comm, send.data, send.nbytes, 0, 0, stream));
      OK(sw_wait(&request, NULL));
      break;
    case 3:
      OK(sw_isend(comm, send.data, send.nbytes, 0, 0, stream, &request));
      OK(sw_recv(comm, recv.data, recv.nbytes, 0, 0, stream, NULL));
      OK(sw_wait(&request, NULL));
      break;
    case 4:
      OK(sw_recv_init(comm, recv.data, recv.nbytes, 0, 0, &pair[0]));
      OK(sw_send_init(comm, send.data, send.nbytes, 0, 0, &pair[1]));
      OK(sw_start_all(pair, 2, stream));
      OK(sw_persistent_wait_all(pair, 2, stream));
      break;
    case 5:
      OK(sw_precv_init(comm, recv.data, recv.nbytes, 3, 0, 0, &pair[0]));
      OK(sw_psend_init(comm, send.data, send.nbytes, 4, 0, 0, &pair[1]));
      OK(sw_start_all(pair, 2, stream));
      for (size_t partition = 4; partition--;) OK(sw_pready(pair[1], partition, stream));
      OK(sw_persistent_wait_all(pair, 2, stream));
      break;
    default: {
      sw_border_t border = {&send, 1, &recv, 1};
      sw_halo_t *halo;
      OK(sw_halo_of(comm, &border, 1, &halo));
      OK(sw_halo_start(halo, SW_ALL, stream));
      OK(sw_halo_wait(halo, SW_ALL, stream));
      OK(sw_halo_free(&halo));
    }
  }
  finish(stream);
  for (int i = 0; i < 2; i++) OK(sw_persistent_free(&pair[i]));
}

static void reset(int *from, int *into) {
  for (int i = 0; i < CELLS; i++) from[i] = i, into[i] = UNTOUCHED;
}

static void expect_moved(const int *into, const selection_t *source, const selection_t *target) {
  static int expected[CELLS];
  for (int i = 0; i < CELLS; i++) expected[i] = UNTOUCHED;
  for (int i = 0; i < CELLS / 2; i++) expected[target->cells[i]] = (int)source->cells[i];
  EXPECT(!memcmp(into, expected, sizeof expected));
}

static void every_pair(sw_comm_t *comm, sw_stream_t stream, int *from, int *into) {
  sw_region_t *regions[2];
  sw_remote_t *remotes[2];
  for (int i = 0; i < 2; i++) {
    sw_key_t key;
    OK(sw_register(comm, i ? into : from, CELLS * sizeof(int), i ? SW_WRITE : SW_READ, 0, SW_THREAD, &regions[i]));
    OK(sw_region_key(regions[i], &key));
    OK(sw_attach(comm, &key, &remotes[i]));
  }
  for (int pair = 0; pair < KINDS * KINDS; pair++) {
    const selection_t *source = &selections[pair / KINDS], *target = &selections[pair % KINDS];
    sw_send_t send = {from + source->anchor, sw_select(source->layout), 0, 0};
    sw_recv_t recv = {into + target->anchor, sw_select(target->layout), 0, 0};
    for (int form = 0; form < FORMS; form++) {
      reset(from, into);
      transfer(comm, form, send, recv, stream);
      expect_moved(into, source, target);
    }
    reset(from, into);
    OK(sw_put(remotes[1], send.data, send.nbytes, target->anchor * sizeof(int), target->layout, stream));
    OK(sw_flush(remotes[1], SW_THREAD));
    expect_moved(into, source, target);
    reset(from, into);
    OK(sw_get(remotes[0], recv.data, recv.nbytes, source->anchor * sizeof(int), source->layout, stream));
    finish(stream);
    expect_moved(into, source, target);
  }
  for (int i = 0; i < 2; i++) {
    OK(sw_detach(&remotes[i]));
    OK(sw_region_close(regions[i]));
    OK(sw_region_free(&regions[i]));
  }
}

static void a_request_outlasts_its_layout(sw_comm_t *comm) {
  const char from[] = "abc";
  char into[] = "......";
  sw_layout_t *layout;
  sw_request_t *request;
  OK(sw_layout_indexed(1, (size_t[]){4, 0, 2, 5}, 4, 1, &layout));
  size_t selected = sw_select(layout);
  OK(sw_irecv(comm, into, selected, 0, 0, SW_THREAD, &request));
  OK(sw_layout_free(&layout));
  OK(sw_send(comm, from, 3, 0, 0, SW_THREAD));
  OK(sw_wait(&request, NULL));
  EXPECT(!layout && !strcmp(into, "b.c.a."));
  INVALID(sw_send(comm, from, selected, 0, 0, SW_THREAD), "has been freed");
}

static void wrong_layouts(void) {
  const size_t four[] = {4, 4}, huge[] = {(size_t)1 << 40, (size_t)1 << 40}, last[] = {SIZE_MAX};
  sw_layout_t *layout = selections[0].layout;
  INVALID(sw_layout_strided(4, 2, huge, (ptrdiff_t[]){1, 1}, &layout), "overflows");
  EXPECT(!layout);
  INVALID(sw_layout_strided(4, 1, four, (ptrdiff_t[]){PTRDIFF_MAX}, &layout), "overflows");
  INVALID(sw_layout_strided(4, 1, four, (ptrdiff_t[]){PTRDIFF_MIN}, &layout), "overflows");
  INVALID(sw_layout_strided(SIZE_MAX, 1, four, (ptrdiff_t[]){1}, &layout), "overflows");
  INVALID(sw_layout_strided(0, 1, four, (ptrdiff_t[]){1}, &layout), "item");
  INVALID(sw_layout_strided(4, 1, NULL, (ptrdiff_t[]){1}, &layout), "shape is NULL");
  INVALID(sw_layout_strided(4, 1, four, NULL, &layout), "strides is NULL");
  INVALID(sw_layout_subarray(4, 2, four, (size_t[]){0, 1}, four, &layout), "[0..4, 1..5] is not within");
  INVALID(sw_layout_subarray(4, 1, four, last, four, &layout), "is not within");
  INVALID(sw_layout_subarray(4, 2, huge, four, four, &layout), "overflows");
  INVALID(sw_layout_subarray(4, 2, four, four, NULL, &layout), "lens is NULL");
  INVALID(sw_layout_blocks(4, &(sw_block_t){SIZE_MAX / 4 + 1, 1}, 1, &layout), "overflows");
  INVALID(sw_layout_blocks(4, NULL, 1, &layout), "blocks is NULL");
  INVALID(sw_layout_indexed(4, last, 1, 1, &layout), "overflows");
  INVALID(sw_layout_indexed(4, four, SIZE_MAX, 1, &layout), "16777216 blocks");
  INVALID(sw_layout_indexed(4, four, 1, 1, NULL), "layout is NULL");
  INVALID(sw_layout_free(NULL), "layout is NULL");
  OK(sw_layout_free(&layout));
  EXPECT(sw_layout_nbytes(NULL) == 0);
}

static void wrong_uses(sw_comm_t *comm, sw_stream_t stream) {
  unsigned char from[] = {1, 2, 3, 4}, into[8] = {0};
  void *allocated;
  sw_layout_t *twice, *backwards, *empty;
  sw_request_t *request;
  sw_persistent_t *persistent;
  sw_region_t *region;
  OK(sw_alloc(comm, 4, SW_HOST, &allocated));
  OK(sw_layout_strided(1, 2, (size_t[]){2, 2}, (ptrdiff_t[]){0, 1}, &twice));
  OK(sw_layout_strided(1, 1, (size_t[]){4}, (ptrdiff_t[]){-1}, &backwards));
  OK(sw_layout_strided(1, 2, (size_t[]){4, 0}, (ptrdiff_t[]){-1, 1}, &empty));
  INVALID(sw_copy(comm, from, 4, into, sw_select(twice), stream), "overlaps itself");
  INVALID(sw_recv(comm, into, sw_select(twice), 0, 0, stream, NULL), "overlaps itself");
  INVALID(sw_irecv(comm, into, sw_select(twice), 0, 0, stream, &request), "overlaps itself");
  INVALID(sw_recv_init(comm, into, sw_select(twice), 0, 0, &persistent), "overlaps itself");
  INVALID(sw_copy(comm, from, 4, (char *)allocated + 2, sw_select(backwards), stream), "before the start");
  INVALID(sw_copy(comm, from, 4, (char *)allocated + 3, sw_select(twice), stream), "past the end");
  INVALID(sw_copy(comm, from, 4, NULL, sw_select(backwards), stream), "is NULL");
  INVALID(sw_copy(comm, from, 4, into, sw_select(NULL), stream), "sw_select is NULL");
  INVALID(sw_copy(comm, from, 3, into + 3, sw_select(backwards), stream), "must agree");
  INVALID(sw_copy(comm, from, 4, from + 3, sw_select(backwards), stream), "overlap");
  INVALID(sw_copy(NULL, from, 4, into, 4, stream), "comm is NULL");
  INVALID(sw_register(comm, into + 3, sw_select(backwards), SW_READ, 0, stream, &region), "not sw_select");
  INVALID(sw_broadcast(comm, into + 3, sw_select(backwards), 0, stream), "not sw_select");
  INVALID(sw_allreduce(comm, into + 3, sw_select(backwards), SW_UINT8, SW_SUM, stream), "not sw_select");
  INVALID(sw_allgather(comm, from + 3, sw_select(backwards), into, stream), "not sw_select");
  OK(sw_copy(comm, NULL, sw_select(empty), into, sw_select(empty), stream));
  OK(sw_recv(comm, NULL, sw_select(backwards), SW_NULL, 0, stream, NULL));
  finish(stream);
  EXPECT(all_are(into, sizeof into, 0) && all_are(allocated, 4, 0) && !memcmp(from, "\1\2\3\4", 4));

  OK(sw_copy(comm, from, sw_select(twice), (char *)allocated + 3, sw_select(backwards), stream));
  finish(stream);
  EXPECT(!memcmp(allocated, "\2\1\2\1", 4));
  OK(sw_layout_free(&twice));
  OK(sw_layout_free(&backwards));
  OK(sw_layout_free(&empty));
  OK(sw_free(allocated));
}

int main(void) {
  static int ordinary[2 * CELLS];
  void *allocated;
  sw_comm_t *comm;
  sw_stream_t streams[2] = {SW_THREAD};
  make_selections();
  wrong_layouts();
  OK(sw_init(SETTINGS, &comm));
  OK(sw_cpu_stream_create(&streams[1]));
  OK(sw_alloc(comm, sizeof ordinary, SW_HOST, &allocated));
  int *memories[] = {ordinary, allocated};
  for (int i = 0; i < 2; i++) {
    for (int j = 0; j < 2; j++) every_pair(comm, streams[i], memories[j], memories[j] + CELLS);
    wrong_uses(comm, streams[i]);
  }
  a_request_outlasts_its_layout(comm);
  for (int kind = 0; kind < KINDS; kind++) OK(sw_layout_free(&selections[kind].layout));
  OK(sw_free(allocated));
  OK(sw_cpu_stream_destroy(&streams[1]));
  OK(sw_close(comm));
  return 0;
}
