// Matrix products with the bits of torch's BLAS.

// The library itself, called as ATen calls it. One stride of each matrix must be 1.
inline void blas(const Product& p) {
  Timed timed("blas", p.m, p.k, p.n, 2.0 * p.m * p.n * p.k);
  using Int = const int&;
  static auto* sgemm = torch_symbol<void(const char*, const char*, Int, Int, Int, const float&, const float*, Int,
                                         const float*, Int, const float&, float*, Int)>("sgemm_");
  // Both strides of a single row may be 1, and the library then takes it only as a transposed column.
  auto is_by_rows = [](Matrix x, long columns) { return x.column_stride == 1 && x.row_stride >= columns; };
  const bool a_by_rows = is_by_rows(p.a, p.k), b_by_rows = is_by_rows(p.b, p.n);
  auto lead = [](Matrix x, bool by_rows) { return int(by_rows ? x.row_stride : x.column_stride); };
  if (!sgemm) return multiply(p, {p.k});
  // Its matrices are column-major, so it is asked for the transposed product.
  sgemm(b_by_rows ? "n" : "t", a_by_rows ? "n" : "t", p.n, p.m, p.k, p.scale, p.b.data, lead(p.b, b_by_rows), p.a.data,
        lead(p.a, a_by_rows), p.accumulate, p.c, p.c_stride);
}

// The rows or columns of a trial repeat with a period. The first is of a kind of its own, with its twin at the far end.
struct Repeating {
  long count, period, twin;
  long kinds() const { return least(count, period + 1); }
  long first_like(long i) const { return i == 0 || i == twin ? 0 : 1 + (i - 1) % period; }
};

// Runs products of the same form as `p` on numbers of its own, to learn in which order the library adds.
// Since they repeat, a corner of the result shows the order, and the rest shows whether the library keeps to it.
// So a trial of a large form costs one product of the library's.
class OrderTrial {
  static long extent(Matrix x, long rows, long columns) {
    return (rows - 1) * x.row_stride + (columns - 1) * x.column_stride + 1;
  }
  Product p;
  const Repeating rows, columns, terms;
  Borrowed a, b, c, start, ours;
  unsigned state = 1;

  static float number(unsigned seed) {
    seed = (seed ^ seed >> 16) * 0x7feb352d, seed = (seed ^ seed >> 15) * 0x846ca68b;
    return int(seed ^ seed >> 16) * 0x1p-31f;
  }
  // The first row is positive and times `of_row`, and the first column is negative and times `of_column`, unless 1.
  void draw(Matrix x, Repeating down, Repeating across, float of_row, float of_column, float of_all = 1) {
    if (x.column_stride != 1) return draw(x.t(), across, down, -of_column, -of_row, of_all);
    auto shaped = [](float x, float by) { return by == 1 || by == -1 ? x : __builtin_fabsf(x) * by; };
    for (long i = 0; i < down.count; ++i) {
      float* row = (float*)x.at(i, 0);
      if (down.first_like(i) != i) {
        __builtin_memcpy(row, x.at(down.first_like(i), 0), 4 * across.count);
        continue;
      }
      const unsigned first = state += across.count;
      FOR(j, 0, across.kinds()) row[j] = number(first + j) * of_all;
      if (i == 0) FOR(j, 0, across.kinds()) row[j] = shaped(row[j], of_row);
      row[0] = shaped(row[0], -of_column);
      for (long j = across.kinds(); j < across.count; j += across.period)
        __builtin_memcpy(row + j, row + 1, 4 * least(across.period, across.count - j));
      row[across.twin] = row[0];
    }
  }
  // The magnitudes of a's first row, of b's first column, and of all of b. Only a few results underflow, since some
  // CPUs crawl through denormals. The very last is none of them, since the library may add it in an order of its own.
  struct Magnitudes {
    float of_row = 1, of_column = 1, of_b = 1;
  };
  void ask_library(Magnitudes small) {
    draw(p.a, rows, terms, small.of_row, 1), draw(p.b, terms, columns, 1, small.of_column, small.of_b);
    if (p.accumulate) draw({p.c, p.c_stride, 1}, rows, columns, small.of_row, small.of_column, small.of_b);
    for (long i = 0; p.accumulate && i < rows.kinds(); ++i)
      __builtin_memcpy(start.data + i * columns.kinds(), p.c + i * p.c_stride, 4 * columns.kinds());
    blas(p);
  }
  bool result_repeats() const {
    for (long i = 0; i < p.m; ++i) {
      const float *row = p.c + i * p.c_stride, *like = p.c + rows.first_like(i) * p.c_stride;
      if (like != row && __builtin_memcmp(row, like, 4 * p.n)) return false;
      for (long j = 0; like == row && j < p.n; ++j)
        if (__builtin_memcmp(row + j, row + columns.first_like(j), 4)) return false;
    }
    return true;
  }
  // On the first rows of the corner.
  bool agrees(Order order, long count) {
    Product part = p;
    part.m = count, part.n = part.c_stride = columns.kinds(), part.c = ours.data;
    if (p.accumulate) __builtin_memcpy(ours.data, start.data, 4 * count * part.n);
    multiply_picked(part, order);
    FOR(i, 0, count) if (__builtin_memcmp(ours.data + i * part.n, p.c + i * p.c_stride, 4 * part.n)) return false;
    return true;
  }

