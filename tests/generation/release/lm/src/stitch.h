/* The C interface of a stitch build. Every build has this same header, and describes itself at run time.
 *
 * Four things are kept apart, and the caller owns all their device memory:
 *
 *   the library   code, and the description that stitch_describe returns
 *   the weights   a table of key and address, which several builds may share
 *   an instance   the weights and one copy of the mutable state, on one device
 *   a context     an instance's descriptors and CUDA graphs, for one stream
 *
 * Every tensor is dense and row-major, and starts on a 16-byte boundary. `sizes` holds a value for each
 * symbol, and may be NULL if there are none. A `stream` is a cudaStream_t. `error` may be NULL.
 * A context serves one thread at a time. Everything else may be called from any thread.
 */
#ifndef STITCH_H
#define STITCH_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define STITCH_ABI_VERSION 1
#define STITCH_ARENA_ALIGNMENT 256

typedef enum stitch_status {
  STITCH_OK,
  STITCH_BAD_ARGUMENT, /* nothing was launched */
  STITCH_FAILED,       /* CUDA or a step reported an error */
  STITCH_BAD_INDEX,    /* a kernel met an index from a tensor that was out of range */
  STITCH_OUT_OF_MEMORY,
  STITCH_WRONG_GPU /* the build is for another architecture */
} stitch_status;

typedef struct stitch_error {
  char message[1024];
} stitch_error;

/* ---- The library ---- */

/* A dynamic size, valid from `low` to `high` inclusive. The build was tuned at `example`. */
typedef struct stitch_symbol {
  const char* name;
  int64_t low, high, example;
} stitch_symbol;

typedef enum stitch_kind {
  STITCH_INPUT,
  STITCH_UNIFORM_DRAW, /* fill it before each call with random numbers in [0, 1) */
  STITCH_NORMAL_DRAW,  /* likewise, from the standard normal distribution */
  STITCH_OUTPUT,
  STITCH_WEIGHT, /* in weights.safetensors under its name */
  STITCH_STATE,  /* starts as in weights.safetensors, and calls update it */
  STITCH_PACKED  /* bytes that stitch_pack computes from weights; the name says which, and how */
} stitch_kind;

typedef struct stitch_tensor {
  const char* name;
  stitch_kind kind;
  const char* dtype; /* as PyTorch names it, such as "bfloat16" */
  int32_t rank;
  int32_t mutated;      /* a call writes to this input or state */
  int32_t packing_only; /* only stitch_pack uses it, so it can be freed afterwards */
} stitch_tensor;

typedef struct stitch_model {
  int32_t abi_version;
  const char* arch;
  int32_t symbol_count;
  const stitch_symbol* symbols;
  int32_t tensor_count;
  const stitch_tensor* tensors; /* the arguments of a call come first: inputs, draws, outputs */
  int32_t argument_count;
  int32_t step_count;
  const char* const* step_names; /* the packing steps come first */
  int32_t packing_step_count;
} stitch_model;

const stitch_model* stitch_describe(void);

/* Each of these gives -1 if a size or an index is out of range. */
int64_t stitch_tensor_bytes(int32_t tensor, const int64_t* sizes);
int64_t stitch_tensor_extent(int32_t tensor, int32_t dim, const int64_t* sizes);
int64_t stitch_arena_bytes(const int64_t* sizes);
int64_t stitch_packing_arena_bytes(void);

/* ---- Weights ---- */

typedef struct stitch_entry {
  const char* key;
  void* data;
} stitch_entry;

/* Fills the packed tensors from the weights, on the current device, and waits until that is done. `table`
 * has an entry for each of both, and may have others. Call it again after changing a weight. */
stitch_status stitch_pack(const stitch_entry* table, size_t count, void* arena, size_t arena_bytes,
                          void* stream, stitch_error* error);

/* ---- Instances and contexts ---- */

typedef struct stitch_instance stitch_instance;
typedef struct stitch_context stitch_context;

/* On the current device. `table` has the state, and the weights and packed tensors that are not
 * `packing_only`. The table is copied; the memory that it points to must outlive the instance. */
stitch_status stitch_instance_create(const stitch_entry* table, size_t count, stitch_instance** instance,
                                     stitch_error* error);
/* Destroy its contexts first. */
void stitch_instance_destroy(stitch_instance* instance);

/* STITCH_BAD_INDEX if a call that has finished met one since the last report. It does not wait. */
stitch_status stitch_instance_check(stitch_instance* instance, stitch_error* error);

stitch_status stitch_context_create(stitch_instance* instance, stitch_context** context, stitch_error* error);
void stitch_context_destroy(stitch_context* context);

/* ---- Calls ---- */

/* Enqueues one call, and returns without waiting. `arguments` has an address for each of the first
 * `argument_count` tensors; one that is written may overlap no other. The arena is scratch memory, which
 * calls on one stream can share. If stitch_instance_check would report, this does so instead of running.
 *
 * From the second call at the same sizes on, it replays a CUDA graph. While `stream` is being captured it
 * launches the steps into that capture, whose graph is then valid as long as the instance and the memory. */
stitch_status stitch_run(stitch_context* context, const int64_t* sizes, void* const* arguments, void* arena,
                         size_t arena_bytes, void* stream, stitch_error* error);

/* ---- Steps that were left in PyTorch ---- */

typedef struct stitch_view {
  void* data;
  const char* dtype;
  int32_t rank;
  const int64_t *shape, *strides;
} stitch_view;

/* Computes `code` on `stream`, from all views but the last into the last. Gives 0, or fills `error`. */
typedef int32_t (*stitch_fallback)(const char* code, const stitch_view* views, int32_t count, void* stream,
                                   stitch_error* error);

/* Only a build made with --allow-fallback needs this, and stitch.load calls it. Such a build replays no
 * graph. */
void stitch_set_fallback(stitch_fallback fallback);

/* ---- Testing and profiling ---- */

/* As stitch_run, with no graph and an NVTX range around each step. */
stitch_status stitch_run_direct(stitch_context* context, const int64_t* sizes, void* const* arguments,
                                void* arena, size_t arena_bytes, void* stream, stitch_error* error);

/* Makes `repeats` calls as a graph with events between the steps, and waits. `microseconds` gets a row for
 * each call, with a column for each step that is not a packing step. */
stitch_status stitch_time_steps(stitch_context* context, const int64_t* sizes, void* const* arguments,
                                void* arena, size_t arena_bytes, void* stream, int32_t repeats,
                                float* microseconds, stitch_error* error);

int64_t stitch_workspace_bytes(int32_t step, const int64_t* sizes);

/* Runs one step on the current device, and waits. `buffers` has the first element of each value that it
 * reads, then writes, laid out as plan.yaml says. `workspace` is aligned like an arena. */
stitch_status stitch_run_step(int32_t step, const int64_t* sizes, void* const* buffers, size_t buffer_count,
                              void* workspace, void* stream, stitch_error* error);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
