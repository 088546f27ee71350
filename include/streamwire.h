// streamwire: communication as a stream operation.
//
// A call that can fail returns SW_OK or an error code, and sw_last_error_message says more. Any thread may make any
// call, but only one at a time on a sw_request_t or a receipt. A buffer is a pointer and a number of bytes, in host or
// device memory. It must stay valid, and free of conflicting use, until its transfer is over.
//
// Later releases add functions and constants. A struct grows only if it has a struct_size, which you set, or into its
// reserved words.
//
// Generated from crates/streamwire-c by scripts/header. Do not edit.

#ifndef STREAMWIRE_H
#define STREAMWIRE_H

#include <stddef.h>
#include <stdint.h>

// The release of this header. sw_version gives the library's.
#define SW_VERSION "0.1.0"
#define SW_VERSION_MAJOR 0
#define SW_VERSION_MINOR 1
#define SW_VERSION_PATCH 0

// What a kernel needs to mark or await the partitions of one request. streamwire_device.cuh defines it too.
#ifndef SW_DEVICE_HANDLE_DEFINED
#define SW_DEVICE_HANDLE_DEFINED
typedef struct sw_device_handle {
  unsigned long long opaque[8];
} sw_device_handle;
#endif

// What a kernel needs to access a region, and to wait for its signals. streamwire_region.cuh defines them too.
#ifndef SW_REGION_HANDLES_DEFINED
#define SW_REGION_HANDLES_DEFINED
typedef struct sw_remote_handle {
  unsigned long long opaque[10];
} sw_remote_handle;

typedef struct sw_region_handle {
  unsigned long long opaque[8];
} sw_region_handle;
#endif

// The kind of SW_THREAD.
#define SW_STREAM_THREAD 0

// The kind of what sw_cpu_stream_create makes.
#define SW_STREAM_CPU 1

// The kind of what sw_cuda_stream names.
#define SW_STREAM_CUDA 2

// The length of a region's key.
#define SW_KEY_LEN 48

// The most axes that a grid has.
#define SW_MAX_AXES 8

// Every neighbour of a halo plan.
#define SW_ALL -1000004

// The color of a rank that wants no communicator from sw_comm_split. Other negative colors are errors.
#define SW_UNDEFINED -1000003

// Nothing moves, because the peer is the null peer.
#define SW_PATH_NULL 0

// The message goes inside its envelope.
#define SW_PATH_INLINE 1

// The message goes from buffer to buffer, in one copy.
#define SW_PATH_DIRECT 2

// The message goes through the library's memory.
#define SW_PATH_STAGED 3

// The message is in a graph, and goes whichever way each replay finds.
#define SW_PATH_REPLAYED 4

// The wildcard source or tag of a receive. A peer is otherwise a rank or SW_NULL, and a tag is 0 to UINT32_MAX.
#define SW_ANY -1000001

// The null peer: a transfer with it completes at once and moves nothing.
#define SW_NULL -1000002

// The timeout that never runs out.
#define SW_FOREVER 1e300

// One rank's access to its job, or to a part of it.
typedef struct sw_comm_t sw_comm_t;

// The ranks of a communicator in row-major order, as in MPI_Cart_create. Each array that goes with it has an element
// for each axis.
typedef struct sw_grid_t sw_grid_t;

// An exchange with some neighbours that is set up once and runs in rounds. It is made of persistent requests, and
// follows their rules. It lasts until sw_halo_free.
//
// A call's `neighbour` is the index of one, SW_ALL, or SW_NULL for none. The round with one neighbour needs only that
// rank's round for the same border.
typedef struct sw_halo_t sw_halo_t;

// Which bytes a transfer moves, and in what order, counted from its pointer or its offset in a region. It belongs to
// no communicator, and serves any number of calls and threads.
//
// Constructors count in elements of `item` bytes, and read their arrays during the call. The two ends of a transfer
// need agree only on its length. A layout that has a byte twice can only be a source.
typedef struct sw_layout_t sw_layout_t;

// A port at which peers connect.
typedef struct sw_listener_t sw_listener_t;

// One end of a transfer that is matched once and then runs in rounds, each from a start to a wait. It lasts until
// sw_persistent_free. Any number of threads may use it at once, except to free it or set its timeout, and one round
// may mix threads and streams. A failure, a timeout included, is final at both ends.
typedef struct sw_persistent_t sw_persistent_t;

// Tells of a transfer that its stream waits for, for a program that cannot wait for the match in the call.
typedef struct sw_receipt_t sw_receipt_t;

// Memory of this rank that others put into and get from, with its signals. It lasts until sw_region_free. Any number
// of threads may use it at once, except to free it or set its timeout.
typedef struct sw_region_t sw_region_t;

// A region that this rank has attached. It lasts until sw_detach. Any number of threads may use it at once, except to
// detach it or set its timeout.
//
// The calls of one thread or stream take effect in order, so a signal is never seen before the puts ahead of it. A
// wrong argument changes nothing. Any other failure, a timeout included, is final, and fails the region's waits.
typedef struct sw_remote_t sw_remote_t;

// A transfer that has been started. A call that sees it through, with or without an error, frees it and sets the
// program's pointer to NULL. Those calls take a NULL request as one that is over.
typedef struct sw_request_t sw_request_t;

// SW_OK or an error code. Later releases may add codes.
typedef int sw_result_t;

// Fills `all` with the `nbytes` at `mine` of every rank, in rank order. Returns 0 if it has.
typedef int (*sw_allgather_fn)(const void *mine, void *all, size_t nbytes, void *data);

// The work of one rank of sw_threads. The handle is lent: do not close it.
typedef sw_result_t (*sw_rank_fn)(sw_comm_t *comm, void *data);

// Where sw_alloc puts memory.
typedef int sw_memory_t;

// What orders a call: SW_THREAD, a CPU stream, or sw_cuda_stream(s). It is passed by value.
//
// A call on a stream is matched at once, and returns before it runs. If it fails later, so does everything queued
// behind it, and the next call on that stream or with that peer, or sw_check, returns the failure.
//
// A CUDA stream may be captured, in any mode. A graph cannot hold sw_register, sw_isend, sw_irecv or their waits,
// nor a sw_wait_for with anything but another CUDA stream.
typedef struct {
  // One of the SW_STREAM_ constants.
  int kind;
  // For a CUDA stream, its CUstream.
  void *handle;
} sw_stream_t;

