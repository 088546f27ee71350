// streamwire's topology: the machine as a graph, the placement of work on it, and the binding of memory and threads.
// It needs no communicator. Placement (sw_compute_*, sw_plan_* and sw_topo_place) is experimental.
//
// Errors are those of streamwire.h. A node or link is named by its index. A struct that a call gives out is the
// library's, and is read-only. Threads may share a handle in calls that take it as const. Later releases may add
// fields to the structs that say so, and words to the lists of kinds, sources, policies and formats.
//
// Generated from crates/streamwire-c/src/topo by scripts/header. Do not edit.

#ifndef STREAMWIRE_TOPO_H
#define STREAMWIRE_TOPO_H

#include <streamwire.h>

// In place of a memory, for pages that do not exist yet.
#define SW_TOPO_NOWHERE -1

// Stages, and the flows of data between them.
typedef struct sw_compute_t sw_compute_t;

// A machine or a cluster: nodes, and the directed links between them.
typedef struct sw_topo_t sw_topo_t;

// A number, and how far to trust it.
typedef struct {
  // 0 if it is not known.
  double value;
  // "reported", "measured" or "assumed", or NULL if it is not known.
  const char *source;
} sw_topo_figure_t;

// A part of a machine. A text that it lacks is NULL. Later releases may add fields at the end.
typedef struct {
  // Its name in the graph, such as "gpu0".
  const char *id;
  // "cpu", "gpu", "nic", "memory", "bridge" or "switch".
  const char *kind;
  // The machine that it is in.
  const char *host;
  // Its model.
  const char *model;
  // Its PCI address.
  const char *pci;
  // A GPU's UUID, spelled as nvidia-smi does.
  const char *uuid;
  // What the system calls it, such as "mlx5_0". The list ends in NULL.
  const char *const *names;
  // Words that a stage can require, such as "cuda". The list ends in NULL.
  const char *const *features;
  // The system's numbers of a CPU's hardware threads, core by core.
  const uint32_t *threads;
  // How many those are.
  size_t thread_count;
  // How many cores they are on.
  size_t core_count;
  // The operations a second of a CPU or GPU, or the bytes a second of a NIC's port.
  sw_topo_figure_t speed;
  // What a memory is: "dram", "hbm", "cxl", "persistent" or "device".
  const char *memory;
  // A memory's NUMA node, or -1.
  int numa;
  // A memory's size in bytes.
  sw_topo_figure_t capacity;
  // The bytes of a GPU's memory that were free when the driver was asked, or -1.
  int64_t free_bytes;
} sw_topo_node_t;

// A connection in one direction. Later releases may add fields at the end.
typedef struct {
  // The node that data leaves.
  size_t from;
  // The node that it enters.
  size_t to;
  // "memory", "cpu", "pcie", "nvlink", "network" or "other".
  const char *kind;
  // Bytes a second.
  sw_topo_figure_t bandwidth;
  // Seconds.
  sw_topo_figure_t latency;
} sw_topo_link_t;

// The way that data takes from one node to another. Later releases may add fields at the end.
typedef struct {
  // The nodes on it, with both ends. Of switches that work side by side, it has the first.
  const size_t *nodes;
  // How many those are.
  size_t node_count;
  // The links that it uses.
  const size_t *links;
  // The share of the data that takes each link.
  const double *shares;
  // How many those are.
  size_t link_count;
  // Bytes a second, with no other traffic.
  double bandwidth;
  // Seconds.
  double latency;
} sw_topo_route_t;

// One of the routes that share a link.
typedef struct {
  // The link.
  size_t link;
  // The route's position in its list.
  size_t route;
} sw_topo_sharing_t;

// Neighbouring bytes that are in one memory.
typedef struct {
  // The memory's node, or SW_TOPO_NOWHERE.
  ptrdiff_t memory;
  // How many they are.
  size_t nbytes;
} sw_topo_run_t;

// A step of the computation. Zero is the default of every field but the name.
typedef struct {
  // Set it to the size of this struct.
  size_t struct_size;
  // What flows call it.
  const char *name;
  // The operations that it takes for all of its data.
  double work;
  // The bytes that it keeps on each of its devices, beside the buffers of its flows.
  uint64_t memory;
  // The features that its devices must have, such as "gpu". It is `requires` elsewhere, which C++ reserves.
  const char *const *features;
  // How many those are.
  size_t feature_count;
  // The ids of the devices that it may run on. With none, it may run on all.
  const char *const *on;
  // How many those are.
  size_t on_count;
  // Whether several devices may each run it on a part of the data.
  int split;
  // Whether it needs all of its data at once. Its whole graph then runs in one pass.
  int no_chunks;
} sw_stage_t;

