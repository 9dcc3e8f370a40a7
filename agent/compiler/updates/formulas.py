"""One element's update. Each of torch's ops rounds its result to T, and so does each function here."""

from typing import NamedTuple

from flatstep.files.update import Update

TYPES = {
    "cpu": {"float32": "float", "bfloat16": "bf16"},
    "cuda": {"float32": "float", "bfloat16": "bf16", "float16": "f16"},
}
FLAG_BITS = {"maximize": 1, "decays_grad": 2, "decays_param": 4, "nesterov": 8, "keeps_grad": 16}


class _Numerics(NamedTuple):
    """Formulas in the values x, a and b, and the number s."""

    times: str
    over: str
    plus: str
    addcmul: str
    addcdiv: str


_ON_A_CPU = _Numerics("x * s", "x / float(s)", "x + rounded_to<T>(spread(s))", "muladd(s * a, b, x)", "x + s * a / b")
_ON_A_GPU = _Numerics(
    "x * s", "x / float(s)", "x + s", "s == 1 ? muladd(a, b, x) : muladd(s, a * b, x)", "muladd(s, a / b, x)"
)
# By the device, and by whether the ops are foreach ones.
_NUMERICS = {
    ("cpu", False): _ON_A_CPU,
    ("cpu", True): _ON_A_CPU._replace(times="x * rounded_to<T>(spread(s))"),
    ("cuda", False): _ON_A_GPU._replace(over="x * float(1 / s)"),
    ("cuda", True): _ON_A_GPU,
}

_LANES = {
    "cpu": """\
using Lanes = vec;
inline vec spread(float s) { return splat(s); }
inline vec muladd(vec a, vec b, vec c) { return fma(a, b, c); }
template <class T> inline vec rounded_to(vec x) {
  const uvec bits = (uvec)x;  // a NaN that comes of bf16 values has no low bits, so it stays one
  return sizeof(T) == 4 ? x : (vec)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}""",
    "cuda": """\
using Lanes = float;
DEVICE float spread(float s) { return s; }
DEVICE float muladd(float a, float b, float c) { return fmaf(a, b, c); }
template <class T> DEVICE float rounded_to(float x) {
  T narrowed;
  narrow(narrowed, x);
  return widen(narrowed);
}""",
}

_OPS = """\
// ATen's ops on tensors of T, with a number s.
template <class T> {inline} Lanes op_mul(Lanes x, float s) {{ return rounded_to<T>({times}); }}
template <class T> {inline} Lanes op_add(Lanes x, Lanes a, float s) {{
  return rounded_to<T>(muladd(spread(s), a, x));
}}"""

_OPS_OF_ADAM = """\
template <class T> {inline} Lanes op_div(Lanes x, double s) {{ return rounded_to<T>({over}); }}
template <class T> {inline} Lanes op_shift(Lanes x, float s) {{ return rounded_to<T>({plus}); }}
template <class T> {inline} Lanes op_addcmul(Lanes x, Lanes a, Lanes b, float s) {{ return rounded_to<T>({addcmul}); }}
template <class T> {inline} Lanes op_addcdiv(Lanes x, Lanes a, Lanes b, float s) {{ return rounded_to<T>({addcdiv}); }}
template <class T> {inline} Lanes op_lerp(Lanes x, Lanes a, float s) {{
  return rounded_to<T>(-0.5f < s && s < 0.5f ? muladd(spread(s), a - x, x) : muladd(spread(s - 1), a - x, a));
}}"""

_TABLE = """\
// The table is a head, and then a row for each parameter. State that the optimizer does not have is null.
struct UpdateHead {{ long long rows; }};
struct UpdateRow {{
  void *param, *grad, *first, *second, *highest;
  long long count, first_chunk;
  double correction;
  float step_size, decay, shrink, first_weight, beta, second_weight, eps;
  short flags, type;
}};
enum UpdateFlag {{ {flags} }};
struct UpdateValues {{ Lanes param, grad, first, second, highest; }};

{inline} const UpdateRow& row_of_chunk(const UpdateHead* head, long long chunk) {{
  const UpdateRow* rows = (const UpdateRow*)(head + 1);
  int low = 0, high = head->rows;
  while (high - low > 1) {{
    const int middle = (low + high) / 2;
    if (rows[middle].first_chunk <= chunk) low = middle;
    else high = middle;
  }}
  return rows[low];
}}

// Applies the weight decay, and returns the gradient that the optimizer goes by.
template <class T> {inline} Lanes decayed(const UpdateRow& row, UpdateValues& x) {{
  const Lanes grad = row.flags & MAXIMIZE ? -x.grad : x.grad;
  if (row.flags & DECAYS_PARAM) x.param = op_mul<T>(x.param, row.shrink);
  return row.flags & DECAYS_GRAD ? op_add<T>(grad, x.param, row.decay) : grad;
}}"""

_ADAM = """\
// All before the square root. Returns its argument.
template <class T> {inline} Lanes begin_update(const UpdateRow& row, UpdateValues& x, Lanes grad) {{
  x.first = op_lerp<T>(x.first, grad, row.first_weight);
  x.second = op_addcmul<T>(op_mul<T>(x.second, row.beta), grad, grad, row.second_weight);
  if (!row.highest) return x.second;
  return x.highest = (x.highest > x.second) | (x.highest != x.highest) ? x.highest : x.second;
}}

template <class T> {inline} void end_update(const UpdateRow& row, UpdateValues& x, Lanes root) {{
  const Lanes divisor = op_shift<T>(op_div<T>(rounded_to<T>(root), row.correction), row.eps);
  x.param = op_addcdiv<T>(x.param, x.first, divisor, row.step_size);
}}"""

_SGD = """\
// Returns the direction of the step.
template <class T> {inline} Lanes begin_update(const UpdateRow& row, UpdateValues& x, Lanes grad) {{
  if (!row.first) return grad;
  x.first = op_add<T>(op_mul<T>(x.first, row.beta), grad, row.first_weight);
  grad = row.flags & NESTEROV ? op_add<T>(grad, x.first, row.beta) : x.first;
  if (row.flags & KEEPS_GRAD) x.grad = grad;
  return grad;
}}

template <class T> {inline} void end_update(const UpdateRow& row, UpdateValues& x, Lanes direction) {{
  x.param = op_add<T>(x.param, direction, row.step_size);
}}"""


def why_not(update: Update, device_type: str) -> str | None:
    if unknown := set(update.dtypes) - TYPES[device_type].keys():
        return f"there is no kernel for parameters of {min(unknown)} on this device"
    adds = update.algorithm == "SGD"
    adds |= any("weight_decay" in x.flags and "decoupled_weight_decay" not in x.flags for x in update.groups)
    if adds and device_type == "cpu" and "bfloat16" in update.dtypes:
        return "on a CPU, how ATen rounds an addition of bfloat16 with a factor depends on the element's place"
    return None


def formulas(update: Update, device_type: str) -> str:
    is_sgd = update.algorithm == "SGD"
    flags = ", ".join(f"{name.upper()} = {bit}" for name, bit in FLAG_BITS.items())
    words = {"inline": "inline" if device_type == "cpu" else "DEVICE", "flags": flags}
    text = "\n\n".join([_OPS if is_sgd else f"{_OPS}\n{_OPS_OF_ADAM}", _TABLE, _SGD if is_sgd else _ADAM])
    return f"{_LANES[device_type]}\n\n{text.format(**words, **_NUMERICS[device_type, update.foreach]._asdict())}"
