# MFU: 96.41% (promoted 2027-01-03 02:07, fingerprint: cpu) 2.855x: fuse the optimizer's update; clean up the graph; leave out the rows that the loss does not read;...
"""The forward and backward of bertforsequenceclassification on cpu, as ATen ops.

forward(weights, batch) returns (outputs, saved). backward(weights, batch, saved, grad_outputs) returns grads.
weights: the parameters and buffers by name; "w:cast" is autocast's cast of w. batch: the model's arguments by name.
outputs: what the model returns, by name. grad_outputs: the gradients of some of those.
grads: one gradient for each use of a weight ("w", "w#2") or of an argument ("batch:x").
A comment gives each value's dtype and shape, and its strides unless it is contiguous.
T change from call to call, within the ranges that the manifest gives.
"""

import json
import struct
from pathlib import Path

import torch

# Rank constants: the only lines that differ between ranks. Do not edit.
FORMAT = 2
RANK = 0
# End of rank constants.

aten = torch.ops.aten
HALVES = json.loads(Path(__file__).with_name("bertforsequenceclassification_manifest.json").read_bytes())["halves"]


import runpy
from pathlib import Path

Library = runpy.run_path(str(Path(__file__).with_name("bertforsequenceclassification_kit.py")))["Library"]

KERNELS = r'''
#include "kit.h"

using Lanes = vec;
inline vec spread(float s) { return splat(s); }
inline vec muladd(vec a, vec b, vec c) { return fma(a, b, c); }
template <class T> inline vec rounded_to(vec x) {
  const uvec bits = (uvec)x;  // a NaN that comes of bf16 values has no low bits, so it stays one
  return sizeof(T) == 4 ? x : (vec)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

// ATen's ops on tensors of T, with a number s.
template <class T> inline Lanes op_mul(Lanes x, float s) { return rounded_to<T>(x * s); }
template <class T> inline Lanes op_add(Lanes x, Lanes a, float s) {
  return rounded_to<T>(muladd(spread(s), a, x));
}
template <class T> inline Lanes op_div(Lanes x, double s) { return rounded_to<T>(x / float(s)); }
template <class T> inline Lanes op_shift(Lanes x, float s) { return rounded_to<T>(x + rounded_to<T>(spread(s))); }
template <class T> inline Lanes op_addcmul(Lanes x, Lanes a, Lanes b, float s) { return rounded_to<T>(muladd(s * a, b, x)); }
template <class T> inline Lanes op_addcdiv(Lanes x, Lanes a, Lanes b, float s) { return rounded_to<T>(x + s * a / b); }
template <class T> inline Lanes op_lerp(Lanes x, Lanes a, float s) {
  return rounded_to<T>(-0.5f < s && s < 0.5f ? muladd(spread(s), a - x, x) : muladd(spread(s - 1), a - x, a));
}

// The table is a head, and then a row for each parameter. State that the optimizer does not have is null.
struct UpdateHead { long long rows; };
struct UpdateRow {
  void *param, *grad, *first, *second, *highest;
  long long count, first_chunk;
  double correction;
  float step_size, decay, shrink, first_weight, beta, second_weight, eps;
  short flags, type;
};
enum UpdateFlag { MAXIMIZE = 1, DECAYS_GRAD = 2, DECAYS_PARAM = 4, NESTEROV = 8, KEEPS_GRAD = 16 };
struct UpdateValues { Lanes param, grad, first, second, highest; };

inline const UpdateRow& row_of_chunk(const UpdateHead* head, long long chunk) {
  const UpdateRow* rows = (const UpdateRow*)(head + 1);
  int low = 0, high = head->rows;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    if (rows[middle].first_chunk <= chunk) low = middle;
    else high = middle;
  }
  return rows[low];
}

// Applies the weight decay, and returns the gradient that the optimizer goes by.
template <class T> inline Lanes decayed(const UpdateRow& row, UpdateValues& x) {
  const Lanes grad = row.flags & MAXIMIZE ? -x.grad : x.grad;
  if (row.flags & DECAYS_PARAM) x.param = op_mul<T>(x.param, row.shrink);
  return row.flags & DECAYS_GRAD ? op_add<T>(grad, x.param, row.decay) : grad;
}

// All before the square root. Returns its argument.
template <class T> inline Lanes begin_update(const UpdateRow& row, UpdateValues& x, Lanes grad) {
  x.first = op_lerp<T>(x.first, grad, row.first_weight);
  x.second = op_addcmul<T>(op_mul<T>(x.second, row.beta), grad, grad, row.second_weight);
  if (!row.highest) return x.second;
  return x.highest = (x.highest > x.second) | (x.highest != x.highest) ? x.highest : x.second;
}

template <class T> inline void end_update(const UpdateRow& row, UpdateValues& x, Lanes root) {
  const Lanes divisor = op_shift<T>(op_div<T>(rounded_to<T>(root), row.correction), row.eps);
  x.param = op_addcdiv<T>(x.param, x.first, divisor, row.step_size);
}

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

template <class T> inline void update_chunk(const UpdateRow row, long begin) {
  constexpr int VECTORS = 256 / LANES;
  for (const long end = least(begin + 8192, row.count); begin < end; begin += VECTORS * LANES) {
    const int vectors = least(VECTORS, pieces(end - begin, LANES));
    UpdateValues values[VECTORS];
    vec passed[VECTORS];
    for (int n = 0; n < vectors; ++n) {
      const long at = begin + n * LANES;
      auto get = [&](void* from) { return from ? load((const T*)from + at, end - at) : vec{}; };
      auto put = [&](void* to, vec x) { if (to) store((T*)to + at, x, end - at); };
      UpdateValues x = {get(row.param), get(row.grad), get(row.first), get(row.second), get(row.highest)};
      passed[n] = begin_update<T>(row, x, decayed<T>(row, x));
      if (row.flags & KEEPS_GRAD) put(row.grad, x.grad);
      put(row.first, x.first), put(row.second, x.second), put(row.highest, x.highest);
      values[n].param = x.param, values[n].first = x.first;
    }
    take_roots<T>((float*)passed, vectors * LANES);
    for (int n = 0; n < vectors; ++n) {
      const long ahead = begin + (VECTORS + n) * LANES;  // memory has nothing else to do while these are divided
      __builtin_prefetch((T*)row.param + ahead), __builtin_prefetch((T*)row.grad + ahead);
      if (row.first) __builtin_prefetch((T*)row.first + ahead);
      if (row.second) __builtin_prefetch((T*)row.second + ahead);
      end_update<T>(row, values[n], passed[n]);
      store((T*)row.param + begin + n * LANES, values[n].param, end - begin - n * LANES);
    }
  }
}

extern "C" void update_all(const UpdateHead* head) {
  const UpdateRow& last = ((const UpdateRow*)(head + 1))[head->rows - 1];
  parallel(0, last.first_chunk + pieces(last.count, 8192), 4, [&](long begin, long end) {
    for (long chunk = begin; chunk < end; ++chunk) {
      const UpdateRow& row = row_of_chunk(head, chunk);
      const long at = (chunk - row.first_chunk) * 8192;
      update_chunk<float>(row, at);
    }
  });
}

extern "C" void fused_add(const float* __restrict in0, const float* __restrict in1, const float* __restrict in2, long T, float* __restrict out0) {
  FOR(i, 0, 16) FOR(j, 0, 384 * T) {
    out0[384 * T * i + j] = ((in0[384 * T * i + j] + in1[384 * T * i + j]) + in2[j]);
  }
}

extern "C" void fused_div_mul(const float* __restrict in0, const float* __restrict in1, long T, float* __restrict out0, float* __restrict out1) {
  FOR(i, 0, 6144 * T) {
    out0[i] = (in0[i] / 0.9f);
  }
  FOR(i, 0, 6144 * T) {
    out1[i] = (in1[i] * out0[i]);
  }
}

extern "C" void fused_mul(const float* __restrict in0, const float* __restrict in1, long T, float* __restrict out0) {
  FOR(i, 0, 16 * T) FOR(j, 0, 384) {
    out0[384 * i + j] = (in0[384 * i + j] * in1[i]);
  }
}

extern "C" void fused_mul_clone(const float* __restrict in0, long T, float* __restrict out0) {
  FOR(i, 0, 16) FOR(j, 0, 12) FOR(k, 0, T) FOR(l, 0, 32) {
    out0[384 * T * i + 32 * T * j + 32 * k + l] = (in0[384 * T * i + 32 * j + 384 * k + l] * 0.4204482f);
  }
}

extern "C" void fused_mul_clone_1(const float* __restrict in0, long T, float* __restrict out0) {
  FOR(i, 0, 16) FOR(j, 0, 384) FOR(k, 0, T) {
    out0[384 * T * i + T * j + k] = (in0[384 * T * i + j + 384 * k] * 0.4204482f);
  }
}

extern "C" void fused_add_1(const float* __restrict in0, const float* __restrict in1, long T, float* __restrict out0) {
  FOR(i, 0, 16) FOR(j, 0, 12) FOR(k, 0, T * T) {
    out0[12 * T * T * i + T * T * j + k] = (in0[12 * T * T * i + T * T * j + k] + in1[T * T * i + k]);
  }
}

extern "C" void fused_div_mul_1(const float* __restrict in0, const float* __restrict in1, long T, float* __restrict out0, float* __restrict out1) {
  FOR(i, 0, 192 * T * T) {
    out0[i] = (in0[i] / 0.9f);
  }
  FOR(i, 0, 192 * T * T) {
    out1[i] = (in1[i] * out0[i]);
  }
}

extern "C" void fused_clone(const float* __restrict in0, long T, float* __restrict out0) {
  FOR(i, 0, 16) FOR(j, 0, 12) FOR(k, 0, T) FOR(l, 0, 32) {
    out0[384 * T * i + 32 * T * j + 32 * k + l] = in0[384 * T * i + 32 * j + 384 * k + l];
  }
}

extern "C" void fused_clone_mul(const float* __restrict in0, const float* __restrict in1, long T, float* __restrict out0) {
  FOR(i, 0, 16) FOR(j, 0, T) FOR(k, 0, 12) FOR(l, 0, 32) {
    out0[384 * T * i + 384 * j + 32 * k + l] = (in0[384 * T * i + 32 * j + 32 * T * k + l] * in1[T * i + j]);
  }
}

extern "C" void fused_div_mul_add(const float* __restrict in0, const float* __restrict in1, const float* __restrict in2, long T, float* __restrict out0, float* __restrict out1) {
  FOR(i, 0, 6144 * T) {
    out0[i] = (in0[i] / 0.9f);
  }
  FOR(i, 0, 6144 * T) {
    out1[i] = ((in1[i] * out0[i]) + in2[i]);
  }
}

extern "C" void fused_mul_1(const float* __restrict in0, const float* __restrict in1, long T, float* __restrict out0) {
  FOR(i, 0, 16 * T) FOR(j, 0, 1536) {
    out0[1536 * i + j] = (in0[1536 * i + j] * in1[i]);
  }
}

extern "C" void fused_div_mul_2(const float* __restrict in0, const float* __restrict in1, long T, float* __restrict out0, float* __restrict out1) {
  FOR(i, 0, 6144) {
    out0[i] = (in0[i] / 0.9f);
  }
  FOR(i, 0, 6144) {
    out1[i] = (in1[i] * out0[i]);
  }
}

extern "C" void fused_mul_2(const float* __restrict in0, const float* __restrict in1, long T, float* __restrict out0) {
  FOR(i, 0, 6144) {
    out0[i] = (in0[i] * in1[i]);
  }
}

extern "C" void fused_mul_3(const float* __restrict in0, const float* __restrict in1, long T, float* __restrict out0) {
  FOR(i, 0, 6144 * T) {
    out0[i] = (in0[i] * in1[i]);
  }
}

extern "C" void fused_add_2(const float* __restrict in0, const float* __restrict in1, long T, float* __restrict out0) {
  FOR(i, 0, 6144 * T) {
    out0[i] = (in0[i] + in1[i]);
  }
}

extern "C" void fused_mul_4(const float* __restrict in0, const float* __restrict in1, long T, float* __restrict out0) {
  FOR(i, 0, 192 * T * T) {
    out0[i] = (in0[i] * in1[i]);
  }
}

extern "C" void fused_clone_1(const float* __restrict in0, long T, float* __restrict out0) {
  FOR(i, 0, 16) FOR(j, 0, T) FOR(k, 0, 12) FOR(l, 0, 32) {
    out0[384 * T * i + 384 * j + 32 * k + l] = in0[384 * T * i + 32 * j + 32 * T * k + l];
  }
}

extern "C" void fused_mul_clone_2(const float* __restrict in0, long T, float* __restrict out0) {
  FOR(i, 0, 16) FOR(j, 0, T) FOR(k, 0, 384) {
    out0[384 * T * i + 384 * j + k] = (in0[384 * T * i + j + T * k] * 0.4204482f);
  }
}

extern "C" void fused_mul_clone_3(const float* __restrict in0, long T, float* __restrict out0) {
  FOR(i, 0, 16) FOR(j, 0, T) FOR(k, 0, 12) FOR(l, 0, 32) {
    out0[384 * T * i + 384 * j + 32 * k + l] = (in0[384 * T * i + 32 * j + 32 * T * k + l] * 0.4204482f);
  }
}

extern "C" void fused_add_3(const float* __restrict in0, const float* __restrict in1, const float* __restrict in2, const float* __restrict in3, long T, float* __restrict out0) {
  FOR(i, 0, 6144 * T) {
    out0[i] = (((in0[i] + in1[i]) + in2[i]) + in3[i]);
  }
}

extern "C" void before_layer_forward_native(const float* embedding, const float* embedding_1, const float* embedding_2, const float* bert_embeddings_LayerNorm_weight, const float* bert_embeddings_LayerNorm_bias, const float* bernoulli, long T, float* add_1, float* native_layer_norm_1, float* native_layer_norm_2, float* div, float* mul) {
  const long UNIT_0 = pieces(T, 16);
  Scratch scratch(393216 * UNIT_0);
  TIMED(fused_add)(embedding, embedding_1, embedding_2, T, add_1);
  float* native_layer_norm = scratch.at(0);  // f32[16, T, 384]
  layer_norm<float>(add_1, bert_embeddings_LayerNorm_weight, bert_embeddings_LayerNorm_bias, native_layer_norm, native_layer_norm_1, native_layer_norm_2, 16 * T, 384, 1e-12f);
  TIMED(fused_div_mul)(bernoulli, native_layer_norm, T, div, mul);
}

extern "C" void layer_forward_native(const float* x, const float* live, const float* attention_self_query_bias, const float* attention_self_query_weight, const float* attention_self_key_bias, const float* attention_self_key_weight, const float* attention_self_value_bias, const float* attention_self_value_weight, const float* where, const float* bernoulli, const float* live_1, const float* attention_output_dense_bias, const float* attention_output_dense_weight, const float* bernoulli_1, long T, float* view, float* unsafe_view, float* unsafe_view_1, float* safe_softmax, float* div, float* view_9, float* unsafe_view_3, float* view_11, float* div_1, float* add_1) {
  const long UNIT_0 = pieces(T, 16);
  const long UNIT_1 = pieces(T * T, 16);
  Scratch scratch(24576 * (48 * UNIT_0 + UNIT_1));
  TIMED(fused_mul)(x, live, T, view);
  float* addmm = scratch.at(0);  // f32[16 * T, 384]
  FOR(i, 0, 16 * T) FOR(j, 0, 384) addmm[384 * i + j] = attention_self_query_bias[j];
  matmul({16 * T, 384, 384, {view, 384, 1}, {attention_self_query_weight, 1, 384}, addmm, 384, true});
  float* addmm_1 = scratch.at(393216 * UNIT_0);  // f32[16 * T, 384]
  FOR(i, 0, 16 * T) FOR(j, 0, 384) addmm_1[384 * i + j] = attention_self_key_bias[j];
  matmul({16 * T, 384, 384, {view, 384, 1}, {attention_self_key_weight, 1, 384}, addmm_1, 384, true});
  float* addmm_2 = scratch.at(786432 * UNIT_0);  // f32[16 * T, 384]
  FOR(i, 0, 16 * T) FOR(j, 0, 384) addmm_2[384 * i + j] = attention_self_value_bias[j];
  matmul({16 * T, 384, 384, {view, 384, 1}, {attention_self_value_weight, 1, 384}, addmm_2, 384, true});
  TIMED(fused_mul_clone)(addmm, T, unsafe_view);
  TIMED(fused_mul_clone_1)(addmm_1, T, unsafe_view_1);
  float* bmm = scratch.at(1179648 * UNIT_0);  // f32[192, T, T]
  parallel(0, 192, 1, [=](long first, long last) { FOR(i, first, last) matmul({T, T, 32, {unsafe_view + 32 * T * i, 32, 1}, {unsafe_view_1 + 32 * T * i, T, 1}, bmm + T * T * i, T}); });
  float* add = scratch.at(12288 * (96 * UNIT_0 + UNIT_1));  // f32[16, 12, T, T]
  TIMED(fused_add_1)(bmm, where, T, add);
  softmax_rows(add, safe_softmax, 192 * T, T, true);
  TIMED(fused_div_mul_1)(bernoulli, safe_softmax, T, div, view_9);
  TIMED(fused_clone)(addmm_2, T, unsafe_view_3);
  float* bmm_1 = scratch.at(0);  // f32[192, T, 32]
  parallel(0, 192, 1, [=](long first, long last) { FOR(i, first, last) matmul({T, 32, T, {view_9 + T * T * i, T, 1}, {unsafe_view_3 + 32 * T * i, 32, 1}, bmm_1 + 32 * T * i, 32}); });
  TIMED(fused_clone_mul)(bmm_1, live_1, T, view_11);
  float* addmm_3 = scratch.at(0);  // f32[16 * T, 384]
  FOR(i, 0, 16 * T) FOR(j, 0, 384) addmm_3[384 * i + j] = attention_output_dense_bias[j];
  matmul({16 * T, 384, 384, {view_11, 384, 1}, {attention_output_dense_weight, 1, 384}, addmm_3, 384, true});
  TIMED(fused_div_mul_add)(bernoulli_1, addmm_3, view, T, div_1, add_1);
}

extern "C" void layer_forward_native_1(const float* add_1, const float* attention_output_LayerNorm_weight, const float* attention_output_LayerNorm_bias, const float* live, const float* intermediate_dense_bias, const float* intermediate_dense_weight, long T, float* native_layer_norm_1, float* native_layer_norm_2, float* native_layer_norm_live, float* view_14) {
  const long UNIT_0 = pieces(T, 16);
  Scratch scratch(393216 * UNIT_0);
  float* native_layer_norm = scratch.at(0);  // f32[16, T, 384]
  layer_norm<float>(add_1, attention_output_LayerNorm_weight, attention_output_LayerNorm_bias, native_layer_norm, native_layer_norm_1, native_layer_norm_2, 16 * T, 384, 1e-12f);
  TIMED(fused_mul)(native_layer_norm, live, T, native_layer_norm_live);
  FOR(i, 0, 16 * T) FOR(j, 0, 1536) view_14[1536 * i + j] = intermediate_dense_bias[j];
  matmul({16 * T, 1536, 384, {native_layer_norm_live, 384, 1}, {intermediate_dense_weight, 1, 384}, view_14, 1536, true});
}

extern "C" void layer_forward_native_2(const float* gelu, const float* live, const float* output_dense_bias, const float* output_dense_weight, const float* bernoulli_2, const float* native_layer_norm_live, const float* output_LayerNorm_weight, const float* output_LayerNorm_bias, long T, float* view_15, float* div_2, float* add_2, float* native_layer_norm_3, float* native_layer_norm_4, float* native_layer_norm_5) {
  const long UNIT_0 = pieces(T, 16);
  Scratch scratch(393216 * UNIT_0);
  TIMED(fused_mul_1)(gelu, live, T, view_15);
  float* addmm_5 = scratch.at(0);  // f32[16 * T, 384]
  FOR(i, 0, 16 * T) FOR(j, 0, 384) addmm_5[384 * i + j] = output_dense_bias[j];
  matmul({16 * T, 384, 1536, {view_15, 1536, 1}, {output_dense_weight, 1, 1536}, addmm_5, 384, true});
  TIMED(fused_div_mul_add)(bernoulli_2, addmm_5, native_layer_norm_live, T, div_2, add_2);
  layer_norm<float>(add_2, output_LayerNorm_weight, output_LayerNorm_bias, native_layer_norm_3, native_layer_norm_4, native_layer_norm_5, 16 * T, 384, 1e-12f);
}

extern "C" void after_layer_forward_native(const float* bert_pooler_dense_bias, const float* x, const float* bert_pooler_dense_weight, long T, float* addmm) {
  FOR(i, 0, 16) FOR(j, 0, 384) addmm[384 * i + j] = bert_pooler_dense_bias[j];
  matmul({16, 384, 384, {x, 384 * T, 1}, {bert_pooler_dense_weight, 1, 384}, addmm, 384, true});
}

extern "C" void after_layer_forward_native_1(const float* bernoulli, const float* tanh, const float* classifier_bias, const float* classifier_weight, long T, float* div, float* mul, float* addmm_1) {
  TIMED(fused_div_mul_2)(bernoulli, tanh, T, div, mul);
  FOR(i, 0, 16) FOR(j, 0, 4) addmm_1[4 * i + j] = classifier_bias[j];
  matmul({16, 4, 384, {mul, 384, 1}, {classifier_weight, 1, 384}, addmm_1, 4, true});
}

extern "C" void after_layer_backward_native(const float* log_softmax_backward_data, const float* classifier_weight, const float* mul, const float* div, long T, float* mm_1, float* grad_classifier_bias, float* mul_1) {
  Scratch scratch(24576);
  float* mm = scratch.at(0);  // f32[16, 384]
  matmul({16, 384, 4, {log_softmax_backward_data, 4, 1}, {classifier_weight, 384, 1}, mm, 384});
  matmul({4, 384, 16, {log_softmax_backward_data, 1, 4}, {mul, 384, 1}, mm_1, 384});
  sum_columns(log_softmax_backward_data, grad_classifier_bias, 1, 16, 4);
  TIMED(fused_mul_2)(mm, div, T, mul_1);
}

extern "C" void after_layer_backward_native_1(const float* tanh_backward, const float* bert_pooler_dense_weight, const float* select, long T, float* mm_2, float* mm_3, float* grad_bert_pooler_dense_bias) {
  matmul({16, 384, 384, {tanh_backward, 384, 1}, {bert_pooler_dense_weight, 384, 1}, mm_2, 384});
  matmul({384, 384, 16, {tanh_backward, 1, 384}, {select, 384 * T, 1}, mm_3, 384});
  sum_columns(tanh_backward, grad_bert_pooler_dense_bias, 1, 16, 384);
}

extern "C" void layer_backward_native(const float* grad, const float* add_2, const float* native_layer_norm_4, const float* native_layer_norm_5, const float* output_LayerNorm_weight, const float* output_LayerNorm_bias, const float* div_2, const float* output_dense_weight, const float* view_15, const float* view_14, const float* intermediate_dense_weight, const float* view_13, const float* add_1, const float* native_layer_norm_1, const float* native_layer_norm_2, const float* attention_output_LayerNorm_weight, const float* attention_output_LayerNorm_bias, const float* div_1, const float* attention_output_dense_weight, const float* view_11, const float* view_9, const float* unsafe_view_3, const float* div, long T, float* grad_output_LayerNorm_weight, float* grad_output_LayerNorm_bias, float* mm_1, float* grad_output_dense_bias, float* mm_3, float* grad_intermediate_dense_bias, float* native_layer_norm_backward_1, float* grad_attention_output_LayerNorm_weight, float* grad_attention_output_LayerNorm_bias, float* mm_5, float* grad_attention_output_dense_bias, float* unsafe_view_2, float* bmm, float* mul_2) {
  const long UNIT_0 = pieces(T, 16);
  const long UNIT_1 = pieces(T * T, 16);
  Scratch scratch(12288 * (288 * UNIT_0 + UNIT_1));
  float* native_layer_norm_backward = scratch.at(3145728 * UNIT_0);  // f32[16, T, 384]
  layer_norm_backward<float>(grad, add_2, native_layer_norm_4, native_layer_norm_5, output_LayerNorm_weight, native_layer_norm_backward, grad_output_LayerNorm_weight, grad_output_LayerNorm_bias, 16 * T, 384);
  float* view_1 = scratch.at(1572864 * UNIT_0);  // f32[16 * T, 384]
  TIMED(fused_mul_3)(native_layer_norm_backward, div_2, T, view_1);
  float* mm = scratch.at(0);  // f32[16 * T, 1536]
  matmul({16 * T, 1536, 384, {view_1, 384, 1}, {output_dense_weight, 1536, 1}, mm, 1536});
  matmul({384, 1536, 16 * T, {view_1, 1, 384}, {view_15, 1536, 1}, mm_1, 1536});
  sum_columns(view_1, grad_output_dense_bias, 1, 16 * T, 384);
  float* gelu_backward = scratch.at(1572864 * UNIT_0);  // f32[16, T, 1536]
  gelu_onednn_backward(mm, view_14, gelu_backward, 24576 * T);
  float* mm_2 = scratch.at(0);  // f32[16 * T, 384]
  matmul({16 * T, 384, 1536, {gelu_backward, 1536, 1}, {intermediate_dense_weight, 384, 1}, mm_2, 384});
  matmul({1536, 384, 16 * T, {gelu_backward, 1, 1536}, {view_13, 384, 1}, mm_3, 384});
  sum_columns(gelu_backward, grad_intermediate_dense_bias, 1, 16 * T, 1536);
  float* add = scratch.at(393216 * UNIT_0);  // f32[16, T, 384]
  TIMED(fused_add_2)(native_layer_norm_backward, mm_2, T, add);
  layer_norm_backward<float>(add, add_1, native_layer_norm_1, native_layer_norm_2, attention_output_LayerNorm_weight, native_layer_norm_backward_1, grad_attention_output_LayerNorm_weight, grad_attention_output_LayerNorm_bias, 16 * T, 384);
  float* view_7 = scratch.at(0);  // f32[16 * T, 384]
  TIMED(fused_mul_3)(native_layer_norm_backward_1, div_1, T, view_7);
  float* mm_4 = scratch.at(393216 * UNIT_0);  // f32[16 * T, 384]
  matmul({16 * T, 384, 384, {view_7, 384, 1}, {attention_output_dense_weight, 384, 1}, mm_4, 384});
  matmul({384, 384, 16 * T, {view_7, 1, 384}, {view_11, 384, 1}, mm_5, 384});
  sum_columns(view_7, grad_attention_output_dense_bias, 1, 16 * T, 384);
  TIMED(fused_clone)(mm_4, T, unsafe_view_2);
  parallel(0, 192, 1, [=](long first, long last) { FOR(i, first, last) matmul({T, 32, T, {view_9 + T * T * i, 1, T}, {unsafe_view_2 + 32 * T * i, 32, 1}, bmm + 32 * T * i, 32}); });
  float* bmm_1 = scratch.at(3538944 * UNIT_0);  // f32[192, T, T]
  parallel(0, 192, 1, [=](long first, long last) { FOR(i, first, last) matmul({T, T, 32, {unsafe_view_2 + 32 * T * i, 32, 1}, {unsafe_view_3 + 32 * T * i, 1, 32}, bmm_1 + T * T * i, T}); });
  TIMED(fused_mul_4)(bmm_1, div, T, mul_2);
}

extern "C" void layer_backward_native_1(const float* unsafe_view, const float* softmax_backward_data, const float* unsafe_view_1, const float* bmm, const float* attention_self_value_weight, const float* view, const float* attention_self_key_weight, const float* attention_self_query_weight, const float* native_layer_norm_backward_1, long T, float* mm_7, float* grad_attention_self_value_bias, float* mm_9, float* grad_attention_self_key_bias, float* mm_11, float* grad_attention_self_query_bias, float* add_5) {
  const long UNIT_0 = pieces(T, 16);
  Scratch scratch(1572864 * UNIT_0);
  float* bmm_2 = scratch.at(0);  // f32[192, 32, T]
  parallel(0, 192, 1, [=](long first, long last) { FOR(i, first, last) matmul({32, T, T, {unsafe_view + 32 * T * i, 1, 32}, {softmax_backward_data + T * T * i, T, 1}, bmm_2 + 32 * T * i, T}); });
  float* bmm_3 = scratch.at(393216 * UNIT_0);  // f32[192, T, 32]
  parallel(0, 192, 1, [=](long first, long last) { FOR(i, first, last) matmul({T, 32, T, {softmax_backward_data + T * T * i, T, 1}, {unsafe_view_1 + 32 * T * i, 1, T}, bmm_3 + 32 * T * i, 32}); });
  float* view_20 = scratch.at(786432 * UNIT_0);  // f32[16 * T, 384]
  TIMED(fused_clone_1)(bmm, T, view_20);
  float* mm_6 = scratch.at(1179648 * UNIT_0);  // f32[16 * T, 384]
  matmul({16 * T, 384, 384, {view_20, 384, 1}, {attention_self_value_weight, 384, 1}, mm_6, 384});
  matmul({384, 384, 16 * T, {view_20, 1, 384}, {view, 384, 1}, mm_7, 384});
  sum_columns(view_20, grad_attention_self_value_bias, 1, 16 * T, 384);
  float* unsafe_view_5 = scratch.at(786432 * UNIT_0);  // f32[16 * T, 384]
  TIMED(fused_mul_clone_2)(bmm_2, T, unsafe_view_5);
  float* mm_8 = scratch.at(0);  // f32[16 * T, 384]
  matmul({16 * T, 384, 384, {unsafe_view_5, 384, 1}, {attention_self_key_weight, 384, 1}, mm_8, 384});
  matmul({384, 384, 16 * T, {unsafe_view_5, 1, 384}, {view, 384, 1}, mm_9, 384});
  sum_columns(unsafe_view_5, grad_attention_self_key_bias, 1, 16 * T, 384);
  float* view_24 = scratch.at(786432 * UNIT_0);  // f32[16 * T, 384]
  TIMED(fused_mul_clone_3)(bmm_3, T, view_24);
  float* mm_10 = scratch.at(393216 * UNIT_0);  // f32[16 * T, 384]
  matmul({16 * T, 384, 384, {view_24, 384, 1}, {attention_self_query_weight, 384, 1}, mm_10, 384});
  matmul({384, 384, 16 * T, {view_24, 1, 384}, {view, 384, 1}, mm_11, 384});
  sum_columns(view_24, grad_attention_self_query_bias, 1, 16 * T, 384);
  TIMED(fused_add_3)(native_layer_norm_backward_1, mm_6, mm_8, mm_10, T, add_5);
}

extern "C" void before_layer_backward_native(const float* grad, const float* div, const float* add_1, const float* native_layer_norm_1, const float* native_layer_norm_2, const float* bert_embeddings_LayerNorm_weight, const float* bert_embeddings_LayerNorm_bias, long T, float* native_layer_norm_backward, float* grad_bert_embeddings_LayerNorm_weight, float* grad_bert_embeddings_LayerNorm_bias, float* sum_1) {
  const long UNIT_0 = pieces(T, 16);
  Scratch scratch(393216 * UNIT_0);
  float* mul = scratch.at(0);  // f32[16, T, 384]
  TIMED(fused_mul_3)(grad, div, T, mul);
  layer_norm_backward<float>(mul, add_1, native_layer_norm_1, native_layer_norm_2, bert_embeddings_LayerNorm_weight, native_layer_norm_backward, grad_bert_embeddings_LayerNorm_weight, grad_bert_embeddings_LayerNorm_bias, 16 * T, 384);
  sum_columns(native_layer_norm_backward, sum_1, 1, 16, 384 * T);
}

extern "C" void before_layer_forward_1_native(const float* embedding, const float* embedding_1, const float* embedding_2, const float* bert_embeddings_LayerNorm_weight, const float* bert_embeddings_LayerNorm_bias, const float* bernoulli, long T, float* add_1, float* native_layer_norm_1, float* native_layer_norm_2, float* div, float* mul) {
  const long UNIT_0 = pieces(T, 16);
  Scratch scratch(393216 * UNIT_0);
  TIMED(fused_add)(embedding, embedding_1, embedding_2, T, add_1);
  float* native_layer_norm = scratch.at(0);  // f32[16, T, 384]
  layer_norm<float>(add_1, bert_embeddings_LayerNorm_weight, bert_embeddings_LayerNorm_bias, native_layer_norm, native_layer_norm_1, native_layer_norm_2, 16 * T, 384, 1e-12f);
  TIMED(fused_div_mul)(bernoulli, native_layer_norm, T, div, mul);
}

extern "C" void layer_forward_1_native(const float* attention_self_query_bias, const float* x, const float* attention_self_query_weight, const float* attention_self_key_bias, const float* attention_self_key_weight, const float* attention_self_value_bias, const float* attention_self_value_weight, const float* bernoulli, const float* attention_output_dense_bias, const float* attention_output_dense_weight, const float* bernoulli_1, const float* attention_output_LayerNorm_weight, const float* attention_output_LayerNorm_bias, const float* intermediate_dense_bias, const float* intermediate_dense_weight, long T, float* unsafe_view, float* unsafe_view_1, float* safe_softmax, float* div, float* view_9, float* unsafe_view_3, float* view_11, float* div_1, float* add, float* native_layer_norm, float* native_layer_norm_1, float* native_layer_norm_2, float* view_14) {
  const long UNIT_0 = pieces(T, 16);
  const long UNIT_1 = pieces(T * T, 16);
  Scratch scratch(12288 * (96 * UNIT_0 + UNIT_1));
  float* addmm = scratch.at(0);  // f32[16 * T, 384]
  FOR(i, 0, 16 * T) FOR(j, 0, 384) addmm[384 * i + j] = attention_self_query_bias[j];
  matmul({16 * T, 384, 384, {x, 384, 1}, {attention_self_query_weight, 1, 384}, addmm, 384, true});
  float* addmm_1 = scratch.at(393216 * UNIT_0);  // f32[16 * T, 384]
  FOR(i, 0, 16 * T) FOR(j, 0, 384) addmm_1[384 * i + j] = attention_self_key_bias[j];
  matmul({16 * T, 384, 384, {x, 384, 1}, {attention_self_key_weight, 1, 384}, addmm_1, 384, true});
  float* addmm_2 = scratch.at(786432 * UNIT_0);  // f32[16 * T, 384]
  FOR(i, 0, 16 * T) FOR(j, 0, 384) addmm_2[384 * i + j] = attention_self_value_bias[j];
  matmul({16 * T, 384, 384, {x, 384, 1}, {attention_self_value_weight, 1, 384}, addmm_2, 384, true});
  TIMED(fused_mul_clone)(addmm, T, unsafe_view);
  TIMED(fused_mul_clone_1)(addmm_1, T, unsafe_view_1);
  float* bmm = scratch.at(1179648 * UNIT_0);  // f32[192, T, T]
  parallel(0, 192, 1, [=](long first, long last) { FOR(i, first, last) matmul({T, T, 32, {unsafe_view + 32 * T * i, 32, 1}, {unsafe_view_1 + 32 * T * i, T, 1}, bmm + T * T * i, T}); });
  softmax_rows(bmm, safe_softmax, 192 * T, T, true);
  TIMED(fused_div_mul_1)(bernoulli, safe_softmax, T, div, view_9);
  TIMED(fused_clone)(addmm_2, T, unsafe_view_3);
  float* bmm_1 = scratch.at(0);  // f32[192, T, 32]
  parallel(0, 192, 1, [=](long first, long last) { FOR(i, first, last) matmul({T, 32, T, {view_9 + T * T * i, T, 1}, {unsafe_view_3 + 32 * T * i, 32, 1}, bmm_1 + 32 * T * i, 32}); });
  TIMED(fused_clone_1)(bmm_1, T, view_11);
  float* addmm_3 = scratch.at(0);  // f32[16 * T, 384]
  FOR(i, 0, 16 * T) FOR(j, 0, 384) addmm_3[384 * i + j] = attention_output_dense_bias[j];
  matmul({16 * T, 384, 384, {view_11, 384, 1}, {attention_output_dense_weight, 1, 384}, addmm_3, 384, true});
  TIMED(fused_div_mul_add)(bernoulli_1, addmm_3, x, T, div_1, add);
  layer_norm<float>(add, attention_output_LayerNorm_weight, attention_output_LayerNorm_bias, native_layer_norm, native_layer_norm_1, native_layer_norm_2, 16 * T, 384, 1e-12f);
  FOR(i, 0, 16 * T) FOR(j, 0, 1536) view_14[1536 * i + j] = intermediate_dense_bias[j];
  matmul({16 * T, 1536, 384, {native_layer_norm, 384, 1}, {intermediate_dense_weight, 1, 384}, view_14, 1536, true});
}

extern "C" void layer_forward_1_native_1(const float* output_dense_bias, const float* gelu, const float* output_dense_weight, const float* bernoulli_2, const float* native_layer_norm, const float* output_LayerNorm_weight, const float* output_LayerNorm_bias, long T, float* div_2, float* add_1, float* native_layer_norm_3, float* native_layer_norm_4, float* native_layer_norm_5) {
  const long UNIT_0 = pieces(T, 16);
  Scratch scratch(393216 * UNIT_0);
  float* addmm_5 = scratch.at(0);  // f32[16 * T, 384]
  FOR(i, 0, 16 * T) FOR(j, 0, 384) addmm_5[384 * i + j] = output_dense_bias[j];
  matmul({16 * T, 384, 1536, {gelu, 1536, 1}, {output_dense_weight, 1, 1536}, addmm_5, 384, true});
  TIMED(fused_div_mul_add)(bernoulli_2, addmm_5, native_layer_norm, T, div_2, add_1);
  layer_norm<float>(add_1, output_LayerNorm_weight, output_LayerNorm_bias, native_layer_norm_3, native_layer_norm_4, native_layer_norm_5, 16 * T, 384, 1e-12f);
}

extern "C" void layer_backward_1_native(const float* grad, const float* add_1, const float* native_layer_norm_4, const float* native_layer_norm_5, const float* output_LayerNorm_weight, const float* output_LayerNorm_bias, const float* div_2, const float* output_dense_weight, const float* view_15, const float* view_14, const float* intermediate_dense_weight, const float* view_13, const float* add, const float* native_layer_norm_1, const float* native_layer_norm_2, const float* attention_output_LayerNorm_weight, const float* attention_output_LayerNorm_bias, const float* div_1, const float* attention_output_dense_weight, const float* view_11, const float* view_9, const float* unsafe_view_3, const float* div, long T, float* grad_output_LayerNorm_weight, float* grad_output_LayerNorm_bias, float* mm_1, float* grad_output_dense_bias, float* mm_3, float* grad_intermediate_dense_bias, float* native_layer_norm_backward_1, float* grad_attention_output_LayerNorm_weight, float* grad_attention_output_LayerNorm_bias, float* mm_5, float* grad_attention_output_dense_bias, float* bmm, float* mul_2) {
  const long UNIT_0 = pieces(T, 16);
  const long UNIT_1 = pieces(T * T, 16);
  Scratch scratch(12288 * (288 * UNIT_0 + UNIT_1));
  float* native_layer_norm_backward = scratch.at(3145728 * UNIT_0);  // f32[16, T, 384]
  layer_norm_backward<float>(grad, add_1, native_layer_norm_4, native_layer_norm_5, output_LayerNorm_weight, native_layer_norm_backward, grad_output_LayerNorm_weight, grad_output_LayerNorm_bias, 16 * T, 384);
  float* view_1 = scratch.at(1572864 * UNIT_0);  // f32[16 * T, 384]
  TIMED(fused_mul_3)(native_layer_norm_backward, div_2, T, view_1);
  float* mm = scratch.at(0);  // f32[16 * T, 1536]
  matmul({16 * T, 1536, 384, {view_1, 384, 1}, {output_dense_weight, 1536, 1}, mm, 1536});
  matmul({384, 1536, 16 * T, {view_1, 1, 384}, {view_15, 1536, 1}, mm_1, 1536});
  sum_columns(view_1, grad_output_dense_bias, 1, 16 * T, 384);
  float* gelu_backward = scratch.at(1572864 * UNIT_0);  // f32[16, T, 1536]
  gelu_onednn_backward(mm, view_14, gelu_backward, 24576 * T);
  float* mm_2 = scratch.at(0);  // f32[16 * T, 384]
  matmul({16 * T, 384, 1536, {gelu_backward, 1536, 1}, {intermediate_dense_weight, 384, 1}, mm_2, 384});
  matmul({1536, 384, 16 * T, {gelu_backward, 1, 1536}, {view_13, 384, 1}, mm_3, 384});
  sum_columns(gelu_backward, grad_intermediate_dense_bias, 1, 16 * T, 1536);
  float* add_2 = scratch.at(393216 * UNIT_0);  // f32[16, T, 384]
  TIMED(fused_add_2)(native_layer_norm_backward, mm_2, T, add_2);
  layer_norm_backward<float>(add_2, add, native_layer_norm_1, native_layer_norm_2, attention_output_LayerNorm_weight, native_layer_norm_backward_1, grad_attention_output_LayerNorm_weight, grad_attention_output_LayerNorm_bias, 16 * T, 384);
  float* view_7 = scratch.at(0);  // f32[16 * T, 384]
  TIMED(fused_mul_3)(native_layer_norm_backward_1, div_1, T, view_7);
  float* mm_4 = scratch.at(393216 * UNIT_0);  // f32[16 * T, 384]
  matmul({16 * T, 384, 384, {view_7, 384, 1}, {attention_output_dense_weight, 384, 1}, mm_4, 384});
  matmul({384, 384, 16 * T, {view_7, 1, 384}, {view_11, 384, 1}, mm_5, 384});
  sum_columns(view_7, grad_attention_output_dense_bias, 1, 16 * T, 384);
  float* unsafe_view_2 = scratch.at(0);  // f32[192, T, 32]
  TIMED(fused_clone)(mm_4, T, unsafe_view_2);
  parallel(0, 192, 1, [=](long first, long last) { FOR(i, first, last) matmul({T, 32, T, {view_9 + T * T * i, 1, T}, {unsafe_view_2 + 32 * T * i, 32, 1}, bmm + 32 * T * i, 32}); });
  float* bmm_1 = scratch.at(3538944 * UNIT_0);  // f32[192, T, T]
  parallel(0, 192, 1, [=](long first, long last) { FOR(i, first, last) matmul({T, T, 32, {unsafe_view_2 + 32 * T * i, 32, 1}, {unsafe_view_3 + 32 * T * i, 1, 32}, bmm_1 + T * T * i, T}); });
  TIMED(fused_mul_4)(bmm_1, div, T, mul_2);
}

extern "C" void layer_backward_1_native_1(const float* unsafe_view, const float* softmax_backward_data, const float* unsafe_view_1, const float* bmm, const float* attention_self_value_weight, const float* view, const float* attention_self_key_weight, const float* attention_self_query_weight, const float* native_layer_norm_backward_1, long T, float* mm_7, float* grad_attention_self_value_bias, float* mm_9, float* grad_attention_self_key_bias, float* mm_11, float* grad_attention_self_query_bias, float* add_5) {
  const long UNIT_0 = pieces(T, 16);
  Scratch scratch(1572864 * UNIT_0);
  float* bmm_2 = scratch.at(0);  // f32[192, 32, T]
  parallel(0, 192, 1, [=](long first, long last) { FOR(i, first, last) matmul({32, T, T, {unsafe_view + 32 * T * i, 1, 32}, {softmax_backward_data + T * T * i, T, 1}, bmm_2 + 32 * T * i, T}); });
  float* bmm_3 = scratch.at(393216 * UNIT_0);  // f32[192, T, 32]
  parallel(0, 192, 1, [=](long first, long last) { FOR(i, first, last) matmul({T, 32, T, {softmax_backward_data + T * T * i, T, 1}, {unsafe_view_1 + 32 * T * i, 1, T}, bmm_3 + 32 * T * i, 32}); });
  float* view_20 = scratch.at(786432 * UNIT_0);  // f32[16 * T, 384]
  TIMED(fused_clone_1)(bmm, T, view_20);
  float* mm_6 = scratch.at(1179648 * UNIT_0);  // f32[16 * T, 384]
  matmul({16 * T, 384, 384, {view_20, 384, 1}, {attention_self_value_weight, 384, 1}, mm_6, 384});
  matmul({384, 384, 16 * T, {view_20, 1, 384}, {view, 384, 1}, mm_7, 384});
  sum_columns(view_20, grad_attention_self_value_bias, 1, 16 * T, 384);
  float* unsafe_view_5 = scratch.at(786432 * UNIT_0);  // f32[16 * T, 384]
  TIMED(fused_mul_clone_2)(bmm_2, T, unsafe_view_5);
  float* mm_8 = scratch.at(0);  // f32[16 * T, 384]
  matmul({16 * T, 384, 384, {unsafe_view_5, 384, 1}, {attention_self_key_weight, 384, 1}, mm_8, 384});
  matmul({384, 384, 16 * T, {unsafe_view_5, 1, 384}, {view, 384, 1}, mm_9, 384});
  sum_columns(unsafe_view_5, grad_attention_self_key_bias, 1, 16 * T, 384);
  float* view_24 = scratch.at(786432 * UNIT_0);  // f32[16 * T, 384]
  TIMED(fused_mul_clone_3)(bmm_3, T, view_24);
  float* mm_10 = scratch.at(393216 * UNIT_0);  // f32[16 * T, 384]
  matmul({16 * T, 384, 384, {view_24, 384, 1}, {attention_self_query_weight, 384, 1}, mm_10, 384});
  matmul({384, 384, 16 * T, {view_24, 1, 384}, {view, 384, 1}, mm_11, 384});
  sum_columns(view_24, grad_attention_self_query_bias, 1, 16 * T, 384);
  TIMED(fused_add_3)(native_layer_norm_backward_1, mm_6, mm_8, mm_10, T, add_5);
}

extern "C" void draw_mask(GeneratorState* state, float* mask, long count, double chance) {
  bernoulli(*state, mask, count, chance);
}
'''

