// What the model takes and gives, and the steps that compute it. <runtime/model.h> explains the tables.
#include <runtime/model.h>

#include <stitch/index.cuh>

stitch::Step* stitch_make_pack();
stitch::Step* stitch_make_multiply();
stitch::Step* stitch_make_pick();
stitch::Step* stitch_make_finish();

namespace stitch::model {

const char kArch[] = "sm_90";
const int kPackingStepCount = 1;

const Table<stitch_symbol> kSymbols = {
    {"rows", 0, 5000, 3},
};

const Table<stitch_tensor> kTensors = {
    {"x", STITCH_INPUT, "float32", 2, 0, 0},  // 0
    {"index", STITCH_INPUT, "int64", 1, 0, 0},  // 1
    {"total", STITCH_INPUT, "float32", 2, 1, 0},  // 2
    {"draw", STITCH_UNIFORM_DRAW, "float32", 1, 0, 0},  // 3
    {"y", STITCH_OUTPUT, "float32", 2, 0, 0},  // 4
    {"count", STITCH_OUTPUT, "float32", 1, 0, 0},  // 5
    {"noise", STITCH_OUTPUT, "float32", 1, 0, 0},  // 6
    {"scale", STITCH_WEIGHT, "float32", 1, 0, 1},  // 7
    {"table", STITCH_WEIGHT, "float32", 1, 0, 0},  // 8
    {"calls", STITCH_STATE, "float32", 1, 1, 0},  // 9
    {"scale \042doubled\042 \303\251", STITCH_PACKED, "uint8", 1, 0, 0},  // 10
};

const Table<Block> kBlocks = {
    {Phase::kRun, 0, 2},  // 11: scaled
    {Phase::kRun, 1, 1},  // 12: scratch
    {Phase::kRun, 1, 2},  // 13: picked
};

const Table<const char*> kStepNames = {
    "pack",
    "multiply",
    "pick",
    "finish",
};

const Table<StepRow> kSteps = {
    {stitch_make_pack, 0, 2, kNoStorage},  // pack
    {stitch_make_multiply, 2, 3, kNoStorage},  // multiply
    {stitch_make_pick, 5, 3, 12},  // pick
    {stitch_make_finish, 8, 8, kNoStorage},  // finish
};

const Table<int> kBufferStorages = {
    7, 10,  // pack
    0, 10, 11,  // multiply
    8, 1, 13,  // pick
    11, 13, 3, 4, 2, 9, 5, 6,  // finish
};

std::vector<int64_t> extents([[maybe_unused]] const int64_t* symbol_values) {
  [[maybe_unused]] const int64_t rows = symbol_values[0];
  return {
      rows, 8,  // x
      1,  // index
      rows, 8,  // total
      4,  // draw
      rows, 8,  // y
      1,  // count
      4,  // noise
      8,  // scale
      5,  // table
      1,  // calls
      32,  // scale "doubled" é
  };
}

std::vector<int64_t> storage_bytes([[maybe_unused]] const int64_t* symbol_values) {
  [[maybe_unused]] const int64_t rows = symbol_values[0];
  return {
      rows * 32,  // x
      8,  // index
      rows * 32,  // total
      16,  // draw
      rows * 32,  // y
      4,  // count
      16,  // noise
      32,  // scale
      20,  // table
      4,  // calls
      32,  // scale "doubled" é
      rows * 32,  // scaled
      4,  // scratch
      16,  // picked
  };
}

std::vector<int64_t> buffer_offsets([[maybe_unused]] const int64_t* symbol_values) {
  [[maybe_unused]] const int64_t rows = symbol_values[0];
  return {
      0, 0,  // pack
      0, 0, 0,  // multiply
      0, 0, 12,  // pick
      0, 12, 0, 0, 0, 0, 0, 0,  // finish
  };
}

}  // namespace stitch::model
