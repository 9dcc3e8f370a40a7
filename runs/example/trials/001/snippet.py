import ctypes, time, struct, torch
from pathlib import Path

SRC = PACKED_SOURCE + r'''
namespace bn {
template <int R, int V, int PF, int RS, int KS>
__attribute__((noinline)) void tile(const float* a, const float* b, long k, float* c, long ldc, const float* init, long ldi) {
  vec acc[R][V];
#pragma GCC unroll 12
  for (int i = 0; i < R; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < V; ++j) { acc[i][j] = vec{}; __builtin_prefetch(c + i * ldc + 16 * j); }
  }
#pragma GCC unroll 4
  for (long t = 0; t < k; ++t) {
    vec w[V];
#pragma GCC unroll 4
    for (int j = 0; j < V; ++j) { w[j] = load(b + 16 * j); if (PF) __builtin_prefetch(b + 16 * (V * PF + j)); }
#pragma GCC unroll 12
    for (int i = 0; i < R; ++i) {
      const vec s = splat(a[i * RS]);
#pragma GCC unroll 4
      for (int j = 0; j < V; ++j) acc[i][j] = fma(s, w[j], acc[i][j]);
    }
    a += KS, b += 16 * V;
  }
#pragma GCC unroll 12
  for (int i = 0; i < R; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < V; ++j) store(c + i * ldc + 16 * j, load(init + i * ldi + 16 * j) + acc[i][j]);
  }
}
template <int V, int NC> inline void pack(const float* b, long ldb, long kb, float* to) {
  for (long t = 0; t < kb; ++t)
    for (long p = 0; p < NC / (16 * V); ++p) {
#pragma GCC unroll 4
      for (int j = 0; j < V; ++j) {
        if (t + 6 < kb) __builtin_prefetch(b + (t + 6) * ldb + 16 * (V * p + j), 0, 2);
        store(to + ((p * kb + t) * V + j) * 16, load(b + t * ldb + 16 * (V * p + j)));
      }
    }
}
// MC rows stay while the panels pass; KC terms are packed at a time
template <int R, int V, int PF, int MC, int KC, int K>
void rowk(long m, long n, const float* a, const float* w, float* c) {
  constexpr long W = 16 * V, NP = 384 / W;
  Scratch scratch(384 * 400 * 4);
  float* panels = scratch.at(0);
  for (long n0 = 0; n0 < n; n0 += 384)
    for (long k1 = 0; k1 < K; k1 += KC) {
      pack<V, 384>(w + k1 * n + n0, n, KC, panels);
      for (long i0 = 0; i0 < m; i0 += MC) {
        long ahead = 0;
        for (long p = 0; p < NP; ++p)
          for (long k0 = 0; k0 < KC; k0 += 192)
            for (long i = i0; i < i0 + MC; i += R) {
              for (long u = 0; u < (R + NP - 1) / NP && ahead < MC * (KC / 192) && i0 + MC < m; ++u, ++ahead)
                for (long t = 0; t < 192; t += 16) __builtin_prefetch(a + (i0 + MC + ahead / (KC / 192)) * K + k1 + ahead % (KC / 192) * 192 + t, 0, 2);
              float* to = c + i * n + n0 + W * p;
              tile<R, V, PF, K, 1>(a + i * K + k1 + k0, panels + (p * KC + k0) * W, 192, to, n, k1 + k0 ? to : pk::NOUGHT, k1 + k0 ? n : 0);
            }
      }
    }
}
template <int R, int V, int PF, int MC, int KC>
void row(long m, long n, long k, const float* a, const float* w, float* c) {
  if (k == 384) rowk<R, V, PF, MC, KC, 384>(m, n, a, w, c); else rowk<R, V, PF, MC, KC, 1536>(m, n, a, w, c);
}
// dy is packed once in strips of 48; G terms and NC columns of x are packed at a time; blocks of 96
template <int R, int V, int PF, int NC, int G, int BSTAYS>
void dw(long count, long m, long n, const float* dy, const float* x, float* c) {
  constexpr long W = 16 * V, NP = NC / W;
  Scratch scratch((672 * 1536 + 700 * 384) * 4);
  float* strips = scratch.at(0);
  float* panels = strips + 672 * 1536;
  for (long g0 = 0; g0 < count; g0 += G) {
    const long gb = pk::lesser(G, count - g0);
    for (long m0 = 0; m0 < m; m0 += 384) pack<3, 384>(dy + g0 * m + m0, m, gb, strips + m0 * gb);
    for (long n0 = 0; n0 < n; n0 += NC) {
      pack<V, NC>(x + g0 * n + n0, n, gb, panels);
      for (long m0 = 0; m0 < m; m0 += 48)
        for (long r = 0; r < gb; r += 96) {
          const float* a = strips + m0 * gb + r * 48;
          constexpr long COUNT = NP * (48 / R), SHARE = (288 + COUNT - 1) / COUNT;
          for (long u = 0; u < COUNT; ++u) {
            const long p = BSTAYS ? u / (48 / R) : u % NP, i = R * (BSTAYS ? u % (48 / R) : u / NP);
            for (long t = 0; t < SHARE; ++t) __builtin_prefetch(a + 96 * 48 + (u * SHARE + t) * 16, 0, 2);
            float* to = c + (m0 + i) * n + n0 + W * p;
            tile<R, V, PF, 1, 48>(a + i, panels + (p * gb + r) * W, 96, to, n, g0 + r ? to : pk::NOUGHT, g0 + r ? n : 0);
          }
        }
    }
  }
}
}
#define ARGS long m, long n, long k, const float* a, const float* b, float* c
extern "C" void r_now(ARGS) { pk::row_product(84, m, n, k, a, b, nullptr, c); }
extern "C" void r_now_y(ARGS) { pk::row_product(84, m, n, k, a, b, b, c); }
extern "C" void w_now(ARGS) { int pos[672]; for (int i = 0; i < 672; ++i) pos[i] = 2 * i; pk::weight_product(84, m, pos, n, k, a, b, c); }
extern "C" void orders(long* o) {
  o[0] = pk::y_order(86, 384, 384).length(384); o[1] = pk::y_order(86, 384, 1536).length(1536);
  o[2] = pk::dx_order(86, 384, 384).length(384); o[3] = pk::dx_order(86, 384, 1536).length(1536);
  o[4] = pk::dw_order(86, 384, 384).length(1376); o[5] = pk::dw_order(86, 384, 1536).length(1376);
}
'''
RS = [(6,4,0,6,192),(6,4,8,6,192),(6,4,0,6,384),(6,4,8,6,384),(6,4,0,48,192),(8,3,0,8,192),(8,3,8,8,384),(8,3,0,48,192),(8,3,0,48,384),(12,2,0,12,192),(12,2,0,48,192),(12,2,0,96,384)]
WS = [(6,4,0,384,96,1),(6,4,0,384,288,0),(6,4,0,384,288,1),(6,4,8,384,384,0),(6,4,0,192,672,1),(6,4,0,128,672,1),(8,3,0,384,288,1),(8,3,0,192,672,1),(8,3,8,192,672,0),(12,2,0,192,672,1)]
names = ["r_now", "r_now_y"]
for v in RS:
    name = "r_" + "_".join(map(str, v)); names.append(name)
    SRC += 'extern "C" void %s(ARGS) { bn::row<%s>(m, n, k, a, b, c); }\n' % (name, ",".join(map(str, v)))
