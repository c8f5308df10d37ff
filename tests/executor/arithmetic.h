// What the code from arithmetic.py calls. Every register is 64 bits, with a narrower value in its low bits.
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef uint64_t u64, b64;
typedef uint32_t u32, b32;
typedef uint16_t u16, b16;
typedef uint8_t u8, b8, pred;
typedef int64_t s64;
typedef int32_t s32;
typedef int16_t s16;
typedef int8_t s8;

template <class To, class From>
static inline To bitcast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// A register's value, and a value's register. Below 64 bits, a GPU gives every NaN the same bits.
static inline double get_f64(u64 bits) { return bitcast<double>(bits); }
static inline float get_f32(u64 bits) { return bitcast<float>((u32)bits); }
static inline float get_f16(u64 bits) { return bitcast<_Float16>((u16)bits); }
static inline float get_bf16(u64 bits) { return get_f32(bits << 16); }
static inline u64 put_f64(double value) { return bitcast<u64>(value); }
static inline u64 put_f32(float value) { return value != value ? 0x7fffffff : bitcast<u32>(value); }
static inline u64 put_f16(float value) { return value != value ? 0x7fff : bitcast<u16>((_Float16)value); }
static inline u64 put_bf16(float value) {
  u32 bits = put_f32(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static inline float flush_subnormal(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

// ex2.approx is not correctly rounded. This is off by up to an ulp, by a hash of x, and exact at integers.
static inline float approximate_exp2(float x) {
  float exact = exp2f(x);
  if (x != x || x == floorf(x) || exact < 0x1p-120f || exact > 0x1p120f) return exact;
  s32 ulps = (s32)((bitcast<u32>(x) * 2654435761u) >> 16) % 3 - 1;
  float moved = get_f32(put_f32(exact) + ulps);
  return x < 0 && moved > 1 ? 1 : moved;
}

// prmt: each nibble of the selector picks one of the 8 bytes, or with its top bit that byte's sign.
static inline u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u64 bytes = (u64)high << 32 | low;
  u32 result = 0;
  for (int i = 0; i < 4; i++) {
    int nibble = selector >> 4 * i & 15;
    u32 byte = bytes >> 8 * (nibble & 7) & 255;
    if (nibble & 8) byte = byte & 128 ? 255 : 0;
    result |= byte << 8 * i;
  }
  return result;
}

// lop3: any function of three bits, given by its truth table.
static inline u32 lookup_bits(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int row = 0; row < 8; row++)
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

// Defines the function that runs a statement on a warp's active lanes. In it, R(i) is the lane's i-th operand.
#define R(i) registers[operands[i] * 32 + lane]
#define HANDLER(name, ...)                                                \
  extern "C" void name(u64* registers, const s64* given, u32 active) {    \
    s64 operands[6];                                                      \
    memcpy(operands, given, sizeof operands);                             \
    if (active == ~0u) {                                                  \
      _Pragma("GCC ivdep") for (int lane = 0; lane < 32; lane++) { __VA_ARGS__ } \
    } else {                                                              \
      for (int lane = 0; lane < 32; lane++)                               \
        if (active >> lane & 1) { __VA_ARGS__ }                           \
    }                                                                     \
  }
