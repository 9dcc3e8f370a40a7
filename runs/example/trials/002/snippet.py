import ctypes, struct, torch

lib, LONG = library.cdll, ctypes.c_long
lib.root_misses.restype = lib.find_root_form.restype = LONG
def misses(form, first, stride, count):
    return lib.root_misses(LONG(form), LONG(first), LONG(stride), LONG(count))
print("form found", lib.find_root_form())
counts = [misses(form, 127 << 23, 17, 983040) for form in range(16)]
print("misses of 983040 in [1, 4), by form", counts)
best = counts.index(min(counts))
print("best", best, "misses in all of [1, 4)", misses(best, 127 << 23, 1, 1 << 24))
print("by exponent, of 8192", [(e, misses(best, e << 23, 1023, 8192)) for e in (3, 10, 20, 27, 28, 60, 127, 128, 200, 226, 250)])

for part in range(8):
    x = (torch.arange(1 << 19, dtype=torch.int32) * 4 + (0x3f800001 + (part << 21))).view(torch.float32)
    got, exact = x.sqrt(), x.double().sqrt()
    error = (got.double() - exact) * 2**23
    print("from", round(float(x[0]), 2), "error min, mean, max", *[round(float(v), 3) for v in (error.min(), error.mean(), error.max())],
          "not nearest", round(float((got != exact.float()).float().mean()), 3))

def run_update(ts, size):
    table = bytearray(struct.pack("q", 1)) + struct.pack("5P2qd7f2h", *[t.data_ptr() for t in ts], 0, size, 0, 0.3, -1e-4, 0.01, 0.999999, 0.1, 0.999, 0.001, 1e-8, 4, 0)
    table += bytes(10088 - len(table))
    update_all(torch.frombuffer(table, dtype=torch.uint8))
x = torch.rand(1 << 16) * 3 + 1
for size in (1 << 15, 1 << 23):
    ts = [x.repeat(128)[:size].clone() for _ in range(4)]
    dense = ms(run_update, ts, size)
    for t in ts[1:]: t.zero_()
    print("update ns per 16, size", size, "dense", round(dense * 16e6 / size, 2), "zero state", round(ms(run_update, ts, size) * 16e6 / size, 2))
