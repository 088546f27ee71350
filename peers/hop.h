// The method of `streamwire bench latency`, for any way of carrying a message between two ranks.
//
// A program's arguments are trials, each BYTES:ROUNDS. One batch of that many rounds warms up, and the hop is half a
// round of the median of five more, on new data. Every byte is checked after the warm-up and after the last batch.
#pragma once

#include <algorithm>
#include <cstring>
#include <functional>
#include <vector>

#include "limit.h"

using Byte = unsigned char;

struct Trial {
  size_t bytes;
  int rounds;
};

inline std::vector<Trial> parse_trials(int argc, char** argv) {
  std::vector<Trial> trials;
  for (int index = 1; index < argc; index++) {
    long bytes, rounds;
    char rest;
    const bool is_whole = sscanf(argv[index], "%10ld:%10ld%c", &bytes, &rounds, &rest) == 2;
    if (!is_whole || bytes < 1 || bytes > 1 << 30 || rounds < 1 || rounds > 100000000)
      fail("expected BYTES:ROUNDS, with 1 B to 1 GiB and at least one round");
    trials.push_back({size_t(bytes), int(rounds)});
  }
  if (trials.empty()) fail("expected one or more of BYTES:ROUNDS, such as 16:50");
  return trials;
}

inline size_t largest(const std::vector<Trial>& trials) {
  size_t bytes = 16;
  for (const Trial& trial : trials) bytes = std::max(bytes, trial.bytes);
  return bytes;
}

// One rank's two buffers in ordinary host memory.
struct HostEnd {
  static constexpr int kTouches = 0;
  Byte *outgoing, *incoming;

  void fill(Byte value, size_t bytes) const { memset(outgoing, value, bytes); }
  void touch() const {}
  void finish() const {}
  const Byte* arrived(size_t) const { return incoming; }
};

template <class End>
struct Table {
  End end;
  int rank;
  std::function<void()> barrier;
  int passes = 0;

  // Plays or queues the rounds of a ping-pong, which rank 0 serves.
  template <class Send, class Receive>
  void rally(int rounds, Send send, Receive receive) {
    for (int round = 0; round < rounds; round++) {
      if (rank == 1) receive();
      end.touch();
      send();
      if (rank == 0) receive();
    }
  }

  // Prints the hop of `batch`, in each round of which the first byte to be sent goes up by `touches`.
  template <class Batch>
  void measure(const char* way, Trial trial, Batch batch, int touches = End::kTouches) {
    using Clock = std::chrono::steady_clock;
    std::vector<double> times;
    for (const int batches : {1, 5}) {
      passes++;
      end.fill(pattern(rank), trial.bytes);
      times.clear();
      for (int index = 0; index < batches; index++) {
        barrier();
        const auto start = Clock::now();
        batch();
        end.finish();
        times.push_back(std::chrono::duration<double, std::micro>(Clock::now() - start).count());
      }
      barrier();
      verify(trial.bytes, Byte(size_t(touches) * trial.rounds * batches));
    }
    // Rank 0 reports nothing that has failed the other's check.
    barrier();
    limit::stop_if_ending();
    std::sort(times.begin(), times.end());
    if (rank == 0) printf("%s, %zu B: %.4f us/hop\n", way, trial.bytes, times[2] / trial.rounds / 2);
    fflush(stdout);
  }

  template <class Send, class Receive>
  void measure_rally(const char* way, Trial trial, Send send, Receive receive) {
    measure(way, trial, [&] { rally(trial.rounds, send, receive); });
  }

  Byte pattern(int sender) const { return Byte(1 + (2 * passes + sender) % 255); }

  void verify(size_t bytes, Byte added) {
    const Byte *data = end.arrived(bytes), value = pattern(1 - rank);
    // The rest is all one value if it starts with it, and equals itself shifted by a byte.
    const bool is_rest_right = bytes < 2 || (data[1] == value && !memcmp(data + 1, data + 2, bytes - 2));
    if (data[0] != Byte(value + added) || !is_rest_right) fail("wrong data");
  }
};
