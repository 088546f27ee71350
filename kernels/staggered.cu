// The work of examples/staggered.rs, which has the same for a CPU. It takes as long as it has steps.
extern "C" __global__ void advance(unsigned* cells, unsigned len, unsigned steps) {
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= len) return;
  unsigned cell = cells[index];
  for (unsigned step = 0; step < steps; step++) cell = (cell ^ cell >> 15) * 1664525 + 1;
  cells[index] = cell;
}
