// `streamwire bench rate --memory host` and `streamwire bench matching` over any MPI.
//
//   mpicxx -O2 -std=c++17 -pthread scaling_mpi.cpp -o scaling_mpi
//   mpirun -n 2 ./scaling_mpi rate BYTES WINDOW ROUNDS CALLERS
//   mpirun -n 2 ./scaling_mpi matching BYTES DEPTH ROUNDS
//
// Rank 0 sends. One batch warms up, and the result is the median of five more on new data, all of which is checked.
#include <string>

#include "hop.h"
#include "mpi_job.h"

namespace {

int number(const char* text, int most) {
  char* rest;
  const long value = strtol(text, &rest, 10);
  if (*rest || value < 1 || value > most) fail("a number is missing or out of range");
  return int(value);
}

// Messages of one size, each in its own part of one array.
struct Messages {
  const Job& job;
  int bytes, count;
  std::vector<Byte> data = std::vector<Byte>(size_t(bytes) * count);
  std::vector<MPI_Request> requests = std::vector<MPI_Request>(count);

  void start(int index, int source, int tag) {
    Byte* message = &data[size_t(index) * bytes];
    if (job.rank == 0) MPI_Isend(message, bytes, MPI_BYTE, 1, tag, MPI_COMM_WORLD, &requests[index]);
    else MPI_Irecv(message, bytes, MPI_BYTE, source, tag, MPI_COMM_WORLD, &requests[index]);
  }

  void wait(int first, int number) { MPI_Waitall(number, &requests[first], MPI_STATUSES_IGNORE); }

  Byte pattern(size_t offset, int pass) const { return Byte(1 + (offset / bytes + 7 * pass) % 255); }

  template <class Batch>
  void measure(const std::string& name, int rounds, Batch batch) {
    using Clock = std::chrono::steady_clock;
    std::vector<double> times;
    for (const int batches : {1, 5}) {
      for (size_t at = 0; at < data.size(); at++) data[at] = job.rank == 0 ? pattern(at, batches) : 0;
      times.clear();
      for (int index = 0; index < batches; index++) {
        Job::barrier();
        const auto start = Clock::now();
        batch();
        times.push_back(std::chrono::duration<double, std::micro>(Clock::now() - start).count());
      }
      for (size_t at = 0; at < data.size(); at++)
        if (data[at] != pattern(at, batches)) fail("wrong data");
    }
    Job::barrier();
    std::sort(times.begin(), times.end());
    if (job.rank == 0) printf("%s: %.4f us/message\n", name.c_str(), times[2] / rounds / count);
    fflush(stdout);
  }
};

// Each caller has a window and a tag of its own, and each window is answered by one byte.
void rate(const Job& job, int bytes, int window, int rounds, int callers) {
  Messages messages{job, bytes, window * callers};
  const auto call = [&](int tag) {
    Byte answer = 0;
    for (int round = 0; round < rounds; round++) {
      for (int index = 0; index < window; index++) messages.start(tag * window + index, 0, tag);
      messages.wait(tag * window, window);
      if (job.rank == 0) MPI_Recv(&answer, 1, MPI_BYTE, 1, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
      else MPI_Send(&answer, 1, MPI_BYTE, 0, tag, MPI_COMM_WORLD);
    }
  };
  messages.measure("rate " + std::to_string(bytes), rounds, [&] {
    std::vector<std::thread> others;
    for (int tag = 1; tag < callers; tag++) others.emplace_back(call, tag);
    call(0);
    for (std::thread& other : others) other.join();
  });
}

// One end makes all its calls first, each with a tag of its own, and the other then takes the newest first.
void matching(const Job& job, int bytes, int depth, int rounds) {
  Messages messages{job, bytes, depth};
  for (const int first : {1, 0}) {
    for (const int source : {0, MPI_ANY_SOURCE}) {
      const std::string name = std::string(first ? "receives " : "messages ") + (source ? "any " : "named ");
      messages.measure(name + std::to_string(depth), rounds, [&] {
        for (int round = 0; round < rounds; round++) {
          for (int tag = 0; job.rank == first && tag < depth; tag++) messages.start(tag, source, tag);
          Job::barrier();
          for (int tag = depth - 1; job.rank != first && tag >= 0; tag--) messages.start(tag, source, tag);
          messages.wait(0, depth);
          Job::barrier();
        }
      });
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  limit::start();
  const std::string kind = argc > 1 ? argv[1] : "";
  if (!(kind == "rate" && argc == 6) && !(kind == "matching" && argc == 5))
    fail("expected rate BYTES WINDOW ROUNDS CALLERS, or matching BYTES DEPTH ROUNDS");
  const int bytes = number(argv[2], 1 << 20), depth = number(argv[3], 30000), rounds = number(argv[4], 100000000);
  const int callers = argc == 6 ? number(argv[5], 64) : 1;
  const Job job(callers > 1 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE);
  job.peer();
  if (kind == "rate") rate(job, bytes, depth, rounds, callers);
  else matching(job, bytes, depth, rounds);
}
