// Grids and halo plans of 1, 2 and 6 ranks, against the cells of the whole array that each block should hold.

#include "expect.h"

enum { ROWS = 5, COLUMNS = 7, TALL = ROWS + 4, WIDE = COLUMNS + 2, UNTOUCHED = -1 };

static const size_t widths[] = {2, 1}, interior[] = {ROWS, COLUMNS};

// Two fields with the same values: a dense one, and one of pairs that is column-major and upside down.
typedef struct {
  int dense[TALL][WIDE];
  double pairs[WIDE][TALL][2];
  size_t dims[2], coords[2];
  const int *periodic;
  sw_stencil_t stencil;
} block_t;

// What a cell holds in a round, before its exchange or after.
static int cell(const block_t *block, int row, int column, int round, int exchanged) {
  int value = round, outside = 0;
  for (int axis = 0; axis < 2; axis++) {
    int len = interior[axis], whole = len * block->dims[axis], local = (axis ? column : row) - (int)widths[axis];
    int global = (int)block->coords[axis] * len + local;
    if (!block->periodic[axis] && (global < 0 || global >= whole)) return UNTOUCHED;
    outside += local < 0 || local >= len;
    value = 100 * value + (global + whole) % whole;
  }
  return outside > (!exchanged ? 0 : block->stencil == SW_FACES ? 1 : 2) ? UNTOUCHED : value;
}

static void fill(block_t *block, int round) {
  for (int row = 0; row < TALL; row++) {
    for (int column = 0; column < WIDE; column++) {
      double *pair = block->pairs[column][TALL - 1 - row];
      pair[0] = block->dense[row][column] = cell(block, row, column, round, 0);
      pair[1] = -pair[0];
    }
  }
}

static void verify(const block_t *block, int round) {
  for (int row = 0; row < TALL; row++) {
    for (int column = 0; column < WIDE; column++) {
      const double *pair = block->pairs[column][TALL - 1 - row];
      int value = cell(block, row, column, round, 1);
      EXPECT(block->dense[row][column] == value && pair[0] == value && pair[1] == -value);
    }
  }
}

static void finish(sw_stream_t stream) { OK(sw_wait_for(NULL, SW_THREAD, stream)); }

// Each direction has a neighbour if the grid has a rank there that the stencil reaches.
static void neighbours(const sw_halo_t *halo, const sw_grid_t *grid, sw_stencil_t stencil) {
  int count = 0;
  for (int number = 0; number < 9; number++) {
    int direction[] = {number / 3 - 1, number % 3 - 1}, told[2], expected, index, peer;
    OK(sw_grid_neighbour(grid, direction, &expected));
    OK(sw_halo_towards(halo, direction, &index));
    if (expected == SW_NULL || number == 4 || (stencil == SW_FACES && number % 2 == 0)) {
      EXPECT(index == SW_NULL);
      continue;
    }
    OK(sw_halo_neighbour(halo, index, &peer, told));
    EXPECT(index == count++ && peer == expected && !memcmp(told, direction, sizeof told));
  }
  EXPECT(sw_halo_neighbours(halo) == count);
}

