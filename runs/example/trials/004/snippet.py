import ctypes, re, time, torch
from pathlib import Path

SRC = PACKED_SOURCE + r'''
#define ARGS long m, long n, long k, const float* a, const float* b, float* c
#define POS int pos[672]; for (int i = 0; i < 672; ++i) pos[i] = 2 * i;
static float bench_flag;
extern "C" void dx_old(ARGS) { pk::plain_row_product(84, m, n, k, a, b, nullptr, c); }
extern "C" void y_old(ARGS) { pk::plain_row_product(84, m, n, k, a, b, b, c, &bench_flag); }
extern "C" void dw_old(ARGS) { POS pk::plain_weight_product(84, m, pos, n, k, a, b, c); }
'''
names = []
for kind, is_y in (("dx", "false"), ("y", "true")):
    names.append(kind + "_old")
    for v in ((3, 1, 8), (3, 1, 0), (3, 0, 8), (6, 0, 8), (6, 0, 0), (6, 1, 8)):
        name = kind + "_%d_%d_%d" % v
        names.append(name)
        SRC += 'extern "C" void %s(ARGS) { pk::rows_by_shape<%s, %d, %s, %d>(m, n, k, a, b, b, c, &bench_flag); }\n' % (name, is_y, v[0], "true" if v[1] else "false", v[2])
names.append("dw_old")
for pf, stays in ((0, "false"), (8, "false"), (0, "true"), (8, "true")):
    name = "dw_%d_%s" % (pf, stays)
    names.append(name)
    SRC += 'extern "C" void %s(ARGS) { POS pk::weights_in_units<%d, %s>(84, m, pos, n, k, a, b, c); }\n' % (name, pf, stays)
own_lib = Library(SRC)
lib = own_lib.cdll
LONG, PTR = ctypes.c_long, ctypes.c_void_p
seed = torch.randn(672 * 1536)
pool = [seed.clone() for _ in range(22)]
outs = [seed.clone() for _ in range(8)]
shapes = [(384, 384), (1536, 384), (384, 1536)]
times, turn = {}, 0
for rep in range(11):
    for name in names:
        f = getattr(lib, name)
        for n, k in shapes:
            turn += 1
            args = (LONG(672), LONG(n), LONG(k), PTR(pool[2 * turn % 22].data_ptr()), PTR(pool[(2 * turn + 1) % 22].data_ptr()), PTR(outs[turn % 8].data_ptr()))
            t = time.perf_counter(); f(*args); times.setdefault((name, n, k), []).append(time.perf_counter() - t)
print("GFLOPS best/median for", shapes)
for name in names:
    print(name, *["%d/%d" % tuple(2 * 672 * n * k / sorted(times[name, n, k])[i] / 1e9 for i in (0, 5)) for n, k in shapes])
del pool, outs
print("new_matrix us", round(ms(lambda: [new_matrix(1376, 384) for _ in range(10)]) * 100, 1))

text = Path(__file__).with_name("bertforsequenceclassification_kit.h").read_text()
at, last = max(text.find("GeneratorState") - 100, 0), text.rfind("void bernoulli")
end = text.find("\n}\n", last) + 3 if last >= at else at + 4200
print(re.sub(r"\n +", "\n", text[at:end])[-4200:])
text = Path(__file__).with_name("bertforsequenceclassification_kit.py").read_text()
for key, size in (("def keep_memory", 700), ("def empty", 2000)):
    at = text.find(key)
    print("-----", text[at:at + 2 * size].replace("    ", " ")[:size] if at >= 0 else key + " not found")
