// Leave the rows of zeros out of a product, with the same bits. Padding and ignored labels make such gradients.

template <class Test> inline bool any_float(const float* x, long size, Test test) {
  for (long start = 0, end; start < size; start = end) {
    int found = 0;
    end = least(start ? start + 512 : LANES, size);  // the first few show most rows to be no zeros
    for (long j = start; j < end; ++j) found |= test(__builtin_bit_cast(unsigned, x[j]));
    if (found) return true;
  }
  return false;
}
__attribute__((noinline)) inline bool is_zero(const float* x, long size) {
  return !any_float(x, size, [](unsigned bits) { return bits << 1 != 0; });
}
inline bool is_finite(const float* x, long size) {
  return !any_float(x, size, [](unsigned bits) { return bits << 1 >= 0xff000000; });
}

// A chain starts at +0, so all rows of `a` that hold only zeros, of whichever sign, give one result. The first of them
// is computed like any other. So an infinity in b makes the NaNs that it must.
inline void multiply_without_zero_rows(Product p, const Order& order) {
  Scratch lists(8 * p.m);
  int *live = lists.at<int>(), *dead = live + p.m;
  long count = 0, dead_count = 0, first = -1;
  auto c = [&](long row) { return p.c + row * p.c_stride; };
  for (long row = 0; row < p.m; ++row) {
    const bool is_blank = is_zero(p.a.at(row, 0), p.k);
    const bool is_alike = is_blank && first >= 0 && !(p.accumulate && __builtin_memcmp(c(row), c(first), 4 * p.n));
    (is_alike ? dead[dead_count++] : live[count++]) = row;
    if (is_blank && first < 0) first = row;
  }
  if (dead_count) p.rows = {live, count};
  Timed::note_left_out(2.0 * dead_count * p.n * p.k);
  multiply_picked(p, order);
  parallel(0, dead_count, 1 + 65536 / p.n, [&](long begin, long end) {
    for (long i = begin; i < end; ++i) __builtin_memcpy(c(dead[i]), c(first), 4 * p.n);
  });
}

// Here `a` is transposed, so its rows of zeros are terms. Each other term stays in the block that it had. Zero times a
// finite number can only turn a sum of -0 into 0, so if a result is -0, the product is repeated in full.
inline void multiply_without_zero_terms(Product p, const Order& order) {
  Scratch list(4 * p.k);
  int* live = list.at<int>();
  long count = 0;
  for (long term = 0; term < p.k; ++term)
    if (!is_zero(p.a.at(0, term), p.m) || !is_finite(p.b.at(term, 0), p.n)) live[count++] = term;
  if (count == p.k) return multiply_picked(p, order);
  Product fewer = p;
  fewer.terms = {live, count};
  Timed::note_left_out(2.0 * p.m * p.n * (p.k - count));
  multiply_picked(fewer, order);
  for (long row = 0; row < p.m && !order.onto_zero; ++row)
    if (any_float(p.c + row * p.c_stride, p.n, [](unsigned bits) { return bits == 0x80000000; }))
      return multiply_picked(p, order);
}

inline bool may_skip_rows(const Product& p) { return p.a.column_stride == 1; }
inline bool may_skip_terms(const Product& p) { return p.a.row_stride == 1 && p.b.column_stride == 1 && !p.accumulate; }

// The product in this order.
__attribute__((noinline)) inline void multiply(const Product& p, Order order) {
  const bool is_worth_a_look = p.m * p.n * p.k >= 1 << 19 && p.scale == 1;
  if (is_worth_a_look && may_skip_rows(p)) return multiply_without_zero_rows(p, order);
  if (is_worth_a_look && may_skip_terms(p) && p.n >= PANEL * LANES) return multiply_without_zero_terms(p, order);
  multiply_picked(p, order);
}

// Whether about a quarter of the work could be left out. It looks only at the start of each row.
inline bool is_sparse(const Product& p) {
  const Matrix a = may_skip_rows(p) ? p.a : p.a.t();
  const long rows = may_skip_rows(p) ? p.m : may_skip_terms(p) ? p.k : 0, size = may_skip_rows(p) ? p.k : p.m;
  long zeros = 0;
  for (long row = 0; row < rows; ++row) zeros += is_zero(a.at(row, 0), least(size, 64));
  return 4 * zeros > rows;
}