static void on_a_grid(sw_comm_t *comm, const int *periodic, sw_stencil_t stencil, sw_stream_t stream) {
  block_t block = {.periodic = periodic, .stencil = stencil};
  sw_field_t fields[] = {
      {block.dense, sizeof(int), 2, (size_t[]){TALL, WIDE}, NULL},
      {block.pairs[0][TALL - 1], sizeof(double), 3, (size_t[]){TALL, WIDE, 2}, (ptrdiff_t[]){-2, 2 * TALL, 1}},
  };
  sw_grid_t *grid;
  sw_halo_t *halo;
  OK(sw_grid(comm, 2, (size_t[]){0, 0}, periodic[0] || periodic[1] ? periodic : NULL, &grid));
  OK(sw_grid_dims(grid, block.dims));
  OK(sw_grid_coords(grid, sw_rank(comm), block.coords));
  EXPECT(block.dims[0] * block.dims[1] == (size_t)sw_size(comm) && block.dims[1] == (sw_size(comm) == 6 ? 2 : 1));
  EXPECT(block.coords[0] * block.dims[1] + block.coords[1] == (size_t)sw_rank(comm));
  OK(sw_halo(comm, fields, 2, grid, widths, stencil, &halo));
  neighbours(halo, grid, stencil);
  OK(sw_grid_free(&grid));

  for (int round = 0, count = sw_halo_neighbours(halo); round < 4; round++) {
    fill(&block, round);
    if (round == 1) {
      for (int i = count; i--;) OK(sw_halo_start(halo, i, stream));
      for (int i = 0; i < count; i++) OK(sw_halo_wait(halo, i, stream));
    } else if (round == 2) {
      OK(sw_halo_start_recvs(halo, SW_ALL, stream));
      for (int i = 0; i < count; i++) OK(sw_halo_start_sends(halo, i, stream));
      for (int over = 0; !over;) OK(sw_halo_test(halo, SW_ALL, &over));
    } else {
      OK(sw_halo_start(halo, SW_ALL, stream));
      OK(sw_halo_wait(halo, SW_ALL, stream));
    }
    finish(stream);
    verify(&block, round);
  }
  OK(sw_halo_free(&halo));
  EXPECT(!grid && !halo);
}

// Rank 0 gets through its round with rank 1, while the one with rank 2 has not been started there.
static void from_lists(sw_comm_t *comm, sw_stream_t stream) {
  int rank = sw_rank(comm), out = 10 + rank, in[] = {UNTOUCHED, UNTOUCHED, UNTOUCHED}, over = -1, peer;
  if (rank > 2) return;
  sw_send_t sends[] = {{&out, sizeof out, !rank, 3}, {&out, sizeof out, 2, 3}};
  sw_recv_t recvs[] = {{in, sizeof *in, !rank, 3}, {in + 1, sizeof *in, 2, 3}, {in + 2, sizeof *in, SW_NULL, 0}};
  sw_border_t borders[] = {{sends, 1, recvs, 1}, {sends + 1, 1, recvs + 1, 1}, {NULL, 0, recvs + 2, 1}};
  sw_halo_t *halo;
  OK(sw_halo_of(comm, borders, rank == 0 ? 3 : 1, &halo));
  if (rank == 2) OK(sw_recv(comm, NULL, 0, 0, 0, SW_THREAD, NULL));
  OK(sw_halo_start(halo, SW_ALL, stream));
  OK(sw_halo_wait(halo, 0, stream));
  finish(stream);
  EXPECT(in[0] == 10 + !rank);
  if (rank == 0) {
    OK(sw_halo_test(halo, 1, &over));
    OK(sw_halo_neighbour(halo, 2, &peer, NULL));
    INVALID(sw_halo_free(&halo), "is active");
    INVALID(sw_halo_towards(halo, &over, &peer), "no grid");
    EXPECT(over == 0 && peer == SW_NULL && in[1] == UNTOUCHED);
    OK(sw_send(comm, NULL, 0, 2, 0, SW_THREAD));
    OK(sw_halo_wait(halo, SW_ALL, stream));
    finish(stream);
    EXPECT(in[1] == 12 && in[2] == UNTOUCHED);
  }
  OK(sw_halo_free(&halo));
}

// Nothing is ever sent for its receive.
static void timeout(sw_comm_t *comm, sw_stream_t stream) {
  int in;
  sw_halo_t *halo;
  OK(sw_halo_of(comm, &(sw_border_t){NULL, 0, &(sw_recv_t){&in, sizeof in, 0, 99}, 1}, 1, &halo));
  OK(sw_halo_set_timeout(halo, 0.05));
  OK(sw_halo_start(halo, 0, stream));
  sw_result_t result = sw_halo_wait(halo, 0, stream);
  FAILS(result ? result : sw_wait_for(NULL, SW_THREAD, stream), SW_ERROR_TIMEOUT, "in time");
  OK(sw_halo_free(&halo));
}

