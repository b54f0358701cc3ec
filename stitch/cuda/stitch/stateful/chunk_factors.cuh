// The part of chunked linear attention that needs no state, for all chunks at once. With c[i] the logarithm
// of the decay from the chunk's start to token i, and S the state at its start, chunked.cuh then computes
//
//   U = v, or for the delta rule  inverse @ (v - recall * (k @ S))
//   outputs = read * (q @ S) + scores @ U
//   S = decay * S + kᵀ @ (write * U)
#pragma once

#include <stitch/stateful/recurrent.cuh>

namespace stitch {

// A lower triangular matrix in bfloat16, as tiles of 16 by 16 in the order of mma.sync's fragments.
template <int kChunk>
struct Triangle {
  uint4 tiles[kChunk / 16 * (kChunk / 16 + 1) / 2][32];

  // A warp stores `element(row, column, place in its accumulator)` for the rows of tile `band`.
  template <class F>
  STITCH_DEVICE void store_band(int band, F element) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int tile = 0; tile < kChunk / 16; ++tile) {
      if (tile > band) break;
      const auto values = per_element<8>([&](int n) {
        const int row = 16 * band + lane / 4 + n / 2 % 2 * 8,
                  column = 16 * tile + n / 4 * 8 + lane % 4 * 2 + n % 2;
        return column <= row ? element(row, column, 8 * tile + n) : 0.0f;
      });
      store<8>(reinterpret_cast<bf16*>(&tiles[band * (band + 1) / 2 + tile][lane]), values);
    }
  }

  // Adds `x @ thisᵀ` to `sums`. Both are 16 rows, with a column for each token.
  STITCH_DEVICE void multiply(float (&sums)[kChunk / 2], const float (&x)[kChunk / 2]) const {
    uint32_t words[kChunk / 4];
    pack_fragment<bf16>(words, x);
#pragma unroll
    for (int tile = 0; tile < kChunk / 16; ++tile) {
#pragma unroll
      for (int band = tile; band < kChunk / 16; ++band) {
        const uint4 b = tiles[band * (band + 1) / 2 + tile][threadIdx.x % 32];
        mma<bf16>(sums + 8 * band, words + 4 * tile, b.x, b.z);
        mma<bf16>(sums + 8 * band + 4, words + 4 * tile, b.y, b.w);
      }
    }
  }
};

// One head's, for one chunk.
template <int kChunk, bool kDelta>
struct ChunkFactors {
  Triangle<kChunk> triangles[1 + kDelta];  // scores, inverse
  float read[kChunk], write[kChunk], recall[kChunk], decay[4];
};

// A chunk's rows of q, k or v in shared memory. The padding spreads a column over the banks.
template <int kChunk, int kWidth>
struct alignas(16) ChunkTile {
  bf16 rows[kChunk][kWidth + 8];

  // Starts the copies from `address(row, column)`. Rows from `count` on are zeros.
  template <int kBlock, class F>
  STITCH_DEVICE void fetch(int count, F address) {
    constexpr int kPieces = kChunk * kWidth / 8;
#pragma unroll
    for (int first = 0; first < kPieces; first += kBlock) {
      const unsigned piece = first + threadIdx.x;
      const int row = piece / (kWidth / 8), column = piece % (kWidth / 8) * 8;
      if (kPieces % kBlock == 0 || piece < kPieces)
        cp_async(&rows[row][column], address(min_of(row, count - 1), column), row < count);
    }
  }

  // Adds `a @ rowsᵀ` to `sums`, for 16 of the columns and the first `tiles` sixteens of rows.
  STITCH_DEVICE void multiply(float (&sums)[kChunk / 2], const uint32_t* a, int column, int tiles) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int tile = 0; tile < kChunk / 16; ++tile) {
      if (tile >= tiles) break;
      uint32_t b[4];
      ldmatrix_x4<false>(b, &rows[16 * tile + lane / 16 * 8 + lane % 8][column + lane / 8 % 2 * 8]);
      mma<bf16>(sums + 8 * tile, a, b[0], b[1]);
      mma<bf16>(sums + 8 * tile + 4, a, b[2], b[3]);
    }
  }
};

// A block takes a chunk of `kHeads` heads, which share their products of q and k. A warp has 16 rows of
// those.
template <class Body, int kChunk, int kHeads>
struct ChunkFactorsBlock {
  static constexpr int kBlock = 2 * kChunk, kWarps = kChunk / 16;
  using Factors = ChunkFactors<kChunk, Body::kDelta>;
  static_assert(!Body::kDelta || kHeads <= 2, "a thread solves for one column");

  union {
    ChunkTile<kChunk, Body::kKeys> tiles[2];  // q, k
    float systems[Body::kDelta ? kHeads : 1][Body::kDelta ? kChunk : 1][kChunk + 4];
  };
  float logs[kHeads][kChunk], strengths[kHeads][kChunk], norms[2][kChunk];

