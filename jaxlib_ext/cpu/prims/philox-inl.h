// The random streams of docs/prims.md, which must never change.
//
// Each Fill function writes elements [first, first + count) of the stream of
// the two words at `key`, and nothing else.

#if defined(JAXLIB_EXT_CPU_PRIMS_PHILOX_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef JAXLIB_EXT_CPU_PRIMS_PHILOX_INL_H_
#undef JAXLIB_EXT_CPU_PRIMS_PHILOX_INL_H_
#else
#define JAXLIB_EXT_CPU_PRIMS_PHILOX_INL_H_
#endif

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace jax_ext::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

namespace philox {

// Words are made in tiles that stay in L1. The slack takes the rest of the
// first block and the last, partly used vectors.
constexpr int64_t kTileWords = 1024;
constexpr int64_t kSlackWords = 128;

// Writes at least `count` blocks of Philox4x32-10, from block `first` on.
inline HWY_NOINLINE void Blocks(const uint32_t* key, uint64_t first,
                                int64_t count, uint32_t* out) {
  // Each word sits in the low half of a 64-bit lane, where the widening
  // multiply reads it. The high halves hold leftovers until the end.
  const hn::ScalableTag<uint64_t> d;
  const hn::Repartition<uint32_t, decltype(d)> d32;
  using V = hn::Vec<decltype(d)>;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  constexpr int kChains = 2;  // Hides the multiplier's latency.
  constexpr int kRounds = 10;
  V keys[kRounds][2];
  for (uint32_t round = 0; round < kRounds; ++round) {
    keys[round][0] = hn::Set(d, key[0] + round * 0x9E3779B9u);
    keys[round][1] = hn::Set(d, key[1] + round * 0xBB67AE85u);
  }
  const auto m0 = hn::Set(d32, 0xD2511F53u), m1 = hn::Set(d32, 0xCD9E8D57u);
  for (int64_t block = 0; block < count; block += kChains * kLanes) {
    V c[kChains][4];
    HWY_UNROLL(2)
    for (int i = 0; i < kChains; ++i) {
      c[i][0] = hn::Add(hn::Iota(d, 0), hn::Set(d, first + block + i * kLanes));
      c[i][1] = hn::ShiftRight<32>(c[i][0]);
      c[i][2] = c[i][3] = hn::Zero(d);
    }
    HWY_UNROLL(10)
    for (int round = 0; round < kRounds; ++round) {
      HWY_UNROLL(2)
      for (int i = 0; i < kChains; ++i) {
        V* const w = c[i];
        const V p0 = hn::MulEven(hn::BitCast(d32, w[0]), m0);
        const V p1 = hn::MulEven(hn::BitCast(d32, w[2]), m1);
        w[0] = hn::Xor3(w[1], keys[round][0], hn::ShiftRight<32>(p1));
        w[2] = hn::Xor3(w[3], keys[round][1], hn::ShiftRight<32>(p0));
        w[1] = p1;
        w[3] = p0;
      }
    }
    HWY_UNROLL(2)
    for (int i = 0; i < kChains; ++i) {
      V pairs[2];
      HWY_UNROLL(2)
      for (int half = 0; half < 2; ++half) {
        pairs[half] = hn::BitCast(
            d, hn::InterleaveEven(d32, hn::BitCast(d32, c[i][2 * half]),
                                  hn::BitCast(d32, c[i][2 * half + 1])));
      }
      hn::StoreInterleaved2(
          pairs[0], pairs[1], d,
          reinterpret_cast<uint64_t*>(out + 4 * (block + i * kLanes)));
    }
  }
}

// Calls `use(words, done, size)` for each tile of `size` items, `done` items
// after `first`. An item takes kWords words.
template <int kWords, typename Use>
HWY_INLINE void ForEachTile(const uint32_t* key, uint64_t first, int64_t count,
                            const Use& use) {
  constexpr int64_t kPerBlock = 4 / kWords, kPerTile = kTileWords / kWords;
  HWY_ALIGN uint32_t words[kTileWords + kSlackWords];
  for (int64_t done = 0; done < count; done += kPerTile) {
    const int64_t size = std::min(kPerTile, count - done);
    const int64_t skip = first % kPerBlock;
    Blocks(key, (first + done) / kPerBlock,
           (skip + size + kPerBlock - 1) / kPerBlock, words);
    use(words + skip * kWords, done, size);
  }
}

// The top `bits` bits of each lane's worth of `words`, as a fraction.
template <class D>
HWY_INLINE hn::Vec<D> Fractions(D d, const uint32_t* words, int bits) {
  using T = hn::TFromD<D>;
  const hn::RebindToUnsigned<D> du;
  const auto raw = hn::LoadU(hn::Repartition<uint32_t, D>(), words);
  const auto top =
      hn::ShiftRightSame(hn::BitCast(du, raw), 8 * sizeof(T) - bits);
  return hn::Mul(hn::ConvertTo(d, hn::BitCast(hn::RebindToSigned<D>(), top)),
                 hn::Set(d, T{1} / (int64_t{1} << bits)));
}

// 1/kFirst + z/(kFirst + 2) + z^2/(kFirst + 4) + ..., up to kLast.
template <int kFirst, int kLast, class D, class V = hn::Vec<D>>
HWY_INLINE V AtanhSeries(D d, V z) {
  const V term = hn::Set(d, hn::TFromD<D>{1} / kFirst);
  if constexpr (kFirst == kLast) {
    return term;
  } else {
    return hn::MulAdd(AtanhSeries<kFirst + 2, kLast>(d, z), z, term);
  }
}

// -log(x), for normal x in (0, 1].
template <class D, class V = hn::Vec<D>>
HWY_INLINE V NegativeLog(D d, V x) {
  using T = hn::TFromD<D>;
  constexpr int kFraction = hwy::MantissaBits<T>();
  const hn::RebindToSigned<D> di;
  // x = m / 2^n, with m between sqrt(1/2) and sqrt(2).
  const auto bits = hn::BitCast(di, x);
  const auto root = hn::BitCast(di, hn::Set(d, T(1.4142135623730951)));
  const auto n = hn::ShiftRight<kFraction>(hn::Sub(root, bits));
  const V m = hn::BitCast(d, hn::Add(bits, hn::ShiftLeft<kFraction>(n)));
  const V one = hn::Set(d, 1);
  const V s = hn::Div(hn::Sub(one, m), hn::Add(one, m));
  const V series = AtanhSeries<1, sizeof(T) == 4 ? 9 : 21>(d, hn::Mul(s, s));
  return hn::MulAdd(hn::ConvertTo(d, n), hn::Set(d, T(0.6931471805599453)),
                    hn::Mul(hn::Add(s, s), series));
}

// 1/kPower! - z/(kPower + 2)! + ..., up to kLast!. `factorial` is kPower!.
template <int kPower, int kLast, class D, class V = hn::Vec<D>>
HWY_INLINE V TrigSeries(D d, V z, double factorial) {
  const V term = hn::Set(d, static_cast<hn::TFromD<D>>(1 / factorial));
  if constexpr (kPower == kLast) {
    return term;
  } else {
    const double next = factorial * (kPower + 1) * (kPower + 2);
    return hn::NegMulAdd(TrigSeries<kPower + 2, kLast>(d, z, next), z, term);
  }
}

// The cosine and sine of 2 pi `turns`, for `turns` in [0, 1).
template <class D, class V = hn::Vec<D>>
HWY_INLINE void CosSin(D d, V turns, V& cosine, V& sine) {
  using T = hn::TFromD<D>;
  constexpr bool kFloat = sizeof(T) == 4;
  constexpr int kSignBit = 8 * sizeof(T) - 1;
  // Adding this leaves the nearest quarter turn in the two lowest bits.
  const V shifter = hn::Set(d, T(kFloat ? 0x1.8p21 : 0x1.8p50));
  const V shifted = hn::Add(turns, shifter);
  const V angle = hn::Mul(hn::Sub(turns, hn::Sub(shifted, shifter)),
                          hn::Set(d, T(6.283185307179586)));
  const V z = hn::Mul(angle, angle);
  const V c = TrigSeries<0, kFloat ? 8 : 16>(d, z, 1);
  const V s = hn::Mul(angle, TrigSeries<1, kFloat ? 9 : 17>(d, z, 1));
  const hn::RebindToUnsigned<D> du;
  const auto quarters = hn::BitCast(du, shifted);
  const auto odd = hn::RebindMask(d, hn::TestBit(quarters, hn::Set(du, 1)));
  const V flip =
      hn::BitCast(d, hn::ShiftLeft<kSignBit>(hn::ShiftRight<1>(quarters)));
  cosine = hn::Xor(hn::IfThenElse(odd, hn::Neg(s), c), flip);
  sine = hn::Xor(hn::IfThenElse(odd, c, s), flip);
}

}  // namespace philox

