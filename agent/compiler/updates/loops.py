"""The kernels that take each element of an optimizer's tensors through the formulas, in one pass."""

from agent.compiler.updates.formulas import TYPES
from flatten.store.update import Update

CHUNK = 8192
"""The elements of one parameter that a block of CUDA threads, or one turn of a CPU's thread, updates."""
THREADS = 256

_ROOTS_ON_A_CPU = """\
// ATen takes those of floats from MKL where it has that, and MKL's are not always the nearest float.
template <class T> inline void take_roots(float* values, int count) {
  static auto* of_mkl = torch_symbol<void(int, const float*, float*, long long)>("vmsSqrt");
  static auto* set_own_threads = torch_symbol<int(int)>("MKL_Set_Num_Threads_Local");
  const long long accurately_with_denormals_and_no_errors = 0x2 | 0x140000 | 0x100;
  if (sizeof(T) == 4 && of_mkl && set_own_threads) {
    const int threads = set_own_threads(1);  // or each call would start a parallel region
    of_mkl(count, values, values, accurately_with_denormals_and_no_errors);
    set_own_threads(threads);
  } else {
    FOR(i, 0, count) values[i] = __builtin_sqrtf(values[i]);
  }
}

"""

_ON_A_CPU = """\
template <class T> inline void update_chunk(const UpdateRow row, long begin, const T* clip) {{
  constexpr int VECTORS = 256 / LANES;
  const float factor = clip ? float(*clip) : 1;
  const bool writes_grad = factor != 1 || row.flags & KEEPS_GRAD;
  for (const long end = least(begin + {chunk}, row.count); begin < end; begin += VECTORS * LANES) {{
    const int vectors = least(VECTORS, pieces(end - begin, LANES));
    UpdateValues values[VECTORS];
    vec passed[VECTORS];
    for (int n = 0; n < vectors; ++n) {{
      const long at = begin + n * LANES;
      auto get = [&](void* from) {{ return from ? load((const T*)from + at, end - at) : vec{{}}; }};
      auto put = [&](void* to, vec x) {{ if (to) store((T*)to + at, x, end - at); }};
      UpdateValues x = {{get(row.param), get(row.grad), get(row.first), get(row.second), get(row.highest)}};
      passed[n] = begin_update<T>(row, x, decayed<T>(row, x, factor != 1, factor));
      if (writes_grad) put(row.grad, x.grad);
      put(row.first, x.first), put(row.second, x.second), put(row.highest, x.highest);
      values[n].param = x.param, values[n].first = x.first;
    }}{roots}
    for (int n = 0; n < vectors; ++n) {{
      const long ahead = begin + (VECTORS + n) * LANES;  // memory has nothing else to do while these are divided
      __builtin_prefetch((T*)row.param + ahead), __builtin_prefetch((T*)row.grad + ahead);
      if (row.first) __builtin_prefetch((T*)row.first + ahead);
      if (row.second) __builtin_prefetch((T*)row.second + ahead);
      end_update<T>(row, values[n], passed[n]);
      store((T*)row.param + begin + n * LANES, values[n].param, end - begin - n * LANES);
    }}
  }}
}}

extern "C" void {name}(const UpdateHead* head) {{
  const UpdateRow& last = ((const UpdateRow*)(head + 1))[head->rows - 1];
  parallel(0, last.first_chunk + pieces(last.count, {chunk}), 4, [&](long begin, long end) {{
    for (long chunk = begin; chunk < end; ++chunk) {{
      const UpdateRow& row = row_of_chunk(head, chunk);
      const long at = (chunk - row.first_chunk) * {chunk};
{calls}
    }}
  }});
}}"""

