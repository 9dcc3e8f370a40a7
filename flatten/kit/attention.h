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
  // Of the `count` keys from `key` on, how many any of `rows` queries from `query` on sees, in whole vectors.
  long keys_used(long batch, long head, long query, long rows, long key, long count) const {
    const long seen = least(pieces(keys_seen_before(query + rows) - key, LANES) * LANES, count);
    long used = mask.data ? least(LANES, seen) : seen;
    for (long r = rows - 1; r >= 0 && used < seen; --r) {
      const float* row = mask.at(batch, head, query + r) + key;
      long j = (seen - 1) / LANES * LANES;
      while (j >= used && !any_lane((load(row + j, seen - j) != splat(-INF)) & (lane_numbers() < int(seen - j))))
        j -= LANES;
      if (j >= used) used = least(j + LANES, seen);
    }
    return used;
  }

  // Folds the bits of a matrix of `size` columns into a vector.
  template <class Fold> ivec scan(Matrix x, long rows, Fold fold) const {
    ivec found = {};
    long j = 0;
    for (; j + LANES <= size; j += LANES)
      _Pragma("GCC unroll 4") for (long row = 0; row < rows; ++row) found = fold(found, (ivec)load(x.at(row, 0) + j));
    for (long row = 0; j < size && row < rows; ++row) found = fold(found, (ivec)load(x.at(row, 0) + j, size - j));
    return found;
  }
  static bool any_lane(ivec x) { return sum_lanes(__builtin_convertvector(x, vec)) != 0; }
  // Below 2^40, so that no product overflows.
  __attribute__((noinline)) bool is_tame(Matrix x, long rows) const {
    auto largest = [](ivec top, ivec bits) { return bits &= 0x7fffffff, bits > top ? bits : top; };
    return !any_lane(scan(x, rows, largest) >= (127 + 40) << 23);
  }
  __attribute__((noinline)) bool has_minus_zero(Matrix x, long rows) const {
    return any_lane(scan(x, rows, [](ivec low, ivec bits) { return bits < low ? bits : low; }) == int(0x80000000));
  }
  // ATen multiplies the keys that causality or a -inf in the mask hides by zeros. Among finite numbers, all that those
  // terms can do is turn a -0 into 0. So a first pass leaves them out, and is repeated in full if a result is -0.
  bool may_trim(long batch, long head) const {
    if (!(causal || mask.data) || queries <= query_block() || !(scale > 0 && scale < 1e6f)) return false;
    auto is_tame_for_keys = [&](Heads x) { return is_tame(x.from(batch, head / (heads / kv_heads), 0), keys); };
    return is_tame(q.from(batch, head, 0), queries) && is_tame_for_keys(k) && is_tame_for_keys(v);
  }
};

