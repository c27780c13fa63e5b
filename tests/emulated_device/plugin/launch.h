// Everything that surrounds a kernel: in eager mode, in static programs and in custom operators alike.
#pragma once

#include "counters.h"
#include "guard.h"
#include "paddle/phi/backends/custom/custom_context.h"
#include "streams.h"

namespace emu {

class Launch {
 public:
  explicit Launch(const phi::CustomContext& context) : stream(static_cast<C_Stream>(context.stream())) {
    if (stream && stream->is_side_stream) count("side_stream_kernels");
    enter_stream(stream);
  }

  const C_Stream stream;

 private:
  RunningKernel running_;
  guard::Access access_;
};

}  // namespace emu
