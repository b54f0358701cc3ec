// What the model takes and gives, and the steps that compute it. <runtime/model.h> explains the tables.
#include <runtime/model.h>

#include <stitch/index.cuh>

stitch::Step* stitch_make_project();
stitch::Step* stitch_make_attention();
stitch::Step* stitch_make_as_float16();

namespace stitch::model {

const char kArch[] = "sm_90";
const int kPackingStepCount = 0;

const Table<stitch_symbol> kSymbols = {
    {"length", 1, 192, 160},
};

const Table<stitch_tensor> kTensors = {
    {"x", STITCH_INPUT, "float16", 2, 0, 0},  // 0
    {"as_float16", STITCH_OUTPUT, "float16", 2, 0, 0},  // 1
    {"project.weight", STITCH_WEIGHT, "float16", 2, 0, 0},  // 2
    {"project.bias", STITCH_WEIGHT, "float16", 1, 0, 0},  // 3
};

const Table<Block> kBlocks = {
    {Phase::kRun, 0, 1},  // 4: tanh
    {Phase::kRun, 1, 2},  // 5: attention
};

const Table<const char*> kStepNames = {
    "project",
    "attention",
    "as_float16",
};

const Table<StepRow> kSteps = {
    {stitch_make_project, 0, 4, kNoStorage},  // project
    {stitch_make_attention, 4, 2, kNoStorage},  // attention
    {stitch_make_as_float16, 6, 3, kNoStorage},  // as_float16
};

const Table<int> kBufferStorages = {
    0, 2, 3, 4,  // project
    4, 5,  // attention
    5, 0, 1,  // as_float16
};

const Table<Wait> kWaits = {};

std::vector<int64_t> extents([[maybe_unused]] const int64_t* symbol_values) {
  [[maybe_unused]] const int64_t length = symbol_values[0];
  return {
      length, 64,  // x
      length, 64,  // as_float16
      64, 64,  // project.weight
      64,  // project.bias
  };
}

std::vector<int64_t> storage_bytes([[maybe_unused]] const int64_t* symbol_values) {
  [[maybe_unused]] const int64_t length = symbol_values[0];
  return {
      length * 128,  // x
      length * 128,  // as_float16
      8192,  // project.weight
      128,  // project.bias
      length * 128,  // tanh
      length * 128,  // attention
  };
}

std::vector<int64_t> buffer_offsets([[maybe_unused]] const int64_t* symbol_values) {
  [[maybe_unused]] const int64_t length = symbol_values[0];
  return {
      0, 0, 0, 0,  // project
      0, 0,  // attention
      0, 0, 0,  // as_float16
  };
}

}  // namespace stitch::model
