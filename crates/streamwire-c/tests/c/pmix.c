// sw_init under mpirun, on three ranks. The argument names a case.

#define _POSIX_C_SOURCE 200809L

#include <sys/wait.h>
#include <unistd.h>
#ifdef WITH_MPI
#include <mpi.h>
#endif

#include "expect.h"

static sw_comm_t *join(void) {
  sw_comm_t *comm;
  int ranks[3];
  OK(sw_init(SETTINGS ",init_timeout=60", &comm));
  int rank = sw_rank(comm);
  EXPECT(sw_size(comm) == 3 && rank == atoi(getenv("PMIX_RANK")));
  OK(sw_allgather(comm, &rank, sizeof rank, ranks, SW_THREAD));
  EXPECT(ranks[0] == 0 && ranks[1] == 1 && ranks[2] == 2);
  return comm;
}

static void again(void) {
  sw_comm_t *first = join(), *refused;
  INVALID(sw_init(sw_rank(first) ? SETTINGS : SETTINGS ",progress=strict", &refused), "must agree");
  OK(sw_close(join()));
  OK(sw_close(first));
  OK(sw_close(join()));
}

// A fork is no rank, and its exit does not end its parent's part in the job.
static void forked(void) {
  sw_comm_t *comm;
  int status;
  OK(sw_close(join()));
  if (!fork()) {
    INVALID(sw_init(SETTINGS, &comm), "a fork of a rank");
    exit(0);
  }
  EXPECT(wait(&status) > 0 && status == 0);
  OK(sw_close(join()));
}

// Rank 2 never comes. Rank 1 reports and ends the job, so that rank 0 cannot leave first.
static void absent(void) {
  sw_comm_t *comm;
  int rank = atoi(getenv("PMIX_RANK"));
  if (rank == 0) sw_init(SETTINGS, &comm);
  if (rank != 1) pause();
  FAILS(sw_init(SETTINGS ",init_timeout=3", &comm), SW_ERROR_TIMEOUT, "2 did not join within 3 s");
  FAILS(sw_init(SETTINGS, &comm), SW_ERROR_ABORTED, "an earlier call has failed");
  exit(42);
}

static void unloadable(void) {
  sw_comm_t *comm;
  setenv("STREAMWIRE_PMIX_LIBRARY", "/nowhere/libpmix.so.2", 1);
  FAILS(sw_init(SETTINGS, &comm), SW_ERROR_SYSTEM, "set STREAMWIRE_PMIX_LIBRARY");
  EXPECT(strstr(sw_last_error_message(), "/nowhere/libpmix.so.2"));
}

#ifdef WITH_MPI
static void with_mpi(int mpi_comes_first) {
  int sum = 1;
  sw_comm_t *early = mpi_comes_first ? NULL : join();
  MPI_Init(NULL, NULL);
  sw_comm_t *comm = join();
  MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  EXPECT(sum == 3);
  MPI_Finalize();
  OK(sw_close(join()));
  OK(sw_close(comm));
  OK(sw_release(early));
}

static void mpi_as_fallback(void) {
  sw_comm_t *comm;
  INVALID(sw_init(atoi(getenv("PMIX_RANK")) ? SETTINGS : SETTINGS ",progress=strict", &comm), "must agree");
  with_mpi(1);
}

static void after_mpi(void) {
  MPI_Init(NULL, NULL);
  MPI_Finalize();
  OK(sw_close(join()));
}
#endif

int main(int argc, char **argv) {
  const char *name = argc == 2 ? argv[1] : "";
  if (!strcmp(name, "again")) again();
  else if (!strcmp(name, "unclosed")) join();
  else if (!strcmp(name, "forked")) forked();
  else if (!strcmp(name, "absent")) absent();
  else if (!strcmp(name, "unloadable")) unloadable();
#ifdef WITH_MPI
  else if (!strcmp(name, "mpi-first")) with_mpi(1);
  else if (!strcmp(name, "mpi-second")) with_mpi(0);
  else if (!strcmp(name, "mpi-as-fallback")) mpi_as_fallback();
  else if (!strcmp(name, "after-mpi")) after_mpi();
#endif
  else EXPECT(!"the name of a case");
  return 0;
}
