// The topology interface. It runs from the root of the repository, for its sample files.

#define _GNU_SOURCE
#include <sched.h>
#include <streamwire_topo.h>
#include <sys/mman.h>

#include "expect.h"

#define SERVER "crates/streamwire-topo/tests/samples/server.xml"
#define IS(text, expected) ((text) && strcmp(text, expected) == 0)

static size_t find(const sw_topo_t *topo, const char *id) {
  size_t index;
  OK(sw_topo_index(topo, id, &index));
  return index;
}

static size_t count_kind(const sw_topo_t *topo, const char *kind) {
  size_t count = 0;
  for (size_t i = 0; sw_topo_node(topo, i); i++) count += IS(sw_topo_node(topo, i)->kind, kind);
  return count;
}

static void nodes_and_links(sw_topo_t *server) {
  EXPECT(count_kind(server, "gpu") == 3 && count_kind(server, "cpu") == 2);
  const sw_topo_node_t *gpu = sw_topo_node(server, find(server, "gpu0"));
  EXPECT(IS(gpu->id, "gpu0") && IS(gpu->features[0], "cuda") && gpu->pci && !gpu->memory && gpu->numa == -1);
  EXPECT(gpu->speed.value > 0 && IS(gpu->speed.source, "assumed") && !gpu->capacity.source);
  const sw_topo_node_t *memory = sw_topo_node(server, find(server, "numa1"));
  EXPECT(IS(memory->memory, "dram") && memory->numa == 1 && IS(memory->capacity.source, "reported"));
  EXPECT(!memory->names[0] && memory->free_bytes == -1);
  EXPECT(sw_topo_can_reach(server, find(server, "gpu0"), find(server, "gpu0.mem")));
  EXPECT(!sw_topo_can_reach(server, find(server, "cpu0"), find(server, "gpu0.mem")));
  EXPECT(!sw_topo_can_reach(server, 1000, 0) && !sw_topo_node(NULL, 0) && !sw_topo_link(server, 1000));

  char *json, *again;
  sw_topo_t *copy, *cluster, *hosts[] = {server, server};
  OK(sw_topo_format(server, "json", &json));
  OK(sw_topo_parse(json, &copy));
  OK(sw_topo_format(copy, "json", &again));
  EXPECT(IS(json, again));
  const char *names[] = {"a", "b"};
  OK(sw_topo_join(names, hosts, 2, &cluster));
  EXPECT(count_kind(cluster, "gpu") == 6 && IS(sw_topo_node(cluster, find(cluster, "b/gpu2"))->host, "b"));
  sw_topo_free_text(json);
  sw_topo_free_text(again);
  OK(sw_topo_free(&copy));
  OK(sw_topo_free(&cluster));
}

static void queries(const sw_topo_t *server) {
  size_t near[2] = {0, 99}, count;
  OK(sw_topo_nearest(server, find(server, "gpu2"), "cpu", near, 1, &count));
  EXPECT(count == 2 && near[0] == find(server, "cpu1") && near[1] == 99);

  sw_topo_route_t *routes[3];
  const char *ends[][2] = {{"numa0", "gpu0.mem"}, {"numa1", "gpu2.mem"}, {"numa0", "gpu1.mem"}};
  for (int i = 0; i < 3; i++) OK(sw_topo_route(server, find(server, ends[i][0]), find(server, ends[i][1]), &routes[i]));
  const sw_topo_route_t *route = routes[0];
  EXPECT(route->node_count == route->link_count + 1 && route->latency > 0);
  for (size_t i = 0; i < route->link_count; i++) {
    const sw_topo_link_t *link = sw_topo_link(server, route->links[i]);
    EXPECT(link->from == route->nodes[i] && link->to == route->nodes[i + 1] && route->shares[i] == 1);
    EXPECT(link->bandwidth.value >= route->bandwidth && link->bandwidth.source);
  }
  sw_topo_sharing_t shared[16];
  OK(sw_topo_shared_links(server, routes, 3, shared, 16, &count));
  EXPECT(count == 4 && shared[0].link == shared[1].link && shared[0].route == 0 && shared[1].route == 2);
  OK(sw_topo_shared_links(server, routes, 2, NULL, 0, &count));
  EXPECT(count == 0);
  for (int i = 0; i < 3; i++) OK(sw_topo_route_free(&routes[i]));
  EXPECT(!routes[0]);
}

static int has_id(const sw_topo_t *topo, size_t node, void *id) { return IS(sw_topo_node(topo, node)->id, id); }

