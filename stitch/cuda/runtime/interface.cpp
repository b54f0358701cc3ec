// The functions of stitch.h. No exception gets past them.
#include <runtime/context.h>
#include <runtime/packing.h>

#include <cstdio>

using namespace stitch;

namespace {

template <class Action>
stitch_status guarded(stitch_error* error, Action action) {
  const auto report = [error](stitch_status status, const char* message) {
    if (error) std::snprintf(error->message, sizeof error->message, "%s", message);
    return status;
  };
  try {
    action();
    return STITCH_OK;
  } catch (const Refusal& refusal) {
    return report(refusal.status, refusal.what());
  } catch (const std::bad_alloc&) {
    return report(STITCH_OUT_OF_MEMORY, "the host is out of memory");
  } catch (const std::exception& failure) {
    // Reading the error also clears it, so that the caller's next check does not find it.
    const bool out_of_memory = cudaGetLastError() == cudaErrorMemoryAllocation;
    return report(out_of_memory ? STITCH_OUT_OF_MEMORY : STITCH_FAILED, failure.what());
  } catch (...) {
    return report(STITCH_FAILED, "a step threw something that is not a std::exception");
  }
}

template <class Query>
int64_t measured(Query query) {
  int64_t result = -1;
  guarded(nullptr, [&] { result = query(); });
  return result;
}

void require(bool condition, const char* complaint) {
  if (!condition) throw Refusal(STITCH_BAD_ARGUMENT, complaint);
}

template <class Row>
const Row& row_of(const model::Table<Row>& table, int32_t index) {
  require(index >= 0 && size_t(index) < table.size(), "there is no such tensor or step");
  return table.begin()[index];
}

template <class Action>
stitch_status in_context(stitch_context* context, stitch_error* error, Action action) {
  return guarded(error, [&] {
    require(context, "no context was given");
    context->instance.device.check_fault();
    const OnDevice on_device(context->instance.device.index);
    action();
  });
}

const PackGroup& group_at(int32_t index) {
  require(index >= 0 && size_t(index) < pack_groups().size(), "there is no such group");
  return pack_groups()[index];
}

void pack(const PackGroup& group, const stitch_entry* table, size_t count, void* arena, size_t arena_bytes,
          void* stream) {
  const RelaxedCapture relaxed;
  const Device device;
  Pipeline packing(device, look_up(table, count, group.tensors), group.steps);
  const Layout layout(example_sizes(), model::Phase::kPack);
  packing.check(layout, {nullptr, arena}, arena_bytes);
  packing.bind(layout, {nullptr, arena});
  packing.launch(cudaStream_t(stream));
  // Under PDL, kernels read weights without waiting, and the caller may now free the raw ones.
  check(cudaStreamSynchronize(cudaStream_t(stream)), "packing the weights");
  device.check_fault();
}

}  // namespace

const stitch_model* stitch_describe() {
  static const stitch_model description = {
      .abi_version = STITCH_ABI_VERSION,
      .arch = model::kArch,
      .symbol_count = int32_t(model::kSymbols.size()),
      .symbols = model::kSymbols.begin(),
      .tensor_count = int32_t(model::kTensors.size()),
      .tensors = model::kTensors.begin(),
      .argument_count = argument_count(),
      .step_count = int32_t(model::kSteps.size()),
      .step_names = model::kStepNames.begin(),
      .packing_step_count = model::kPackingStepCount,
  };
  return &description;
}

int64_t stitch_tensor_bytes(int32_t tensor, const int64_t* sizes) {
  return measured([&] {
    row_of(model::kTensors, tensor);
    return model::storage_bytes(checked_sizes(sizes).data())[tensor];
  });
}

int64_t stitch_tensor_extent(int32_t tensor, int32_t dim, const int64_t* sizes) {
  return measured([&] {
    require(dim >= 0 && dim < row_of(model::kTensors, tensor).rank, "there is no such dimension");
    for (int32_t earlier = 0; earlier < tensor; ++earlier) dim += model::kTensors.begin()[earlier].rank;
    return model::extents(checked_sizes(sizes).data())[dim];
  });
}

int64_t stitch_arena_bytes(const int64_t* sizes) {
  return measured([&] { return Layout(checked_sizes(sizes), model::Phase::kRun).arena_bytes; });
}

int64_t stitch_packing_arena_bytes() {
  return measured([] { return Layout(example_sizes(), model::Phase::kPack).arena_bytes; });
}

