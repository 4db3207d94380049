// Streams, events and graphs. All work is done by the time that its call returns, so nothing is
// left to order or to wait for. A capture records nothing, and a graph cannot be replayed.
#include "runtime.h"

struct CUstream_st {  // NOLINT(readability-identifier-naming): what cudaStream_t points to
  int device;
  bool capturing;
};

namespace emulator {
namespace {

bool is_default(cudaStream_t stream) {
  return stream == nullptr || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
}

// For events and graphs, which have no state.
template <class Handle>
cudaError_t give_handle(Handle* handle) {
  static int nothing;
  if (handle != nullptr) *handle = reinterpret_cast<Handle>(&nothing);
  return cudaSuccess;
}

cudaError_t count_wait() {
  ++emulator_counts.waits;
  return cudaSuccess;
}

}  // namespace

bool is_capturing(cudaStream_t stream) { return !is_default(stream) && stream->capturing; }

int device_of(cudaStream_t stream) {
  return is_default(stream) ? current_device() : stream->device;
}

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/,
                                         int /*priority*/) {
  *stream = new CUstream_st{current_device(), false};
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (is_capturing(stream)) return refuse(cudaErrorStreamCaptureUnsupported, "a wait in a capture");
  return count_wait();
}

cudaError_t cudaDeviceSynchronize() { return count_wait(); }
cudaError_t cudaStreamQuery(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return give_handle(event); }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t, cudaStream_t, unsigned) { return cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return count_wait(); }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  if (is_default(stream)) return refuse(cudaErrorStreamCaptureUnsupported, "the default stream");
  stream->capturing = true;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  if (!is_capturing(stream)) return refuse(cudaErrorIllegalState, "no capture to end");
  stream->capturing = false;
  return give_handle(graph);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** /*dependencies*/,
                                     const cudaGraphEdgeData** /*edges*/, size_t* dependencies) {
  if (id != nullptr) *id = reinterpret_cast<uint64_t>(stream);
  if (dependencies != nullptr) *dependencies = 0;
  give_handle(graph);
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t /*graph*/, cudaGraphNode_t* /*nodes*/, size_t* count) {
  *count = 1;  // torch warns of an empty graph
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* instance, cudaGraph_t /*graph*/,
                                          unsigned long long /*flags*/) {
  return give_handle(instance);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

}  // extern "C"

}  // namespace emulator
