// The MPI adapter, on four ranks.

#include <streamwire_mpi.h>

#include "expect.h"

enum { LONG = 1 << 18 };

// Passes the world's rank around the ring of `comm`, and expects what MPI passes around that of `mpi`.
static void agrees_with(MPI_Comm mpi, sw_comm_t *comm, int world_rank) {
  static unsigned char out[LONG], in[LONG];
  int rank, size, expected;
  MPI_Comm_rank(mpi, &rank);
  MPI_Comm_size(mpi, &size);
  EXPECT(sw_rank(comm) == rank && sw_size(comm) == size);
  int left = (rank + size - 1) % size, right = (rank + 1) % size;
  MPI_Sendrecv(&world_rank, 1, MPI_INT, right, 0, &expected, 1, MPI_INT, left, 0, mpi, MPI_STATUS_IGNORE);

  sw_send_t send = {memset(out, world_rank, LONG), LONG, right, 0};
  sw_recv_t recv = {memset(in, 255, LONG), LONG, sw_mpi_peer(MPI_ANY_SOURCE), sw_mpi_tag(MPI_ANY_TAG)};
  OK(sw_exchange(comm, &send, 1, &recv, 1, SW_THREAD, NULL));
  EXPECT(all_are(in, LONG, expected));
}

static void failures_reach_every_rank(int rank) {
  sw_comm_t *comm;
  sw_result_t result = sw_init_mpi(MPI_COMM_WORLD, rank == 1 ? "engine=steam" : SETTINGS, &comm);
  FAILS(result, rank == 1 ? SW_ERROR_INVALID : SW_ERROR_ABORTED, "engine must be");
  INVALID(sw_init_mpi(MPI_COMM_WORLD, rank ? SETTINGS : SETTINGS ",progress=strict", &comm), "must agree");
  EXPECT(!comm);
}

// Ranks 0 and 1 are on one host, and 2 and 3 on another.
static void spans_hosts(int rank) {
  sw_comm_t *comm;
  OK(sw_init_mpi(MPI_COMM_WORLD, rank < 2 ? SETTINGS ",host=elm" : SETTINGS ",host=oak", &comm));
  EXPECT(sw_local_rank(comm) == rank % 2);
  agrees_with(MPI_COMM_WORLD, comm, rank);
  OK(sw_close(comm));
}

int main(int argc, char **argv) {
  int rank;
  sw_comm_t *comms[3];
  MPI_Comm mpis[3] = {MPI_COMM_WORLD, MPI_COMM_SELF}, bridge;
  INVALID(sw_init_mpi(MPI_COMM_WORLD, SETTINGS, comms), "MPI_Init");
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &mpis[2]);

  MPI_Intercomm_create(mpis[2], 0, MPI_COMM_WORLD, rank % 2 ? 2 : 3, 0, &bridge);
  INVALID(sw_init_mpi(bridge, SETTINGS, comms), "intracommunicator");
  INVALID(sw_init_mpi(MPI_COMM_NULL, SETTINGS, comms), "intracommunicator");
  MPI_Comm_free(&bridge);
  failures_reach_every_rank(rank);
  spans_hosts(rank);

  for (int i = 0; i < 3; i++) OK(sw_init_mpi(mpis[i], SETTINGS, &comms[i]));
  for (int i = 0; i < 3; i++) agrees_with(mpis[i], comms[i], rank);
  MPI_Comm_free(&mpis[2]);
  MPI_Finalize();
  for (int i = 0; i < 3; i++) {
    OK(sw_barrier(comms[i], SW_THREAD));
    OK(sw_close(comms[i]));
  }
  return 0;
}