// The way that a message takes.
typedef struct {
  // One of the SW_PATH_ constants. Later releases may add to them.
  int kind;
  // The way in words, with the reason for any staging. It is never freed.
  const char *text;
} sw_path_t;

// What is known of a message once it is matched. A pointer to one may be NULL wherever it is an output.
typedef struct {
  // The rank that sent it, or SW_NULL.
  int source;
  // Its tag.
  int64_t tag;
  // Its length.
  size_t nbytes;
  // The way that it takes. A receive knows best: a send cannot see a stop that its receiver adds.
  sw_path_t path;
  // Zeros, kept for later releases.
  uint64_t reserved[3];
} sw_status_t;

// One send of an exchange, with the arguments of sw_send.
typedef struct {
  const void *data;
  size_t nbytes;
  int peer;
  int64_t tag;
} sw_send_t;

// One receive of an exchange, with the arguments of sw_recv.
typedef struct {
  void *data;
  size_t nbytes;
  int peer;
  int64_t tag;
} sw_recv_t;

// One block of sw_layout_blocks, in elements.
typedef struct {
  size_t start;
  size_t len;
} sw_block_t;

// What the holders of a key may do with the region's memory. All of them may give signals.
typedef int sw_permission_t;

// What sw_attach takes. It can be sent by any means, and works in this job until the region is closed.
typedef struct {
  uint8_t bytes[SW_KEY_LEN];
} sw_key_t;

// What is known of an attached region.
typedef struct {
  // Set it to the size of this struct. The call lowers it to what it has filled.
  size_t struct_size;
  // Its length.
  size_t nbytes;
  // How many signals it has.
  size_t signals;
  // The way between it and memory of the same kind here.
  sw_path_t path;
  // The rank that has registered it.
  int owner;
  // What its key allows.
  sw_permission_t permission;
  // SW_HOST or SW_DEVICE.
  sw_memory_t memory;
} sw_remote_info_t;

// An array with a halo. Its first dimensions go with the axes of the grid, and any others are taken whole.
typedef struct {
  // Its first element, halo included.
  void *data;
  // The size of an element.
  size_t item;
  // How many dimensions it has.
  size_t ndim;
  // Their lengths, halo included.
  const size_t *shape;
  // As in sw_layout_strided, or NULL for a dense row-major array. No two elements may overlap.
  const ptrdiff_t *strides;
} sw_field_t;

// Which neighbours on a grid a rank exchanges with.
typedef int sw_stencil_t;

// What a rank exchanges with one neighbour, which all of its messages name as their peer. That may be this rank,
// SW_NULL, or the peer of another border. Sends with one peer and tag meet its receives in order, and are as long.
typedef struct {
  const sw_send_t *sends;
  size_t send_count;
  const sw_recv_t *recvs;
  size_t recv_count;
} sw_border_t;

// The type of the elements that sw_allreduce combines.
typedef int sw_type_t;

// How sw_allreduce combines elements. A NaN in any rank's element makes the result NaN.
typedef int sw_op_t;

// A function for a CPU stream's thread. It must not throw. Any result but 0 fails the stream, as a failed transfer
// does.
typedef int (*sw_task_fn)(void *data);

// A GPU that this process can see. What it points to is never freed.
typedef struct {
  // Set it to the size of this struct. The call lowers it to what it has filled.
  size_t struct_size;
  // Its model.
  const char *name;
  // What identifies it to other processes, spelled as nvidia-smi does.
  const char *uuid;
  // Its compute capability, major and minor.
  int capability[2];
  // Its number of multiprocessors.
  int sms;
  // Whether this process shares it through MPS.
  int mps;
  // Its memory in bytes.
  size_t memory;
  // The ordinals of the other GPUs whose memory it can map.
  const size_t *peers;
  // How many those are.
  size_t peer_count;
} sw_gpu_info_t;

// The kinds of memory that paths depend on.
typedef int sw_memory_kind_t;

// How one kind of message would reach a peer. Its texts are never freed.
typedef struct {
  // Set it to the size of this struct. The call lowers it to what it has filled.
  size_t struct_size;
  // The link between the two ranks, in words.
  const char *link;
  // What runs this rank's GPU steps, in words, or NULL if it has no GPU.
  const char *engine;
  // The path if the send is called first.
  sw_path_t send_first;
  // The path if the receive is.
  sw_path_t receive_first;
} sw_route_t;

// The transfers that a rank has made with one peer by one path.
typedef struct {
  // The peer's rank in the job.
  int peer;
  // The way that they took.
  sw_path_t path;
  // Messages, rounds and puts.
  uint64_t sent;
  // Their bytes.
  uint64_t sent_bytes;
  // Messages, rounds and gets.
  uint64_t received;
  // Their bytes.
  uint64_t received_bytes;
  // Zeros, kept for later releases.
  uint64_t reserved[5];
} sw_counter_t;

// Success.
#define SW_OK 0

// The peer has died or closed. Other peers are unaffected.
#define SW_ERROR_PEER_LOST 1

// The call's time ran out.
#define SW_ERROR_TIMEOUT 2

// The message is longer than the receive buffer. It is dropped, and the buffer is untouched.
#define SW_ERROR_TRUNCATED 3

// The operation was given up because of another failure: at the other end, or ahead of it in its stream.
#define SW_ERROR_ABORTED 4

// An argument or a setting is wrong. Nothing was done.
#define SW_ERROR_INVALID 5

// The buffer is in use by something that is not ordered with this call. Nothing was done.
#define SW_ERROR_BUSY 6

// A limit is reached, and waiting did not make room. The message names it.
#define SW_ERROR_LIMIT 7

// The communicator is closed, or the job is being stopped.
#define SW_ERROR_CLOSED 8

// The CUDA driver is missing or has refused a call.
#define SW_ERROR_CUDA 9

// The operating system has refused a call.
#define SW_ERROR_SYSTEM 10

