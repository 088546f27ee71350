// One sweep of `streamwire bench jacobi` over a rank's block. It reads the halo from the received faces and writes
// the faces to send, so an iteration needs no launch to pack or unpack. jacobi/cpu.rs adds in the same order.

using Index = unsigned long long;

// In cells. x varies fastest in memory.
struct Size {
  unsigned x, y, z;
};

// Where each face starts in a buffer of faces.
struct Faces {
  Index west, east, south, north, below, above;
};

// Each thread walks up a column of `depth` cells, and keeps its vertical neighbours in registers.
extern "C" __global__ void sweep(const double* __restrict__ field, const double* __restrict__ incoming,
                                 double* __restrict__ next, double* __restrict__ outgoing, Size size, Faces faces,
                                 unsigned depth) {
  const unsigned x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= size.x || y >= size.y) return;
  const unsigned first = blockIdx.z * depth, end = min(first + depth, size.z);
  const Index plane = Index(size.x) * size.y, on_z_face = Index(y) * size.x + x;

  Index cell = first * plane + on_z_face;
  double below = first > 0 ? field[cell - plane] : incoming[faces.below + on_z_face];
  double centre = field[cell];
  for (unsigned z = first; z < end; z++, cell += plane) {
    const Index on_x_face = Index(z) * size.y + y, on_y_face = Index(z) * size.x + x;
    // Choosing the address, not the value, keeps the five loads free of branches and in flight together.
    const double west = *(x > 0 ? field + cell - 1 : incoming + faces.west + on_x_face);
    const double east = *(x + 1 < size.x ? field + cell + 1 : incoming + faces.east + on_x_face);
    const double south = *(y > 0 ? field + cell - size.x : incoming + faces.south + on_y_face);
    const double north = *(y + 1 < size.y ? field + cell + size.x : incoming + faces.north + on_y_face);
    const double above = *(z + 1 < size.z ? field + cell + plane : incoming + faces.above + on_z_face);
    const double value = (centre + west + east + south + north + below + above) * (1.0 / 7.0);

    next[cell] = value;
    if (x == 0) outgoing[faces.west + on_x_face] = value;
    if (x + 1 == size.x) outgoing[faces.east + on_x_face] = value;
    if (y == 0) outgoing[faces.south + on_y_face] = value;
    if (y + 1 == size.y) outgoing[faces.north + on_y_face] = value;
    if (z == 0) outgoing[faces.below + on_z_face] = value;
    if (z + 1 == size.z) outgoing[faces.above + on_z_face] = value;
    below = centre;
    centre = above;
  }
}
