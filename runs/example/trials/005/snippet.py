import ctypes, re, torch
from pathlib import Path

print("works", PACKED_WORKS, "own gelu", OWN_GELU, "misses", gelu_misses())
x = torch.randn(680, 1536)
y = torch.zeros_like(x)
print("gelu ms: kit", ms(lambda: packed_gelu(packed_call(x.numel(), False, [0] * 16, x, y))), "aten", ms(lambda: aten.gelu(x, out=y)))
own_lib = Library(r'''
#include "kit.h"
typedef float Sixteen __attribute__((vector_size(64)));
extern "C" void by_stream(float* p, long n) {
  for (long i = 0; i < n; i += 16) __builtin_ia32_movntps512(p + i, Sixteen{});
  __builtin_ia32_sfence();
}
extern "C" void by_memset(float* p, long n) { __builtin_memset(p, 0, 4 * n); }
''')
big = [torch.ones(30522, 384) for _ in range(3)]
print("zeroing ms: aten", ms(lambda: [t.zero_() for t in big]) / 3)
for name in ("by_stream", "by_memset"):
    f = getattr(own_lib.cdll, name)
    print(name, ms(lambda: [f(ctypes.c_void_p(t.data_ptr()), ctypes.c_long(t.numel())) for t in big]) / 3)
text = Path(__file__).with_name("bertforsequenceclassification_kit.h").read_text()
first, last = text.find("gelu_onednn"), text.rfind("gelu_onednn_backward")
print(re.sub(r"\n +", "\n", text[max(first - 2500, 0):last + 1200])[-6000:])
