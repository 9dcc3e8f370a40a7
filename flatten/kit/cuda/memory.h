// Loads and stores of N elements at once. The kit includes no header, so that NVRTC needs no toolkit.

#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#define STRIDED(i, begin, end, step) _Pragma("unroll 4") for (int i = (begin); i < (end); i += (step))
#define INF __uint_as_float(0x7f800000)

using i64 = long long;
struct bf16 { unsigned short bits; };
struct f16 { unsigned short bits; };

DEVICE float round_f16(float x) { return f16_value(f16_bits(x)); }

DEVICE float widen(float x) { return x; }
DEVICE float widen(bf16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
DEVICE float widen(f16 x) { return f16_value(x.bits); }
DEVICE float widen(bool x) { return x; }
DEVICE i64 widen(i64 x) { return x; }

DEVICE void narrow(float& to, float x) { to = x; }
DEVICE void narrow(bf16& to, float x) { to.bits = __float_as_uint(round_bf16(x)) >> 16; }
DEVICE void narrow(f16& to, float x) { to.bits = f16_bits(x); }
DEVICE void narrow(i64& to, float x) { to = x; }

template <int N> struct Floats {
  float lanes[N];
  DEVICE float& operator[](int i) { return lanes[i]; }
  DEVICE float operator[](int i) const { return lanes[i]; }
};

template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Packed { T lanes[N]; };

// The address must be a multiple of N elements.
template <int N, class T> DEVICE Floats<N> load(const T* from) {
  const Packed<T, N> packed = *(const Packed<T, N>*)from;
  Floats<N> values;
  UNROLLED(i, N) values[i] = widen(packed.lanes[i]);
  return values;
}

template <int N, class T> DEVICE void store(T* to, Floats<N> values) {
  Packed<T, N> packed;
  UNROLLED(i, N) narrow(packed.lanes[i], values[i]);
  *(Packed<T, N>*)to = packed;
}

// The same at any address, with `step` elements from one to the next.
template <int N, class T> DEVICE Floats<N> gather(const T* from, i64 step) {
  Floats<N> values;
  UNROLLED(i, N) values[i] = widen(from[i * step]);
  return values;
}

template <int N, class T> DEVICE void scatter(T* to, i64 step, Floats<N> values) {
  UNROLLED(i, N) narrow(to[i * step], values[i]);
}