// Data that one stage makes and another takes. One end may be "@host", "@network", or "@" and the id of a memory or NIC.
typedef struct {
  // Set it to the size of this struct.
  size_t struct_size;
  // Where it comes from.
  const char *from;
  // Where it goes.
  const char *to;
  // Its length.
  uint64_t nbytes;
  // It is cut only at multiples of this many bytes. 0 is the same as 1.
  uint64_t item;
  // Whether every chunk has all of its bytes, as for the result of a search.
  int per_chunk;
} sw_flow_t;

// Says whether a stage may run on a CPU or GPU. sw_topo_place calls it on its own thread, at most once for each.
typedef int (*sw_predicate_t)(const sw_topo_t *topo, size_t node, void *user_data);

// Where a stage runs.
typedef struct {
  // The stage's name.
  const char *name;
  // Its nodes.
  const size_t *devices;
  // How many those are: several if it is split.
  size_t device_count;
  // Why it is there.
  const char *why;
} sw_plan_stage_t;

// Room for some pieces of a flow, which take the slots in turn.
typedef struct {
  // The node of its memory.
  size_t memory;
  // The length of a slot.
  uint64_t nbytes;
  // With more than one, a piece travels while a stage works on another.
  size_t slots;
  // The lane's buffers that have the same block use the same memory, one after the other.
  size_t block;
} sw_plan_buffer_t;

// How one flow travels in one lane.
typedef struct {
  // The nodes that it passes.
  const size_t *route;
  // How many those are: none if it stays in one memory.
  size_t route_count;
  // The bytes a second of that route, or 0 if there is none.
  double bandwidth;
  // What its stage writes to, or NULL. Within one device, the next stage reads that too.
  const sw_plan_buffer_t *source;
  // Where it rests on the way.
  const sw_plan_buffer_t *stops;
  // How many those are.
  size_t stop_count;
  // What its stage reads from, or NULL.
  const sw_plan_buffer_t *target;
} sw_plan_transfer_t;

// A run of chunks that all take the same devices.
typedef struct {
  // The number of the first.
  size_t first_chunk;
  // How many they are.
  size_t chunk_count;
  // The node of each stage, in the plan's order.
  const size_t *devices;
  // One for each flow, in the graph's order.
  const sw_plan_transfer_t *transfers;
} sw_plan_lane_t;

// The part of a plan that is about one graph.
typedef struct {
  // The graph's name.
  const char *name;
  // The predicted seconds, beside the other graphs.
  double time;
  // How many chunks its data is cut into.
  size_t chunks;
  // Why it has that many.
  const char *why;
  // Each comes after those that it takes data from.
  const sw_plan_stage_t *stages;
  // How many those are.
  size_t stage_count;
  // How many flows the graph has.
  size_t flow_count;
  // Between them they have every chunk, in order.
  const sw_plan_lane_t *lanes;
  // How many those are.
  size_t lane_count;
} sw_plan_graph_t;

// Where some graphs run, and how.
typedef struct {
  // The predicted seconds until all have finished.
  double time;
  // What sets that time, in sentences. The list ends in NULL.
  const char *const *why;
  // In the order in which they were given.
  const sw_plan_graph_t *graphs;
  // How many those are.
  size_t graph_count;
} sw_plan_t;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Reads this machine, through hwloc and NVML if they are installed. It does not start CUDA.
sw_result_t sw_topo_live(sw_topo_t **topo);

// Reads a file: hwloc's XML of versions 1 to 3, NCCL's topology XML, or the JSON of sw_topo_format.
sw_result_t sw_topo_load(const char *file, sw_topo_t **topo);

// Like sw_topo_load, for the file's text.
sw_result_t sw_topo_parse(const char *text, sw_topo_t **topo);

// Joins hosts through their NICs into a new graph, in which "gpu0" of the host that is named "a" is "a/gpu0".
sw_result_t sw_topo_join(const char *const *names, sw_topo_t *const *hosts, size_t count, sw_topo_t **topo);

// Reads a live graph's machine again. Measured figures stay, but indices may change.
sw_result_t sw_topo_refresh(sw_topo_t *topo);

// Times a live graph's links. It starts CUDA.
sw_result_t sw_topo_measure(sw_topo_t *topo);

// Gives the graph as "text", "json", "dot" or "svg". Free the result with sw_topo_free_text.
sw_result_t sw_topo_format(const sw_topo_t *topo, const char *format, char **text);

// Frees a text of sw_topo_format or sw_plan_format, or does nothing with NULL.
void sw_topo_free_text(char *text);

// Frees a graph, which may be NULL, and sets it to NULL.
sw_result_t sw_topo_free(sw_topo_t **topo);

