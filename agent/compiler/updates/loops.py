"""The kernels that take each element of an optimizer's tensors through the formulas, in one pass."""

from agent.compiler.updates.formulas import TYPES
from flatstep.files.update import Update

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
template <class T> inline void update_chunk(const UpdateRow row, long begin) {{
  constexpr int VECTORS = 256 / LANES;
  for (const long end = least(begin + {chunk}, row.count); begin < end; begin += VECTORS * LANES) {{
    const int vectors = least(VECTORS, pieces(end - begin, LANES));
    UpdateValues values[VECTORS];
    vec passed[VECTORS];
    for (int n = 0; n < vectors; ++n) {{
      const long at = begin + n * LANES;
      auto get = [&](void* from) {{ return from ? load((const T*)from + at, end - at) : vec{{}}; }};
      auto put = [&](void* to, vec x) {{ if (to) store((T*)to + at, x, end - at); }};
      UpdateValues x = {{get(row.param), get(row.grad), get(row.first), get(row.second), get(row.highest)}};
      passed[n] = begin_update<T>(row, x, decayed<T>(row, x));
      if (row.flags & KEEPS_GRAD) put(row.grad, x.grad);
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
template <class T, int N> DEVICE void update_at(const UpdateRow& row, i64 at) {{
  auto get = [&](void* from) {{ return from ? load<N>((const T*)from + at) : Floats<N>{{}}; }};
  auto put = [&](void* to, Floats<N> x) {{ if (to) store((T*)to + at, x); }};
  Floats<N> param = get(row.param), grad = get(row.grad), first = get(row.first), second = get(row.second);
  Floats<N> highest = get(row.highest);
  UNROLLED(i, N) {{
    UpdateValues x = {{param[i], grad[i], first[i], second[i], highest[i]}};
    end_update<T>(row, x, {root}(begin_update<T>(row, x, decayed<T>(row, x))));
    param[i] = x.param, grad[i] = x.grad, first[i] = x.first, second[i] = x.second, highest[i] = x.highest;
  }}
  if (row.flags & KEEPS_GRAD) put(row.grad, grad);
  put(row.param, param), put(row.first, first), put(row.second, second), put(row.highest, highest);
}}

template <class T> DEVICE void update_chunk(const UpdateRow row, i64 begin) {{
  constexpr int N = 16 / sizeof(T);
  const i64 addresses = i64(row.param) | i64(row.grad) | i64(row.first) | i64(row.second) | i64(row.highest);
  const int count = row.count - begin < {chunk} ? row.count - begin : {chunk};
  const int in_vectors = addresses % 16 ? 0 : count / N * N;
  for (int i = threadIdx.x * N; i < in_vectors; i += {threads} * N) update_at<T, N>(row, begin + i);
  for (int i = in_vectors + threadIdx.x; i < count; i += {threads}) update_at<T, 1>(row, begin + i);
}}

KERNEL({threads}) {name}(const UpdateHead* head) {{
  const UpdateRow& row = row_of_chunk(head, blockIdx.x);
  const i64 at = (blockIdx.x - row.first_chunk) * {chunk};
{calls}
}}"""


def update_kernel(update: Update, device_type: str, name: str) -> str:
    """A row's `type` is the place of its dtype among the update's."""
    types = [TYPES[device_type][dtype] for dtype in update.dtypes]
    calls = [f"update_chunk<{each}>(row, at);" for each in types]
    if len(calls) > 1:
        calls = [f"if (row.type == {number}) {call}" for number, call in enumerate(calls)]
    has_roots, words = update.algorithm != "SGD", {"name": name, "chunk": CHUNK, "threads": THREADS}
    if device_type == "cuda":
        return _ON_A_GPU.format(**words, calls="\n".join(f"  {x}" for x in calls), root="sqrtf" if has_roots else "")
    roots = "\n    take_roots<T>((float*)passed, vectors * LANES);" if has_roots else ""
    kernel = _ON_A_CPU.format(**words, calls="\n".join(f"      {x}" for x in calls), roots=roots)
    return _ROOTS_ON_A_CPU + kernel if has_roots else kernel
