// The tables that a build's src/model.cpp defines. Saved builds depend on this file: only add to it.
#pragma once

#include <cuda_runtime.h>
#include <runtime/stitch.h>

#include <initializer_list>
#include <vector>

namespace stitch {

struct Step;

namespace model {

template <class Row>
using Table = std::initializer_list<Row>;

enum class Phase { kPack, kRun };

// Storages are numbered through the tensors, then the blocks of the arena.
constexpr int kNoStorage = -1;

// Alive from step `first` to step `last` of its phase. Blocks are listed in the order that they are placed.
struct Block {
  Phase phase;
  int first, last;
};

struct StepRow {
  Step* (*make)();
  int first_buffer, buffer_count;
  int workspace;
};

// In a CUDA graph, a step of a call starts after the one before it. One that has rows here starts after the
// steps that they name instead. Both count from the first step that is not a packing step.
struct Wait {
  int step, after;
};
constexpr int kStartOfCall = -1;

extern const char kArch[];
extern const int kPackingStepCount;
extern const Table<stitch_symbol> kSymbols;
extern const Table<stitch_tensor> kTensors;
extern const Table<Block> kBlocks;
extern const Table<const char*> kStepNames;
extern const Table<StepRow> kSteps;
extern const Table<int> kBufferStorages;
extern const Table<Wait> kWaits;

// The shapes of all tensors, end to end.
std::vector<int64_t> extents(const int64_t* sizes);
std::vector<int64_t> storage_bytes(const int64_t* sizes);
// From the start of each buffer's storage to its first element, in bytes.
std::vector<int64_t> buffer_offsets(const int64_t* sizes);

}  // namespace model
}  // namespace stitch