library = Library(KERNELS)
release = library.keep_memory()
before_layer_forward_native = library.kernel("before_layer_forward_native", "f32[16, T, 384], f32[16, T, 384], f32[1, T, 384], f32[384], f32[384], f32[16, T, 384], T -> f32[16, T, 384], f32[16, T, 1], f32[16, T, 1], f32[16, T, 384], f32[16, T, 384]")
layer_forward_native = library.kernel("layer_forward_native", "f32[16, T, 384], f32[16, T, 1], f32[384], f32[384, 384], f32[384], f32[384, 384], f32[384], f32[384, 384], f32[16, 1, T, T], f32[16, 12, T, T], f32[16, T, 1, 1], f32[384], f32[384, 384], f32[16, T, 384], T -> f32[16 * T, 384], f32[192, T, 32], f32[192, 32, T], f32[16, 12, T, T], f32[16, 12, T, T], f32[192, T, T], f32[192, T, 32], f32[16 * T, 384], f32[16, T, 384], f32[16, T, 384]")
layer_forward_native_1 = library.kernel("layer_forward_native_1", "f32[16, T, 384], f32[384], f32[384], f32[16, T, 1], f32[1536], f32[1536, 384], T -> f32[16, T, 1], f32[16, T, 1], f32[16, T, 384], f32[16, T, 1536]")
layer_forward_native_2 = library.kernel("layer_forward_native_2", "f32[16, T, 1536], f32[16, T, 1], f32[384], f32[384, 1536], f32[16, T, 384], f32[16, T, 384], f32[384], f32[384], T -> f32[16 * T, 1536], f32[16, T, 384], f32[16, T, 384], f32[16, T, 384], f32[16, T, 1], f32[16, T, 1]")
after_layer_forward_native = library.kernel("after_layer_forward_native", "f32[384], f32[16, T, 384], f32[384, 384], T -> f32[16, 384]")
after_layer_forward_native_1 = library.kernel("after_layer_forward_native_1", "f32[16, 384], f32[16, 384], f32[4], f32[4, 384], T -> f32[16, 384], f32[16, 384], f32[16, 4]")
after_layer_backward_native = library.kernel("after_layer_backward_native", "f32[16, 4], f32[4, 384], f32[16, 384], f32[16, 384], T -> f32[4, 384], f32[4], f32[16, 384]")
after_layer_backward_native_1 = library.kernel("after_layer_backward_native_1", "f32[16, 384], f32[384, 384], f32[16, 384] strides [384 * T, 1], T -> f32[16, 384], f32[384, 384], f32[384]")
layer_backward_native = library.kernel("layer_backward_native", "f32[16, T, 384], f32[16, T, 384], f32[16, T, 1], f32[16, T, 1], f32[384], f32[384], f32[16, T, 384], f32[384, 1536], f32[16 * T, 1536], f32[16, T, 1536], f32[1536, 384], f32[16 * T, 384], f32[16, T, 384], f32[16, T, 1], f32[16, T, 1], f32[384], f32[384], f32[16, T, 384], f32[384, 384], f32[16 * T, 384], f32[192, T, T], f32[192, T, 32], f32[16, 12, T, T], T -> f32[384], f32[384], f32[384, 1536], f32[384], f32[1536, 384], f32[1536], f32[16, T, 384], f32[384], f32[384], f32[384, 384], f32[384], f32[192, T, 32], f32[192, T, 32], f32[16, 12, T, T]")
layer_backward_native_1 = library.kernel("layer_backward_native_1", "f32[192, T, 32], f32[16, 12, T, T], f32[192, 32, T], f32[192, T, 32], f32[384, 384], f32[16 * T, 384], f32[384, 384], f32[384, 384], f32[16, T, 384], T -> f32[384, 384], f32[384], f32[384, 384], f32[384], f32[384, 384], f32[384], f32[16, T, 384]")
before_layer_backward_native = library.kernel("before_layer_backward_native", "f32[16, T, 384], f32[16, T, 384], f32[16, T, 384], f32[16, T, 1], f32[16, T, 1], f32[384], f32[384], T -> f32[16, T, 384], f32[384], f32[384], f32[1, T, 384]")
before_layer_forward_1_native = library.kernel("before_layer_forward_1_native", "f32[16, T, 384], f32[16, T, 384], f32[1, T, 384], f32[384], f32[384], f32[16, T, 384], T -> f32[16, T, 384], f32[16, T, 1], f32[16, T, 1], f32[16, T, 384], f32[16, T, 384]")
layer_forward_1_native = library.kernel("layer_forward_1_native", "f32[384], f32[16, T, 384], f32[384, 384], f32[384], f32[384, 384], f32[384], f32[384, 384], f32[16, 12, T, T], f32[384], f32[384, 384], f32[16, T, 384], f32[384], f32[384], f32[1536], f32[1536, 384], T -> f32[192, T, 32], f32[192, 32, T], f32[16, 12, T, T], f32[16, 12, T, T], f32[192, T, T], f32[192, T, 32], f32[16 * T, 384], f32[16, T, 384], f32[16, T, 384], f32[16, T, 384], f32[16, T, 1], f32[16, T, 1], f32[16, T, 1536]")
layer_forward_1_native_1 = library.kernel("layer_forward_1_native_1", "f32[384], f32[16, T, 1536], f32[384, 1536], f32[16, T, 384], f32[16, T, 384], f32[384], f32[384], T -> f32[16, T, 384], f32[16, T, 384], f32[16, T, 384], f32[16, T, 1], f32[16, T, 1]")
layer_backward_1_native = library.kernel("layer_backward_1_native", "f32[16, T, 384], f32[16, T, 384], f32[16, T, 1], f32[16, T, 1], f32[384], f32[384], f32[16, T, 384], f32[384, 1536], f32[16 * T, 1536], f32[16, T, 1536], f32[1536, 384], f32[16 * T, 384], f32[16, T, 384], f32[16, T, 1], f32[16, T, 1], f32[384], f32[384], f32[16, T, 384], f32[384, 384], f32[16 * T, 384], f32[192, T, T], f32[192, T, 32], f32[16, 12, T, T], T -> f32[384], f32[384], f32[384, 1536], f32[384], f32[1536, 384], f32[1536], f32[16, T, 384], f32[384], f32[384], f32[384, 384], f32[384], f32[192, T, 32], f32[16, 12, T, T]")
layer_backward_1_native_1 = library.kernel("layer_backward_1_native_1", "f32[192, T, 32], f32[16, 12, T, T], f32[192, 32, T], f32[192, T, 32], f32[384, 384], f32[16 * T, 384], f32[384, 384], f32[384, 384], f32[16, T, 384], T -> f32[384, 384], f32[384], f32[384, 384], f32[384], f32[384, 384], f32[384], f32[16, T, 384]")
draw_mask = library.bernoulli("draw_mask")
update_all = library.kernel("update_all", "u8[10088] ->")