// The rows that the next head will need, from `position` on, of PAIRS tensors that are like q and as many like k.
// They are asked for one by one while this head is computed. To ask for an address outside a tensor does no harm.
template <int PAIRS> class NextHead {
  Matrix tensors[2 * PAIRS];
  long size;

 public:
  NextHead(const Attention& a, long batch, long head, long position, const Heads (&like_q)[PAIRS],
           const Heads (&like_k)[PAIRS])
      : size(a.size) {
    if (++head == a.heads) ++batch, head = 0;
    UNROLLED(i, PAIRS) tensors[i] = like_q[i].from(batch, head, position);
    UNROLLED(i, PAIRS) tensors[PAIRS + i] = like_k[i].from(batch, head / (a.heads / a.kv_heads), position);
  }
  void fetch(long row) const {
    for (long j = 0; j < size; j += 16) UNROLLED(i, 2 * PAIRS) __builtin_prefetch(tensors[i].at(row, 0) + j, 0, 2);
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

// The same for all rows of a block that may be trimmed, whose scores are finite. Row r sees `seen` + r of the `used`
// scores, which are whole vectors. Each pass takes all rows, so that none waits for the fold of its own lanes.
inline void tame_softmax(float* scores, long rows, long stride, long used, long seen, float scale, float* tops,
                         float* sums, float* shrinks, const NextHead<2>& next) {
  for (long r = 0; r < rows; ++r) {
    float* row = scores + r * stride;
    const long count = least(seen + r, used), last = (count - 1) / LANES * LANES;
    auto higher = [](vec a, vec b) { return a > b ? a : b; };
    vec top = lane_numbers() < int(count - last) ? load(row + last) : splat(-INF);
    store(row + last, top);
    for (long j = 0; j < last; j += LANES) top = higher(top, load(row + j));
    const float found = fold_lanes(top, higher) * scale, before = tops[r];
    tops[r] = before > found ? before : found, shrinks[r] = before == -INF ? 0 : __builtin_expf(before - tops[r]);
  }
  for (long r = 0; r < rows; ++r) {
    float* row = scores + r * stride;
    const vec top = splat(tops[r]);
    next.fetch(r);
    vec added = {};
    long j = 0;
    for (const long count = least(seen + r, used); j < count; j += LANES) {
      const vec weight = rough_exp(load(row + j) * scale - top);
      store(row + j, weight), added += weight;
    }
    for (; j < used; j += LANES) store(row + j, vec{});
    sums[r] = __builtin_fmaf(shrinks[r], sums[r], sum_lanes(added));
  }
}

// A product of which only a corner is wanted, if keys are trimmed.
struct Trimmable {
  Product whole;
  Order order;
  Trimmable(const Product& p, bool trims) : whole(p), order(trims ? order_of(p) : Order{}) {}
  void run(long m, long n, long k) const { order.block ? multiply_corner(whole, order, m, n, k) : matmul(whole); }
};
template <class... Products> bool are_known(const Products&... each) { return (each.order.block && ...); }

// One block of queries.
inline void attend(const Attention& a, long batch, long head, long query, bool trims) {
  const long rows = least(a.query_block(), a.queries - query), kv_head = head / (a.heads / a.kv_heads);
  const long scores_size = pieces(a.query_block() * a.key_block(), 16) * 16;
  Scratch scratch(4 * (scores_size + rows * (a.size + 3)));
  float *scores = scratch.at(), *mixed = scores + scores_size, *tops = mixed + rows * a.size, *sums = tops + rows;
  float* shrinks = sums + rows;
  const NextHead<2> next(a, batch, head, query, {a.q, a.out}, {a.k, a.v});
  FOR(r, 0, rows) tops[r] = -INF, sums[r] = 0;
  for (long key = 0; key < a.keys_seen_before(query + rows); key += a.key_block()) {
    const long count = least(a.key_block(), a.keys - key);
    const Matrix q = a.q.from(batch, head, query), k = a.k.from(batch, kv_head, key), v = a.v.from(batch, kv_head, key);
    const Trimmable scoring({rows, count, a.size, q, k.t(), scores, count}, trims);
    const Trimmable mixing({rows, a.size, count, {scores, count, 1}, v, mixed, a.size, key > 0}, trims);
    const long used = are_known(scoring, mixing) ? a.keys_used(batch, head, query, rows, key, count) : count;
    scoring.run(rows, used, a.size);
    if (trims && !a.mask.data && used % LANES == 0) {
      tame_softmax(scores, rows, count, used, query + 1 - key, a.scale, tops, sums, shrinks, next);
    } else {
      for (long r = 0; r < rows; ++r) {
        const long seen = a.keys_seen_before(query + r + 1) - key;
        const float* mask = a.mask.data ? a.mask.at(batch, head, query + r) + key : nullptr;
        shrinks[r] = softmax_block(scores + r * count, used, seen, a.scale, mask, tops[r], sums[r]);
      }
    }
    for (long r = 0; key && r < rows; ++r) FOR(j, 0, a.size) mixed[r * a.size + j] *= shrinks[r];
    mixing.run(rows, a.size, used);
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
  parallel(0, a.batches * a.heads * blocks, 1, [&](long first, long last) {
    bool trims = false;
    for (long task = first; task < last; ++task) {
      const long batch = task / blocks / a.heads, head = task / blocks % a.heads;
      const long query = task % blocks * a.query_block();
      if (task == first || !query) trims = a.may_trim(batch, head);
      attend(a, batch, head, query, trims);
      const long rows = least(a.query_block(), a.queries - query);
      if (trims && a.has_minus_zero(a.out.from(batch, head, query), rows)) attend(a, batch, head, query, false);
    }
  });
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

// Turns a row's scores into the softmax's weights again, and the gradients of those into the gradients of the scores.
inline void softmax_slopes(float* weights, float* slopes, long count, long seen, const float* mask, float logsumexp,
                           float mean) {
  auto finish = [=](long j, long left, vec weight) __attribute__((always_inline)) {
    store(weights + j, weight, left), store(slopes + j, weight * (load(slopes + j, left) - mean), left);
  };
  long j = 0;
  for (; !mask && j + LANES <= seen; j += LANES) finish(j, LANES, sleef_exp(load(weights + j) - logsumexp));
  for (; j < seen; j += LANES) {
    vec score = load(weights + j, count - j);
    if (mask) score += load(mask + j, count - j);
    finish(j, count - j, lane_numbers() < int(seen - j) ? sleef_exp(score - logsumexp) : vec{});
  }
  for (; j < count; j += LANES) finish(j, count - j, vec{});
}

// One block of queries adds its share to all three gradients.
inline void attend_backward(const Attention& a, const AttentionGrads& grad, long batch, long head, long query,
                            bool trims) {
  const long rows = least(a.query_block(), a.queries - query), kv_head = head / (a.heads / a.kv_heads);
  const long scores_size = pieces(a.query_block() * a.key_block(), 16) * 16;
  Scratch scratch(4 * (2 * scores_size + rows));
  float *weights = scratch.at(), *slopes = weights + scores_size, *means = slopes + scores_size;
  const Matrix q = a.q.from(batch, head, query), grad_out = grad.out.from(batch, head, query);
  const NextHead<4> next(a, batch, head, query, {a.q, a.out, grad.q, grad.out}, {a.k, a.v, grad.k, grad.v});
  // A hidden key's weight is exp(-inf - logsumexp), which must be 0.
  for (long r = 0; a.mask.data && r < rows; ++r) trims &= *a.logsumexp.at(batch, head, query + r) > -INF;
  for (long r = 0; r < rows; ++r) means[r] = dot(grad_out.at(r, 0), a.out.at(batch, head, query + r), a.size);
  for (long key = 0; key < a.keys_seen_before(query + rows); key += a.key_block()) {
    const long count = least(a.key_block(), a.keys - key);
    const Matrix k = a.k.from(batch, kv_head, key), by_weights = {weights, count, 1}, by_slopes = {slopes, count, 1};
    float *grad_k = grad.k.at(batch, kv_head, key), *grad_v = grad.v.at(batch, kv_head, key);
    float* grad_q = grad.q.at(batch, head, query);
    const Trimmable scoring({rows, count, a.size, q, k.t(), weights, count, false, a.scale}, trims);
    const Trimmable sloping({rows, count, a.size, grad_out, a.v.from(batch, kv_head, key).t(), slopes, count}, trims);
    const Trimmable to_v({count, a.size, rows, by_weights.t(), grad_out, grad_v, grad.v.stride, true}, trims);
    const Trimmable to_q({rows, a.size, count, by_slopes, k, grad_q, grad.q.stride, true, a.scale}, trims);
    const Trimmable to_k({count, a.size, rows, by_slopes.t(), q, grad_k, grad.k.stride, true, a.scale}, trims);
    const bool is_known = are_known(scoring, sloping, to_v, to_q, to_k);
    const long used = is_known ? a.keys_used(batch, head, query, rows, key, count) : count;
    scoring.run(rows, used, a.size);
    sloping.run(rows, used, a.size);
    for (long r = 0; r < rows; ++r) {
      const long seen = least(a.keys_seen_before(query + r + 1) - key, used);
      const float* mask = a.mask.data ? a.mask.at(batch, head, query + r) + key : nullptr;
      const float logsumexp = *a.logsumexp.at(batch, head, query + r);
      next.fetch(r);
      softmax_slopes(weights + r * count, slopes + r * count, used, seen, mask, logsumexp, means[r]);
    }
    to_v.run(used, a.size, rows);
    to_q.run(rows, a.size, used);
    to_k.run(used, a.size, rows);
  }
}

// The gradients of one head of k and v, and of the heads of q that share it. False if trimming has left a -0.
inline bool attend_group_backward(const Attention& a, const AttentionGrads& grad, long batch, long kv_head,
                                  bool may_trim) {
  auto clear = [&](Heads x, long head, long positions) {
    for (long j = 0; j < a.size; j += LANES)
      for (long row = 0; row < positions; ++row) store(x.at(batch, head, row) + j, vec{}, a.size - j);
  };
  clear(grad.k, kv_head, a.keys), clear(grad.v, kv_head, a.keys);
  const long group = a.heads / a.kv_heads;
  bool has_trimmed = false;
  for (long head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    auto is_tame = [&](Heads x) { return a.is_tame(x.from(batch, head, 0), a.queries); };
    const bool trims = may_trim && a.may_trim(batch, head) && is_tame(a.out) && is_tame(grad.out);
    clear(grad.q, head, a.queries);
    for (long query = 0; query < a.queries; query += a.query_block())
      attend_backward(a, grad, batch, head, query, trims);
    if (trims && a.has_minus_zero(grad.q.from(batch, head, 0), a.queries)) return false;
    has_trimmed |= trims;
  }
  auto has_minus_zero = [&](Heads x) { return a.has_minus_zero(x.from(batch, kv_head, 0), a.keys); };
  return !has_trimmed || !(has_minus_zero(grad.k) || has_minus_zero(grad.v));
}

inline void attention_backward(const Attention& a, const AttentionGrads& grad) {
  Timed timed("attention_backward", a.batches * a.heads, a.queries, a.size, 5 * a.product_flops());
  parallel(0, a.batches * a.kv_heads, 1, [&](long first, long last) {
    for (long task = first; task < last; ++task) {
      const long batch = task / a.kv_heads, kv_head = task % a.kv_heads;
      if (!attend_group_backward(a, grad, batch, kv_head, true)) attend_group_backward(a, grad, batch, kv_head, false);
    }
  });
}
