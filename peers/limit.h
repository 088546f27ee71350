// Ends a peer's program from within, when it fails or its time is up. A process that is killed under MPS with a
// stream still waiting can harm the other clients, so a program first ends its own waits.
#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

namespace limit {

// Ends what the program's streams wait for. It is called again and again, since queued work can undo it.
inline std::atomic<void (*)()> release{nullptr};
inline std::atomic<bool> is_ending{false};

// Keeps a thread from queueing more work, or reporting a time, once the waits are being ended.
inline void stop_if_ending() {
  while (is_ending) pause();
}

[[noreturn]] inline void fail(const char* cause) {
  if (is_ending.exchange(true)) stop_if_ending();
  fprintf(stderr, "error: %s\n", cause);
  // The driver can block the thread that releases.
  alarm(10);
  for (int tries = 0; release && tries < 2000; tries++) {
    release.load()();
    usleep(1000);
  }
  _exit(1);
}

// Allows the process the seconds in PEER_TIME_LIMIT, if that is set.
inline void start() {
  const char* text = getenv("PEER_TIME_LIMIT");
  if (!text) return;
  const int seconds = atoi(text);
  if (seconds < 1) fail("PEER_TIME_LIMIT should be a whole number of seconds");
  std::thread([seconds] {
    std::this_thread::sleep_for(std::chrono::seconds(seconds));
    fail("out of time");
  }).detach();
}

}  // namespace limit

using limit::fail;