def expect(found, traced, where):
    """The model read this value in Python, so the ops that follow are right for that value alone."""
    if found != traced:
        raise RuntimeError(f"{where} reads a value that was {traced} when it was traced and is {found} now")


def before_layer_forward(weights, batch, saved, T, rows):
    bert_embeddings_token_type_ids = weights["bert.embeddings.token_type_ids"]  # i64[1, 512]
    bert_embeddings_position_ids = weights["bert.embeddings.position_ids"]  # i64[1, 512]
    bert_embeddings_position_ids_slice = aten.slice.Tensor(bert_embeddings_position_ids, 1, 0, T)  # i64[1, T]
    gather_1 = torch.gather(bert_embeddings_token_type_ids, 1, bert_embeddings_position_ids_slice)  # i64[1, T]
    expand = gather_1.expand(16, T); del gather_1  # i64[16, T] strides [0, 1]
    bert_embeddings_word_embeddings_weight = weights["bert.embeddings.word_embeddings.weight"]  # f32[30522, 384]
    input_ids = batch["input_ids"]  # i64[16, T]
    embedding = torch.embedding(bert_embeddings_word_embeddings_weight, input_ids, 0)  # f32[16, T, 384]
    bert_embeddings_token_type_embeddings_weight = weights["bert.embeddings.token_type_embeddings.weight"]  # f32[2, 384]
    embedding_1 = torch.embedding(bert_embeddings_token_type_embeddings_weight, expand)  # f32[16, T, 384]
    bert_embeddings_position_embeddings_weight = weights["bert.embeddings.position_embeddings.weight"]  # f32[512, 384]
    embedding_2 = torch.embedding(bert_embeddings_position_embeddings_weight, bert_embeddings_position_ids_slice)  # f32[1, T, 384]
    bert_embeddings_LayerNorm_weight = weights["bert.embeddings.LayerNorm.weight"]  # f32[384]
    bert_embeddings_LayerNorm_bias = weights["bert.embeddings.LayerNorm.bias"]  # f32[384]
    empty_like = library.empty([16, T, 384], [384 * T, 384, 1], torch.float32)  # f32[16, T, 384]
    bernoulli = draw_mask(empty_like, 0.9); del empty_like  # f32[16, T, 384]
    attention_mask = batch["attention_mask"]  # i64[16, T]
    to_copy = aten._to_copy.default(attention_mask, dtype=torch.bool, device="cpu")  # bool[16, T]
    all_1 = torch.all(to_copy)  # bool[]
    add_1, native_layer_norm_1, native_layer_norm_2, div, mul = before_layer_forward_native(embedding, embedding_1, embedding_2, bert_embeddings_LayerNorm_weight, bert_embeddings_LayerNorm_bias, bernoulli, T); del embedding, embedding_1, embedding_2, bernoulli
    expect(aten._local_scalar_dense.default(all_1), False, "masking_utils.py, line 353"); del all_1
    arange = aten.arange.default(16, device="cpu")  # i64[16]
    arange_2 = aten.arange.default(T, device="cpu")  # i64[T]
    add_2 = torch.add(arange_2, 0); del arange_2  # i64[T]
    unsqueeze = arange.unsqueeze(1); del arange  # i64[16, 1]
    unsqueeze_1 = unsqueeze.unsqueeze(2); del unsqueeze  # i64[16, 1, 1]
    unsqueeze_2 = unsqueeze_1.unsqueeze(3); del unsqueeze_1  # i64[16, 1, 1, 1]
    unsqueeze_6 = add_2.unsqueeze(0); del add_2  # i64[1, T]
    unsqueeze_7 = unsqueeze_6.unsqueeze(1); del unsqueeze_6  # i64[1, 1, T]
    unsqueeze_8 = unsqueeze_7.unsqueeze(3)  # i64[1, 1, T, 1]
    unsqueeze_11 = unsqueeze_7.unsqueeze(2); del unsqueeze_7  # i64[1, 1, 1, T]
    new_ones = aten.new_ones.default(unsqueeze_8, [], dtype=torch.bool)  # bool[]
    ge = torch.ge(unsqueeze_8, 0); del unsqueeze_8  # bool[1, 1, T, 1]
    bitwise_and = torch.bitwise_and(new_ones, ge); del new_ones, ge  # bool[1, 1, T, 1]
    index = aten.index.Tensor(to_copy, [unsqueeze_2, unsqueeze_11]); del to_copy, unsqueeze_2, unsqueeze_11  # bool[16, 1, 1, T]
    bitwise_and_1 = torch.bitwise_and(bitwise_and, index); del bitwise_and, index  # bool[16, 1, T, T]
    saved["before_layer"] = [expand, add_1, native_layer_norm_1, native_layer_norm_2, div]
    rows.require_small(add_1, bert_embeddings_LayerNorm_weight, bert_embeddings_LayerNorm_bias)
    return mul, bitwise_and_1