// A node, or NULL past the last. Like links and notes, it lasts until the graph is refreshed, measured or freed.
const sw_topo_node_t *sw_topo_node(const sw_topo_t *topo, size_t index);

// A link, or NULL past the last.
const sw_topo_link_t *sw_topo_link(const sw_topo_t *topo, size_t index);

// A sentence about what the graph's source lacked or got wrong, or NULL past the last.
const char *sw_topo_note(const sw_topo_t *topo, size_t index);

// Finds the node with an id.
sw_result_t sw_topo_index(const sw_topo_t *topo, const char *id, size_t *index);

// Whether a device can read and write a memory by itself. It is 0 if either is no node.
int sw_topo_can_reach(const sw_topo_t *topo, size_t device, size_t memory);

// Lists the other nodes of one kind on the same host, from the one with the best route to the one with the worst.
// Like every call with a `capacity`, it writes at most that many results, and sets `count` to how many there are.
sw_result_t sw_topo_nearest(const sw_topo_t *topo,
                            size_t from,
                            const char *kind,
                            size_t *nodes,
                            size_t capacity,
                            size_t *count);

// Finds the route with the most bandwidth, and of those the one with the least latency.
sw_result_t sw_topo_route(const sw_topo_t *topo, size_t from, size_t to, sw_topo_route_t **route);

// Lists each link that several of the routes use, once for each of them, in the order of the links.
sw_result_t sw_topo_shared_links(const sw_topo_t *topo,
                                 sw_topo_route_t *const *routes,
                                 size_t route_count,
                                 sw_topo_sharing_t *shared,
                                 size_t capacity,
                                 size_t *count);

// Frees a route, which may be NULL, and sets it to NULL.
sw_result_t sw_topo_route_free(sw_topo_route_t **route);

// Says where the pages of a range are to come from when they are first written. With the policy "strict" the memories
// are filled in turn, with "preferred" any other follows those, and with "interleaved" pages go to each in turn.
// Memories outside the process's cpuset are passed over. Only managed memory can be bound to a GPU's.
sw_result_t sw_topo_bind(const sw_topo_t *topo,
                         void *address,
                         size_t nbytes,
                         const size_t *memories,
                         size_t count,
                         const char *policy);

// Like sw_topo_bind, and also moves the pages that exist.
sw_result_t sw_topo_migrate(const sw_topo_t *topo,
                            void *address,
                            size_t nbytes,
                            const size_t *memories,
                            size_t count,
                            const char *policy);

// Lists where a range is, from its first byte to its last. For managed memory, that is where it was last migrated to.
sw_result_t sw_topo_locate(const sw_topo_t *topo,
                           const void *address,
                           size_t nbytes,
                           sw_topo_run_t *runs,
                           size_t capacity,
                           size_t *count);

// Pins the calling thread, and the threads that it starts later, to the allowed cores of some CPUs. Any other node
// stands for its nearest CPU.
sw_result_t sw_topo_pin(const sw_topo_t *topo, const size_t *nodes, size_t count);

// Makes a graph with nothing in it. What is added to it is checked by sw_topo_place.
sw_result_t sw_compute_create(const char *name, sw_compute_t **compute);

// Reads a graph from a TOML file.
sw_result_t sw_compute_load(const char *file, sw_compute_t **compute);

// Like sw_compute_load, for the file's text.
sw_result_t sw_compute_parse(const char *text, sw_compute_t **compute);

// Adds a copy of a stage.
sw_result_t sw_compute_add_stage(sw_compute_t *compute, const sw_stage_t *stage);

// Adds a copy of a flow.
sw_result_t sw_compute_add_flow(sw_compute_t *compute, const sw_flow_t *flow);

// Adds a test that the devices of a stage must pass.
sw_result_t sw_compute_restrict(sw_compute_t *compute, const char *stage, sw_predicate_t predicate, void *user_data);

// Frees a graph, which may be NULL, and sets it to NULL.
sw_result_t sw_compute_free(sw_compute_t **compute);

// Finds the plan with which all of the graphs, running together, finish soonest. SW_ERROR_IMPOSSIBLE names the
// constraint that none meets.
sw_result_t sw_topo_place(const sw_topo_t *topo, sw_compute_t *const *graphs, size_t count, sw_plan_t **plan);

// Gives a plan as "text", "json" or "svg". `topo` is the graph that it was made for. Free the result with
// sw_topo_free_text.
sw_result_t sw_plan_format(const sw_plan_t *plan, const sw_topo_t *topo, const char *format, char **text);

// Frees a plan, which may be NULL, and sets it to NULL.
sw_result_t sw_plan_free(sw_plan_t **plan);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* STREAMWIRE_TOPO_H */
