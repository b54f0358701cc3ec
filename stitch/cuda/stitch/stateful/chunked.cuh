// Linear attention in bfloat16 on the tensor cores, a chunk of tokens at a time: Mamba-2's state space
// duality (SSD), and the chunked delta rule. chunk_factors.cuh has the formulas, and recurrent.cuh the
// `Body`.
// It also has kZIsAligned.
//
// Every product is taken transposed, with values as rows. The state is then an accumulator that is also the
// next products' A operand, so it never leaves its warp's registers.
#pragma once

#include <stitch/stateful/chunk_factors.cuh>

namespace stitch {

// A block takes one sequence and `16 * kWarps` values of a head, and loads chunks while it works on one.
template <class Body, int kChunk, int kWarps, int kStages>
struct ChunkedBlock {
  static constexpr int kBlock = 32 * kWarps, kWidth = 16 * kWarps, kKeys = Body::kKeys;
  static constexpr int kParts = Body::kValues / kWidth;
  using Factors = ChunkFactors<kChunk, Body::kDelta>;
  static_assert(Body::kValues % kWidth == 0 && kKeys % 16 == 0);

  struct Stage {
    ChunkTile<kChunk, kKeys> q, k;
    ChunkTile<kChunk, kWidth> v;
    Factors factors;
  } stages[kStages];

  STITCH_DEVICE void run(const Body& body, const Factors* all) {
    const Sequence sequence = sequence_at(body, blockIdx.x / (Body::kHeads * kParts));
    if (Body::kIsPacked && sequence.start >= sequence.end) return;
    const int head = blockIdx.x / kParts % Body::kHeads, value = blockIdx.x % kParts * kWidth;
    const int batch = sequence.batch, group = head / (Body::kHeads / Body::kGroups);
    const int lane = threadIdx.x % 32, own = threadIdx.x / 32 * 16;
    const Factors* factors =
        all + int64_t(TokenTiles<kChunk>::first_of(body, sequence)) * Body::kHeads + head;

    const auto fetch = [&](int chunk) {
      const int first = sequence.start + chunk * kChunk, count = sequence.end - first;
      if (count <= 0) return cp_async_commit();
      Stage& to = stages[chunk % kStages];
      to.q.template fetch<kBlock>(count,
                                  [&](int n, int key) { return body.q(batch, first + n, group, key); });
      to.k.template fetch<kBlock>(count,
                                  [&](int n, int key) { return body.k(batch, first + n, group, key); });
      to.v.template fetch<kBlock>(count,
                                  [&](int n, int at) { return body.v(batch, first + n, head, value + at); });
      const auto* from = reinterpret_cast<const uint4*>(factors + int64_t(chunk) * Body::kHeads);
      for (int piece = threadIdx.x; piece < int(sizeof(Factors) / 16); piece += kBlock)
        cp_async(reinterpret_cast<uint4*>(&to.factors) + piece, from + piece, true);
      cp_async_commit();
    };
    const auto place_of = [&](int n) {
      const int key = n / 4 * 8 + lane % 4 * 2 + n % 2;
      return state_offset<Body>(sequence.row, head, key, value + own + lane / 4 + n / 2 % 2 * 8);
    };

#pragma unroll 1
    for (int chunk = 0; chunk < kStages - 1; ++chunk) fetch(chunk);
    float skip = 0;
    if constexpr (Body::kGated) skip = load(body.skips(head));
    float state[kKeys / 2] = {};
    if constexpr (Body::kHasStates) {
      if (sequence.resumes) {
#pragma unroll
        for (int n = 0; n < kKeys / 2; ++n) state[n] = load(body.states() + place_of(n));
      }
    }
    for (int chunk = 0, first = sequence.start; first < sequence.end; ++chunk, first += kChunk) {
      cp_async_wait<kStages - 2>();
      __syncthreads();
      fetch(chunk + kStages - 1);
      // A lane writes 8 values of every 16th token.
      const int at = own + lane % 2 * 8;
      uint4 z[kChunk / 16];
      if constexpr (Body::kGated) {
#pragma unroll
        for (int tile = 0; tile < kChunk / 16; ++tile) {
          const int token = min_of(first + 16 * tile + lane / 2, sequence.end - 1);
          if constexpr (Body::kZIsAligned) {
            z[tile] = *reinterpret_cast<const uint4*>(body.z(batch, token, head, value + at));
          } else {
            const auto each =
                per_element<8>([&](int n) { return *body.z(batch, token, head, value + at + n); });
            memcpy(z + tile, &each, sizeof each);
          }
        }
      }
      Stage& stage = stages[chunk % kStages];
      advance(stage, state, skip);
      if constexpr (Body::kGivesOutputs) {
        __syncwarp();
#pragma unroll
        for (int tile = 0; tile < kChunk / 16; ++tile) {
          const int token = 16 * tile + lane / 2;
          auto outputs = load<8>(&stage.v.rows[token][at]);
          if constexpr (Body::kGated)
            outputs = outputs * op::silu(load<8>(reinterpret_cast<const bf16*>(z + tile)));
          if (first + token < sequence.end)
            store<8>(body.outputs(batch, first + token, head, value + at), outputs);
        }
      }
    }
    if constexpr (Body::kGivesStates) {
#pragma unroll
      for (int n = 0; n < kKeys / 2; ++n) store(body.new_states() + place_of(n), state[n]);
    }
  }