// A bug in the library.
#define SW_ERROR_INTERNAL 11

// The ranks have called a collective with different arguments.
#define SW_ERROR_MISMATCH 12

// No placement meets the constraints. See streamwire_topo.h.
#define SW_ERROR_IMPOSSIBLE 13

// Shared host memory, which peers and GPUs reach with no system call.
#define SW_HOST 0

// Memory of the rank's GPU, which peers map whatever mapping_limit says.
#define SW_DEVICE 1

// Get.
#define SW_READ 129

// Put.
#define SW_WRITE 130

// Both.
#define SW_READ_WRITE 131

// The two along each axis. The edges and corners of the halo stay as they are.
#define SW_FACES 192

// Those across edges and corners too.
#define SW_CORNERS 193

// int8_t.
#define SW_INT8 16

// int16_t.
#define SW_INT16 17

// int32_t.
#define SW_INT32 18

// int64_t.
#define SW_INT64 19

// uint8_t.
#define SW_UINT8 20

// uint16_t.
#define SW_UINT16 21

// uint32_t.
#define SW_UINT32 22

// uint64_t.
#define SW_UINT64 23

// IEEE half precision, as in CUDA's __half.
#define SW_FLOAT16 24

// The upper half of a float, as in CUDA's __nv_bfloat16.
#define SW_BFLOAT16 25

// float.
#define SW_FLOAT32 26

// double.
#define SW_FLOAT64 27

// The sum. Integers wrap.
#define SW_SUM 64

// The least.
#define SW_MIN 65

// The greatest.
#define SW_MAX 66

// Ordinary host memory.
#define SW_MEMORY_HOST 2

// Host memory from sw_alloc.
#define SW_MEMORY_SHARED_HOST 3

// Device memory from cudaMalloc or sw_alloc, or VMM memory that can be shared by descriptor.
#define SW_MEMORY_DEVICE 4

// Pool, managed or other VMM memory.
#define SW_MEMORY_DEVICE_POOL 5

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Joins the job that `streamwire run`, Open MPI's mpirun, srun or torchrun started, and returns once every rank has.
// Without a launcher, the process is rank 0 of 1. `settings` is NULL, or a list such as "device=none,timeout=30" that
// overrides the environment.
sw_result_t sw_init(const char *settings, sw_comm_t **comm);

// Makes a communicator of `size` ranks that can already talk, on one host or several. Every rank calls it, and it
// calls `allgather` a few times on the calling thread. That carries the job's key, so strangers must not be able to
// read it. A failure on one rank fails the call on all, unless it is `allgather` that fails. For MPI, see
// streamwire_mpi.h.
sw_result_t sw_join(const char *settings, int rank, int size, sw_allgather_fn allgather, void *data, sw_comm_t **comm);

// Runs `body` as each of `ranks` threads of this process, and closes their communicators. Returns the first result
// that is not SW_OK, with that thread's message.
sw_result_t sw_threads(const char *settings, int ranks, sw_rank_fn body, void *data);

// Listens at `address`, which is "HOST:PORT", for programs that call sw_connect with the same secret. With port 0,
// the system chooses one. `settings` is as for sw_init, and applies to every connection.
//
// The secret is 1 to 4096 bytes. NULL and 0 mean STREAMWIRE_SECRET, or else the one in ~/.streamwire/secret.
sw_result_t sw_listen(const char *settings,
                      const char *address,
                      const void *secret,
                      size_t secret_nbytes,
                      sw_listener_t **listener);

// The "HOST:PORT" that it is bound to, or NULL if `listener` is. The text lasts as long as the listener.
const char *sw_listener_address(const sw_listener_t *listener);

// The port that it is bound to, or -1 if `listener` is NULL.
int sw_listener_port(const sw_listener_t *listener);

// Waits `seconds`, or SW_FOREVER, for the next peer, and makes a communicator in which this end is rank 0 and the
// peer rank 1. A caller that lacks the secret, or that fails or stalls while joining, is dropped, and the wait goes
// on. With device=auto, the GPU is that of the thread's current CUDA context, or else the first.
sw_result_t sw_accept(const sw_listener_t *listener, double seconds, sw_comm_t **comm);

// Frees the port, and ends other threads' calls of sw_accept with SW_ERROR_CLOSED. The connections go on, and the
// handle still has to be freed.
sw_result_t sw_listener_close(const sw_listener_t *listener);

// Closes a listener that no thread is using, which may be NULL, and sets it to NULL.
sw_result_t sw_listener_free(sw_listener_t **listener);

// Makes a communicator in which this end is rank 1, and rank 0 is the program that listens at `address`. It waits for
// that to exist and to accept, for at most the setting init_timeout. The secret is as for sw_listen, and the GPU as
// for sw_accept.
sw_result_t sw_connect(const char *settings,
                       const char *address,
                       const void *secret,
                       size_t secret_nbytes,
                       sw_comm_t **comm);

// This rank's number, or -1 if `comm` is NULL.
int sw_rank(const sw_comm_t *comm);

// The number of ranks, or -1 if `comm` is NULL.
int sw_size(const sw_comm_t *comm);

// This rank's index among those on its host, or -1 if `comm` is NULL.
int sw_local_rank(const sw_comm_t *comm);

// The ordinal of this rank's GPU, for cudaSetDevice, or -1 if it uses none or `comm` is NULL.
int sw_device(const sw_comm_t *comm);

// The value in force of the setting `name`, spelled as sw_init takes it. The text is never freed.
sw_result_t sw_setting(const sw_comm_t *comm, const char *name, const char **value);

// Makes another handle to the same communicator, whose calls have `seconds` each to complete, also on a stream.
// Give it up with sw_release.
sw_result_t sw_with_timeout(const sw_comm_t *comm, double seconds, sw_comm_t **timed);

// Returns a failure of a stream-ordered call that has not been reported yet. Call it after synchronising a CUDA
// stream, before trusting what the stream has computed.
sw_result_t sw_check(const sw_comm_t *comm);

// Blocks until no transfer that has failed can touch its buffer. Call it after a failure, before reusing or freeing
// one: a peer that is stopped in the middle of a copy, or a copy engine, can hold it after the failure is reported.
sw_result_t sw_reclaim(const sw_comm_t *comm);