static void wrong_grids(sw_comm_t *comm) {
  size_t dims[SW_MAX_AXES + 1] = {0};
  int peer = 0;
  sw_grid_t *grid;
  INVALID(sw_grid(NULL, 1, dims, NULL, &grid), "comm is NULL");
  INVALID(sw_grid(comm, 1, NULL, NULL, &grid), "dims is NULL");
  INVALID(sw_grid(comm, 1, dims, NULL, NULL), "grid is NULL");
  INVALID(sw_grid(comm, 0, dims, NULL, &grid), "1 to 8 axes");
  INVALID(sw_grid(comm, SW_MAX_AXES + 1, dims, NULL, &grid), "1 to 8 axes");
  INVALID(sw_grid(comm, 1, (size_t[]){2}, NULL, &grid), "does not multiply");
  INVALID(sw_grid_dims(grid, dims), "grid is NULL");
  INVALID(sw_grid_coords(grid, 0, dims), "grid is NULL");
  INVALID(sw_grid_neighbour(grid, &peer, &peer), "grid is NULL");
  INVALID(sw_grid_free(NULL), "grid is NULL");
  OK(sw_grid(comm, 1, dims, NULL, &grid));
  INVALID(sw_grid_dims(grid, NULL), "dims is NULL");
  INVALID(sw_grid_coords(grid, 1, dims), "no rank 1");
  INVALID(sw_grid_coords(grid, -1, dims), "cannot be -1");
  INVALID(sw_grid_neighbour(grid, NULL, &peer), "offset is NULL");
  INVALID(sw_grid_neighbour(grid, &peer, NULL), "peer is NULL");
  OK(sw_grid_free(&grid));
}

