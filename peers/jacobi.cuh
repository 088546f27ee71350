// What `streamwire bench jacobi` does apart from its messages: its blocks, first field, launches and checksum.
#pragma once

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>
#include <vector>

#include "../kernels/jacobi.cu"
#include "gpu.cuh"
#include "mpi_job.h"

// Along x, y and z.
using Triple = std::array<size_t, 3>;

// A block has a lower and an upper face on each axis: face `2 * axis` and face `2 * axis + 1`.
constexpr int kFaces = 6;
constexpr int kWarmUp = 500;

// The finaliser of SplitMix64.
inline uint64_t scramble(uint64_t value) {
  value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
  value = (value ^ value >> 27) * 0x94d049bb133111eb;
  return value ^ value >> 31;
}

struct Box {
  Triple origin, size;

  size_t len() const { return size[0] * size[1] * size[2]; }

  // The cells just inside a face.
  Box layer(int face) const {
    Box layer = *this;
    layer.origin[face / 2] += face % 2 * (size[face / 2] - 1);
    layer.size[face / 2] = 1;
    return layer;
  }

  // Visits the global position of each cell, in the order of memory.
  template <class Visit>
  void each(Visit visit) const {
    for (size_t z = 0; z < size[2]; z++)
      for (size_t y = 0; y < size[1]; y++)
        for (size_t x = 0; x < size[0]; x++) visit(origin[0] + x, origin[1] + y, origin[2] + z);
  }

  // Noise from 1 to 2.
  std::vector<double> initial() const {
    std::vector<double> values;
    each([&](uint64_t x, uint64_t y, uint64_t z) {
      values.push_back(1.0 + double(scramble((z << 40 | y << 20 | x) + 1) >> 12) * 0x1p-52);
    });
    return values;
  }
};

struct Grid {
  Triple cells, ranks{};

  // The division with the least surface between ranks. Of equals, it cuts z first.
  Grid(Triple cells, size_t count) : cells(cells) {
    size_t least = SIZE_MAX;
    for (size_t x = 1; x <= count; x++) {
      for (size_t y = 1; x * y <= count; y++) {
        const size_t z = count / (x * y);
        if (x * y * z != count || x > cells[0] || y > cells[1] || z > cells[2]) continue;
        const size_t surface = x * cells[1] * cells[2] + y * cells[0] * cells[2] + z * cells[0] * cells[1];
        if (surface < least) least = surface, ranks = {x, y, z};
      }
    }
    if (least == SIZE_MAX) fail("no grid of the ranks gives each a part of the cells");
  }

  size_t stride(int axis) const { return axis == 0 ? 1 : stride(axis - 1) * ranks[axis - 1]; }
  size_t place(int rank, int axis) const { return rank / stride(axis) % ranks[axis]; }

  Box block(int rank) const {
    Box block;
    for (int axis = 0; axis < 3; axis++) {
      block.origin[axis] = cells[axis] * place(rank, axis) / ranks[axis];
      block.size[axis] = cells[axis] * (place(rank, axis) + 1) / ranks[axis] - block.origin[axis];
    }
    return block;
  }

  int neighbour(int rank, int face) const {
    const int axis = face / 2, step = int(stride(axis));
    if (face % 2) return place(rank, axis) + 1 < ranks[axis] ? rank + step : MPI_PROC_NULL;
    return place(rank, axis) > 0 ? rank - step : MPI_PROC_NULL;
  }
};

// Where each face of a block starts in a buffer of faces, which is on 256 bytes, and then where the buffer ends.
using Starts = std::array<size_t, kFaces + 1>;

inline Starts face_starts(const Box& block) {
  Starts starts{};
  for (int face = 0; face < kFaces; face++) starts[face + 1] = (starts[face] + block.layer(face).len() + 31) / 32 * 32;
  return starts;
}

// Writes the first field, and its faces.
inline void load_block(const Box& block, const Starts& starts, double* field, double* outgoing, cudaStream_t stream) {
  const auto upload = [&](const Box& box, double* to) {
    const std::vector<double> values = box.initial();
    check(cudaMemcpyAsync(to, values.data(), values.size() * sizeof(double), cudaMemcpyHostToDevice, stream));
    finish(stream);
  };
  upload(block, field);
  for (int face = 0; face < kFaces; face++) upload(block.layer(face), outgoing + starts[face]);
}