// Finishes what is queued, leaves the job, and returns the first failure that has not been reported. The handle is
// gone either way. Other handles to the communicator still have to be released.
//
// That closes the communicators that are derived from it too. Closing one of those is local, like MPI_Comm_free: what
// is queued goes on, and the other ranks are not told.
sw_result_t sw_close(sw_comm_t *comm);

// Leaves the job as a rank that has failed. Any thread may call it: the calls that others are in, and what is queued on
// streams, fail with SW_ERROR_CLOSED, and peers get SW_ERROR_PEER_LOST. The handle stays, to be released.
//
// For a derived communicator it only makes later calls fail.
sw_result_t sw_abort(const sw_comm_t *comm);

// Gives up a handle, which may be NULL. The job's communicator closes once its handles, those of derived
// communicators and all persistent requests, regions, attachments and halo plans are gone.
sw_result_t sw_release(sw_comm_t *comm);

// The operation, peer, tag and cause of this thread's last error, or "" if it has had none. The text lasts until the
// thread's next error.
const char *sw_last_error_message(void);

// The peer that this thread's last error concerns, or SW_NULL.
int sw_last_error_peer(void);

// The tag that this thread's last error concerns, or SW_NULL.
int64_t sw_last_error_tag(void);

// Makes `result` and `message` this thread's last error, and returns `result`. It is for code that builds on the
// library, such as the body of sw_threads.
sw_result_t sw_set_last_error(sw_result_t result, const char *message);

// The name of a code, such as "SW_ERROR_TIMEOUT".
const char *sw_result_name(sw_result_t result);

// Allocates zeros that the peers of `comm` can always map, so that no limit or kernel setting makes them go through
// staging. They last until sw_free, even past sw_close. Like cudaMalloc, it may block. It may be called during a
// capture, and is no part of the graph.
sw_result_t sw_alloc(const sw_comm_t *comm, size_t nbytes, sw_memory_t memory, void **pointer);

// Frees what sw_alloc gave, or nothing if `pointer` is NULL. It does not wait for streams: the memory goes once the
// transfers that use it are over, and the requests and graphs that have such transfers are gone.
sw_result_t sw_free(void *pointer);

// Starts a CPU stream: a thread that runs transfers and functions in the order in which they are queued.
sw_result_t sw_cpu_stream_create(sw_stream_t *stream);

// Blocks until everything queued on a CPU stream has run. Returns a failure in it that has not been reported yet.
sw_result_t sw_cpu_stream_synchronize(sw_stream_t stream);

// Gives up a CPU stream, without waiting. What is queued on it still runs.
sw_result_t sw_cpu_stream_destroy(sw_stream_t *stream);

// Sends a message. The data may be overwritten once the call returns or, on a stream, by work that is queued after it.
sw_result_t sw_send(const sw_comm_t *comm, const void *data, size_t nbytes, int peer, int64_t tag, sw_stream_t stream);

// Receives a message of up to `nbytes`. On a stream, work that is queued after it sees the message, and a `status`
// that is not NULL makes the thread wait for the sender's call, though not for either stream.
sw_result_t sw_recv(const sw_comm_t *comm,
                    void *data,
                    size_t nbytes,
                    int peer,
                    int64_t tag,
                    sw_stream_t stream,
                    sw_status_t *status);

// Like sw_recv, but gives a receipt, to ask for the status later.
sw_result_t sw_recv_with_receipt(const sw_comm_t *comm,
                                 void *data,
                                 size_t nbytes,
                                 int peer,
                                 int64_t tag,
                                 sw_stream_t stream,
                                 sw_receipt_t **receipt);

// Waits for a message that a receive with these arguments would take, and describes it. A stream-ordered send is seen
// as soon as it is called.
sw_result_t sw_probe(const sw_comm_t *comm, int peer, int64_t tag, sw_status_t *status);

// Like sw_probe, but never waits. `found` becomes 1 if there is such a message, and otherwise 0.
sw_result_t sw_try_probe(const sw_comm_t *comm, int peer, int64_t tag, int *found, sw_status_t *status);

// Holds the thread or stream until every rank's thread or stream has reached its own barrier.
sw_result_t sw_barrier(const sw_comm_t *comm, sw_stream_t stream);

// Sends and receives any number of messages at once. No order among them can deadlock, and with kernels a halo
// exchange is one launch. A wrong argument starts none of them. `statuses` is NULL or has room for each receive, and
// acts as in sw_recv.
sw_result_t sw_exchange(const sw_comm_t *comm,
                        const sw_send_t *sends,
                        size_t send_count,
                        const sw_recv_t *recvs,
                        size_t recv_count,
                        sw_stream_t stream,
                        sw_status_t *statuses);

// Like sw_exchange, but gives a receipt for each receive.
sw_result_t sw_exchange_with_receipts(const sw_comm_t *comm,
                                      const sw_send_t *sends,
                                      size_t send_count,
                                      const sw_recv_t *recvs,
                                      size_t recv_count,
                                      sw_stream_t stream,
                                      sw_receipt_t **receipts);

// Starts a send, now or when `stream` gets here. The stream goes on beside it until sw_wait.
sw_result_t sw_isend(const sw_comm_t *comm,
                     const void *data,
                     size_t nbytes,
                     int peer,
                     int64_t tag,
                     sw_stream_t stream,
                     sw_request_t **request);

// Starts a receive, now or when `stream` gets here. The stream goes on beside it until sw_wait.
sw_result_t sw_irecv(const sw_comm_t *comm,
                     void *data,
                     size_t nbytes,
                     int peer,
                     int64_t tag,
                     sw_stream_t stream,
                     sw_request_t **request);

// Gives a transfer `seconds` from now, in place of its call's timeout.
sw_result_t sw_request_set_timeout(sw_request_t *request, double seconds);

// Takes a transfer back if it is not matched yet, and sets `cancelled` to whether it has. Then no data moves, the other
// ranks see nothing of it, and the request is freed and set to NULL. Otherwise it has to be waited for as usual. A send
// that is complete without its receiver, as one to another host always is, cannot be taken back.
sw_result_t sw_cancel(sw_request_t **request, int *cancelled);

