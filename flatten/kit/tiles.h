// A matrix product in which each result is a chain of FMAs along k, in a stated order.

struct Matrix {
  const float* data;
  long row_stride, column_stride;
  const float* at(long row, long column) const { return data + row * row_stride + column * column_stride; }
  Matrix t() const { return {data, column_stride, row_stride}; }
};

// c[m, n] = scale * a[m, k] @ b[k, n], added to what c holds if `accumulate`.
struct Product {
  long m, n, k;
  Matrix a, b;
  float* c;
  long c_stride;
  bool accumulate = false;
  float scale = 1;
};

// What decides a product's bits. The chain starts anew every `block` terms, and each block is added to c.
struct Order {
  enum Scaling { AFTER, FUSED, ON_A, ON_B };
  long block;
  bool even_end;   // the last two blocks are of one length
  bool onto_zero;  // c starts as 0, which turns a result of -0 into 0
  Scaling scaling;
  long left_out = 0;  // terms after the last that are skipped, but still decide where blocks end
  long length(long left) const {
    const long all = left + left_out;
    return least(left, all <= block ? all : even_end && all < 2 * block ? all / 2 : block);
  }
};

constexpr int PANEL = LANES == 16 ? 4 : 2;  // as many vectors as leave six rows of sums in registers

// p.n is at most VECTORS vectors, and p.b has whole vectors in its rows.
template <int ROWS, int VECTORS> inline void tile(const Product& p, long row, Order order) {
  vec sums[ROWS][VECTORS] = {};
  const float *a = p.a.at(row, 0), *b = p.b.data;
  const long a_rows = p.a.row_stride, a_step = p.a.column_stride, b_step = p.b.row_stride;
  for (long left = p.k; left; --left, a += a_step, b += b_step) {
    vec terms[VECTORS];
    UNROLLED(v, VECTORS) terms[v] = load(b + v * LANES);
    UNROLLED(r, ROWS) {
      const vec factor = splat(a[r * a_rows]);
      UNROLLED(v, VECTORS) sums[r][v] = fma(factor, terms[v], sums[r][v]);
    }
  }
  float* const c = p.c + row * p.c_stride;
  const long c_stride = p.c_stride;
  const vec scale = splat(p.scale);
  auto finish = [&](auto result) {
    UNROLLED(r, ROWS) UNROLLED(v, VECTORS) {
      float* to = c + r * c_stride + v * LANES;
      store(to, result(sums[r][v], to));
    }
  };
  const vec zero = splat(order.onto_zero ? 0.0f : -0.0f);  // adding -0 changes nothing
  if (order.scaling == Order::FUSED && p.accumulate) finish([&](vec sum, float* to) { return fma(sum, scale, load(to)); });
  else if (order.scaling == Order::FUSED) finish([&](vec sum, float*) { return fma(sum, scale, zero); });
  else if (p.accumulate) finish([&](vec sum, float* to) { return sum * scale + load(to); });
  else finish([&](vec sum, float*) { return sum * scale + zero; });
}

template <int VECTORS> __attribute__((noinline)) void tiles(const Product& p, Order order) {
  constexpr int ROWS = VECTORS > PANEL / 2 ? 6 : 8;
  long row = 0;
  // Eight rows that are left go faster as four and four than as six, one and one.
  for (; row + ROWS <= p.m && (ROWS == 8 || p.m - row != 8); row += ROWS) tile<ROWS, VECTORS>(p, row, order);
  for (; row + 4 <= p.m; row += 4) tile<4, VECTORS>(p, row, order);
  for (; row < p.m; ++row) tile<1, VECTORS>(p, row, order);
}

