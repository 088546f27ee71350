// Runs the cases of a CUDA test that its command line names, or all of them.

#include <unistd.h>

#include <functional>

#include "expect.h"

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