 public:
  // Unless the product accumulates, the trial writes to its c.
  explicit OrderTrial(const Product& like)
      : p(like), rows{p.m, 37, p.m - 1}, columns{p.n, 63, p.n > 1 ? p.n - 2 : 0}, terms{p.k, p.k, 0},
        a(extent(p.a, p.m, p.k)), b(extent(p.b, p.k, p.n)),
        c(p.accumulate ? extent({0, p.c_stride, 1}, p.m, p.n) : 1), start(rows.kinds() * columns.kinds()),
        ours(rows.kinds() * columns.kinds()) {
    p.a.data = a.data, p.b.data = b.data;
    if (p.accumulate) p.c = c.data;
  }

  // Its block is 0 if no order that `multiply` knows gives the library's bits.
  Order find() {
    Order orders[128];
    long count = 0;
    const long blocks[] = {p.k, 192, 384, 256, 128, 512, p.k / 2};  // after two halves, an odd term is a third block
    for (int i = 0; i < 7; ++i)
      for (int variant = 0; variant < 16 && blocks[i] && (i == 0 || blocks[i] < p.k); ++variant) {
        const Order order = {blocks[i], bool(variant & 2), bool(variant & 1), Order::Scaling(variant / 4)};
        if (!(order.even_end && i % 6 == 0) && !(order.onto_zero && p.accumulate) && !(order.scaling && p.scale == 1))
          orders[count++] = order;
      }
    // The first round has results of -0. Two orders can agree on a few results by chance, so a small form gets more.
    // Where there is a scale, denormal sums and a denormal factor come last.
    const Magnitudes minus_zero = {0x1p-90f, 0x1p-90f}, denormal[] = {{0x1p-68f, 1, 0x1p-68f}, {0x1p-130f}};
    const long rounds = least(pieces(2048, rows.kinds() * columns.kinds()), 64);
    for (long round = 0; round < rounds + (p.scale == 1 ? 0 : 2) && count; ++round) {
      ask_library(round == 0 ? minus_zero : round < rounds ? Magnitudes{} : denormal[round - rounds]);
      if (!result_repeats()) return {};
      long kept = 0;
      for (long i = 0; i < count; ++i)
        if (agrees(orders[i], 1) && agrees(orders[i], rows.kinds())) orders[kept++] = orders[i];
      count = kept;
    }
    return count ? orders[0] : Order{};
  }
};

// The trial is made once for each form. Both counts of threads belong to it: on Intel's CPUs, MKL cuts a product
// for all of torch's threads even inside a parallel loop, where only one is free, and the cut decides the order.
__attribute__((noinline)) inline Order order_of(const Product& p) {
  struct Known {
    long form[12];
    Order order;
    Known* next;
  };
  static thread_local Known* table[1024];
  const long form[] = {p.m, p.n, p.k, p.a.row_stride, p.a.column_stride, p.b.row_stride, p.b.column_stride,
                       p.c_stride, p.accumulate, __builtin_bit_cast(int, p.scale), free_threads(), all_threads()};
  unsigned long hash = 0;
  for (long each : form) hash = (hash + each) * 0x9e3779b97f4a7c15;
  Known** slot = &table[hash >> 54];
  while (*slot && __builtin_memcmp((*slot)->form, form, sizeof form)) slot = &(*slot)->next;
  if (!*slot) {
    *slot = new Known{{}, OrderTrial(p).find(), nullptr};
    __builtin_memcpy((*slot)->form, form, sizeof form);
  }
  return (*slot)->order;
}

// The kit's own product wherever a trial shows it to give the library's bits.
__attribute__((noinline)) inline void matmul(const Product& p) {
  Timed timed("matmul", p.m, p.k, p.n, 2.0 * p.m * p.n * p.k);
  const Order order = order_of(p);
  timed.note_order(order.block, order.even_end, order.onto_zero);
  order.block ? multiply(p, order) : blas(p);
}

// For a machine whose library is the faster one, as long as there is nothing to leave out.
inline void matmul_if_sparse(const Product& p) { is_sparse(p) ? matmul(p) : blas(p); }

// Only the first m rows, n columns and k terms, in the order that the whole of `p` has.
inline void multiply_corner(Product p, Order order, long m, long n, long k) {
  order.left_out = p.k - k, p.m = m, p.n = n, p.k = k;
  multiply(p, order);
}
