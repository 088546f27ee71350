// The ranks of a program that mpirun has started.
#pragma once

#include <mpi.h>

#include "limit.h"

struct Job {
  int rank, size;

  explicit Job(int threads = MPI_THREAD_SINGLE) {
    int provided;
    MPI_Init_thread(nullptr, nullptr, threads, &provided);
    if (provided < threads) fail("this MPI does not take calls from several threads");
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
  }

  Job(const Job&) = delete;
  ~Job() { MPI_Finalize(); }

  static void barrier() { MPI_Barrier(MPI_COMM_WORLD); }

  // The other rank of two.
  int peer() const {
    if (size != 2) fail("it needs two ranks");
    return 1 - rank;
  }

  // Gives every rank the value of rank 0.
  template <class T>
  static void share(T& value) {
    MPI_Bcast(&value, sizeof value, MPI_BYTE, 0, MPI_COMM_WORLD);
  }
};
