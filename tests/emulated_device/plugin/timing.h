// Timed mode. All work is done when it is issued, and is only booked on its stream for as long as a card would take.
// The host sleeps when it waits for a booking to end. So a missing wait shows in lazy mode, and not here.
#pragma once

#include <cstdint>

#include "link.h"
#include "plugin.h"

namespace emu::timing {

bool is_on();

// Books matrix products with weights of this many elements in all.
void book_products(C_Stream stream, int64_t elements);

// When a collective could start on this rank. It starts when it can on all.
link::Time ready_for_collective(C_Stream stream);
void book_collective(C_Stream stream, link::Time start, size_t bytes);

}  // namespace emu::timing
