// The compute of one hop in `streamwire bench latency`: the least work that the next message depends on.
extern "C" __global__ void touch(unsigned char* message) { message[0]++; }