static void wrong_plans(sw_comm_t *comm) {
  const size_t one[] = {1}, four[] = {4}, huge[] = {SIZE_MAX, SIZE_MAX, 2};
  int ring[] = {0, 1, 2, 0}, answer;
  sw_field_t field = {ring, sizeof *ring, 1, four, NULL};
  sw_grid_t *grid;
  sw_halo_t *halo;
  OK(sw_grid(comm, 1, one, (int[]){1}, &grid));
#define PLAN(...) sw_halo(comm, &(sw_field_t){__VA_ARGS__}, 1, grid, one, SW_FACES, &halo)
  INVALID(PLAN(NULL, 4, 1, four, NULL), "is NULL");
  INVALID(PLAN(ring, 0, 1, four, NULL), "item");
  INVALID(PLAN(ring, 4, 0, NULL, NULL), "axes");
  INVALID(PLAN(ring, 4, 1, NULL, NULL), "shape is NULL");
  INVALID(PLAN(ring, 4, 3, huge, NULL), "overflows");
  INVALID(PLAN(ring, 4, 1, four, (ptrdiff_t[]){0}), "overlaps itself");
  INVALID(sw_halo(NULL, &field, 1, grid, one, SW_FACES, &halo), "comm is NULL");
  INVALID(sw_halo(comm, NULL, 1, grid, one, SW_FACES, &halo), "fields is NULL");
  INVALID(sw_halo(comm, &field, 1, NULL, one, SW_FACES, &halo), "grid is NULL");
  INVALID(sw_halo(comm, &field, 1, grid, NULL, SW_FACES, &halo), "widths is NULL");
  INVALID(sw_halo(comm, &field, 1, grid, (size_t[]){2}, SW_FACES, &halo), "larger than the interior");
  INVALID(sw_halo(comm, &field, 1, grid, one, 0, &halo), "stencil is");
  INVALID(sw_halo(comm, &field, 1, grid, one, SW_FACES, NULL), "halo is NULL");
#define BORDER(to, ...) \
  sw_halo_of(comm, &(sw_border_t){&(sw_send_t){ring, 4, to, 0}, 1, &(sw_recv_t){__VA_ARGS__}, 1}, 1, &halo)
  INVALID(BORDER(0, ring, 4, 0, 0), "overlaps another message");
  INVALID(BORDER(0, ring + 1, 4, SW_NULL, 0), "one peer");
  INVALID(BORDER(0, ring + 1, 4, 0, SW_ANY), "no wildcard");
  INVALID(BORDER(SW_ANY, ring + 1, 4, SW_ANY, 0), "no wildcard");
  INVALID(BORDER(1, ring + 1, 4, 1, 0), "rank");
  INVALID(sw_halo_of(comm, &(sw_border_t){NULL, 1, NULL, 0}, 1, &halo), "sends is NULL");
  INVALID(sw_halo_of(comm, NULL, 1, &halo), "borders is NULL");
  INVALID(sw_halo_start(halo, SW_ALL, SW_THREAD), "halo is NULL");
  INVALID(sw_halo_wait(halo, SW_ALL, SW_THREAD), "halo is NULL");
  INVALID(sw_halo_test(halo, SW_ALL, &answer), "halo is NULL");
  INVALID(sw_halo_neighbour(halo, 0, NULL, NULL), "halo is NULL");
  INVALID(sw_halo_towards(halo, ring, &answer), "halo is NULL");
  INVALID(sw_halo_set_timeout(halo, 1), "halo is NULL");
  INVALID(sw_halo_free(NULL), "halo is NULL");
  EXPECT(sw_halo_neighbours(halo) == 0);

  OK(sw_halo(comm, &field, 1, grid, one, SW_FACES, &halo));
  INVALID(sw_halo_start(halo, 2, SW_THREAD), "no neighbour 2");
  INVALID(sw_halo_wait(halo, -1, SW_THREAD), "no neighbour -1");
  INVALID(sw_halo_test(halo, SW_ALL, NULL), "over is NULL");
  INVALID(sw_halo_towards(halo, (int[]){2}, &answer), "a direction is");
  INVALID(sw_halo_towards(halo, NULL, &answer), "direction is NULL");
  OK(sw_halo_start(halo, SW_NULL, SW_THREAD));
  OK(sw_halo_wait(halo, SW_NULL, SW_THREAD));
  EXPECT(ring[0] == 0 && ring[3] == 0);
  OK(sw_halo_start(halo, SW_ALL, SW_THREAD));
  INVALID(sw_halo_start(halo, 0, SW_THREAD), "active already");
  OK(sw_halo_wait(halo, SW_ALL, SW_THREAD));
  EXPECT(ring[0] == 2 && ring[3] == 1);
  OK(sw_halo_free(&halo));
  OK(sw_grid_free(&grid));
}

static sw_result_t every_case(sw_comm_t *comm, void *unused) {
  static const int periodic[][2] = {{0, 0}, {1, 1}, {0, 1}};
  sw_stream_t streams[2] = {SW_THREAD};
  (void)unused;
  OK(sw_cpu_stream_create(&streams[1]));
  for (int i = 0; i < 2; i++) {
    for (int j = 0; j < 6; j++) on_a_grid(comm, periodic[j / 2], j % 2 ? SW_CORNERS : SW_FACES, streams[i]);
    if (sw_size(comm) > 2) from_lists(comm, streams[i]);
    if (sw_size(comm) == 1) timeout(comm, streams[i]);
  }
  if (sw_size(comm) == 1) wrong_grids(comm), wrong_plans(comm);
  return sw_cpu_stream_destroy(&streams[1]);
}

int main(void) {
  OK(sw_threads(SETTINGS, 1, every_case, NULL));
  OK(sw_threads(SETTINGS, 2, every_case, NULL));
  OK(sw_threads(SETTINGS, 6, every_case, NULL));
  return 0;
}
