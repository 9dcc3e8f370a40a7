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

// Runs products of the same form as `p` on numbers of its own, to learn in which order the library adds.
class OrderTrial {
  static long extent(Matrix x, long rows, long columns) {
    return pieces((rows - 1) * x.row_stride + (columns - 1) * x.column_stride + 1, 16) * 16;
  }
  Product p;
  const long a_size, b_size, c_size;
  float *a, *b, *start, *theirs, *ours;
  unsigned state = 1;

  static float number(unsigned seed) {
    seed = (seed ^ seed >> 16) * 0x7feb352d, seed = (seed ^ seed >> 15) * 0x846ca68b;
    return int(seed ^ seed >> 16) * 0x1p-31f;
  }
  void draw(float* x, long size, float magnitude, long stride = 1) {
    const unsigned first = state;
    if (stride == 1) FOR(i, 0, size) x[i] = number(first + i) * magnitude;
    else FOR(i, 0, size) x[i * stride] = number(first + i) * magnitude;
    state += size;
  }
  // On the first rows and columns of the result.
  bool agrees(Order order, long rows, long columns) {
    Product part = p;
    part.m = rows, part.n = columns, part.c = ours;
    FOR(i, 0, rows) __builtin_memcpy(ours + i * p.c_stride, start + i * p.c_stride, 4 * columns);
    multiply(part, order);
    FOR(i, 0, rows) if (__builtin_memcmp(ours + i * p.c_stride, theirs + i * p.c_stride, 4 * columns)) return false;
    return true;
  }
  // Where a is small only the first and the last row are, and the others are zero. Some CPUs crawl through denormals.
  void ask_library(float of_a, float of_b) {
    draw(a, a_size, of_a < 1 ? 0 : of_a), draw(b, b_size, of_b), draw(start, c_size, of_a < 1 ? 0 : of_a * of_b);
    for (int end = 0; end < 2 && of_a < 1; ++end) {
      draw((float*)p.a.at(end * (p.m - 1), 0), p.k, of_a, p.a.column_stride);
      draw(start + end * (p.m - 1) * p.c_stride, p.n, of_a * of_b);
    }
    if (of_a * of_b == 0) {  // make each term of those rows -0
      FOR(i, 0, a_size) a[i] = __builtin_fabsf(a[i]);
      FOR(i, 0, b_size) b[i] = -__builtin_fabsf(b[i]);
    }
    __builtin_memcpy(p.c = theirs, start, 4 * c_size);
    blas(p);
  }

 public:
  explicit OrderTrial(const Product& like)
      : p(like), a_size(extent(p.a, p.m, p.k)), b_size(extent(p.b, p.k, p.n)),
        c_size(extent({0, p.c_stride, 1}, p.m, p.n)) {
    p.a.data = a = (float*)aligned_alloc(64, 4 * (a_size + b_size + 3 * c_size));
    if (!a) abort();
    p.b.data = b = a + a_size, start = b + b_size, theirs = start + c_size, ours = theirs + c_size;
  }
  OrderTrial(const OrderTrial&) = delete;
  ~OrderTrial() { free(a); }

  // Its block is 0 if no order that `multiply` knows gives the library's bits.
  Order find() {
    Order orders[128];
    long count = 0;
    const long blocks[] = {p.k, 192, 384, 256, 128, 512};
    for (int i = 0; i < 6; ++i)
      for (int variant = 0; variant < 16 && (i == 0 || blocks[i] < p.k); ++variant) {
        const Order order = {blocks[i], bool(variant & 2), bool(variant & 1), Order::Scaling(variant / 4)};
        if (!(order.even_end && i == 0) && !(order.onto_zero && p.accumulate) && !(order.scaling && p.scale == 1))
          orders[count++] = order;
      }
    // Two orders can agree on a few results by chance. Then come zeros, denormal sums and a denormal factor.
    const float small[][2] = {{0x1p-90f, 0x1p-90f}, {0x1p-68f, 0x1p-68f}, {0x1p-130f, 1}};
    const long rounds = least(pieces(2048, p.m * p.n), 64);
    for (long round = 0; round < rounds + (p.scale == 1 ? 1 : 3) && count; ++round) {
      round < rounds ? ask_library(1, 1) : ask_library(small[round - rounds][0], small[round - rounds][1]);
      // A few thousand results tell the orders apart. All results show whether the library keeps to one throughout.
      const long columns = least(p.n, 256), rows = least(p.m, pieces(4096, columns));
      const bool is_whole = rows == p.m && columns == p.n;
      long kept = 0;
      for (long i = 0; i < count; ++i)
        if (agrees(orders[i], rows, columns) && (kept || is_whole || agrees(orders[i], p.m, p.n))) orders[kept++] = orders[i];
      count = kept;
    }
    return count ? orders[0] : Order{};
  }
};

// A trial costs as much as five products. So where sizes change, a form must first come this many times.
extern "C" {
__attribute__((visibility("protected"))) long kit_patience = 0;
}

// The trial is made once for each form. Both counts of threads belong to it: on Intel's CPUs, MKL cuts a product
// for all of torch's threads even inside a parallel loop, where only one is free, and the cut decides the order.
__attribute__((noinline)) inline Order order_of(const Product& p) {
  struct Known {
    long form[12];
    Order order;
    long calls;
    bool is_tried;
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
    *slot = new Known{};
    __builtin_memcpy((*slot)->form, form, sizeof form);
  }
  Known& known = **slot;
  if (!known.is_tried && known.calls++ >= kit_patience) known.order = OrderTrial(p).find(), known.is_tried = true;
  return known.order;
}

// The kit's own product wherever a trial shows it to give the library's bits.
__attribute__((noinline)) inline void matmul(const Product& p) {
  Timed timed("matmul", p.m, p.k, p.n, 2.0 * p.m * p.n * p.k);
  const Order order = order_of(p);
  order.block ? multiply(p, order) : blas(p);
}

// Only the first m rows, n columns and k terms, in the order that the whole of `p` has.
inline void multiply_corner(Product p, Order order, long m, long n, long k) {
  order.left_out = p.k - k, p.m = m, p.n = n, p.k = k;
  multiply(p, order);
}
