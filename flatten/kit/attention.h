// ATen's flash attention for CPUs, on floats, with its blocks and its order.

// A tensor of [batch, head, position, ...], whose last stride is 1.
struct Heads {
  const float* data;
  long batch_stride, head_stride, stride;
  float* at(long batch, long head, long position) const {
    return (float*)data + batch * batch_stride + head * head_stride + position * stride;
  }
  Matrix from(long batch, long head, long position) const { return {at(batch, head, position), stride, 1}; }
};

struct Attention {
  long batches, heads, kv_heads, queries, keys, size;
  float scale;
  bool causal;
  Heads q, k, v, out, logsumexp;
  Heads mask = {};

  double product_flops() const { return 2.0 * batches * heads * queries * keys * size; }
  long query_block() const { return least(queries >= 768 ? 256 : queries >= 192 ? 64 : 32, queries); }
  long key_block() const { return least(512, keys); }
  long keys_seen_before(long query) const { return causal ? least(query, keys) : keys; }
  // Of the `count` keys from `key` on, how many any query before `query` sees, in whole vectors.
  long keys_used(long query, long key, long count) const {
    return least(pieces(keys_seen_before(query) - key, LANES) * LANES, count);
  }

  template <class Test> bool any(Heads x, long x_heads, long positions, Test test) const {
    ivec found = {};
    for (long batch = 0; batch < batches; ++batch)
      for (long position = 0; position < positions; ++position)
        for (long head = 0; head < x_heads; ++head)
          for (long j = 0; j < size; j += LANES) found |= test((ivec)load(x.at(batch, head, position) + j, size - j));
    return sum_lanes(__builtin_convertvector(found, vec)) != 0;
  }
  bool is_tame(Heads x, long x_heads, long positions) const {  // below 2^40, so that no product overflows
    return !any(x, x_heads, positions, [](ivec bits) { return (bits & 0x7fffffff) >= (127 + 40) << 23; });
  }
  bool has_minus_zero(Heads x, long x_heads, long positions) const {
    return any(x, x_heads, positions, [](ivec bits) { return bits == int(0x80000000); });
  }
  // ATen multiplies the keys that causality hides by zeros. Among finite numbers, all that those terms can do is
  // turn a -0 into 0. So a first pass leaves them out, and is repeated in full if a result is -0.
  bool may_trim() const {
    if (!causal || mask.data || queries <= query_block() || !(scale > 0 && scale < 1e6f)) return false;
    return is_tame(q, heads, queries) && is_tame(k, kv_heads, keys) && is_tame(v, kv_heads, keys);
  }
};

// Turns a row's first `seen` scores into exp(score - top), and the others into 0, where top is the highest score
// so far. Returns by how much the earlier blocks shrink under the new top.
inline float softmax_block(float* row, long count, long seen, float scale, const float* mask, float& top, float& sum) {
  vec tops = splat(-INF), sums = {};
  for (long j = 0; j < count; j += LANES) {
    vec score = lane_numbers() < int(seen - j) ? load(row + j, count - j) : splat(-INF);
    score = mask ? fma(score, splat(scale), load(mask + j, count - j)) : score * scale;
    store(row + j, score, count - j);
    tops = maximum(tops, lane_numbers() < int(count - j) ? score : splat(-INF));
  }
  const float found = fold_lanes(tops, maximum), new_top = top > found ? top : found;
  if (new_top == -INF) return __builtin_memset(row, 0, 4 * count), 1;
  long j = 0;
  for (; j + LANES <= count; j += LANES) {
    const vec weight = j >= seen && !mask && new_top == new_top ? vec{} : rough_exp(load(row + j) - new_top);
    store(row + j, weight), sums += weight;
  }
  float added = sum_lanes(sums);
  for (; j < count; ++j) added += row[j] = __builtin_exp(row[j] - new_top);  // as a double
  const float shrink = top == -INF && new_top == new_top ? 0 : __builtin_expf(top - new_top);
  sum = __builtin_fmaf(shrink, sum, added), top = new_top;
  return shrink;
}

