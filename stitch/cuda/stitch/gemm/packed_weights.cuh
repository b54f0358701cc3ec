// Weight-only quantised weights: int4, int8, E4M3 or E2M1 codes, unpacked in registers into an MMA's A
// fragments.
//
// They lie as [k-tiles of 128][strips of 16 columns], in the order that stitch/ir/packed_weights.py defines.
// Such a GEMM's `Body` has `using Format`, and its `matmul()` gives a `PackedMatmul<Format>`.
#pragma once

#include <stitch/gemm/epilogue.cuh>

namespace stitch {

constexpr int kPackedTileK = 128, kStripCols = 16;

enum class Codes { kInt4, kInt8, kE4m3, kE2m1 };

// What a group has beside its scale. kOffset: (code - centre) * scale + offset. kZero: (code - zero) * scale.
// kIntegerZero is that with a whole zero of at most 128 in size. kScale has nothing more, and
// with kNone there is no table at all.
enum class Shift { kNone, kScale, kOffset, kZero, kIntegerZero };

// `T` is the type of the activations and of the unpacked weights, and `Scale` that of the table: T or float.
template <class T, Codes kCodes, Shift kShift = Shift::kNone, class Scale = T, int kGroup = 128,
          int kCentre = 0>
struct WeightFormat {
  using Element = T;
  static constexpr bool kIsNibble = kCodes == Codes::kInt4 || kCodes == Codes::kE2m1;
  // The bytes of one strip's k-tile.
  static constexpr int kCodeBytes = kIsNibble ? 1024 : 2048;
  static constexpr int kTableBytes =
      kShift == Shift::kNone
          ? 0
          : kPackedTileK / kGroup * kStripCols * (kShift == Shift::kScale ? 1 : 2) * sizeof(Scale);
  static_assert(kIsHalf<Scale> || kShift == Shift::kOffset);

  // Whether a k-tile's codes may be multiplied as they are, and its sums be scaled afterwards.
  static constexpr bool kCanScaleSums = kCodes == Codes::kInt4 && kGroup == kPackedTileK;

  // One lane's share of a strip's k-tile.
  class Fragments {
   public:
    STITCH_DEVICE void load(const char* codes, const char* table, int lane) {
#pragma unroll
      for (int chunk = 0; chunk < kCodeBytes / 512; ++chunk)
        copy<16>(words_ + 4 * chunk, codes + 512 * chunk + 16 * lane);
#pragma unroll
      for (int group = 0; group < kTableBytes / int(8 * sizeof(Entries)); ++group)
        copy<sizeof(Entries)>(&entries_[group], table + (8 * group + lane / 4) * sizeof(Entries));
    }

    // The four registers of the k-tile's `mma`-th A fragment, of eight.
    STITCH_DEVICE void unpack(int mma, uint32_t* a) const {
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const uint32_t word = kIsNibble ? words_[mma] >> 4 * r : words_[2 * mma + r / 2] >> 8 * (r % 2);
        const Pair pair = weights(biased(word), entries_[16 * mma / kGroup].of[r % 2]);
        memcpy(&a[r], &pair, sizeof pair);
      }
    }

    // The same fragment of int4 codes plus kRawBias, in half the instructions.
    STITCH_DEVICE void unpack_raw(int mma, uint32_t* a) const {
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const uint32_t word = words_[mma];
        const Pair pair = kIsBf16
                              ? merged(word >> 4 * r, 0x000f000f, kUnits)
                              : merged(r ? word >> 4 * max_of(r - 1, 0) : word << 4, 0x00f000f0, 0x54005400);
        memcpy(&a[r], &pair, sizeof pair);
      }
    }

    // A weight of the lane's first or second column is `x * raw code + y`.
    STITCH_DEVICE float2 affine(int column) const {
      const Entry& entry = entries_[0].of[column];
      const float scale = widen(entry.x), second = widen(entry.y);
      if constexpr (kShift == Shift::kOffset)
        return {scale, fmaf(scale, -(kRawBias + kCentre), second)};
      else
        return {scale, -scale * (kRawBias + second)};
    }

   private:
    static constexpr bool kIsBf16 = std::is_same_v<T, bf16>;
    using Pair = std::conditional_t<kIsBf16, __nv_bfloat162, __half2>;
    using Entry =
        std::conditional_t<kShift == Shift::kScale, Scale, std::conditional_t<kIsHalf<Scale>, Pair, float2>>;
    struct Entries {
      Entry of[2];
    };
    // Codes that are put in the last bits of this number count in ones, which is cheaper than a conversion.
    static constexpr uint32_t kUnits = kIsBf16 ? 0x43004300 : 0x64006400;
    static constexpr int kBias = kCodes == Codes::kInt4               ? (kIsBf16 ? 128 : 1024)
                                 : kCodes == Codes::kInt8 && !kIsBf16 ? 1024 + 128
                                                                      : 0;