static void placement(const sw_topo_t *server) {
  const char *gpu[] = {"gpu"};
  sw_stage_t stage = {.struct_size = sizeof stage, .name = "work", .work = 1e13, .features = gpu, .feature_count = 1};
  sw_flow_t flow = {.struct_size = sizeof flow, .from = "@host", .to = "work", .nbytes = 1 << 30};
  sw_compute_t *graphs[2];
  OK(sw_compute_create("mine", &graphs[0]));
  OK(sw_compute_add_stage(graphs[0], &stage));
  OK(sw_compute_add_flow(graphs[0], &flow));
  OK(sw_compute_restrict(graphs[0], "work", has_id, "gpu2"));
  OK(sw_compute_load("examples/search.toml", &graphs[1]));

  sw_plan_t *plan;
  OK(sw_topo_place(server, graphs, 2, &plan));
  const sw_plan_graph_t *mine = &plan->graphs[0], *search = &plan->graphs[1];
  EXPECT(plan->graph_count == 2 && plan->time >= mine->time && mine->time > 0 && strstr(plan->why[0], "busiest"));
  EXPECT(IS(mine->name, "mine") && mine->stages[0].device_count == 1 && mine->stages[0].devices[0] == find(server, "gpu2"));
  const sw_plan_transfer_t *load = &mine->lanes[0].transfers[0];
  EXPECT(!load->source && load->target->memory == find(server, "gpu2.mem") && load->target->nbytes == 1 << 30);
  EXPECT(load->route[0] == find(server, "numa0") && load->route[load->route_count - 1] == load->target->memory);
  const sw_plan_lane_t *last = &search->lanes[search->lane_count - 1];
  EXPECT(search->stage_count == 3 && search->flow_count == 3 && IS(search->stages[2].name, "C"));
  EXPECT(search->lane_count > 1 && last->first_chunk + last->chunk_count == search->chunks);
  char *text;
  OK(sw_plan_format(plan, server, "svg", &text));
  EXPECT(strstr(text, "mine/work"));
  sw_topo_free_text(text);
  INVALID(sw_plan_format(plan, server, "dot", &text), "unknown format \"dot\"");
  OK(sw_plan_free(&plan));

  OK(sw_compute_restrict(graphs[0], "work", has_id, "gpu0"));
  FAILS(sw_topo_place(server, graphs, 1, &plan), SW_ERROR_IMPOSSIBLE, "has a predicate");
  EXPECT(!plan && IS(sw_result_name(SW_ERROR_IMPOSSIBLE), "SW_ERROR_IMPOSSIBLE"));
  OK(sw_compute_restrict(graphs[1], "D", has_id, "gpu0"));
  INVALID(sw_topo_place(server, &graphs[1], 1, &plan), "no stage has the name \"D\"");
  stage.struct_size = 0;
  INVALID(sw_compute_add_stage(graphs[0], &stage), "struct_size is 0");
  OK(sw_compute_free(&graphs[0]));
  OK(sw_compute_free(&graphs[1]));
}

static void binding(void) {
  sw_topo_t *live;
  OK(sw_topo_live(&live));
  OK(sw_topo_refresh(live));
  size_t cpu = 0, memory, count, half = 4 << 20;
  while (!sw_topo_node(live, cpu)->thread_count) cpu++;
  const sw_topo_node_t *node = sw_topo_node(live, cpu);
  cpu_set_t allowed;
  OK(sw_topo_pin(live, &cpu, 1));
  EXPECT(sched_getaffinity(0, sizeof allowed, &allowed) == 0 && (size_t)CPU_COUNT(&allowed) == node->thread_count);
  EXPECT(CPU_ISSET(node->threads[0], &allowed));

  OK(sw_topo_nearest(live, cpu, "memory", &memory, 1, &count));
  unsigned char *bytes = mmap(NULL, 2 * half, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  madvise(bytes, 2 * half, MADV_NOHUGEPAGE);
  INVALID(sw_topo_bind(live, bytes, half, &memory, 1, "tight"), "`strict`, `preferred`, `interleaved`");
  INVALID(sw_topo_bind(live, bytes, half, &cpu, 1, "strict"), "not a memory");
  if (sw_topo_bind(live, bytes, 2 * half, &memory, 1, "strict") == SW_ERROR_SYSTEM) {
    printf("topo: binding is skipped: %s\n", sw_last_error_message());
  } else {
    sw_topo_run_t runs[2];
    memset(bytes, 7, half);
    OK(sw_topo_migrate(live, bytes, half, &memory, 1, "interleaved"));
    OK(sw_topo_locate(live, bytes, 2 * half, runs, 2, &count));
    EXPECT(count == 2 && runs[0].memory == (ptrdiff_t)memory && runs[0].nbytes == half);
    EXPECT(runs[1].memory == SW_TOPO_NOWHERE && all_are(bytes, half, 7));
  }
  munmap(bytes, 2 * half);
  OK(sw_topo_free(&live));
}

static void mistakes(sw_topo_t *server) {
  sw_topo_t *topo = server;
  sw_topo_route_t *route;
  sw_compute_t *compute;
  size_t index;
  INVALID(sw_topo_parse("{\"nodes\": [],\n\"links\": [3]}", &topo), "line 2");
  EXPECT(!topo);
  FAILS(sw_topo_load("absent.xml", &topo), SW_ERROR_SYSTEM, "absent.xml");
  INVALID(sw_topo_load(NULL, &topo), "path is NULL");
  INVALID(sw_topo_live(NULL), "topo is NULL");
  INVALID(sw_topo_index(server, "gpu9", &index), "no node has the id \"gpu9\"");
  INVALID(sw_topo_route(server, 0, 1000, &route), "there is no node 1000");
  INVALID(sw_topo_nearest(server, 0, "tpu", NULL, 0, &index), "tpu");
  INVALID(sw_topo_nearest(server, 0, "gpu", NULL, 1, &index), "is NULL");
  INVALID(sw_topo_measure(server), "only the live graph");
  INVALID(sw_compute_parse("[[stage]]\nname = 'a'\nwork = '3 apples'", &compute), "line 3: unknown unit");
  OK(sw_topo_free(&topo));
  OK(sw_topo_route_free(&route));
  OK(sw_compute_free(&compute));
  INVALID(sw_plan_free(NULL), "plan is NULL");
}

int main(void) {
  sw_topo_t *server;
  OK(sw_topo_load(SERVER, &server));
  nodes_and_links(server);
  queries(server);
  placement(server);
  mistakes(server);
  OK(sw_topo_free(&server));
  binding();
  puts("topo: ok");
  return 0;
}