template <class... Products> bool are_known(const Products&... each) { return (order_of(each).block && ...); }

// One block of queries.
inline void attend(const Attention& a, long batch, long head, long query, bool trims) {
  const long rows = least(a.query_block(), a.queries - query), kv_head = head / (a.heads / a.kv_heads);
  const long scores_size = pieces(a.query_block() * a.key_block(), 16) * 16;
  Scratch scratch(4 * (scores_size + rows * (a.size + 2)));
  float *scores = scratch.at(), *mixed = scores + scores_size, *tops = mixed + rows * a.size, *sums = tops + rows;
  FOR(r, 0, rows) tops[r] = -INF, sums[r] = 0;
  for (long key = 0; key < a.keys_seen_before(query + rows); key += a.key_block()) {
    const long count = least(a.key_block(), a.keys - key);
    const Matrix q = a.q.from(batch, head, query), k = a.k.from(batch, kv_head, key), v = a.v.from(batch, kv_head, key);
    const Product scoring = {rows, count, a.size, q, k.t(), scores, count};
    const Product mixing = {rows, a.size, count, {scores, count, 1}, v, mixed, a.size, key > 0};
    const long used = trims && are_known(scoring, mixing) ? a.keys_used(query + rows, key, count) : count;
    matmul_corner(scoring, rows, used, a.size);
    for (long r = 0; r < rows; ++r) {
      const long seen = a.keys_seen_before(query + r + 1) - key;
      const float* mask = a.mask.data ? a.mask.at(batch, head, query + r) + key : nullptr;
      const float shrink = softmax_block(scores + r * count, used, seen, a.scale, mask, tops[r], sums[r]);
      if (key) FOR(j, 0, a.size) mixed[r * a.size + j] *= shrink;
    }
    matmul_corner(mixing, rows, a.size, used);
  }
  for (long r = 0; r < rows; ++r) {
    const float sum = sums[r] == 0 ? 1 : sums[r], reciprocal = 1 / sum;
    float* out = a.out.at(batch, head, query + r);
    for (long j = 0; j < a.size; j += LANES)
      store(out + j, load(mixed + r * a.size + j, a.size - j) * reciprocal, a.size - j);
    *a.logsumexp.at(batch, head, query + r) = (tops[r] == -INF ? 0 : tops[r]) + __builtin_logf(sum);
  }
}

inline void attention(const Attention& a) {
  Timed timed("attention", a.batches * a.heads, a.queries, a.size, 2 * a.product_flops());
  const long blocks = pieces(a.queries, a.query_block());
  for (bool trims = a.may_trim();; trims = false) {
    parallel(0, a.batches * a.heads * blocks, 1, [&](long first, long last) {
      for (long task = first; task < last; ++task)
        attend(a, task / blocks / a.heads, task / blocks % a.heads, task % blocks * a.query_block(), trims);
    });
    if (!trims || !a.has_minus_zero(a.out, a.heads, a.queries)) return;
  }
}

struct AttentionGrads {
  Heads out, q, k, v;
};

inline float dot(const float* x, const float* y, long size) {
  vec sums = load(x, size) * load(y, size);
  if (size < LANES) {
    for (long j = 1; j < size; ++j) sums[0] += sums[j];
    return sums[0];
  }
  for (long j = LANES; j < size; j += LANES)
    sums = lane_numbers() < int(size - j) ? sums + load(x + j, size - j) * load(y + j, size - j) : sums;
  return sum_lanes(sums);
}

