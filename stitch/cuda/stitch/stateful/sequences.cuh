// The sequences of a stateful op (ops.Stateful), dense or packed, and their tiles of tokens. A `Body` has:
//   kIsPacked, kHasStates, kGivesOutputs, kGivesStates;  rows();  tokens()
//   spans(number, field), states() and new_states(), where the op has them: addresses, as are all its
//   operands
#pragma once

#include <stitch/common/reduce.cuh>

namespace stitch {

// The tokens from `start` to `end` of one row of the batch, and their `row` of the states.
struct Sequence {
  int number, batch, row, start, end;
  bool resumes;
};

// Each packed sequence that counts has a token.
template <class Body>
STITCH_INLINE int sequence_count(const Body& body) {
  return Body::kIsPacked ? min_of(body.rows(), body.tokens()) : body.rows();
}

template <class Body>
STITCH_DEVICE Sequence sequence_at(const Body& body, int number) {
  if constexpr (Body::kIsPacked) {
    const auto field = [&](int at, int most) {
      return int(min_of(max_of(*body.spans(number, at), 0), most));
    };
    const int tokens = body.tokens();
    return {number, 0, field(0, body.rows() - 1), field(1, tokens), field(2, tokens), field(3, 1) != 0};
  } else {
    return {number, number, number, 0, body.tokens(), Body::kHasStates};
  }
}

// Numbers the tiles of `kTokens` tokens of all sequences, with gaps, so that the count needs no span.
template <int kTokens>
struct TokenTiles {
  template <class Body>
  STITCH_INLINE static int count(const Body& body) {
    return Body::kIsPacked ? body.tokens() / kTokens + sequence_count(body) : body.rows() * in_a_row(body);
  }

  template <class Body>
  STITCH_DEVICE static int first_of(const Body& body, const Sequence& sequence) {
    return Body::kIsPacked ? sequence.start / kTokens + sequence.number : sequence.number * in_a_row(body);
  }

  // The sequence of `tile`, and in `token` the tile's first. That of a gap is past the sequence's end.
  template <class Body>
  STITCH_DEVICE static Sequence find(const Body& body, int tile, int& token) {
    int low = tile / in_a_row(body);
    if constexpr (Body::kIsPacked) {
      int high = min_of(tile, sequence_count(body) - 1);
      for (low = max_of(tile - body.tokens() / kTokens, 0); low < high;) {
        const int middle = (low + high + 1) / 2;
        if (first_of(body, sequence_at(body, middle)) <= tile)
          low = middle;
        else
          high = middle - 1;
      }
    }
    const Sequence sequence = sequence_at(body, low);
    const int place = tile - first_of(body, sequence);
    token = place < 0 ? sequence.end : sequence.start + place * kTokens;
    return sequence;
  }

 private:
  template <class Body>
  STITCH_INLINE static int in_a_row(const Body& body) {
    return max_of(ceil_div(body.tokens(), kTokens), 1);
  }
};

}  // namespace stitch
