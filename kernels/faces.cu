// What `streamwire bench faces` compares layouts with: kernels that know their face, with a thread for each word.

using Word = unsigned long long;

// In words.
struct Face {
  Word first, row_stride, stride, side;
};

// Says whether this thread has a word, and where that is in the array and in the packed face.
__device__ bool locate(const Face& face, Word& cell, Word& packed) {
  const unsigned at = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
  cell = face.first + row * face.row_stride + at * face.stride, packed = row * face.side + at;
  return at < face.side && row < face.side;
}

extern "C" __global__ void pack(const Word* __restrict__ array, Word* __restrict__ message, Face face) {
  if (Word cell, packed; locate(face, cell, packed)) message[packed] = array[cell];
}

extern "C" __global__ void unpack(const Word* __restrict__ message, Word* __restrict__ array, Face face) {
  if (Word cell, packed; locate(face, cell, packed)) array[cell] = message[packed];
}