// One block of queries adds its share to all three gradients.
inline void attend_backward(const Attention& a, const AttentionGrads& grad, long batch, long head, long query,
                            bool trims) {
  const long rows = least(a.query_block(), a.queries - query), kv_head = head / (a.heads / a.kv_heads);
  const long scores_size = pieces(a.query_block() * a.key_block(), 16) * 16;
  Scratch scratch(4 * (2 * scores_size + rows));
  float *weights = scratch.at(), *slopes = weights + scores_size, *means = slopes + scores_size;
  const Matrix q = a.q.from(batch, head, query), grad_out = grad.out.from(batch, head, query);
  for (long r = 0; r < rows; ++r) means[r] = dot(grad_out.at(r, 0), a.out.at(batch, head, query + r), a.size);
  for (long key = 0; key < a.keys_seen_before(query + rows); key += a.key_block()) {
    const long count = least(a.key_block(), a.keys - key);
    const Matrix k = a.k.from(batch, kv_head, key), by_weights = {weights, count, 1}, by_slopes = {slopes, count, 1};
    float *grad_k = grad.k.at(batch, kv_head, key), *grad_v = grad.v.at(batch, kv_head, key);
    float* grad_q = grad.q.at(batch, head, query);
    const Product scoring = {rows, count, a.size, q, k.t(), weights, count, false, a.scale};
    const Product sloping = {rows, count, a.size, grad_out, a.v.from(batch, kv_head, key).t(), slopes, count};
    const Product to_v = {count, a.size, rows, by_weights.t(), grad_out, grad_v, grad.v.stride, true};
    const Product to_q = {rows, a.size, count, by_slopes, k, grad_q, grad.q.stride, true, a.scale};
    const Product to_k = {count, a.size, rows, by_slopes.t(), q, grad_k, grad.k.stride, true, a.scale};
    const bool is_trimmed = trims && are_known(scoring, sloping, to_v, to_q, to_k);
    const long used = is_trimmed ? a.keys_used(query + rows, key, count) : count;
    matmul_corner(scoring, rows, used, a.size);
    matmul_corner(sloping, rows, used, a.size);
    for (long r = 0; r < rows; ++r) {
      const long seen = a.keys_seen_before(query + r + 1) - key;
      const float logsumexp = *a.logsumexp.at(batch, head, query + r);
      for (long j = 0, i = r * count; j < used; j += LANES, i += LANES) {
        vec weight = load(weights + i, count - j);
        if (a.mask.data) weight += load(a.mask.at(batch, head, query + r) + key + j, count - j);
        weight = j < seen ? sleef_exp(weight - logsumexp) : vec{};
        weight = lane_numbers() < int(seen - j) ? weight : vec{};
        store(weights + i, weight, count - j);
        store(slopes + i, weight * (load(slopes + i, count - j) - means[r]), count - j);
      }
    }
    matmul_corner(to_v, used, a.size, rows);
    matmul_corner(to_q, rows, a.size, used);
    matmul_corner(to_k, used, a.size, rows);
  }
}

// The gradients of q, k and v must be dense.
inline void attention_backward(const Attention& a, const AttentionGrads& grad) {
  Timed timed("attention_backward", a.batches * a.heads, a.queries, a.size, 5 * a.product_flops());
  const long group = a.heads / a.kv_heads, kv_bytes = 4 * a.batches * a.kv_heads * a.keys * a.size;
  bool trims = a.may_trim() && a.is_tame(a.out, a.heads, a.queries) && a.is_tame(grad.out, a.heads, a.queries);
  for (;; trims = false) {
    __builtin_memset(grad.q.at(0, 0, 0), 0, 4 * a.batches * a.heads * a.queries * a.size);
    __builtin_memset(grad.k.at(0, 0, 0), 0, kv_bytes);
    __builtin_memset(grad.v.at(0, 0, 0), 0, kv_bytes);
    parallel(0, a.batches * a.kv_heads, 1, [&](long first, long last) {
      for (long task = first * group; task < last * group; ++task)
        for (long query = 0; query < a.queries; query += a.query_block())
          attend_backward(a, grad, task / a.heads, task % a.heads, query, trims);
    });
    auto in_keys = [&](Heads x) { return a.has_minus_zero(x, a.kv_heads, a.keys); };
    if (!trims || !(a.has_minus_zero(grad.q, a.heads, a.queries) || in_keys(grad.k) || in_keys(grad.v))) return;
  }
}