    // A larger one would cost float16's sums too many digits.
    static constexpr int kRawBias = kIsBf16 ? 128 : 64;

    template <int kBytes>
    STITCH_DEVICE static void copy(void* to, const char* from) {
      const auto word = *reinterpret_cast<const Word<kBytes>*>(from);
      memcpy(to, &word, kBytes);
    }

    STITCH_DEVICE static Pair as_pair(uint32_t word) {
      Pair pair;
      memcpy(static_cast<void*>(&pair), &word, sizeof word);
      return pair;
    }

    STITCH_DEVICE static Pair both(float value) { return as_pair(pack_pair<T>(value, value)); }

    // (word & mask) ^ bits. With two constants, the compiler would take two instructions.
    STITCH_DEVICE static Pair merged(uint32_t word, uint32_t mask, uint32_t bits) {
#ifdef __CUDA_ARCH__
      asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(bits));
      return as_pair(word);
#else
      return as_pair((word & mask) ^ bits);
#endif
    }

    // E2M1's three low bits fit the smallest exponents of T, subnormal included. A power of two lifts them.
    STITCH_DEVICE static Pair doubled_e2m1(uint32_t word) {
      const uint32_t bits = (word & 0x00070007) << (kIsBf16 ? 6 : 9) | (word & 0x00080008) << 12;
      return __hmul2(as_pair(bits), as_pair(kIsBf16 ? 0x7f007f00 : 0x78007800));
    }

    // The codes at the low end of each half of `word`, plus kBias.
    STITCH_DEVICE static Pair biased(uint32_t word) {
      if constexpr (kCodes == Codes::kInt4)
        return merged(word, 0x000f000f, kUnits);
      else if constexpr (kCodes == Codes::kE2m1)
        return doubled_e2m1(word);
      else if constexpr (kCodes == Codes::kE4m3)
        return as_pair(pack_pair<T>(e4m3{uint8_t(word)}.decode(), e4m3{uint8_t(word >> 16)}.decode()));
      else if constexpr (kIsBf16)  // The sign bit lands in the exponent, and makes the subtrahend 256.
        return __hsub2(merged(word, 0x007f007f, kUnits), merged(word, 0x00800080, kUnits));
      else
        return merged(word, 0x00ff00ff, kUnits | 0x00800080);
    }

    STITCH_DEVICE static Pair weights(Pair codes, const Entry& entry)
      requires(kShift == Shift::kScale)
    {
      static_assert(kBias + kCentre == 0);
      uint16_t bits;
      memcpy(&bits, &entry, sizeof bits);
      return __hmul2(codes, as_pair(bits * 0x10001u));
    }

    STITCH_DEVICE static Pair weights(Pair codes, const Entry& entry)
      requires(kShift != Shift::kScale)
    {
      if constexpr (kShift == Shift::kIntegerZero)
        return __hmul2(__hsub2(codes, __hadd2(Pair{entry.y, entry.y}, both(kBias))), Pair{entry.x, entry.x});
      if constexpr (kBias + kCentre != 0) codes = __hsub2(codes, both(kBias + kCentre));
      if constexpr (!kIsHalf<Scale>)
        return as_pair(
            pack_pair<T>(fmaf(widen(codes.x), entry.x, entry.y), fmaf(widen(codes.y), entry.x, entry.y)));
      else if constexpr (kShift == Shift::kOffset)
        return __hfma2(codes, Pair{entry.x, entry.x}, Pair{entry.y, entry.y});
      else if constexpr (kShift == Shift::kZero)
        return __hmul2(__hsub2(codes, Pair{entry.y, entry.y}), Pair{entry.x, entry.x});
      else
        return codes;
    }

    uint32_t words_[kCodeBytes / 128];
    Entries entries_[kPackedTileK / kGroup];
  };
};

// A [m, k] times packed weights. 64 divides k, or 8 for cp.async, and A's rows start on 16-byte boundaries,
// `pitch` apart.
template <class Format>
struct PackedMatmul {
  const typename Format::Element* a;
  int64_t pitch;
  const void *codes, *table;
  int64_t m, n, k;
  bool b_is_weight;

  STITCH_INLINE int64_t k_tiles() const { return ceil_div(k, kPackedTileK); }
  STITCH_INLINE int64_t strips() const { return ceil_div(n, kStripCols); }

  // With the `group`-th of several such weights, which follow each other.
  STITCH_INLINE PackedMatmul of_group(int group) const {
    PackedMatmul own = *this;
    const int64_t before = group * k_tiles() * strips();
    own.codes = static_cast<const char*>(codes) + before * Format::kCodeBytes;
    own.table = static_cast<const char*>(table) + before * Format::kTableBytes;
    return own;
  }
};

}  // namespace stitch