def layer_forward(weights, layer, saved, T, x, x_1, rows):
    # x: f32[16, T, 384]; x_1: bool[16, 1, T, T]
    live_1 = rows.of("live", [16, T, 1, 1])  # f32[16, T, 1, 1]
    live = rows.of("live", [16, T, 1])  # f32[16, T, 1]
    attention_self_query_bias = weights[layer + "attention.self.query.bias"]  # f32[384]
    attention_self_query_weight = weights[layer + "attention.self.query.weight"]  # f32[384, 384]
    attention_self_key_bias = weights[layer + "attention.self.key.bias"]  # f32[384]
    attention_self_key_weight = weights[layer + "attention.self.key.weight"]  # f32[384, 384]
    attention_self_value_bias = weights[layer + "attention.self.value.bias"]  # f32[384]
    attention_self_value_weight = weights[layer + "attention.self.value.weight"]  # f32[384, 384]
    scalar_tensor = aten.scalar_tensor.default(float("-inf"), dtype=torch.float32, device="cpu")  # f32[]
    scalar_tensor_1 = aten.scalar_tensor.default(0.0, dtype=torch.float32, device="cpu")  # f32[]
    where = aten.where(x_1, scalar_tensor_1, scalar_tensor, out=library.empty([16, 1, T, T], [T * T, T * T, T, 1], torch.float32)); del scalar_tensor_1, scalar_tensor  # f32[16, 1, T, T]
    empty_like = library.empty([16, 12, T, T], [12 * T * T, T * T, T, 1], torch.float32)  # f32[16, 12, T, T]
    bernoulli = draw_mask(empty_like, 0.9); del empty_like  # f32[16, 12, T, T]
    attention_output_dense_bias = weights[layer + "attention.output.dense.bias"]  # f32[384]
    attention_output_dense_weight = weights[layer + "attention.output.dense.weight"]  # f32[384, 384]
    empty_like_1 = library.empty([16, T, 384], [384 * T, 384, 1], torch.float32)  # f32[16, T, 384]
    bernoulli_1 = draw_mask(empty_like_1, 0.9); del empty_like_1  # f32[16, T, 384]
    attention_output_LayerNorm_weight = weights[layer + "attention.output.LayerNorm.weight"]  # f32[384]
    attention_output_LayerNorm_bias = weights[layer + "attention.output.LayerNorm.bias"]  # f32[384]
    view, unsafe_view, unsafe_view_1, safe_softmax, div, view_9, unsafe_view_3, view_11, div_1, add_1 = layer_forward_native(x, live, attention_self_query_bias, attention_self_query_weight, attention_self_key_bias, attention_self_key_weight, attention_self_value_bias, attention_self_value_weight, where, bernoulli, live_1, attention_output_dense_bias, attention_output_dense_weight, bernoulli_1, T); del where, bernoulli, bernoulli_1
    intermediate_dense_bias = weights[layer + "intermediate.dense.bias"]  # f32[1536]
    intermediate_dense_weight = weights[layer + "intermediate.dense.weight"]  # f32[1536, 384]
    native_layer_norm_1, native_layer_norm_2, native_layer_norm_live, view_14 = layer_forward_native_1(add_1, attention_output_LayerNorm_weight, attention_output_LayerNorm_bias, live, intermediate_dense_bias, intermediate_dense_weight, T)
    view_13 = native_layer_norm_live.view(16 * T, 384)  # f32[16 * T, 384]
    gelu = aten.gelu(view_14, out=library.empty([16, T, 1536], [1536 * T, 1536, 1], torch.float32))  # f32[16, T, 1536]
    output_dense_bias = weights[layer + "output.dense.bias"]  # f32[384]
    output_dense_weight = weights[layer + "output.dense.weight"]  # f32[384, 1536]
    empty_like_2 = library.empty([16, T, 384], [384 * T, 384, 1], torch.float32)  # f32[16, T, 384]
    bernoulli_2 = draw_mask(empty_like_2, 0.9); del empty_like_2  # f32[16, T, 384]
    output_LayerNorm_weight = weights[layer + "output.LayerNorm.weight"]  # f32[384]
    output_LayerNorm_bias = weights[layer + "output.LayerNorm.bias"]  # f32[384]
    view_15, div_2, add_2, native_layer_norm_3, native_layer_norm_4, native_layer_norm_5 = layer_forward_native_2(gelu, live, output_dense_bias, output_dense_weight, bernoulli_2, native_layer_norm_live, output_LayerNorm_weight, output_LayerNorm_bias, T); del gelu, bernoulli_2, native_layer_norm_live
    saved[layer] = [view, unsafe_view, unsafe_view_1, safe_softmax, div, view_9, unsafe_view_3, view_11, div_1, add_1, native_layer_norm_1, native_layer_norm_2, view_13, view_14, view_15, div_2, add_2, native_layer_norm_4, native_layer_norm_5]
    rows.require_small(attention_self_query_bias, attention_self_query_weight, attention_self_key_bias, attention_self_key_weight, attention_self_value_bias, attention_self_value_weight, attention_output_dense_bias, attention_output_dense_weight, attention_output_LayerNorm_weight, attention_output_LayerNorm_bias, intermediate_dense_bias, intermediate_dense_weight, output_dense_bias, output_dense_weight, output_LayerNorm_weight, output_LayerNorm_bias)
    return native_layer_norm_3


