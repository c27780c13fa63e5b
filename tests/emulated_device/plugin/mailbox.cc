#include "mailbox.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <ctime>

namespace emu {
namespace {

// A rank polls less often the longer it has waited, and so leaves the core to the rank that it waits for.
constexpr useconds_t kShortestPollMicroseconds = 50;
constexpr useconds_t kLongestPollMicroseconds = 2000;
constexpr useconds_t kWaitedPerPoll = 16;
constexpr time_t kPatienceSeconds = 120;

}  // namespace

Mailbox::Mailbox(std::string group, size_t rank, size_t ranks)
    : group(std::move(group)), rank(rank), ranks(ranks), sent_(ranks), received_(ranks) {}

void Mailbox::send(size_t receiver, const void* data, size_t size) {
  if (receiver == rank) {
    to_self_.emplace_back(static_cast<const char*>(data), size);
    return;
  }
  // The message gets its name only when it is whole.
  const std::string name = path(rank, receiver, sent_[receiver]++);
  const std::string draft = name + ".draft";
  FILE* file = std::fopen(draft.c_str(), "wb");
  const bool written = file && std::fwrite(data, 1, size, file) == size && std::fclose(file) == 0;
  if (!written || std::rename(draft.c_str(), name.c_str()) != 0) fail("cannot write " + name);
}

void Mailbox::receive(size_t sender, void* data, size_t size) {
  if (sender == rank) {
    if (to_self_.empty()) fail("waits for a message from itself");
    to_self_.front().copy(static_cast<char*>(data), size);
    to_self_.pop_front();
    return;
  }
  const std::string name = path(sender, rank, received_[sender]++);
  const time_t deadline = std::time(nullptr) + kPatienceSeconds;
  struct stat message;
  for (useconds_t waited = 0; stat(name.c_str(), &message) != 0;) {
    if (std::time(nullptr) > deadline) fail("gave up waiting for rank " + std::to_string(sender));
    const useconds_t pause = std::clamp(waited / kWaitedPerPoll, kShortestPollMicroseconds, kLongestPollMicroseconds);
    usleep(pause);
    waited += pause;
  }
  if (static_cast<size_t>(message.st_size) != size) {
    fail("expected " + std::to_string(size) + " bytes from rank " + std::to_string(sender) + " and got " +
         std::to_string(message.st_size) + ": the ranks are in different collectives");
  }
  FILE* file = std::fopen(name.c_str(), "rb");
  if (!file || std::fread(data, 1, size, file) != size) fail("cannot read " + name);
  std::fclose(file);
  unlink(name.c_str());
}

std::string Mailbox::path(size_t sender, size_t receiver, size_t number) const {
  const char* folder = std::getenv("EMU_CCL_DIR");
  if (!folder) fail("has no EMU_CCL_DIR: start the ranks with run_ranks or --ranks");
  return std::string(folder) + "/" + group + "." + std::to_string(sender) + "-to-" + std::to_string(receiver) + "." +
         std::to_string(number);
}

void Mailbox::fail(const std::string& reason) const {
  std::fprintf(stderr, "emulated device: rank %zu %s\n", rank, reason.c_str());
  _exit(3);
}

}  // namespace emu