  STITCH_DEVICE void run(const Body& body, Factors* all) {
    int first;
    const Sequence sequence = TokenTiles<kChunk>::find(body, blockIdx.x, first);
    const int count = sequence.end - first, batch = sequence.batch, warp = threadIdx.x / 32;
    if (count <= 0) return;
    const int head = blockIdx.y * kHeads, group = head / (Body::kHeads / Body::kGroups);
    tiles[0].template fetch<kBlock>(count,
                                    [&](int n, int key) { return body.q(batch, first + n, group, key); });
    tiles[1].template fetch<kBlock>(count,
                                    [&](int n, int key) { return body.k(batch, first + n, group, key); });
    cp_async_commit();
#pragma unroll
    for (int own = 0; own < kHeads; own += kWarps)
      if (own + warp < kHeads) sum_logs(body, batch, first, count, head + own + warp, own + warp);
    cp_async_wait<0>();
    __syncthreads();
    find_norms();
    float scores[kChunk / 2] = {}, overlaps[kChunk / 2] = {};
    times_keys(scores, tiles[0]);
    if constexpr (Body::kDelta) times_keys(overlaps, tiles[1]);
    __syncthreads();

    Factors* factors = all + int64_t(blockIdx.x) * Body::kHeads + head;
    for (int own = 0; own < kHeads; ++own) {
      factors[own].triangles[0].store_band(warp, [&](int row, int column, int n) {
        return scores[n] * norms[0][row] * weight(own, row, column);
      });
    }
    for (int at = threadIdx.x; at < kHeads * kChunk; at += kBlock) {
      const int own = at / kChunk, token = at % kChunk;
      const float decay = fast_exp2(logs[own][token]);
      factors[own].read[token] = decay * norms[0][token];
      factors[own].recall[token] = decay * norms[1][token];
      factors[own].write[token] = weight(own, kChunk - 1, token);
      if (token >= kChunk - 4) factors[own].decay[token % 4] = fast_exp2(logs[own][kChunk - 1]);
    }
    if constexpr (Body::kDelta) invert(overlaps, factors);
  }

 private:
  // What token `from` leaves of `k ⊗ U` in the state at token `to`. The delta rule's U has its strength.
  STITCH_DEVICE float weight(int own, int to, int from) const {
    const float kept = fast_exp2(logs[own][to] - logs[own][from]) * norms[1][from];
    return Body::kDelta ? kept : kept * strengths[own][from];
  }

  // A warp's running sums for one head, in base 2.
  STITCH_DEVICE void sum_logs(const Body& body, int batch, int first, int count, int head, int own) {
    // A decay this strong is zero in any case, and a larger sum would lose the digits of the others.
    constexpr float kLeast = -160;
    const int lane = threadIdx.x % 32;
    const float rate = load(body.rates(head, 0)) * kLog2OfE;
    float before = 0;
#pragma unroll
    for (int part = 0; part < kChunk; part += 32) {
      const int token = part + lane;
      float sum = token < count ? load(body.gates(batch, first + token, head, 0)) * rate : 0;
      strengths[own][token] = token < count ? load(body.strengths(batch, first + token, head)) : 0;
      sum = sum < kLeast ? kLeast : sum;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const float other = __shfl_up_sync(~0u, sum, distance);
        if (lane >= distance) sum += other;
      }
      logs[own][token] = sum += before;
      before = __shfl_sync(~0u, sum, 31);
    }
  }

  // The factors of the rows of q and of k.
  STITCH_DEVICE void find_norms() {
    const int side = threadIdx.x / kChunk, token = threadIdx.x % kChunk;
    float factor = side ? 1 : Body::kScale;
    if constexpr (Body::kNormalizes) {
      float sum = Body::kEpsilon;
#pragma unroll 4
      for (int key = 0; key < Body::kKeys; key += 8) {
        const auto x = load<8>(&tiles[side].rows[token][key]);
#pragma unroll
        for (int n = 0; n < 8; ++n) sum += x[n] * x[n];
      }
      factor *= op::rsqrt(sum);
    }
    norms[side][token] = factor;
  }

  STITCH_DEVICE void times_keys(float (&sums)[kChunk / 2], const ChunkTile<kChunk, Body::kKeys>& x) const {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
    for (int key = 0; key < Body::kKeys; key += 16) {
      uint32_t a[4];
      ldmatrix_x4<false>(a, &x.rows[16 * warp + lane % 16][key + lane / 16 * 8]);
      tiles[1].multiply(sums, a, key, warp + 1);
    }
  }

  // `(1 + A)⁻¹ * strengths`, where A[i][j] is how much of token j's update token i recalls. By forward
  // substitution, in float32.
  STITCH_DEVICE void invert(const float (&overlaps)[kChunk / 2], Factors* factors) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    for (int own = 0; own < kHeads; ++own) {
#pragma unroll
      for (int n = 0; n < kChunk / 2; ++n) {
        const int row = 16 * warp + lane / 4 + n / 2 % 2 * 8, column = n / 4 * 8 + lane % 4 * 2 + n % 2;
        if (column < row)
          systems[own][row][column] =
              overlaps[n] * strengths[own][row] * norms[1][row] * weight(own, row, column);
      }
    }
    __syncthreads();
    const int own = threadIdx.x / kChunk, column = threadIdx.x % kChunk;
    float solved[kChunk];
    if (own < kHeads) {
#pragma unroll
      for (int row = 0; row < kChunk; ++row) {
        float sums[4] = {row == column ? strengths[own][column] : 0};
#pragma unroll
        for (int from = 0; from < row; ++from) sums[from % 4] -= systems[own][row][from] * solved[from];
        solved[row] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
      }
    }
    __syncthreads();
    if (own < kHeads) {
#pragma unroll
      for (int row = 0; row < kChunk; ++row) systems[own][row][column] = solved[row];
    }
    __syncthreads();
    for (int each = 0; each < kHeads; ++each)
      factors[each].triangles[1].store_band(warp,
                                            [&](int row, int from, int) { return systems[each][row][from]; });
  }
};

}  // namespace stitch