int64_t stitch_workspace_bytes(int32_t step, const int64_t* sizes) {
  return measured([&] {
    const int storage = row_of(model::kSteps, step).workspace;
    const std::vector<int64_t> bytes = model::storage_bytes(checked_sizes(sizes).data());
    return storage == model::kNoStorage ? 0 : bytes[storage];
  });
}

stitch_status stitch_pack(const stitch_entry* table, size_t count, void* arena, size_t arena_bytes,
                          void* stream, stitch_error* error) {
  return guarded(error, [&] { pack(whole_packing(), table, count, arena, arena_bytes, stream); });
}

int32_t stitch_pack_group_count() {
  return measured([] { return pack_groups().size(); });
}

const int32_t* stitch_pack_group_tensors(int32_t group, int32_t* count) {
  const int32_t* tensors = nullptr;
  guarded(nullptr, [&] {
    require(count, "no place was given for the count");
    *count = group_at(group).tensors.size();
    tensors = group_at(group).tensors.data();
  });
  return tensors;
}

stitch_status stitch_pack_group(int32_t group, const stitch_entry* table, size_t count, void* arena,
                                size_t arena_bytes, void* stream, stitch_error* error) {
  return guarded(error, [&] { pack(group_at(group), table, count, arena, arena_bytes, stream); });
}

stitch_status stitch_instance_create(const stitch_entry* table, size_t count, stitch_instance** instance,
                                     stitch_error* error) {
  return guarded(error, [&] {
    require(instance, "no place was given for the instance");
    const RelaxedCapture relaxed;
    *instance = new stitch_instance{look_up(table, count, instance_tensors())};
  });
}

void stitch_instance_destroy(stitch_instance* instance) { delete instance; }

stitch_status stitch_instance_check(stitch_instance* instance, stitch_error* error) {
  return guarded(error, [&] {
    require(instance, "no instance was given");
    instance->device.check_fault();
  });
}

stitch_status stitch_context_create(stitch_instance* instance, stitch_context** context,
                                    stitch_error* error) {
  return guarded(error, [&] {
    require(instance && context, "no instance, or no place for the context, was given");
    const RelaxedCapture relaxed;
    const OnDevice on_device(instance->device.index);
    *context = new stitch_context(*instance);
  });
}

void stitch_context_destroy(stitch_context* context) {
  if (!context) return;
  guarded(nullptr, [&] {
    const RelaxedCapture relaxed;
    const OnDevice on_device(context->instance.device.index);
    delete context;
  });
}

stitch_status stitch_run(stitch_context* context, const int64_t* sizes, void* const* arguments, void* arena,
                         size_t arena_bytes, void* stream, stitch_error* error) {
  return in_context(context, error,
                    [&] { context->run({sizes, {arguments, arena}, arena_bytes, cudaStream_t(stream)}); });
}

stitch_status stitch_run_direct(stitch_context* context, const int64_t* sizes, void* const* arguments,
                                void* arena, size_t arena_bytes, void* stream, stitch_error* error) {
  return in_context(context, error, [&] {
    context->run_direct({sizes, {arguments, arena}, arena_bytes, cudaStream_t(stream)});
  });
}

stitch_status stitch_time_steps(stitch_context* context, const int64_t* sizes, void* const* arguments,
                                void* arena, size_t arena_bytes, void* stream, int32_t repeats,
                                float* microseconds, stitch_error* error) {
  return in_context(context, error, [&] {
    require(microseconds, "no place was given for the times");
    context->time_steps({sizes, {arguments, arena}, arena_bytes, cudaStream_t(stream)}, repeats,
                        microseconds);
  });
}

stitch_status stitch_run_step(int32_t index, const int64_t* sizes, void* const* buffers, size_t buffer_count,
                              void* workspace, void* stream, stitch_error* error) {
  return guarded(error, [&] {
    require(buffers && buffer_count == size_t(row_of(model::kSteps, index).buffer_count),
            "a step takes a buffer for each value that it reads or writes");
    const Sizes checked = checked_sizes(sizes);
    check_address(workspace, stitch_workspace_bytes(index, sizes), STITCH_ARENA_ALIGNMENT, "the workspace");
    const RelaxedCapture relaxed;
    const Device device;
    BoundStep step(index);
    step.bind(checked, {buffers, buffers + buffer_count}, workspace, device);
    // A step may read weights before earlier work has ended, and that work may be writing these.
    check(cudaStreamSynchronize(cudaStream_t(stream)), "earlier work on the stream");
    step.launch(cudaStream_t(stream));
    check(cudaStreamSynchronize(cudaStream_t(stream)), step.name);
    device.check_fault();
  });
}
