// Collectives. Each sends all that it has to before it writes any output, so the output may overlap the input. The
// messages go straight to every peer; `collective_bytes` counts what a ring would send instead. A call returns once the
// other ranks have made theirs, but its result is only due later: in lazy mode, when something waits for its stream.
#include <algorithm>
#include <random>
#include <string>
#include <vector>

#include "counters.h"
#include "guard.h"
#include "half_floats.h"
#include "mailbox.h"
#include "plugin.h"
#include "streams.h"
#include "timing.h"

struct C_CCLComm_st : emu::Mailbox {
  using Mailbox::Mailbox;
};

namespace emu {
namespace {

constexpr size_t kGroupNameLength = 16;

size_t size_of(C_DataType type) {
  switch (type) {
    case BOOL: case INT8: case UINT8: return 1;
    case INT16: case UINT16: case FLOAT16: case BFLOAT16: return 2;
    case INT32: case UINT32: case FLOAT32: return 4;
    case INT64: case UINT64: case FLOAT64: case COMPLEX64: return 8;
    case COMPLEX128: return 16;
    default: return 0;
  }
}

void send_to_all(Mailbox& mailbox, const void* data, size_t size) {
  for (size_t peer = 0; peer < mailbox.ranks; ++peer) mailbox.send(peer, data, size);
}

void receive_from_all(Mailbox& mailbox, void* rows, size_t row_size) {
  for (size_t peer = 0; peer < mailbox.ranks; ++peer) {
    mailbox.receive(peer, static_cast<char*>(rows) + peer * row_size, row_size);
  }
}

// The collective can use device memory for as long as it keeps the result. A send or receive has no `group`.
[[nodiscard]] guard::Access begin_collective(C_Stream stream, size_t ring_bytes, Mailbox* group) {
  count("collectives");
  count("collective_bytes", ring_bytes);
  note_work();
  enter_stream(stream);
  if (timing::is_on() && stream) {
    std::vector<link::Time> ready(group ? group->ranks : 1, timing::ready_for_collective(stream));
    if (group) send_to_all(*group, ready.data(), sizeof ready[0]);
    if (group) receive_from_all(*group, ready.data(), sizeof ready[0]);
    timing::book_collective(stream, *std::max_element(ready.begin(), ready.end()), ring_bytes);
  }
  return {};
}

C_Status deliver(C_Stream stream, void* output, std::vector<char> result) {
  Lock lock = lock_device();
  auto write = [output, result = std::move(result)] { guard::move_bytes(output, result.data(), result.size()); };
  stream && stream->is_side_stream && holds_work_back(stream) ? stream->queue->push(std::move(write)) : write();
  return C_SUCCESS;
}

template <class T>
T combine(T a, T b, C_CCLReduceOp op) {
  switch (op) {
    case MAX: return std::max(a, b);
    case MIN: return std::min(a, b);
    case PRODUCT: return a * b;
    default: return a + b;
  }
}

// Combines one row from each rank, in rank order, so that every rank gets the same bits.
template <class T>
void reduce_rows(const void* rows, size_t ranks, size_t length, C_CCLReduceOp op, void* output) {
  const T* values = static_cast<const T*>(rows);
  for (size_t i = 0; i < length; ++i) {
    T result = values[i];
    for (size_t rank = 1; rank < ranks; ++rank) result = combine(result, values[rank * length + i], op);
    static_cast<T*>(output)[i] = op == AVG ? result / static_cast<T>(ranks) : result;
  }
}

// Accumulates in fp32 and rounds once.
template <HalfFormat format>
void reduce_half_rows(const void* rows, size_t ranks, size_t length, C_CCLReduceOp op, void* output) {
  std::vector<float> wide(ranks * length);
  widen(format, rows, wide.data(), wide.size());
  reduce_rows<float>(wide.data(), ranks, length, op, wide.data());
  narrow(format, wide.data(), output, length);
}

using Reducer = void (*)(const void* rows, size_t ranks, size_t length, C_CCLReduceOp op, void* output);

Reducer reducer_for(C_DataType type) {
  switch (type) {
    case FLOAT16: return reduce_half_rows<HalfFormat::kFloat16>;
    case BFLOAT16: return reduce_half_rows<HalfFormat::kBfloat16>;
    case FLOAT32: return reduce_rows<float>;
    case FLOAT64: return reduce_rows<double>;
    case BOOL: case UINT8: return reduce_rows<uint8_t>;
    case INT8: return reduce_rows<int8_t>;
    case INT32: return reduce_rows<int32_t>;
    case INT64: return reduce_rows<int64_t>;
    default: return nullptr;
  }
}

C_Status receive_and_reduce(Mailbox& mailbox, C_Stream stream, void* output, size_t length, C_DataType type,
                            C_CCLReduceOp op) {
  const size_t size = length * size_of(type);
  std::vector<char> rows(mailbox.ranks * size);
  receive_from_all(mailbox, rows.data(), size);
  const Reducer reducer = reducer_for(type);
  if (!reducer) return C_ERROR;
  std::vector<char> result(size);
  reducer(rows.data(), mailbox.ranks, length, op, result.data());
  return deliver(stream, output, std::move(result));
}

C_Status all_reduce(void* input, void* output, size_t length, C_DataType type, C_CCLReduceOp op, C_CCLComm comm,
                    C_Stream stream) {
  const size_t size = length * size_of(type);
  const auto access = begin_collective(stream, 2 * (comm->ranks - 1) * size / comm->ranks, comm);
  send_to_all(*comm, input, size);
  return receive_and_reduce(*comm, stream, output, length, type, op);
}

C_Status reduce(void* input, void* output, size_t length, C_DataType type, C_CCLReduceOp op, size_t root,
                C_CCLComm comm, C_Stream stream) {
  const size_t size = length * size_of(type);
  const auto access = begin_collective(stream, comm->rank == root ? 0 : size, comm);
  comm->send(root, input, size);
  return comm->rank == root ? receive_and_reduce(*comm, stream, output, length, type, op) : C_SUCCESS;
}

C_Status reduce_scatter(void* input, void* output, size_t shard_length, C_DataType type, C_CCLReduceOp op,
                        C_CCLComm comm, C_Stream stream) {
  const size_t shard_size = shard_length * size_of(type);
  const auto access = begin_collective(stream, (comm->ranks - 1) * shard_size, comm);
  for (size_t peer = 0; peer < comm->ranks; ++peer) {
    comm->send(peer, static_cast<char*>(input) + peer * shard_size, shard_size);
  }
  return receive_and_reduce(*comm, stream, output, shard_length, type, op);
}

C_Status all_gather(void* input, void* output, size_t shard_length, C_DataType type, C_CCLComm comm, C_Stream stream) {
  const size_t shard_size = shard_length * size_of(type);
  const auto access = begin_collective(stream, (comm->ranks - 1) * shard_size, comm);
  send_to_all(*comm, input, shard_size);
  std::vector<char> result(comm->ranks * shard_size);
  receive_from_all(*comm, result.data(), shard_size);
  return deliver(stream, output, std::move(result));
}

C_Status broadcast(void* data, size_t length, C_DataType type, size_t root, C_CCLComm comm, C_Stream stream) {
  const size_t size = length * size_of(type);
  const bool ends_the_ring = (comm->rank + 1) % comm->ranks == root;
  const auto access = begin_collective(stream, ends_the_ring ? 0 : size, comm);
  if (comm->rank == root) send_to_all(*comm, data, size);
  comm->receive(root, data, size);
  return C_SUCCESS;
}

C_Status send(void* data, size_t length, C_DataType type, size_t receiver, C_CCLComm comm, C_Stream stream) {
  const size_t size = length * size_of(type);
  const auto access = begin_collective(stream, size, nullptr);
  comm->send(receiver, data, size);
  return C_SUCCESS;
}

C_Status receive(void* data, size_t length, C_DataType type, size_t sender, C_CCLComm comm, C_Stream stream) {
  const auto access = begin_collective(stream, 0, nullptr);
  comm->receive(sender, data, length * size_of(type));
  return C_SUCCESS;
}

// One rank draws a name for the group, and Paddle hands it to the others.
void install_groups(C_DeviceInterface& callbacks) {
  callbacks.xccl_get_unique_id_size = [](size_t* size) {
    *size = kGroupNameLength;
    return C_SUCCESS;
  };
  callbacks.xccl_get_unique_id = [](C_CCLRootId* id) {
    std::random_device random;
    std::generate_n(static_cast<char*>(id->data), id->sz, [&] { return 'a' + random() % 26; });
    return C_SUCCESS;
  };
  callbacks.xccl_comm_init_rank = [](size_t ranks, C_CCLRootId* id, size_t rank, C_CCLComm* comm) {
    *comm = new C_CCLComm_st(std::string(static_cast<char*>(id->data), id->sz), rank, ranks);
    return C_SUCCESS;
  };
  callbacks.xccl_get_comm_name = [](C_CCLComm comm, char* name) {
    std::strcpy(name, comm->group.c_str());
    return C_SUCCESS;
  };
  callbacks.xccl_destroy_comm = [](C_CCLComm) { return C_SUCCESS; };  // it lasts as long as the process
}

}  // namespace

void install_collectives(C_DeviceInterface& callbacks) {
  install_groups(callbacks);
  callbacks.xccl_all_reduce = all_reduce;
  callbacks.xccl_reduce = reduce;
  callbacks.xccl_reduce_scatter = reduce_scatter;
  callbacks.xccl_all_gather = all_gather;
  callbacks.xccl_broadcast = broadcast;
  callbacks.xccl_send = send;
  callbacks.xccl_recv = receive;
  callbacks.xccl_group_start = callbacks.xccl_group_end = [] { return C_SUCCESS; };  // a send never blocks
}

}  // namespace emu