// Frees a request without blocking. A stream is made to wait for its transfer. A thread's receive that has no message
// yet is withdrawn, and its other transfers finish in the background, for which their buffers must stay valid.
sw_result_t sw_request_free(sw_request_t **request);

// Makes what started the transfer wait for it: the thread, or else its stream, while the thread goes on. `status`
// acts as in sw_recv. A request on cudaStreamPerThread must be waited for by the thread that made it.
sw_result_t sw_wait(sw_request_t **request, sw_status_t *status);

// Like sw_wait, but gives a receipt, to ask for the status later.
sw_result_t sw_wait_with_receipt(sw_request_t **request, sw_receipt_t **receipt);

// Blocks the thread until the transfer is over, and leaves its stream alone.
sw_result_t sw_synchronize(sw_request_t **request, sw_status_t *status);

// Never blocks. `over` becomes 1 if the transfer has finished or failed, and otherwise 0.
sw_result_t sw_test(sw_request_t **request, int *over, sw_status_t *status);

// Blocks the thread until one of the requests is over, and returns its result. `index` says which, or becomes `count`
// if all are NULL.
sw_result_t sw_wait_any(sw_request_t **requests, size_t count, size_t *index, sw_status_t *status);

// Blocks the thread until all of the requests are over, and returns the first failure among them. `statuses` is NULL
// or has room for each. That of a failed request has the source SW_NULL.
sw_result_t sw_wait_all(sw_request_t **requests, size_t count, sw_status_t *statuses);

// Sets up a send of the whole buffer at each start, without waiting for the peer. It matches the peer's persistent
// receive of the same tag and length, in the order in which the two ranks make them, and never a plain one.
sw_result_t sw_send_init(const sw_comm_t *comm,
                         const void *data,
                         size_t nbytes,
                         int peer,
                         int64_t tag,
                         sw_persistent_t **request);

// Sets up the receive for a sw_send_init. SW_ANY is an error.
sw_result_t sw_recv_init(const sw_comm_t *comm,
                         void *data,
                         size_t nbytes,
                         int peer,
                         int64_t tag,
                         sw_persistent_t **request);

// Like sw_send_init, with the `nbytes` cut into equal partitions that each travel when sw_pready marks them. With
// SW_NULL for a peer, `data` is still a buffer, or else NULL.
sw_result_t sw_psend_init(const sw_comm_t *comm,
                          const void *data,
                          size_t nbytes,
                          size_t partitions,
                          int peer,
                          int64_t tag,
                          sw_persistent_t **request);

// Sets up the receive for a sw_psend_init. Each partition may be used once sw_parrived says so, and their number need
// not be the sender's.
sw_result_t sw_precv_init(const sw_comm_t *comm,
                          void *data,
                          size_t nbytes,
                          size_t partitions,
                          int peer,
                          int64_t tag,
                          sw_persistent_t **request);

// Gives a request's source, tag and length, and the path of its last round that has finished. It never blocks.
sw_result_t sw_persistent_status(const sw_persistent_t *request, sw_status_t *status);

// How many partitions this end has: 1 if it is not partitioned, and 0 if `request` is NULL.
size_t sw_persistent_partitions(const sw_persistent_t *request);

// 1 if a start has been called and its wait has not, and otherwise 0.
int sw_persistent_is_active(const sw_persistent_t *request);

// Gives each later call on a request `seconds`, in place of its communicator's timeout. A call on several requests
// has the shortest of their timeouts from a thread, and the first one's on a stream.
sw_result_t sw_persistent_set_timeout(sw_persistent_t *request, double seconds);

// Frees a request, which may be NULL, and sets it to NULL. Rounds that are queued finish first, and graphs keep it
// working. An active request that has not failed is an error, and stays as it was.
sw_result_t sw_persistent_free(sw_persistent_t **request);

// Blocks the thread until the peer has made the request that this one goes with. It is optional: it moves the cost
// of matching, and its errors, ahead of the first round.
sw_result_t sw_match(const sw_persistent_t *request);

// Like sw_match, for several requests.
sw_result_t sw_match_all(sw_persistent_t *const *requests, size_t count);

// Like sw_match, but never waits. `matched` becomes 1 if the request is, and otherwise 0.
sw_result_t sw_try_match(const sw_persistent_t *request, int *matched);

// Like sw_try_match, for whether all of several requests are matched.
sw_result_t sw_try_match_all(sw_persistent_t *const *requests, size_t count, int *matched);

// Begins a round, now or when `stream` gets here. It never waits, and may come before the peer has made its request.
// From here to the wait the buffer is the request's, but for partitions that are not marked yet or have arrived.
sw_result_t sw_start(const sw_persistent_t *request, sw_stream_t stream);

// Starts several requests, in one launch. If one cannot be started, none is.
sw_result_t sw_start_all(sw_persistent_t *const *requests, size_t count, sw_stream_t stream);

// For an active send, holds the thread or stream until the receiver has started the same round. Partitions that are
// marked after it go straight to the receiver's buffer, if that can be mapped. For any other request it only matches.
sw_result_t sw_prepare(const sw_persistent_t *request, sw_stream_t stream);

// Like sw_prepare, for several requests.
sw_result_t sw_prepare_all(sw_persistent_t *const *requests, size_t count, sw_stream_t stream);

// Like a thread's sw_prepare, but never waits. `prepared` becomes 1 if it has passed, and otherwise 0.
sw_result_t sw_try_prepare(const sw_persistent_t *request, int *prepared);

// Like sw_try_prepare, for several requests. It prepares all of them or none.
sw_result_t sw_try_prepare_all(sw_persistent_t *const *requests, size_t count, int *prepared);

// Holds the thread or stream until the round is over: a receive has all of its bytes, and a send's buffer may be used
// again. The request may then be started again. One that is not active holds nothing.
//
// On a stream, every partition of a send has to have been marked by now, unless kernels mark them.
sw_result_t sw_persistent_wait(const sw_persistent_t *request, sw_stream_t stream);