// Uniforms in [0, 1) with `bits` random bits. T is float or double; the half
// types are float with 11 (float16) or 8 (bfloat16) bits.
template <typename T>
void FillUniform(const uint32_t* key, uint64_t first, int64_t count, T* out,
                 int bits = std::numeric_limits<T>::digits) {
  constexpr int kWords = sizeof(T) / 4;
  philox::ForEachTile<kWords>(
      key, first, count,
      [&](const uint32_t* words, int64_t done, int64_t size) HWY_ATTR {
        const hn::ScalableTag<T> d;
        const int64_t lanes = hn::Lanes(d);
        const int precision = bits;
        T* const to = out + done;
        int64_t i = 0;
        for (; i + lanes <= size; i += lanes) {
          hn::StoreU(philox::Fractions(d, words + i * kWords, precision), d,
                     to + i);
        }
        if (i == size) return;
        hn::StoreN(philox::Fractions(d, words + i * kWords, precision), d,
                   to + i, size - i);
      });
}

// Standard normals. T is float or double; the half types round the floats.
template <typename T>
void FillNormal(const uint32_t* key, uint64_t first, int64_t count, T* out) {
  constexpr int kWords = sizeof(T) / 4;
  constexpr int kBits = std::numeric_limits<T>::digits;
  const int64_t skip = first % 2;
  philox::ForEachTile<2 * kWords>(
      key, first / 2, (skip + count + 1) / 2,
      [&](const uint32_t* words, int64_t done, int64_t pairs) HWY_ATTR {
        const hn::ScalableTag<T> d;
        using V = hn::Vec<decltype(d)>;
        const int64_t lanes = hn::Lanes(d);
        HWY_ALIGN T tile[(philox::kTileWords + philox::kSlackWords) / kWords];
        for (int64_t i = 0; i < 2 * pairs; i += 2 * lanes) {
          const V a = philox::Fractions(d, words + i * kWords, kBits);
          const V b = philox::Fractions(d, words + (i + lanes) * kWords, kBits);
          const V half_square = philox::NegativeLog(
              d, hn::Sub(hn::Set(d, 1), hn::ConcatEven(d, b, a)));
          const V radius = hn::Sqrt(hn::Add(half_square, half_square));
          V cosine, sine;
          philox::CosSin(d, hn::ConcatOdd(d, b, a), cosine, sine);
          hn::StoreInterleaved2(hn::Mul(radius, cosine), hn::Mul(radius, sine),
                                d, tile + i);
        }
        const int64_t start = 2 * done - skip;  // Of the tile, in `out`.
        const int64_t begin = std::max<int64_t>(start, 0);
        const int64_t end = std::min(start + 2 * pairs, count);
        std::copy(tile + (begin - start), tile + (end - start), out + begin);
      });
}

