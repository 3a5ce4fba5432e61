// Lets XLA's CPU client call a GPU handler, by lending the handler a stream.

#include <cstring>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace {

XLA_FFI_Handler* handlers[2];

XLA_FFI_Error* GetStream(XLA_FFI_Stream_Get_Args* args) {
  static char stream;
  args->stream = &stream;
  return nullptr;
}

template <int kSlot>
XLA_FFI_Error* CallWithStream(XLA_FFI_CallFrame* frame) {
  // The running XLA's table may be longer than the one in these headers.
  std::vector<char> table(frame->api->struct_size + sizeof(XLA_FFI_Api));
  std::memcpy(table.data(), frame->api, frame->api->struct_size);
  auto* api = reinterpret_cast<XLA_FFI_Api*>(table.data());
  api->XLA_FFI_Stream_Get = GetStream;
  XLA_FFI_CallFrame copy = *frame;
  copy.api = api;
  return handlers[kSlot](&copy);
}

}  // namespace

// Returns a handler that calls `handler`. `slot` is 0 or 1.
extern "C" __attribute__((visibility("default"))) XLA_FFI_Handler*
DoubleLendStream(int slot, XLA_FFI_Handler* handler) {
  handlers[slot] = handler;
  return slot ? CallWithStream<1> : CallWithStream<0>;
}