// Waits for several requests, in one launch, and returns the first failure among them.
sw_result_t sw_persistent_wait_all(sw_persistent_t *const *requests, size_t count, sw_stream_t stream);

// Like a thread's sw_persistent_wait, but never waits for the peer. `over` becomes 1 if the round has finished or
// failed. Otherwise it becomes 0, and the round stays open.
sw_result_t sw_persistent_test(const sw_persistent_t *request, int *over);

// Lets a partition of an active send travel, now or when `stream` gets here. It never waits for the receiver. Each
// partition is marked once in a round.
sw_result_t sw_pready(const sw_persistent_t *request, size_t partition, sw_stream_t stream);

// Marks the partitions from `first` to `last`, both included.
sw_result_t sw_pready_range(const sw_persistent_t *request, size_t first, size_t last, sw_stream_t stream);

// Marks `count` partitions, in any order. The list is read during the call.
sw_result_t sw_pready_list(const sw_persistent_t *request, const size_t *partitions, size_t count, sw_stream_t stream);

// From a thread it is a test: `arrived` becomes 1 if the partition has arrived, and so may be used, and otherwise 0.
// A stream waits until it has, and `arrived`, which may then be NULL, becomes 1 at once. Between rounds every
// partition has arrived.
sw_result_t sw_parrived(const sw_persistent_t *request, size_t partition, sw_stream_t stream, int *arrived);

// Like sw_parrived, for all of the partitions from `first` to `last`, both included.
sw_result_t sw_parrived_range(const sw_persistent_t *request,
                              size_t first,
                              size_t last,
                              sw_stream_t stream,
                              int *arrived);

// Gives what the functions of streamwire_device.cuh take, for a partitioned request on device memory. It stays the
// same, and the first call has to come before the request is started or captured. A kernel that takes it has to run
// after a start, and finish before that round's wait does.
sw_result_t sw_persistent_device_handle(const sw_persistent_t *request, sw_device_handle *handle);

// An array of `ndim` dimensions, in row-major order, whose first element is at the pointer. Strides may be in any
// order, zero for a source, and negative, which reaches below the pointer.
sw_result_t sw_layout_strided(size_t item,
                              size_t ndim,
                              const size_t *shape,
                              const ptrdiff_t *strides,
                              sw_layout_t **layout);

// A box of the row-major array of this shape that is at the pointer.
sw_result_t sw_layout_subarray(size_t item,
                               size_t ndim,
                               const size_t *shape,
                               const size_t *starts,
                               const size_t *lens,
                               sw_layout_t **layout);

// Blocks of any lengths, in the order of the list. Neighbours move as one.
sw_result_t sw_layout_blocks(size_t item, const sw_block_t *blocks, size_t count, sw_layout_t **layout);

// Blocks of `len` elements each, by their starts. It takes less time to make than sw_layout_blocks.
sw_result_t sw_layout_indexed(size_t item, const size_t *starts, size_t count, size_t len, sw_layout_t **layout);

// Stands in place of a buffer's `nbytes`, and makes the buffer the bytes that `layout` selects from its pointer, as in
// sw_send(comm, matrix, sw_select(column), peer, tag, stream).
//
// Every send, receive, put, get and copy takes it, but no collective. The pointer and all that is selected are in one
// allocation. The value is no length, and lasts as long as the layout.
size_t sw_select(const sw_layout_t *layout);

// How many bytes a layout selects, or 0 if it is NULL.
size_t sw_layout_nbytes(const sw_layout_t *layout);

// Frees a layout, which may be NULL, and sets it to NULL. The transfers, requests and graphs that have it go on.
sw_result_t sw_layout_free(sw_layout_t **layout);

// Copies between any two kinds of memory, either of which may have a layout. They have the same number of bytes, and
// share none.
sw_result_t sw_copy(const sw_comm_t *comm,
                    const void *from,
                    size_t from_nbytes,
                    void *into,
                    size_t into_nbytes,
                    sw_stream_t stream);

// Lets the ranks that are given its key access a buffer, and give `signals` signals, numbered from 0. No other rank
// takes part in the call. On a stream, which cannot be captured, no rank can attach it until the stream has got here.
//
// Accesses are ordered with this rank's own uses of the buffer only by signals and messages. The buffer has to stay
// valid until sw_region_close succeeds. Device memory that cannot be exported, such as a pool's, is refused.
sw_result_t sw_register(const sw_comm_t *comm,
                        void *data,
                        size_t nbytes,
                        sw_permission_t permission,
                        size_t signals,
                        sw_stream_t stream,
                        sw_region_t **region);

// Gives a region's key.
sw_result_t sw_region_key(const sw_region_t *region, sw_key_t *key);

// Holds the thread or stream until a signal has been given `take` times, by any ranks, and consumes those. What was
// put before them is then there.
//
// `peer` is the rank that it depends on: rather than wait, it fails if that rank is gone, or if its attachment has
// failed. With SW_ANY it fails if any rank that has attached the region dies or fails in that way, and once no other
// rank is left. With SW_NULL it passes at once. A wait that fails consumes nothing.
sw_result_t sw_region_wait(const sw_region_t *region, size_t signal, uint32_t take, int peer, sw_stream_t stream);

// Like a thread's sw_region_wait, for whichever of `count` signals comes first, whose number `signal` becomes. If
// several have come, that is the first of them in the list.
sw_result_t sw_region_wait_any(const sw_region_t *region,
                               const size_t *signals,
                               size_t count,
                               uint32_t take,
                               int peer,
                               size_t *signal);

// Like sw_region_wait_any, but never waits. `found` becomes 1 if it has consumed a signal, and otherwise 0. `signal`
// may be NULL.
sw_result_t sw_region_test_any(const sw_region_t *region,
                               const size_t *signals,
                               size_t count,
                               uint32_t take,
                               int peer,
                               int *found,
                               size_t *signal);

// Gives what the sw_wait_signal_ functions of streamwire_region.cuh take, for a region in device memory. Each such
// wait has the region's timeout, and depends on every rank that has attached it. After a failure, take a new handle.
//
// Kernels that use it have to finish before sw_region_free. Until then, the library frees no GPU memory.
sw_result_t sw_region_device_handle(const sw_region_t *region, sw_region_handle *handle);

