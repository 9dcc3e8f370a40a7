// The 16-bit formats. Each computes as a float, and rounds to nearest even. They need sm_80 or later.

#define DEVICE __device__ __forceinline__

// The form for pairs runs at several times the rate of the form for one, and leaves x where a float has it.
DEVICE float round_bf16(float x) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.0f));
  return __uint_as_float(pair);
}

DEVICE unsigned short f16_bits(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

DEVICE float f16_value(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