names.append("w_now")
for v in WS:
    name = "w_" + "_".join(map(str, v)); names.append(name)
    SRC += 'extern "C" void %s(ARGS) { bn::dw<%s>(m, n, k, a, b, c); }\n' % (name, ",".join(map(str, v)))
own_lib = Library(SRC)
lib = own_lib.cdll
LONG, PTR = ctypes.c_long, ctypes.c_void_p
o = torch.zeros(6, dtype=torch.int64); lib.orders(PTR(o.data_ptr())); print("blocks y, dx, dw", o.tolist())
seed = torch.randn(672 * 1536)
pool = [seed.clone() for _ in range(16)]
outs = [seed.clone() for _ in range(8)]
shapes = [(384, 384), (1536, 384), (384, 1536)]
times, turn = {}, 0
for rep in range(5):
    for name in names:
        f = getattr(lib, name)
        for n, k in shapes:
            turn += 1
            args = (LONG(672), LONG(n), LONG(k), PTR(pool[2 * turn % 16].data_ptr()), PTR(pool[(2 * turn + 1) % 16].data_ptr()), PTR(outs[turn % 8].data_ptr()))
            t = time.perf_counter(); f(*args); times.setdefault((name, n, k), []).append(time.perf_counter() - t)
print("GFLOPS best/median for", shapes)
for name in names:
    print(name, *["%d/%d" % tuple(2 * 672 * n * k / sorted(times[name, n, k])[i] / 1e9 for i in (0, 2)) for n, k in shapes])
del pool, outs

wrong, far = 0, 0.0
for part in range(16):
    x = (torch.arange(1 << 20, dtype=torch.int32) + (0x3f800000 + (part << 20))).view(torch.float32)
    got, exact = x.sqrt(), x.double().sqrt()
    wrong += int((got != exact.float()).sum()); far = max(far, float((got.double() - exact).abs().max()) * 2**23)
print("sqrt: share not nearest", wrong / 2**24, "worst ulps", far)
x = torch.rand(1 << 16) * 3 + 1
print("scales exactly:", [(e, bool(torch.equal((x * 4.0**e).sqrt(), x.sqrt() * 2.0**e))) for e in (-62, -55, -45, -30, -10, 20, 60)])
y = torch.empty_like(x)
for label, z in (("normal", x), ("zero", x * 0), ("denormal", x * 1e-40)):
    print("sqrt ns per 16,", label, round(ms(lambda: torch.sqrt(z, out=y)) * 1e6 / 4096, 2))

def run_update(ts, size):
    table = bytearray(struct.pack("q", 1)) + struct.pack("5P2qd7f2h", *[t.data_ptr() for t in ts], 0, size, 0, 0.3, -1e-4, 0.01, 0.999999, 0.1, 0.999, 0.001, 1e-8, 4, 0)
    table += bytes(10088 - len(table))
    update_all(torch.frombuffer(table, dtype=torch.uint8))
for size in (1 << 15, 1 << 23):
    ts = [x.repeat(128)[:size].clone() for _ in range(4)]
    a = ms(run_update, ts, size)
    for t in ts[1:]: t.zero_()
    print("update ns per 16, size", size, "dense", round(a * 16e6 / size, 2), "zero state", round(ms(run_update, ts, size) * 16e6 / size, 2))
print("in-place add ns per 16", round(ms(lambda: ts[0].add_(ts[1])) * 16e6 / size, 2))
text = Path(__file__).with_name("bertforsequenceclassification_kit.py").read_text()
at = text.find("def require_small")
print(text[at:at + 2200])