// Gives each later call on a region `seconds`, in place of its communicator's timeout.
sw_result_t sw_region_set_timeout(sw_region_t *region, double seconds);

// Revokes the key, and blocks until no other rank can touch the memory, which may then be freed. The waits that this
// rank has queued finish first, and then the accesses that others have called. It may be called again, and leaves the
// handle to be freed.
//
// After an error the memory may still be accessed, and the region goes on closing in the background.
sw_result_t sw_region_close(const sw_region_t *region);

// Frees a region's handle, which may be NULL, and sets it to NULL. It never blocks. One that is still open closes in
// the background, so its memory has to be from sw_alloc or never be freed: only sw_region_close tells when it may be.
sw_result_t sw_region_free(sw_region_t **region);

// Gets access to a region by its key, and maps it if that is possible. The owner's program takes no part.
sw_result_t sw_attach(const sw_comm_t *comm, const sw_key_t *key, sw_remote_t **remote);

// Copies into the region at `offset` bytes: in a row if `layout` is NULL, and otherwise to what that selects from
// there. The data may be overwritten once the call returns or, on a stream, by work that is queued after it. The bytes
// are known to be there after sw_flush, and to the owner after a signal.
sw_result_t sw_put(const sw_remote_t *remote,
                   const void *data,
                   size_t nbytes,
                   size_t offset,
                   const sw_layout_t *layout,
                   sw_stream_t stream);

// A sw_put and then a sw_signal, as one operation. Between GPUs that is one kernel.
sw_result_t sw_put_signal(const sw_remote_t *remote,
                          const void *data,
                          size_t nbytes,
                          size_t offset,
                          const sw_layout_t *layout,
                          size_t signal,
                          sw_stream_t stream);

// Copies from the region, with `offset` and `layout` as in sw_put. The bytes are here once the call returns or, on a
// stream, for work that is queued after it.
sw_result_t sw_get(const sw_remote_t *remote,
                   void *data,
                   size_t nbytes,
                   size_t offset,
                   const sw_layout_t *layout,
                   sw_stream_t stream);

// Adds one to a signal of the region, now or when `stream` gets here.
sw_result_t sw_signal(const sw_remote_t *remote, size_t signal, sw_stream_t stream);

// Holds a stream until its earlier puts and signals have taken effect, or the thread until all have that were called
// so far, those on streams too.
sw_result_t sw_flush(const sw_remote_t *remote, sw_stream_t stream);

// Describes an attached region.
sw_result_t sw_remote_info(const sw_remote_t *remote, sw_remote_info_t *info);

// Gives what the put, get and signal functions of streamwire_region.cuh take, if the region is device memory that this
// rank has mapped. Kernels that use it have to finish before sw_detach.
sw_result_t sw_remote_device_handle(const sw_remote_t *remote, sw_remote_handle *handle);

// Gives each later call on an attachment `seconds`, in place of its communicator's timeout.
sw_result_t sw_remote_set_timeout(sw_remote_t *remote, double seconds);

// Frees an attachment, which may be NULL, and sets it to NULL. It never blocks. What is queued finishes, and graphs
// keep it working.
sw_result_t sw_detach(sw_remote_t **remote);

// Arranges the ranks along axes whose lengths `dims` multiply to their number. Those that are 0 are chosen, as evenly
// as can be and the longest first. An axis wraps round if `periodic` is not 0 for it, and none does if that is NULL.
// It is a local call.
sw_result_t sw_grid(const sw_comm_t *comm, size_t axes, const size_t *dims, const int *periodic, sw_grid_t **grid);

// Gives the number of ranks along each axis.
sw_result_t sw_grid_dims(const sw_grid_t *grid, size_t *dims);

// Gives the place of a rank.
sw_result_t sw_grid_coords(const sw_grid_t *grid, int rank, size_t *coords);

// Gives the rank that is `offset` away from this one, or SW_NULL past an edge that does not wrap round.
sw_result_t sw_grid_neighbour(const sw_grid_t *grid, const int *offset, int *peer);

// Frees a grid, which may be NULL, and sets it to NULL. Its halo plans do not need it.
sw_result_t sw_grid_free(sw_grid_t **grid);

// Plans the exchange that fills the outer layers of `count` fields from the neighbours on a grid. `widths` says how
// many layers, along each axis. At an edge of the grid that does not wrap round, they stay as they are.
//
// It does not wait for any peer. Ranks make the plans of one communicator in the same order. Of its arguments, only
// the fields' data has to outlast the call.
sw_result_t sw_halo(const sw_comm_t *comm,
                    const sw_field_t *fields,
                    size_t count,
                    const sw_grid_t *grid,
                    const size_t *widths,
                    sw_stencil_t stencil,
                    sw_halo_t **halo);

// Like sw_halo, with a neighbour for each of `count` borders, in their order. No receive may overlap another message.
sw_result_t sw_halo_of(const sw_comm_t *comm, const sw_border_t *borders, size_t count, sw_halo_t **halo);

// Begins a round, now or when `stream` gets here, and never waits. Until its wait, what it sends may only be read,
// and what it receives into may not be used.
sw_result_t sw_halo_start(const sw_halo_t *halo, int neighbour, sw_stream_t stream);

// Half of sw_halo_start. Starting the receives early lets senders write straight to the halo.
sw_result_t sw_halo_start_recvs(const sw_halo_t *halo, int neighbour, sw_stream_t stream);

// The other half of sw_halo_start, for when the data is ready.
sw_result_t sw_halo_start_sends(const sw_halo_t *halo, int neighbour, sw_stream_t stream);

// Holds the thread or stream until what has been started with these neighbours is over.
sw_result_t sw_halo_wait(const sw_halo_t *halo, int neighbour, sw_stream_t stream);

// Like a thread's sw_halo_wait, but never waits for a peer. `over` becomes 1 if the round has finished or failed.
// Otherwise it becomes 0, and the round stays open.
sw_result_t sw_halo_test(const sw_halo_t *halo, int neighbour, int *over);

