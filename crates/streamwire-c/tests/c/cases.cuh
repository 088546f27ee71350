// What the CUDA tests of two ranks share.

#include <unistd.h>

#include <functional>

#include "expect.h"

// Has the ranks map each other's arrays, which a pair would do during its first round. compute-sanitizer knows only the
// memory that was mapped when a kernel was launched, and takes a write to any other for one out of bounds.
static void map_ahead(sw_comm_t *comm, int *values) {
  sw_persistent_t *pair[2];
  OK(sw_precv_init(comm, values, sizeof(int), 1, 1 - sw_rank(comm), 99, &pair[0]));
  OK(sw_psend_init(comm, values + 1, sizeof(int), 1, 1 - sw_rank(comm), 99, &pair[1]));
  // Nothing is mapped until both ends have started.
  OK(sw_start(pair[0], SW_THREAD));
  EXPECT(cudaDeviceSynchronize() == cudaSuccess);
  OK(sw_barrier(comm, SW_THREAD));
  OK(sw_start(pair[1], SW_THREAD));
  OK(sw_prepare(pair[1], SW_THREAD));
  OK(sw_barrier(comm, SW_THREAD));
  OK(sw_pready(pair[1], 0, SW_THREAD));
  OK(sw_persistent_wait_all(pair, 2, SW_THREAD));
  for (sw_persistent_t *&request : pair) OK(sw_persistent_free(&request));
}

// Runs the cases that the command line names, or all of them.
class Cases {
 public:
  Cases(sw_comm_t *comm, int argc, char **argv) : comm(comm), argc(argc), argv(argv) {}
  ~Cases() { EXPECT(argc == 1 || named == argc - 1); }

  void operator()(const char *name, const std::function<void()> &body) {
    bool wanted = argc == 1;
    for (int i = 1; i < argc; i++) wanted |= !strcmp(argv[i], name);
    if (!wanted) return;
    named++;
    if (sw_rank(comm) == 0) fprintf(stderr, "%s\n", name);
    // It ends a case that hangs inside CUDA.
    alarm(60);
    body();
    OK(sw_barrier(comm, SW_THREAD));
  }

 private:
  sw_comm_t *comm;
  int argc, named = 0;
  char **argv;
};