_ON_A_GPU = """\
template <class T, int N> DEVICE void update_at(const UpdateRow& row, i64 at, float factor) {{
  auto get = [&](void* from) {{ return from ? load<N>((const T*)from + at) : Floats<N>{{}}; }};
  auto put = [&](void* to, Floats<N> x) {{ if (to) store((T*)to + at, x); }};
  Floats<N> param = get(row.param), grad = get(row.grad), first = get(row.first), second = get(row.second);
  Floats<N> highest = get(row.highest);
  UNROLLED(i, N) {{
    UpdateValues x = {{param[i], grad[i], first[i], second[i], highest[i]}};
    end_update<T>(row, x, {root}(begin_update<T>(row, x, decayed<T>(row, x, factor != 1, factor))));
    param[i] = x.param, grad[i] = x.grad, first[i] = x.first, second[i] = x.second, highest[i] = x.highest;
  }}
  if (factor != 1 || row.flags & KEEPS_GRAD) put(row.grad, grad);
  put(row.param, param), put(row.first, first), put(row.second, second), put(row.highest, highest);
}}

template <class T> DEVICE void update_chunk(const UpdateRow row, i64 begin, const T* clip) {{
  constexpr int N = 16 / sizeof(T);
  const float factor = clip ? widen(*clip) : 1;
  const i64 addresses = i64(row.param) | i64(row.grad) | i64(row.first) | i64(row.second) | i64(row.highest);
  const int count = row.count - begin < {chunk} ? row.count - begin : {chunk};
  const int in_vectors = addresses % 16 ? 0 : count / N * N;
  for (int i = threadIdx.x * N; i < in_vectors; i += {threads} * N) update_at<T, N>(row, begin + i, factor);
  for (int i = in_vectors + threadIdx.x; i < count; i += {threads}) update_at<T, 1>(row, begin + i, factor);
}}

KERNEL({threads}) {name}(const UpdateHead* head) {{
  const UpdateRow& row = row_of_chunk(head, blockIdx.x);
  const i64 at = (blockIdx.x - row.first_chunk) * {chunk};
{calls}
}}"""

MEASURE_ON_A_CPU = """\
// ATen's norm has eight running sums of squares. It adds those in order, and then the squares that are left over.
template <bool UNSCALES> inline float norm_of(float* grad, long count, float factor, float& spoilt) {{
  narrow::vec sums = {{}}, zeros = {{}};
  auto next = [&](long at, long lanes) {{
    const narrow::vec x = narrow::load(grad + at, lanes);
    if (!UNSCALES) return x;
    zeros += x * 0;  // a NaN after an inf or a NaN
    narrow::store(grad + at, x * factor, lanes);
    return x * factor;
  }};
  const long whole = count / 8 * 8, left = count - whole;
  for (long at = 0; at < whole; at += 8) sums += square(next(at, 8));
  const narrow::vec rest = next(whole, left);
  float sum = sums[0];
  for (int lane = 1; lane < 8; ++lane) sum += sums[lane];
  for (int i = 0; i < left; ++i) sum = i < left / 4 * 4 ? sum + square(rest[i]) : __builtin_fmaf(rest[i], rest[i], sum);
  spoilt = narrow::sum_lanes(zeros) != 0;
  return count == 1 ? __builtin_fabsf(rest[0]) : __builtin_sqrtf(sum);
}}

// The table has the number of gradients, the address of the inverse scale or 0, and each gradient's address and size.
extern "C" void {name}(const long* table, float* norms, float* found_inf) {{
  const float* factor = (const float*)table[1];
  Scratch flags(4 * table[0]);
  parallel(0, table[0], 1, [&](long begin, long end) {{
    for (long n = begin; n < end; ++n) {{
      auto* norm = factor ? norm_of<true> : norm_of<false>;
      norms[n] = norm((float*)table[2 + 2 * n], table[3 + 2 * n], factor ? *factor : 1, flags.at()[n]);
    }}
  }});
  *found_inf = 0;
  for (long n = 0; n < table[0]; ++n) *found_inf = flags.at()[n] ? 1 : *found_inf;
}}"""


def update_kernel(update: Update, device_type: str, name: str) -> str:
    """A row's `type` is the place of its dtype among the update's."""
    types = [TYPES[device_type][dtype] for dtype in update.dtypes]
    calls = [f"update_chunk(row, at, (const {each}*)head->clip);" for each in types]
    if len(calls) > 1:
        calls = [f"if (row.type == {number}) {call}" for number, call in enumerate(calls)]
    has_roots, words = update.algorithm != "SGD", {"name": name, "chunk": CHUNK, "threads": THREADS}
    if device_type == "cuda":
        return _ON_A_GPU.format(**words, calls="\n".join(f"  {x}" for x in calls), root="sqrtf" if has_roots else "")
    roots = "\n    take_roots<T>((float*)passed, vectors * LANES);" if has_roots else ""
    kernel = _ON_A_CPU.format(**words, calls="\n".join(f"      {x}" for x in calls), roots=roots)
    return _ROOTS_ON_A_CPU + kernel if has_roots else kernel