// How many neighbours a plan has, or 0 if it is NULL. On a grid they are in the row-major order of their directions,
// without those that have no rank or no width.
int sw_halo_neighbours(const sw_halo_t *halo);

// Gives the rank of one neighbour, and its direction: -1, 0 or 1 along each axis of the grid, if the plan has one.
// Either output may be NULL.
sw_result_t sw_halo_neighbour(const sw_halo_t *halo, int neighbour, int *peer, int *direction);

// Gives the index of the neighbour in a direction of the grid, or SW_NULL if the plan has none there.
sw_result_t sw_halo_towards(const sw_halo_t *halo, const int *direction, int *neighbour);

// Gives each later call on a plan `seconds`, in place of its communicator's timeout.
sw_result_t sw_halo_set_timeout(sw_halo_t *halo, double seconds);

// Frees a plan, which may be NULL, and sets it to NULL. Rounds that are queued finish first, and graphs keep it
// working. A round that has been started and not waited for is an error, and the plan stays as it was.
sw_result_t sw_halo_free(sw_halo_t **halo);

// Replaces each of `count` elements by the sum, least or greatest of those at its index on all ranks. Every rank gets
// the same bits.
//
// All ranks make a communicator's collectives in the same order, with the same length, type, operation and root. Each
// may use any memory, from its thread or on any stream. A wrong argument on one rank fails the call on all.
sw_result_t sw_allreduce(const sw_comm_t *comm,
                         void *data,
                         size_t count,
                         sw_type_t element_type,
                         sw_op_t op,
                         sw_stream_t stream);

// Gives every rank the bytes of `root`, whose own are only read. It is a collective, like sw_allreduce.
sw_result_t sw_broadcast(const sw_comm_t *comm, void *data, size_t nbytes, int root, sw_stream_t stream);

// Fills `out` with the `nbytes` at `data` of every rank, in rank order. `data` may be this rank's own part of `out`.
// It is a collective, like sw_allreduce.
sw_result_t sw_allgather(const sw_comm_t *comm, const void *data, size_t nbytes, void *out, sw_stream_t stream);

// Makes a communicator of the same ranks, whose messages, barriers and collectives never mix with this one's. It is a
// collective, and blocks the thread. Give the result up with sw_close.
sw_result_t sw_comm_dup(const sw_comm_t *comm, sw_comm_t **derived);

// Like sw_comm_dup, of the ranks that give the same `color`, ordered by `key` and then by their rank here. A rank that
// gives SW_UNDEFINED gets NULL.
sw_result_t sw_comm_split(const sw_comm_t *comm, int color, int64_t key, sw_comm_t **derived);

// Blocks until the message is matched, which takes the other end's call but not its stream.
sw_result_t sw_receipt_status(const sw_receipt_t *receipt, sw_status_t *status);

// Frees a receipt at any time, and sets it to NULL. The transfer goes on.
sw_result_t sw_receipt_free(sw_receipt_t **receipt);

// Queues `task(data)` on a CPU stream.
sw_result_t sw_cpu_stream_run(sw_stream_t stream, sw_task_fn task, void *data);

// Makes work that is queued on `stream` from now on wait for all that is queued on `other` so far. If `stream` is
// SW_THREAD, it blocks, and returns a failure that has not been reported. `comm` tells the GPU of a CUDA stream, and
// may otherwise be NULL.
sw_result_t sw_wait_for(const sw_comm_t *comm, sw_stream_t stream, sw_stream_t other);

// Runs `task(data)` on the CPU stream `worker` as if it were an operation of `stream`: after what is queued there,
// and before what is queued next. A CUDA stream is parked meanwhile, so the task must not call CUDA. `comm` is as for
// sw_wait_for.
//
// If `stream` is being captured, the task runs at every replay, on a second thread of `worker`. `data` must then last
// as long as the graph is launched, though `worker` need not.
sw_result_t sw_host_task(const sw_comm_t *comm, sw_stream_t stream, sw_stream_t worker, sw_task_fn task, void *data);

// The library's release, such as "0.1.0".
const char *sw_version(void);

// The version of the protocol, which all ranks of a job must share.
uint32_t sw_protocol_version(void);

// Counts the GPUs that this process can see. If there is none, the count is 0 and the error says what is missing.
sw_result_t sw_gpu_count(int *count);

// Describes one GPU.
sw_result_t sw_gpu_info(int ordinal, sw_gpu_info_t *info);

// Tells how a message of `nbytes` that a thread sends to `peer` would go, within the limits. On a stream, what would
// be inline is staged. A status tells how one went.
sw_result_t sw_path(const sw_comm_t *comm,
                    int peer,
                    sw_memory_kind_t from,
                    sw_memory_kind_t to,
                    size_t nbytes,
                    sw_route_t *route);

// Asks every rank of the job what it waits for and what it holds unmatched, as `streamwire status` does. Their programs
// take no part. `report` is JSON unless `json` is 0, and lasts until this thread's next sw_report.
sw_result_t sw_report(const sw_comm_t *comm, int json, const char **report);

// Tells of this rank's transfers so far, on all its communicators. It sets `count` to the number of counters, and fills
// in the first `capacity` of them. Puts from inside kernels and the replays of graphs are left out.
sw_result_t sw_counters(const sw_comm_t *comm, sw_counter_t *counters, size_t capacity, size_t *count);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

// What cudaStream_t and CUstream point to.
struct CUstream_st;

// Names the calling thread: the call blocks it. SW_THREAD is shorter.
static inline sw_stream_t sw_thread(void) {
  sw_stream_t stream = {SW_STREAM_THREAD, NULL};
  return stream;
}

#define SW_THREAD sw_thread()

// Names a cudaStream_t or CUstream of the communicator's GPU, cudaStreamLegacy and cudaStreamPerThread included.
// Stream 0 is the default stream that the calling file is compiled with. There is nothing to destroy.
static inline sw_stream_t sw_cuda_stream(struct CUstream_st *handle) {
  sw_stream_t stream = {SW_STREAM_CUDA, handle};
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
  if (!handle) stream.handle = (void *)0x2;
#endif
  return stream;
}

#endif  // STREAMWIRE_H