def after_layer_forward(weights, batch, saved, outputs, T, x):
    # x: f32[16, T, 384]
    select = torch.select(x, 1, 0)  # f32[16, 384] strides [384 * T, 1]
    bert_pooler_dense_bias = weights["bert.pooler.dense.bias"]  # f32[384]
    bert_pooler_dense_weight = weights["bert.pooler.dense.weight"]  # f32[384, 384]
    empty_like = torch.empty_strided([16, 384], [384, 1], dtype=torch.float32, device="cpu")  # f32[16, 384]
    bernoulli = draw_mask(empty_like, 0.9); del empty_like  # f32[16, 384]
    addmm = after_layer_forward_native(bert_pooler_dense_bias, x, bert_pooler_dense_weight, T)
    tanh = torch.tanh(addmm); del addmm  # f32[16, 384]
    classifier_bias = weights["classifier.bias"]  # f32[4]
    classifier_weight = weights["classifier.weight"]  # f32[4, 384]
    labels = batch["labels"]  # i64[16]
    div, mul, addmm_1 = after_layer_forward_native_1(bernoulli, tanh, classifier_bias, classifier_weight, T); del bernoulli
    log_softmax = torch._log_softmax(addmm_1, 1, False)  # f32[16, 4]
    nll_loss_forward_output, nll_loss_forward_total_weight = aten.nll_loss_forward.default(log_softmax, labels, None, 1, -100)  # f32[], f32[]
    outputs["loss"] = nll_loss_forward_output; del nll_loss_forward_output
    outputs["logits"] = addmm_1; del addmm_1
    saved["after_layer"] = [select, tanh, div, mul, log_softmax, nll_loss_forward_total_weight]