// Copies from[rows, columns] times `scale` into rows of `width` floats, which is whole vectors.
__attribute__((noinline)) inline void pack(Matrix from, long rows, long columns, float scale, float* to, long width) {
  long row = 0;
  if (from.column_stride == 1) {
    for (; row < rows; ++row)
      for (long j = 0; j < width; j += LANES) store(to + row * width + j, load(from.at(row, j), columns - j) * scale);
  } else if (from.row_stride == 1 && columns == width) {
    for (long j = 0; j < width; j += LANES)
      for (row = 0; row + LANES <= rows; row += LANES) {
        vec square[LANES];
        UNROLLED(i, LANES) square[i] = load(from.at(row, j + i));
        transpose(square);
        UNROLLED(i, LANES) store(to + (row + i) * width + j, square[i] * scale);
      }
  }
  for (; row < rows; ++row)
    for (long j = 0; j < width; ++j) to[row * width + j] = j < columns ? *from.at(row, j) * scale : 0;
}

// One block of terms, for one panel of columns. `room` holds the packed b, and c if that ends within a vector.
inline void multiply_panel(Product p, int vectors, Order order, float* room) {
  const long width = vectors * LANES;
  const bool is_ragged = p.n < width, scales_b = order.scaling == Order::ON_B && p.scale != 1;
  const bool is_spread = p.b.row_stride > 2 * PANEL * LANES && p.m > 12;  // its rows would push each other out of L1
  if (p.b.column_stride != 1 || is_ragged || scales_b || is_spread) {
    pack(p.b, p.k, p.n, scales_b ? p.scale : 1, room, width);
    p.b = {room, width, 1};
    if (scales_b) p.scale = 1;
  }
  const Product whole = p;
  if (is_ragged) {
    p.c = room + p.k * width, p.c_stride = width;
    if (p.accumulate) pack({whole.c, whole.c_stride, 1}, p.m, p.n, 1, p.c, width);
  }
  (vectors == PANEL ? tiles<PANEL> : vectors == 2 ? tiles<2> : tiles<1>)(p, order);
  for (long row = 0; is_ragged && row < p.m; ++row) store(whole.c + row * whole.c_stride, load(p.c + row * width), p.n);
}

inline void multiply_here(Product p, Order order) {
  const long packed = least(order.block, p.k) * PANEL * LANES + p.m * LANES, a_width = pieces(p.k, LANES) * LANES;
  const bool scales_a = order.scaling == Order::ON_A && p.scale != 1;
  Scratch room(4 * (packed + scales_a * p.m * a_width));
  if (scales_a) {
    pack(p.a, p.m, p.k, p.scale, room.at(4 * packed), a_width);
    p.a = {room.at(4 * packed), a_width, 1}, p.scale = 1;
  }
  for (long column = 0, vectors; column < p.n; column += vectors * LANES) {
    for (vectors = PANEL; vectors > 1 && column + vectors * LANES > p.n;) vectors /= 2;
    Product part = p;
    part.n = least(vectors * LANES, p.n - column), part.c += column;
    for (long term = 0; term < p.k; term += part.k, part.accumulate = true) {
      part.k = order.length(p.k - term), part.a.data = p.a.at(0, term), part.b.data = p.b.at(term, column);
      multiply_panel(part, vectors, order, room.at());
    }
  }
}

// Threads take panels of columns, or rows if there are too few panels. Neither changes a result's order.
inline void multiply(const Product& p, Order order) {
  const long threads = p.m * p.n * p.k < 1 << 18 ? 1 : free_threads(), panels = pieces(p.n, PANEL * LANES);
  if (threads == 1) return multiply_here(p, order);
  const bool by_panels = panels % threads == 0 || panels > 4 * threads;
  parallel(0, by_panels ? panels : p.m, 1, [&](long first, long last) {
    Product part = p;
    if (by_panels) {
      first *= PANEL * LANES;
      part.n = least(last * PANEL * LANES, p.n) - first, part.b.data = p.b.at(0, first), part.c += first;
    } else {
      part.m = last - first, part.a.data = p.a.at(first, 0), part.c += first * p.c_stride;
    }
    multiply_here(part, order);
  });
}