inline std::vector<double> read_block(const Box& block, const double* field) {
  std::vector<double> values(block.len());
  check(cudaMemcpy(values.data(), field, values.size() * sizeof(double), cudaMemcpyDeviceToHost));
  return values;
}

// The shape of the launch is that of crates/streamwire-cli/src/bench/jacobi/gpu.rs.
inline void launch_sweep(const Box& block, const Starts& starts, const double* field, const double* incoming,
                         double* next, double* outgoing, cudaStream_t stream) {
  const Size size{unsigned(block.size[0]), unsigned(block.size[1]), unsigned(block.size[2])};
  const Faces faces{starts[0], starts[1], starts[2], starts[3], starts[4], starts[5]};
  const unsigned depth = unsigned(std::clamp<size_t>(block.len() >> 18, 2, 16));
  const dim3 tile(32, 8);
  const dim3 tiles((size.x + tile.x - 1) / tile.x, (size.y + tile.y - 1) / tile.y, (size.z + depth - 1) / depth);
  sweep<<<tiles, tile, 0, stream>>>(field, incoming, next, outgoing, size, faces, depth);
}

// Of the whole field, in the order of a one-rank run's memory. Only rank 0 gets it.
inline uint64_t checksum(const Grid& grid, int rank, int ranks, std::vector<double> values) {
  if (rank > 0) {
    MPI_Send(values.data(), int(values.size()), MPI_DOUBLE, 0, kFaces, MPI_COMM_WORLD);
    return 0;
  }
  const size_t nx = grid.cells[0], ny = grid.cells[1];
  std::vector<uint64_t> whole(nx * ny * grid.cells[2]);
  for (int other = 0; other < ranks; other++) {
    const Box block = grid.block(other);
    values.resize(block.len());
    if (other > 0)
      MPI_Recv(values.data(), int(values.size()), MPI_DOUBLE, other, kFaces, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    const double* value = values.data();
    block.each([&](size_t x, size_t y, size_t z) { memcpy(&whole[(z * ny + y) * nx + x], value++, sizeof(double)); });
  }
  uint64_t sum = 0;
  for (const uint64_t bits : whole) sum = scramble(sum ^ bits);
  return sum;
}

// Takes a number from 1 to `most` off the front of `text`.
inline size_t take_number(char*& text, long most) {
  const long value = strtol(text, &text, 10);
  if (value < 1 || value > most) fail("expected [S|XxYxZ [ITERATIONS]], with sides from 1 to 65536");
  return value;
}

inline Triple parse_cells(char* text) {
  std::vector<size_t> sides{take_number(text, 1 << 16)};
  while (*text == 'x') sides.push_back(take_number(++text, 1 << 16));
  if (sides.size() == 1) sides.assign(3, size_t(sides[0]));
  if (*text || sides.size() != 3) fail("expected one side or three, as in 128 or 64x128x128");
  if (sides[0] * sides[1] * sides[2] > INT_MAX) fail("there are more cells than an MPI count holds");
  return {sides[0], sides[1], sides[2]};
}

inline int parse_iterations(char* text) {
  const size_t iterations = take_number(text, INT_MAX);
  if (*text) fail("expected a whole number of iterations");
  return int(iterations);
}

struct Problem {
  Triple cells;
  int iterations;

  Problem(int argc, char** argv)
      : cells(argc > 1 ? parse_cells(argv[1]) : Triple{128, 128, 128}),
        iterations(argc > 2 ? parse_iterations(argv[2]) : 200) {}

  // Warms a solver up, times it from the first field, and prints its time and checksum.
  template <class Solver>
  void solve(const Job& job, const Grid& grid, const char* way, Solver& solver) const {
    solver.iterate(kWarmUp);
    solver.load();

    job.barrier();
    const double start = MPI_Wtime();
    solver.iterate(iterations);
    job.barrier();
    const double seconds = MPI_Wtime() - start;

    const unsigned long long sum = checksum(grid, job.rank, job.size, solver.field());
    if (job.rank > 0) return;
    printf("%zux%zux%zu cells on %zux%zux%zu ranks, %d iterations, %s: %.2f us per iteration (checksum %016llx)\n",
           cells[0], cells[1], cells[2], grid.ranks[0], grid.ranks[1], grid.ranks[2], iterations, way,
           seconds * 1e6 / iterations, sum);
    fflush(stdout);
  }
};
