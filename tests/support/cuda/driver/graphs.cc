// CUDA graphs. A node's handle is its place in the graph, counted from 1.
#include "driver/driver.h"
#include "machine/grid.h"

using Node = u64;

struct ExecutableGraph {
  static constexpr char KIND[] = "executable graph";
  std::vector<Work> nodes;
};

// The start of CUDA_KERNEL_NODE_PARAMS, which all its versions share.
struct KernelNode {
  Function* function;
  LaunchShape shape;
  void **parameters, **extra;
};

// CUDA_MEMSET_NODE_PARAMS.
struct FillNode {
  u64 destination, pitch;
  u32 value, element_size;
  u64 width, height;
};

// CUDA_MEMCPY3D.
struct CopyNode {
  struct End {
    u64 x, y, z, level;
    int memory_type;
    u64 host, device, array, reserved, pitch, height;

    u64 address() const {
      constexpr int HOST = 1, ARRAY = 3;
      if (y || z || memory_type == ARRAY) fail(NOT_SUPPORTED, "only copies of one row are emulated");
      return (memory_type == HOST ? host : device) + x;
    }
  };

  End source, destination;
  u64 width, height, depth;
};

// CUDA_HOST_NODE_PARAMS.
struct HostNode {
  void (*function)(void*);
  void* argument;
};

namespace {

Node add_node(Graph* graph, const Node* dependencies, u64 count, Work work) {
  auto& nodes = checked(graph).nodes;
  for (u64 index = 0; index < count; ++index) {
    if (dependencies[index] - 1 >= nodes.size()) fail(INVALID_VALUE, "a dependency is no node of this graph");
  }
  nodes.push_back(std::move(work));
  return nodes.size();
}

ExecutableGraph* instantiate(Graph* graph) {
  current_context();
  return adopt(new ExecutableGraph{checked(graph).nodes});
}

}  // namespace

API cuGraphCreate(Graph** graph, u32) {
  return call(__func__, [&] { *graph = adopt(new Graph); });
}

API cuGraphDestroy(Graph* graph) {
  return call(__func__, [&] { destroy(graph); });
}

API cuGraphAddEmptyNode(Node* node, Graph* graph, const Node* after, u64 count) {
  return call(__func__, [&] { *node = add_node(graph, after, count, [] {}); });
}

API cuGraphAddEventRecordNode(Node* node, Graph* graph, const Node* after, u64 count, Event* event) {
  return call(__func__, [&] { *node = add_node(graph, after, count, record_work(event)); });
}

API cuGraphAddKernelNode(Node* node, Graph* graph, const Node* after, u64 count, const KernelNode* kernel) {
  return call(__func__, [&] {
    Work work = kernel_work(kernel->function, kernel->shape, kernel->parameters, kernel->extra);
    *node = add_node(graph, after, count, work);
  });
}

API cuGraphAddMemcpyNode(Node* node, Graph* graph, const Node* after, u64 count, const CopyNode* copy, Context*) {
  return call(__func__, [&] {
    if (copy->height != 1 || copy->depth != 1) fail(NOT_SUPPORTED, "only copies of one row are emulated");
    *node = add_node(graph, after, count, copy_work(copy->destination.address(), copy->source.address(), copy->width));
  });
}

API cuGraphAddMemsetNode(Node* node, Graph* graph, const Node* after, u64 count, const FillNode* fill, Context*) {
  return call(__func__, [&] {
    u32 size = fill->element_size;
    if (size != 1 && size != 2 && size != 4) fail(INVALID_VALUE, "a fill of %u-byte elements", size);
    if (fill->height != 1) fail(NOT_SUPPORTED, "only fills of one row are emulated");
    *node = add_node(graph, after, count, fill_work(fill->destination, fill->value, size, fill->width));
  });
}

API cuGraphAddHostNode(Node* node, Graph* graph, const Node* after, u64 count, const HostNode* host) {
  return call(__func__, [&] {
    *node = add_node(graph, after, count, [kept = *host] { kept.function(kept.argument); });
  });
}

API cuGraphGetNodes(Graph* graph, Node* nodes, u64* count) {
  return call(__func__, [&] {
    u64 size = checked(graph).nodes.size();
    for (u64 index = 0; nodes && index < *count; ++index) nodes[index] = index < size ? index + 1 : 0;
    *count = nodes ? std::min(*count, size) : size;
  });
}

API cuGraphInstantiate_v2(ExecutableGraph** result, Graph* graph, Node*, char*, u64) {
  return call(__func__, [&] { *result = instantiate(graph); });
}

API cuGraphInstantiateWithFlags(ExecutableGraph** result, Graph* graph, u64) {
  return call(__func__, [&] { *result = instantiate(graph); });
}

API cuGraphExecDestroy(ExecutableGraph* graph) {
  return call(__func__, [&] { destroy(graph); });
}

API cuGraphLaunch(ExecutableGraph* graph, Stream* stream) {
  return call(__func__, [&] {
    refuse_capture(stream);
    for (const Work& work : checked(graph).nodes) enqueue(stream, work);
    ++counters.graph_launches;
  });
}