def after_layer_backward(weights, batch, saved, grad_outputs, grads, T, rows):
    [select, tanh, div, mul, log_softmax, nll_loss_forward_total_weight] = saved.pop("after_layer")
    grad_loss = grad_outputs["loss"]  # f32[]
    labels = batch["labels"]  # i64[16]
    nll_loss_backward = aten.nll_loss_backward.default(grad_loss, log_softmax, labels, None, 1, -100, nll_loss_forward_total_weight); del nll_loss_forward_total_weight  # f32[16, 4]
    log_softmax_backward_data = torch._log_softmax_backward_data(nll_loss_backward, log_softmax, 1, torch.float32); del nll_loss_backward, log_softmax  # f32[16, 4]
    classifier_weight = weights["classifier.weight"]  # f32[4, 384]
    bert_pooler_dense_weight = weights["bert.pooler.dense.weight"]  # f32[384, 384]
    mm_1, grad_classifier_bias, mul_1 = after_layer_backward_native(log_softmax_backward_data, classifier_weight, mul, div, T); del log_softmax_backward_data, mul, div
    grads["classifier.bias"] = grad_classifier_bias; del grad_classifier_bias
    grads["classifier.weight"] = mm_1; del mm_1
    tanh_backward = aten.tanh_backward.default(mul_1, tanh); del mul_1, tanh  # f32[16, 384]
    mm_2, mm_3, grad_bert_pooler_dense_bias = after_layer_backward_native_1(tanh_backward, bert_pooler_dense_weight, select, T); del tanh_backward, select
    grads["bert.pooler.dense.bias"] = grad_bert_pooler_dense_bias; del grad_bert_pooler_dense_bias
    grads["bert.pooler.dense.weight"] = mm_3; del mm_3
    select_backward = aten.select_backward.default(mm_2, [16, T, 384], 1, 0); del mm_2  # f32[16, T, 384]
    rows.require_small_gradients(grad_loss)
    return select_backward


def layer_backward(weights, layer, saved, grads, T, grad, rows):
    # grad: f32[16, T, 384]
    [view, unsafe_view, unsafe_view_1, safe_softmax, div, view_9, unsafe_view_3, view_11, div_1, add_1, native_layer_norm_1, native_layer_norm_2, view_13, view_14, view_15, div_2, add_2, native_layer_norm_4, native_layer_norm_5] = saved.pop(layer)
    output_LayerNorm_weight = weights[layer + "output.LayerNorm.weight"]  # f32[384]
    output_LayerNorm_bias = weights[layer + "output.LayerNorm.bias"]  # f32[384]
    output_dense_weight = weights[layer + "output.dense.weight"]  # f32[384, 1536]
    intermediate_dense_weight = weights[layer + "intermediate.dense.weight"]  # f32[1536, 384]
    attention_output_LayerNorm_weight = weights[layer + "attention.output.LayerNorm.weight"]  # f32[384]
    attention_output_LayerNorm_bias = weights[layer + "attention.output.LayerNorm.bias"]  # f32[384]
    attention_output_dense_weight = weights[layer + "attention.output.dense.weight"]  # f32[384, 384]
    grad_output_LayerNorm_weight, grad_output_LayerNorm_bias, mm_1, grad_output_dense_bias, mm_3, grad_intermediate_dense_bias, native_layer_norm_backward_1, grad_attention_output_LayerNorm_weight, grad_attention_output_LayerNorm_bias, mm_5, grad_attention_output_dense_bias, unsafe_view_2, bmm, mul_2 = layer_backward_native(grad, add_2, native_layer_norm_4, native_layer_norm_5, output_LayerNorm_weight, output_LayerNorm_bias, div_2, output_dense_weight, view_15, view_14, intermediate_dense_weight, view_13, add_1, native_layer_norm_1, native_layer_norm_2, attention_output_LayerNorm_weight, attention_output_LayerNorm_bias, div_1, attention_output_dense_weight, view_11, view_9, unsafe_view_3, div, T); del add_2, native_layer_norm_4, native_layer_norm_5, div_2, view_15, view_14, view_13, add_1, native_layer_norm_1, native_layer_norm_2, div_1, view_11, view_9, unsafe_view_3, div
    grads[layer + "output.LayerNorm.weight"] = grad_output_LayerNorm_weight; del grad_output_LayerNorm_weight
    grads[layer + "output.LayerNorm.bias"] = grad_output_LayerNorm_bias; del grad_output_LayerNorm_bias
    grads[layer + "output.dense.bias"] = grad_output_dense_bias; del grad_output_dense_bias
    grads[layer + "output.dense.weight"] = mm_1; del mm_1
    grads[layer + "intermediate.dense.bias"] = grad_intermediate_dense_bias; del grad_intermediate_dense_bias
    grads[layer + "intermediate.dense.weight"] = mm_3; del mm_3
    grads[layer + "attention.output.LayerNorm.weight"] = grad_attention_output_LayerNorm_weight; del grad_attention_output_LayerNorm_weight
    grads[layer + "attention.output.LayerNorm.bias"] = grad_attention_output_LayerNorm_bias; del grad_attention_output_LayerNorm_bias
    grads[layer + "attention.output.dense.bias"] = grad_attention_output_dense_bias; del grad_attention_output_dense_bias
    grads[layer + "attention.output.dense.weight"] = mm_5; del mm_5
    softmax_backward_data = aten._softmax_backward_data(mul_2, safe_softmax, -1, torch.float32, grad_input=library.empty([16, 12, T, T], [12 * T * T, T * T, T, 1], torch.float32)); del mul_2, safe_softmax  # f32[16, 12, T, T]
    attention_self_value_weight = weights[layer + "attention.self.value.weight"]  # f32[384, 384]
    attention_self_key_weight = weights[layer + "attention.self.key.weight"]  # f32[384, 384]
    attention_self_query_weight = weights[layer + "attention.self.query.weight"]  # f32[384, 384]
    mm_7, grad_attention_self_value_bias, mm_9, grad_attention_self_key_bias, mm_11, grad_attention_self_query_bias, add_5 = layer_backward_native_1(unsafe_view, softmax_backward_data, unsafe_view_1, bmm, attention_self_value_weight, view, attention_self_key_weight, attention_self_query_weight, native_layer_norm_backward_1, T); del unsafe_view, softmax_backward_data, unsafe_view_1, bmm, view, native_layer_norm_backward_1
    grads[layer + "attention.self.value.bias"] = grad_attention_self_value_bias; del grad_attention_self_value_bias
    grads[layer + "attention.self.value.weight"] = mm_7; del mm_7
    grads[layer + "attention.self.key.bias"] = grad_attention_self_key_bias; del grad_attention_self_key_bias
    grads[layer + "attention.self.key.weight"] = mm_9; del mm_9
    grads[layer + "attention.self.query.bias"] = grad_attention_self_query_bias; del grad_attention_self_query_bias
    grads[layer + "attention.self.query.weight"] = mm_11; del mm_11
    rows.require_small_gradients(grad, unsafe_view_2); del unsafe_view_2
    return add_5


