// Ordered messages between the ranks of one group, as files in the folder that EMU_CCL_DIR names.
#pragma once

#include <deque>
#include <string>
#include <vector>

namespace emu {

class Mailbox {
 public:
  Mailbox(std::string group, size_t rank, size_t ranks);

  // Takes a copy of the data, and never waits for the receiver.
  void send(size_t receiver, const void* data, size_t size);

  // Waits for the sender's next message. Ends the process if none comes, or if it has another size.
  void receive(size_t sender, void* data, size_t size);

  const std::string group;
  const size_t rank;
  const size_t ranks;

 private:
  std::string path(size_t sender, size_t receiver, size_t number) const;
  [[noreturn]] void fail(const std::string& reason) const;

  std::vector<size_t> sent_;  // how many messages, for each peer
  std::vector<size_t> received_;
  std::deque<std::string> to_self_;
};

}  // namespace emu