 private:
  // Multiplies each token's column of an accumulator by its factor.
  STITCH_DEVICE static void scale(float (&x)[kChunk / 2], const float* factors) {
#pragma unroll
    for (int tile = 0; tile < kChunk / 8; ++tile) {
      const auto pair = load<2>(factors + 8 * tile + threadIdx.x % 4 * 2);
#pragma unroll
      for (int n = 0; n < 4; ++n) x[4 * tile + n] *= pair[n % 2];
    }
  }

  // Takes the warp's `state` through a chunk. Its outputs take the place of its columns of v.
  STITCH_DEVICE static void advance(Stage& stage, float (&state)[kKeys / 2], float skip) {
    const int lane = threadIdx.x % 32, own = threadIdx.x / 32 * 16;
    const Factors& factors = stage.factors;
    float outputs[kChunk / 2] = {}, recalled[kChunk / 2] = {}, updates[kChunk / 2];
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      const auto a = per_element<4>(
          [&](int n) { return pack_pair<bf16>(state[key / 2 + 2 * n], state[key / 2 + 2 * n + 1]); });
      stage.q.multiply(outputs, a.elements, key, kChunk / 16);
      if constexpr (Body::kDelta) stage.k.multiply(recalled, a.elements, key, kChunk / 16);
    }
#pragma unroll
    for (int tile = 0; tile < kChunk / 16; ++tile) {
      uint32_t pairs[4];
      ldmatrix_x4<true>(pairs, &stage.v.rows[16 * tile + lane / 16 * 8 + lane % 8][own + lane / 8 % 2 * 8]);
#pragma unroll
      for (int n = 0; n < 8; ++n)
        updates[8 * tile + n] = __uint_as_float(n % 2 ? pairs[n / 2] & 0xffff0000u : pairs[n / 2] << 16);
    }
    scale(outputs, factors.read);
    if constexpr (Body::kGated) {
#pragma unroll
      for (int n = 0; n < kChunk / 2; ++n) outputs[n] += skip * updates[n];
    }
    if constexpr (Body::kDelta) {
      scale(recalled, factors.recall);
#pragma unroll
      for (int n = 0; n < kChunk / 2; ++n) recalled[n] = updates[n] - recalled[n], updates[n] = 0;
      factors.triangles[1].multiply(updates, recalled);
    }
    factors.triangles[0].multiply(outputs, updates);

    scale(updates, factors.write);
    uint32_t words[kChunk / 4];
    pack_fragment<bf16>(words, updates);
    const float decay = factors.decay[0];
#pragma unroll
    for (int n = 0; n < kKeys / 2; ++n) state[n] *= decay;
#pragma unroll
    for (int tile = 0; tile < kChunk / 16; ++tile) {
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        uint32_t b[4];
        ldmatrix_x4<true>(b, &stage.k.rows[16 * tile + lane % 16][key + lane / 16 * 8]);
        mma<bf16>(state + key / 2, words + 4 * tile, b[0], b[1]);
        mma<bf16>(state + key / 2 + 4, words + 4 * tile, b[2], b[3]);
      }
    }
    __syncwarp();
#pragma unroll
    for (int n = 0; n < kChunk / 2; ++n)
      store(&stage.v.rows[n / 4 * 8 + lane % 4 * 2 + n % 2][own + lane / 4 + n / 2 % 2 * 8], outputs[n]);
  }
};

template <class Block, class Body>
__global__ void __launch_bounds__(Block::kBlock)
    chunked_kernel(const Body body, typename Block::Factors* factors) {
  extern __shared__ uint4 chunk_memory[];
  pdl_launch_dependents_and_wait();
  reinterpret_cast<Block*>(chunk_memory)->run(body, factors);
}

// `Decoding` is the step for a token or so of each sequence. The workspace holds the factors.
template <class Body, int kChunk, int kWarps, int kStages, int kHeadsAtOnce, class Decoding>
class ChunkedAttentionStep : public Step {
  using First = ChunkFactorsBlock<Body, kChunk, kHeadsAtOnce>;
  using Second = ChunkedBlock<Body, kChunk, kWarps, kStages>;
  static constexpr int kFewTokens = 8;

 public:
  void prepare(const Binding& binding) override {
    body_ = Body::bind(binding);
    factors_ = static_cast<typename First::Factors*>(binding.workspace);
    decoding_.prepare(binding);
    allow_shared_bytes(chunked_kernel<First, Body>, sizeof(First));
    allow_shared_bytes(chunked_kernel<Second, Body>, sizeof(Second));
  }

  void launch(cudaStream_t stream) const override {
    if (body_.tokens() <= kFewTokens + (Body::kIsPacked ? body_.rows() : 0)) return decoding_.launch(stream);
    const dim3 chunks(TokenTiles<kChunk>::count(body_), Body::kHeads / kHeadsAtOnce);
    const unsigned blocks = sequence_count(body_) * Body::kHeads * Second::kParts;
    launch_pdl(chunked_kernel<First, Body>, {chunks, First::kBlock, sizeof(First)}, stream, body_, factors_);
    // Under PDL, these few long blocks would crowd onto the first SMs to have room.
    stitch::launch(chunked_kernel<Second, Body>, {blocks, Second::kBlock, sizeof(Second)}, stream, body_,
                   factors_);
  }

 private:
  Body body_{};
  typename First::Factors* factors_ = nullptr;
  Decoding decoding_;
};

}  // namespace stitch