def before_layer_backward(weights, batch, saved, grads, T, grad, rows):
    # grad: f32[16, T, 384]
    [expand, add_1, native_layer_norm_1, native_layer_norm_2, div] = saved.pop("before_layer")
    bert_embeddings_LayerNorm_weight = weights["bert.embeddings.LayerNorm.weight"]  # f32[384]
    bert_embeddings_LayerNorm_bias = weights["bert.embeddings.LayerNorm.bias"]  # f32[384]
    bert_embeddings_position_ids = weights["bert.embeddings.position_ids"]  # i64[1, 512]
    bert_embeddings_position_ids_slice = aten.slice.Tensor(bert_embeddings_position_ids, 1, 0, T)  # i64[1, T]
    input_ids = batch["input_ids"]  # i64[16, T]
    native_layer_norm_backward, grad_bert_embeddings_LayerNorm_weight, grad_bert_embeddings_LayerNorm_bias, sum_1 = before_layer_backward_native(grad, div, add_1, native_layer_norm_1, native_layer_norm_2, bert_embeddings_LayerNorm_weight, bert_embeddings_LayerNorm_bias, T); del div, add_1, native_layer_norm_1, native_layer_norm_2
    grads["bert.embeddings.LayerNorm.weight"] = grad_bert_embeddings_LayerNorm_weight; del grad_bert_embeddings_LayerNorm_weight
    grads["bert.embeddings.LayerNorm.bias"] = grad_bert_embeddings_LayerNorm_bias; del grad_bert_embeddings_LayerNorm_bias
    grad_bert_embeddings_position_embeddings_weight = library.empty([512, 384], [384, 1], torch.float32).zero_().index_add_(0, bert_embeddings_position_ids_slice.reshape(-1), sum_1.reshape(-1, 384)); del sum_1  # f32[512, 384]
    grads["bert.embeddings.position_embeddings.weight"] = grad_bert_embeddings_position_embeddings_weight; del grad_bert_embeddings_position_embeddings_weight
    grad_bert_embeddings_token_type_embeddings_weight = aten.embedding_dense_backward.default(native_layer_norm_backward, expand, 2, -1, False); del expand  # f32[2, 384]
    grads["bert.embeddings.token_type_embeddings.weight"] = grad_bert_embeddings_token_type_embeddings_weight; del grad_bert_embeddings_token_type_embeddings_weight
    grad_bert_embeddings_word_embeddings_weight = library.empty([30522, 384], [384, 1], torch.float32).zero_().index_add_(0, input_ids.reshape(-1), native_layer_norm_backward.reshape(-1, 384)).index_fill_(0, torch.tensor(0, device="cpu"), 0); del native_layer_norm_backward  # f32[30522, 384]
    grads["bert.embeddings.word_embeddings.weight"] = grad_bert_embeddings_word_embeddings_weight; del grad_bert_embeddings_word_embeddings_weight
    rows.require_small_gradients(grad)


def before_layer_forward_1(weights, batch, saved, T):
    bert_embeddings_token_type_ids = weights["bert.embeddings.token_type_ids"]  # i64[1, 512]
    bert_embeddings_position_ids = weights["bert.embeddings.position_ids"]  # i64[1, 512]
    bert_embeddings_position_ids_slice = aten.slice.Tensor(bert_embeddings_position_ids, 1, 0, T)  # i64[1, T]
    gather_1 = torch.gather(bert_embeddings_token_type_ids, 1, bert_embeddings_position_ids_slice)  # i64[1, T]
    expand = gather_1.expand(16, T); del gather_1  # i64[16, T] strides [0, 1]
    bert_embeddings_word_embeddings_weight = weights["bert.embeddings.word_embeddings.weight"]  # f32[30522, 384]
    input_ids = batch["input_ids"]  # i64[16, T]
    embedding = torch.embedding(bert_embeddings_word_embeddings_weight, input_ids, 0)  # f32[16, T, 384]
    bert_embeddings_token_type_embeddings_weight = weights["bert.embeddings.token_type_embeddings.weight"]  # f32[2, 384]
    embedding_1 = torch.embedding(bert_embeddings_token_type_embeddings_weight, expand)  # f32[16, T, 384]
    bert_embeddings_position_embeddings_weight = weights["bert.embeddings.position_embeddings.weight"]  # f32[512, 384]
    embedding_2 = torch.embedding(bert_embeddings_position_embeddings_weight, bert_embeddings_position_ids_slice)  # f32[1, T, 384]
    bert_embeddings_LayerNorm_weight = weights["bert.embeddings.LayerNorm.weight"]  # f32[384]
    bert_embeddings_LayerNorm_bias = weights["bert.embeddings.LayerNorm.bias"]  # f32[384]
    empty_like = library.empty([16, T, 384], [384 * T, 384, 1], torch.float32)  # f32[16, T, 384]
    bernoulli = draw_mask(empty_like, 0.9); del empty_like  # f32[16, T, 384]
    attention_mask = batch["attention_mask"]  # i64[16, T]
    to_copy = aten._to_copy.default(attention_mask, dtype=torch.bool, device="cpu")  # bool[16, T]
    all_1 = torch.all(to_copy); del to_copy  # bool[]
    add_1, native_layer_norm_1, native_layer_norm_2, div, mul = before_layer_forward_1_native(embedding, embedding_1, embedding_2, bert_embeddings_LayerNorm_weight, bert_embeddings_LayerNorm_bias, bernoulli, T); del embedding, embedding_1, embedding_2, bernoulli
    expect(aten._local_scalar_dense.default(all_1), True, "masking_utils.py, line 353"); del all_1
    saved["before_layer"] = [expand, add_1, native_layer_norm_1, native_layer_norm_2, div]
    return mul


def layer_forward_1(weights, layer, saved, T, x):
    # x: f32[16, T, 384]
    view = x.view(16 * T, 384)  # f32[16 * T, 384]
    attention_self_query_bias = weights[layer + "attention.self.query.bias"]  # f32[384]
    attention_self_query_weight = weights[layer + "attention.self.query.weight"]  # f32[384, 384]
    attention_self_key_bias = weights[layer + "attention.self.key.bias"]  # f32[384]
    attention_self_key_weight = weights[layer + "attention.self.key.weight"]  # f32[384, 384]
    attention_self_value_bias = weights[layer + "attention.self.value.bias"]  # f32[384]
    attention_self_value_weight = weights[layer + "attention.self.value.weight"]  # f32[384, 384]
    empty_like = library.empty([16, 12, T, T], [12 * T * T, T * T, T, 1], torch.float32)  # f32[16, 12, T, T]
    bernoulli = draw_mask(empty_like, 0.9); del empty_like  # f32[16, 12, T, T]
    attention_output_dense_bias = weights[layer + "attention.output.dense.bias"]  # f32[384]
    attention_output_dense_weight = weights[layer + "attention.output.dense.weight"]  # f32[384, 384]
    empty_like_1 = library.empty([16, T, 384], [384 * T, 384, 1], torch.float32)  # f32[16, T, 384]
    bernoulli_1 = draw_mask(empty_like_1, 0.9); del empty_like_1  # f32[16, T, 384]
    attention_output_LayerNorm_weight = weights[layer + "attention.output.LayerNorm.weight"]  # f32[384]
    attention_output_LayerNorm_bias = weights[layer + "attention.output.LayerNorm.bias"]  # f32[384]
    intermediate_dense_bias = weights[layer + "intermediate.dense.bias"]  # f32[1536]
    intermediate_dense_weight = weights[layer + "intermediate.dense.weight"]  # f32[1536, 384]
    output_dense_bias = weights[layer + "output.dense.bias"]  # f32[384]
    output_dense_weight = weights[layer + "output.dense.weight"]  # f32[384, 1536]
    unsafe_view, unsafe_view_1, safe_softmax, div, view_9, unsafe_view_3, view_11, div_1, add, native_layer_norm, native_layer_norm_1, native_layer_norm_2, view_14 = layer_forward_1_native(attention_self_query_bias, x, attention_self_query_weight, attention_self_key_bias, attention_self_key_weight, attention_self_value_bias, attention_self_value_weight, bernoulli, attention_output_dense_bias, attention_output_dense_weight, bernoulli_1, attention_output_LayerNorm_weight, attention_output_LayerNorm_bias, intermediate_dense_bias, intermediate_dense_weight, T); del bernoulli, bernoulli_1
    view_13 = native_layer_norm.view(16 * T, 384)  # f32[16 * T, 384]
    gelu = aten.gelu(view_14, out=library.empty([16, T, 1536], [1536 * T, 1536, 1], torch.float32))  # f32[16, T, 1536]
    view_15 = gelu.view(16 * T, 1536)  # f32[16 * T, 1536]
    empty_like_2 = library.empty([16, T, 384], [384 * T, 384, 1], torch.float32)  # f32[16, T, 384]
    bernoulli_2 = draw_mask(empty_like_2, 0.9); del empty_like_2  # f32[16, T, 384]
    output_LayerNorm_weight = weights[layer + "output.LayerNorm.weight"]  # f32[384]
    output_LayerNorm_bias = weights[layer + "output.LayerNorm.bias"]  # f32[384]
    div_2, add_1, native_layer_norm_3, native_layer_norm_4, native_layer_norm_5 = layer_forward_1_native_1(output_dense_bias, gelu, output_dense_weight, bernoulli_2, native_layer_norm, output_LayerNorm_weight, output_LayerNorm_bias, T); del gelu, bernoulli_2, native_layer_norm
    saved[layer] = [view, unsafe_view, unsafe_view_1, safe_softmax, div, view_9, unsafe_view_3, view_11, div_1, add, native_layer_norm_1, native_layer_norm_2, view_13, view_14, view_15, div_2, add_1, native_layer_norm_4, native_layer_norm_5]
    return native_layer_norm_3