// Integers from `low` to `low + span`, inclusive and wrapping around. T is
// unsigned; signed types have the same bits. Unless T has 64 bits, `span` is
// below 2^32.
template <typename T>
void FillIntegers(const uint32_t* key, uint64_t first, int64_t count,
                  uint64_t low, uint64_t span, T* out) {
  constexpr bool kLong = sizeof(T) == 8;
  using Word = std::conditional_t<kLong, uint64_t, uint32_t>;
  using Wide = std::conditional_t<kLong, unsigned __int128, uint64_t>;
  constexpr int kWords = sizeof(Word) / 2, kWidth = 8 * sizeof(Word);
  philox::ForEachTile<kWords>(
      key, first, count,
      [=](const uint32_t* words, int64_t done, int64_t size) HWY_ATTR {
        const Wide range = Wide{static_cast<Word>(span)} + 1;
        T* const to = out + done;
        for (int64_t i = 0; i < size; ++i) {
          Word x[2];
          std::memcpy(x, words + i * kWords, sizeof(x));
          const Wide high = x[1] * range + (x[0] * range >> kWidth);
          to[i] = static_cast<T>(low + (high >> kWidth));
        }
      });
}

}  // namespace jax_ext::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // JAXLIB_EXT_CPU_PRIMS_PHILOX_INL_H_
