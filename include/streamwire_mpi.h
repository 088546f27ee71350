// Makes a streamwire communicator of an MPI one, so that an MPI program can move one exchange at a time.
//
// It is all in this header, and so fits whichever MPI the program is built with.

#ifndef STREAMWIRE_MPI_H
#define STREAMWIRE_MPI_H

#include <mpi.h>

#include "streamwire.h"

// The allgather that sw_init_mpi hands to sw_join. `data` points to the MPI_Comm.
static inline int sw_mpi_allgather(const void *mine, void *all, size_t nbytes, void *data) {
  return MPI_Allgather(mine, (int)nbytes, MPI_BYTE, all, (int)nbytes, MPI_BYTE, *(MPI_Comm *)data);
}

// Makes a communicator with the ranks of the intracommunicator `mpi`, on one host or several. `settings` is as for
// sw_init.
//
// It is collective, and a failure on one rank fails it on all. MPI is not used once it has returned, so `mpi` may be
// freed, and sw_close may come before or after MPI_Finalize.
static inline sw_result_t sw_init_mpi(MPI_Comm mpi, const char *settings, sw_comm_t **comm) {
  int started = 0, ended = 0, inter = 0, rank = 0, size = 0;
  const char *wrong = NULL;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  if (!started || ended) {
    wrong = "init_mpi: it must come between MPI_Init and MPI_Finalize";
  } else if (mpi == MPI_COMM_NULL || MPI_Comm_test_inter(mpi, &inter) != MPI_SUCCESS || inter) {
    wrong = "init_mpi: it needs an intracommunicator";
  }
  if (wrong) {
    if (comm) *comm = NULL;
    return sw_set_last_error(SW_ERROR_INVALID, wrong);
  }
  MPI_Comm_rank(mpi, &rank);
  MPI_Comm_size(mpi, &size);
  return sw_join(settings, rank, size, sw_mpi_allgather, &mpi, comm);
}

// The peer for an MPI rank, which may be MPI_PROC_NULL or MPI_ANY_SOURCE.
static inline int sw_mpi_peer(int rank) {
  return rank == MPI_PROC_NULL ? SW_NULL : rank == MPI_ANY_SOURCE ? SW_ANY : rank;
}

// The tag for an MPI tag, which may be MPI_ANY_TAG.
static inline int64_t sw_mpi_tag(int tag) { return tag == MPI_ANY_TAG ? SW_ANY : tag; }

#endif  // STREAMWIRE_MPI_H