def layer_backward_1(weights, layer, saved, grads, T, grad):
    # grad: f32[16, T, 384]
    [view, unsafe_view, unsafe_view_1, safe_softmax, div, view_9, unsafe_view_3, view_11, div_1, add, native_layer_norm_1, native_layer_norm_2, view_13, view_14, view_15, div_2, add_1, native_layer_norm_4, native_layer_norm_5] = saved.pop(layer)
    output_LayerNorm_weight = weights[layer + "output.LayerNorm.weight"]  # f32[384]
    output_LayerNorm_bias = weights[layer + "output.LayerNorm.bias"]  # f32[384]
    output_dense_weight = weights[layer + "output.dense.weight"]  # f32[384, 1536]
    intermediate_dense_weight = weights[layer + "intermediate.dense.weight"]  # f32[1536, 384]
    attention_output_LayerNorm_weight = weights[layer + "attention.output.LayerNorm.weight"]  # f32[384]
    attention_output_LayerNorm_bias = weights[layer + "attention.output.LayerNorm.bias"]  # f32[384]
    attention_output_dense_weight = weights[layer + "attention.output.dense.weight"]  # f32[384, 384]
    grad_output_LayerNorm_weight, grad_output_LayerNorm_bias, mm_1, grad_output_dense_bias, mm_3, grad_intermediate_dense_bias, native_layer_norm_backward_1, grad_attention_output_LayerNorm_weight, grad_attention_output_LayerNorm_bias, mm_5, grad_attention_output_dense_bias, bmm, mul_2 = layer_backward_1_native(grad, add_1, native_layer_norm_4, native_layer_norm_5, output_LayerNorm_weight, output_LayerNorm_bias, div_2, output_dense_weight, view_15, view_14, intermediate_dense_weight, view_13, add, native_layer_norm_1, native_layer_norm_2, attention_output_LayerNorm_weight, attention_output_LayerNorm_bias, div_1, attention_output_dense_weight, view_11, view_9, unsafe_view_3, div, T); del add_1, native_layer_norm_4, native_layer_norm_5, div_2, view_15, view_14, view_13, add, native_layer_norm_1, native_layer_norm_2, div_1, view_11, view_9, unsafe_view_3, div
    grads[layer + "output.LayerNorm.weight"] = grad_output_LayerNorm_weight; del grad_output_LayerNorm_weight
    grads[layer + "output.LayerNorm.bias"] = grad_output_LayerNorm_bias; del grad_output_LayerNorm_bias
    grads[layer + "output.dense.bias"] = grad_output_dense_bias; del grad_output_dense_bias
    grads[layer + "output.dense.weight"] = mm_1; del mm_1
    grads[layer + "intermediate.dense.bias"] = grad_intermediate_dense_bias; del grad_intermediate_dense_bias
    grads[layer + "intermediate.dense.weight"] = mm_3; del mm_3
    grads[layer + "attention.output.LayerNorm.weight"] = grad_attention_output_LayerNorm_weight; del grad_attention_output_LayerNorm_weight
    grads[layer + "attention.output.LayerNorm.bias"] = grad_attention_output_LayerNorm_bias; del grad_attention_output_LayerNorm_bias
    grads[layer + "attention.output.dense.bias"] = grad_attention_output_dense_bias; del grad_attention_output_dense_bias
    grads[layer + "attention.output.dense.weight"] = mm_5; del mm_5
    softmax_backward_data = aten._softmax_backward_data(mul_2, safe_softmax, -1, torch.float32, grad_input=library.empty([16, 12, T, T], [12 * T * T, T * T, T, 1], torch.float32)); del mul_2, safe_softmax  # f32[16, 12, T, T]
    attention_self_value_weight = weights[layer + "attention.self.value.weight"]  # f32[384, 384]
    attention_self_key_weight = weights[layer + "attention.self.key.weight"]  # f32[384, 384]
    attention_self_query_weight = weights[layer + "attention.self.query.weight"]  # f32[384, 384]
    mm_7, grad_attention_self_value_bias, mm_9, grad_attention_self_key_bias, mm_11, grad_attention_self_query_bias, add_5 = layer_backward_1_native_1(unsafe_view, softmax_backward_data, unsafe_view_1, bmm, attention_self_value_weight, view, attention_self_key_weight, attention_self_query_weight, native_layer_norm_backward_1, T); del unsafe_view, softmax_backward_data, unsafe_view_1, bmm, view, native_layer_norm_backward_1
    grads[layer + "attention.self.value.bias"] = grad_attention_self_value_bias; del grad_attention_self_value_bias
    grads[layer + "attention.self.value.weight"] = mm_7; del mm_7
    grads[layer + "attention.self.key.bias"] = grad_attention_self_key_bias; del grad_attention_self_key_bias
    grads[layer + "attention.self.key.weight"] = mm_9; del mm_9
    grads[layer + "attention.self.query.bias"] = grad_attention_self_query_bias; del grad_attention_self_query_bias
    grads[layer + "attention.self.query.weight"] = mm_11; del mm_11
    return add_5


def model_branches(batch, T):
    attention_mask = batch["attention_mask"]  # i64[16, T]
    to_copy = aten._to_copy.default(attention_mask, dtype=torch.bool, device="cpu")  # bool[16, T]
    is_so = torch.all(to_copy); del to_copy  # bool[]
    return is_so


Rows = runpy.run_path(str(Path(__file__).with_name("bertforsequenceclassification_kit.py")))["Rows"]


def live_rows(weights, batch, T):
    """The rows that the loss depends on. Each product gets zeros for the others."""
    arange_2 = aten.arange.default(T, device="cpu")
    add_2 = torch.add(arange_2, 0)
    unsqueeze_6 = add_2.unsqueeze(0)
    unsqueeze_7 = unsqueeze_6.unsqueeze(1)
    unsqueeze_8 = unsqueeze_7.unsqueeze(3)
    new_ones = aten.new_ones.default(unsqueeze_8, [], dtype=torch.bool)
    ge = torch.ge(unsqueeze_8, 0)
    bitwise_and = torch.bitwise_and(new_ones, ge)
    attention_mask = batch["attention_mask"]
    to_copy = aten._to_copy.default(attention_mask, dtype=torch.bool, device="cpu")
    arange = aten.arange.default(16, device="cpu")
    unsqueeze = arange.unsqueeze(1)
    unsqueeze_1 = unsqueeze.unsqueeze(2)
    unsqueeze_2 = unsqueeze_1.unsqueeze(3)
    unsqueeze_11 = unsqueeze_7.unsqueeze(2)
    index = aten.index.Tensor(to_copy, [unsqueeze_2, unsqueeze_11])
    bitwise_and_1 = torch.bitwise_and(bitwise_and, index)
    scalar_tensor_1 = aten.scalar_tensor.default(0.0, dtype=torch.float32, device="cpu")
    scalar_tensor = aten.scalar_tensor.default(float("-inf"), dtype=torch.float32, device="cpu")
    where = aten.where(bitwise_and_1, scalar_tensor_1, scalar_tensor, out=library.empty([16, 1, T, T], [T * T, T * T, T, 1], torch.float32))
    rows = Rows(2.0**10, 2.0**80)
    rows.need("live", torch.zeros([16, T], dtype=torch.bool, device="cpu").index_fill_(1, torch.tensor(0, device="cpu"), True))
    rows.attend("live", "live", [16, 12, T, T], where, False)
    rows.settle({"live": 10_616_832})
    return rows


def forward(weights, batch, may_skip=False):
    with torch._C._AutoDispatchBelowADInplaceOrView():  # no autograd, and outputs stay ordinary tensors
        T = batch["input_ids"].shape[1]
        outputs, saved = {}, {}
        if model_branches(batch, T):  # the second variant
            saved["rows"] = rows = Rows()
            x = before_layer_forward_1(weights, batch, saved, T)
            for i in range(6):
                layer = f"bert.encoder.layer.{i}."
                x = layer_forward_1(weights, layer, saved, T, x)
            after_layer_forward(weights, batch, saved, outputs, T, x)
            del x
            return outputs, saved | {"variant": 2, "sizes": [T]}
        saved["rows"] = rows = live_rows(weights, batch, T) if may_skip else Rows()
        mul, expand_1 = before_layer_forward(weights, batch, saved, T, rows)
        for i in range(6):
            layer = f"bert.encoder.layer.{i}."
            mul = layer_forward(weights, layer, saved, T, mul, expand_1, rows)
        del expand_1
        after_layer_forward(weights, batch, saved, outputs, T, mul)
        del mul
        return outputs, saved | {"sizes": [T]}


def backward(weights, batch, saved, grad_outputs):
    with torch._C._AutoDispatchBelowADInplaceOrView():  # no autograd, and outputs stay ordinary tensors
        rows = dict.pop(saved, "rows")
        [T] = dict.pop(saved, "sizes")
        grads = {}
        if dict.pop(saved, "variant", 1) == 2:  # the second variant
            grad = after_layer_backward(weights, batch, saved, grad_outputs, grads, T, rows)
            for i in reversed(range(6)):
                layer = f"bert.encoder.layer.{i}."
                grad = layer_backward_1(weights, layer, saved, grads, T, grad)
            before_layer_backward(weights, batch, saved, grads, T, grad, rows)
            del grad
            return grads
        grad = after_layer_backward(weights, batch, saved, grad_outputs, grads, T, rows)
        for i in reversed(range(6)):
            layer = f"bert.encoder.layer.{i}."
            grad = layer_backward(weights, layer, saved, grads, T, grad, rows)
        before_layer_backward(weights, batch, saved, grads, T, grad, rows)
        del grad
        return grads


CASTS = {key.partition(":cast")[0] for key in HALVES["uses"] if ":cast" in key}


@torch.no_grad()
def step(weights, batch, grad_loss, groups):
    """The two halves in a row, with what autocast and autograd do around them in training. Do not edit."""
    weights = weights | {name + ":cast": weights[name].to(getattr(torch, HALVES["autocast"])) for name in CASTS}
    outputs, saved = forward(weights, batch)
    first = outputs[next(iter(HALVES["grad_outputs"]))]
    loss = first.sum() if first.dim() else first.clone()
    grad_outputs = {name: batch.get("grad:" + name, grad_loss) for name in HALVES["grad_outputs"]}
    uses, terms, grads = backward(weights, batch, saved, grad_outputs), {}, {}
    for key in filter(uses.__contains__, HALVES["uses"]):
        term = key.partition("#")[0] if ":cast" in key else key  # a cast's uses are added up before it is undone
        terms[term] = terms[term] + uses.pop(key) if term in terms else uses.pop(key)
    for term in list(terms):
        name, grad = term.partition("#")[0].removesuffix(":cast"), terms.pop(term)
        grad = grad.to(weights[name].dtype) if ":cast" in term else grad
        grad = grads[name] + grad if name in grads else grad
        if name in weights and grad.stride() != weights[name].stride():
            grad = grad.new_empty_strided(grad.shape, weights[name].stride()).copy_(grad)
        grads[name] = grad
    return loss, grads


def update(groups):
    """AdamW's step, in place. A group has the optimizer's options, and the lists "params", "grads", "exp_avg", "exp_avg_sq", "step"."""
    table, chunks = bytearray(struct.pack("q", 105)), 0
    for group in groups:
        lr, decay = group["lr"], group["weight_decay"]
        (beta1, beta2), highest = group["betas"], group.get("max_exp_avg_sq")
        flags = 1 if group["maximize"] else 0  # see UpdateFlag
        if decay:
            flags += 4 if group["decoupled_weight_decay"] else 2
        rates = decay, 1 - lr * decay, 1 - beta1, beta2, 1 - beta2, group["eps"]
        torch._foreach_add_(group["step"], torch.ones((), device="cpu"), alpha=1)
        for n, (param, grad) in enumerate(zip(group["params"], group["grads"])):
            first, second, count = group["exp_avg"][n], group["exp_avg_sq"][n], group["step"][n].item()
            state = first.data_ptr(), second.data_ptr(), highest[n].data_ptr() if highest else 0
            numbers = (1 - beta2**count) ** 0.5, -(lr / (1 - beta1**count)), *rates
            size, addresses = param.numel(), (param.data_ptr(), grad.data_ptr(), *state)
            table += struct.pack("5P2qd7f2h", *addresses, size, chunks, *numbers, flags, 0)
            chunks += -(-size // 8192)
    update_all(torch.frombuffer(table, dtype=torch.uint8))
