// A matrix product in which each result is a chain of FMAs along k, in a stated order.

struct Matrix {
  const float* data;
  long row_stride, column_stride;
  const float* at(long row, long column) const { return data + row * row_stride + column * column_stride; }
  Matrix t() const { return {data, column_stride, row_stride}; }
};

// Some of the rows or terms of a product, in rising order. With no list it stands for all.
struct Picked {
  const int* list = nullptr;
  long count = 0;
  long operator[](long i) const { return list ? list[i] : i; }
  long out_of(long all) const { return list ? count : all; }
};

// c[m, n] = scale * a[m, k] @ b[k, n], added to what c holds if `accumulate`.
struct Product {
  long m, n, k;
  Matrix a, b;
  float* c;
  long c_stride;
  bool accumulate = false;
  float scale = 1;
  Picked rows = {}, terms = {};  // only `multiply` sets these, and it knows when each is allowed
};

// What decides a product's bits. The chain starts anew every `block` terms, and each block is added to c.
struct Order {
  enum Scaling { AFTER, FUSED, ON_A, ON_B };
  long block;
  bool even_end;   // the last two blocks are of one length, or the first has a term more
  bool onto_zero;  // c starts as 0, which turns a result of -0 into 0
  Scaling scaling;
  long left_out = 0;  // terms after the last that are skipped, but still decide where blocks end
  long length(long left) const {
    const long all = left + left_out;
    return least(left, all <= block ? all : even_end && all < 2 * block ? (all + 1) / 2 : block);
  }
};

constexpr int PANEL = LANES == 16 ? 4 : 2;  // as many vectors as leave six rows of sums in registers

// Rows of memory that are needed soon. Each tile asks for a few of them, so that they arrive while it computes.
struct Upcoming {
  const float* row;
  long stride, length, rows, rows_per_tile;
  void fetch_some() {
    for (long count = least(rows_per_tile, rows); count > 0; --count, --rows, row += stride)
      for (long j = 0; j < length; j += 16) __builtin_prefetch(row + j, 0, 2);
  }
};

// ROWS rows of c, tile by tile. A panel of VECTORS vectors starts at p.b.at(0, column), and its rows are dense.
// If A_STEP is not 0, it is the column stride of `a` and the panels are packed, which saves instructions in each term.
template <int ROWS, int VECTORS, int A_STEP = 0>
__attribute__((noinline)) void strip(const Product& p, const Order& order, Matrix a, float* c, Upcoming& upcoming,
                                     Picked rows) {
  const long a_step = A_STEP ? A_STEP : a.column_stride, b_step = A_STEP ? VECTORS * LANES : p.b.row_stride;
  long in_a[ROWS], in_c[ROWS];
  UNROLLED(r, ROWS) in_a[r] = A_STEP == 8 ? r : rows[r] * a.row_stride, in_c[r] = rows[r] * p.c_stride;
  for (long first = 0; first < p.n; first += VECTORS * LANES, c += VECTORS * LANES) {
    vec sums[ROWS][VECTORS] = {};
    UNROLLED(r, ROWS) __builtin_prefetch(c + in_c[r], 1);
    upcoming.fetch_some();
    const float *column = a.data, *b = p.b.at(0, first);
    auto add_term = [&]() __attribute__((always_inline)) {
      vec terms[VECTORS];
      UNROLLED(v, VECTORS) terms[v] = load(b + v * LANES);
      UNROLLED(r, ROWS) {
        const vec factor = splat(column[in_a[r]]);
        UNROLLED(v, VECTORS) sums[r][v] = fma(factor, terms[v], sums[r][v]);
      }
      column += a_step, b += b_step;
    };
    constexpr int AT_ONCE = ROWS > 1 && VECTORS == PANEL ? 4 : 1;
    for (long left = p.k / AT_ONCE; left > 0; --left) UNROLLED(term, AT_ONCE) add_term();
    _Pragma("GCC unroll 1") for (long left = p.k % AT_ONCE; left > 0; --left) add_term();
    vec scale = splat(p.scale);
    if (order.scaling != Order::FUSED && p.scale != 1) {
      UNROLLED(r, ROWS) UNROLLED(v, VECTORS) sums[r][v] *= scale;
      scale = splat(1);
    }
    auto finish = [&](auto start) __attribute__((always_inline)) {
      UNROLLED(r, ROWS) {
        float* to = c + in_c[r];
        UNROLLED(v, VECTORS) store(to + v * LANES, fma(sums[r][v], scale, start(to + v * LANES)));
      }
    };
    const vec zero = splat(order.onto_zero ? 0.0f : -0.0f);  // adding -0 changes nothing
    p.accumulate ? finish([](float* to) { return load(to); }) : finish([&](float*) { return zero; });
  }
}

// All rows of c, with `a` read where it lies.
template <int VECTORS> __attribute__((noinline)) void strips(const Product& p, const Order& order) {
  constexpr int ROWS = VECTORS > PANEL / 2 ? 6 : 8;
  const bool is_by_rows = p.a.column_stride == 1, is_packed = p.b.row_stride == VECTORS * LANES;
  const long rows_per_tile = is_by_rows && p.m > 64 ? pieces(ROWS * VECTORS * LANES, p.n) : 0;
  for (long row = 0, rows, count = p.rows.out_of(p.m); row < count; row += rows) {
    const long left = count - row;
    // Eight rows that are left go faster as four and four than as six, one and one.
    rows = left >= ROWS && (ROWS == 8 || left != 8) ? ROWS : left >= 4 ? 4 : 1;
    auto* whole = is_by_rows && is_packed ? strip<ROWS, VECTORS, VECTORS == PANEL> : strip<ROWS, VECTORS>;
    auto* chosen = rows == ROWS ? whole : rows == 4 ? strip<4, VECTORS> : strip<1, VECTORS>;
    const float* ahead = p.a.at(p.rows[least(row + rows, count - 1)], 0);
    Upcoming next = {ahead, p.a.row_stride, p.k, least(ROWS, left - rows), rows_per_tile};
    if (p.rows.list) chosen(p, order, p.a, p.c, next, {p.rows.list + row, rows});
    else chosen(p, order, {p.a.at(row, 0), p.a.row_stride, p.a.column_stride}, p.c + row * p.c_stride, next, {});
  }
}

constexpr long GATHERED_STRIPS = 8;
inline long gathered_strip_size(long k) { return 8 * k + 16; }  // the odd line spreads the strips over the cache

// For a transposed `a`, whose terms lie so far apart that they would push each other out of L1. Copies them side by
// side into `room`, six rows as eight floats. It has more than eight rows.
inline void gathered_strips(const Product& p, const Order& order, float* room) {
  const long size = gathered_strip_size(p.k), end = (p.m - 3) / 6 * 6;  // which leaves three to eight rows
  for (long row = 0, count; row < end; row += 6 * count) {
    count = least(GATHERED_STRIPS, (end - row) / 6);
    for (long term = 0; term < p.k; ++term) {
      const float* from = p.a.at(row, p.terms[term]);
      _Pragma("GCC unroll 2") for (long i = 0; i < count; ++i)
        *(vec8*)(room + i * size + 8 * term) = *(const vec8*)(from + 6 * i);
    }
    const long next_row = row + 6 * count, tiles = count * p.n / (PANEL * LANES);
    const long length = least(6 * GATHERED_STRIPS + 2, p.m - next_row);
    const long span = p.terms[p.k - 1] + 1 - p.terms[0];
    Upcoming next = {p.a.at(next_row, p.terms[0]), p.a.column_stride, length, span, pieces(span, tiles)};
    for (long i = 0; i < count; ++i)
      strip<6, PANEL, 8>(p, order, {room + i * size, 1, 8}, p.c + (row + 6 * i) * p.c_stride, next, {});
  }
  for (long term = 0; term < p.k; ++term) *(vec8*)(room + 8 * term) = *(const vec8*)p.a.at(p.m - 8, p.terms[term]);
  Product rest = p;
  rest.m = p.m - end, rest.a = {room + 8 - rest.m, 1, 8}, rest.c += end * p.c_stride;
  strips<PANEL>(rest, order);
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

// Packs the columns of b as panels of `width` floats.
inline void pack_panels(Matrix b, long rows, long columns, float scale, float* to, long width, Picked terms) {
  if (b.column_stride == 1 && width == PANEL * LANES && scale == 1) {  // in the order of its memory
    for (long first = 0; first < rows; first += 4)
      for (long j = 0; j < columns; j += width)
        for (long row = first, end = least(first + 4, rows); row < end; ++row) {
          const float* from = b.at(terms[row], j);
          __builtin_prefetch(from + 8 * b.row_stride);
          UNROLLED(v, PANEL) store(to + j * rows + row * width + v * LANES, load(from + v * LANES));
        }
    return;
  }
  for (long j = 0; j < columns; j += width)
    pack({b.at(0, j), b.row_stride, b.column_stride}, rows, least(width, columns), scale, to + j * rows, width);
}

// One block of terms, for whole panels of `vectors` vectors or for less than one vector. `room` holds the packed b,
// and after it the gathered strips of `a`, or c if that ends within a vector.
inline void multiply_panels(Product p, int vectors, const Order& order, float* room) {
  const long width = vectors * LANES;
  const bool is_ragged = p.n < width, scales_b = order.scaling == Order::ON_B;
  // Twelve rows or fewer do not pay for packing.
  if (p.rows.out_of(p.m) > 12 || p.b.column_stride != 1 || is_ragged || scales_b) {
    pack_panels(p.b, p.k, p.n, scales_b ? p.scale : 1, room, width, p.terms);
    p.b = {room, width, p.k}, room += p.k * (is_ragged ? width : p.n);
  }
  if (scales_b) p.scale = 1;
  const Product whole = p;
  if (is_ragged) {
    p.c = room, p.n = p.c_stride = width;
    for (long i = 0; p.accumulate && i < p.rows.out_of(p.m); ++i)
      store(p.c + p.rows[i] * width, load(whole.c + p.rows[i] * whole.c_stride, whole.n));
  }
  const bool is_spread = p.a.row_stride == 1 && p.a.column_stride > 64;
  const long fewest_panels = p.a.column_stride % 128 ? 5 : 3;  // that pay for gathering; multiples of 128 crowd L1 most
  const bool gathers = vectors == PANEL && is_spread && p.n >= fewest_panels * width && p.m > 12;
  if (gathers || p.terms.list) gathered_strips(p, order, room);
  else (vectors == PANEL ? strips<PANEL> : vectors == 2 ? strips<2> : strips<1>)(p, order);
  for (long i = 0; is_ragged && i < p.rows.out_of(p.m); ++i)
    store(whole.c + p.rows[i] * whole.c_stride, load(p.c + p.rows[i] * width), whole.n);
}

// As many columns of b are packed at once as stay in L2, while the rows of `a` and c stream past them.
__attribute__((noinline)) inline void multiply_here(Product p, const Order& order) {
  constexpr long WIDTH = PANEL * LANES, MOST_PACKED = 1 << 16;
  const long terms = least(order.block, p.k), a_width = pieces(p.k, LANES) * LANES;
  long columns = pieces(p.n, WIDTH) * WIDTH;
  if (terms * columns > MOST_PACKED) columns = pieces(columns / WIDTH, pieces(terms * columns, MOST_PACKED)) * WIDTH;
  const long packed = terms * columns + GATHERED_STRIPS * gathered_strip_size(terms) + p.m * LANES;
  const bool scales_a = order.scaling == Order::ON_A && p.scale != 1;
  Scratch room(4 * (packed + scales_a * p.m * a_width));
  if (scales_a) {
    pack(p.a, p.m, p.k, p.scale, room.at(4 * packed), a_width);
    p.a = {room.at(4 * packed), a_width, 1}, p.scale = 1;
  }
  Product part = p;
  for (long column = 0; column < p.n; column += part.n) {
    const long left = p.n - column;
    const int vectors = left >= WIDTH ? PANEL : left >= 2 * LANES ? 2 : 1;
    part.n = left >= WIDTH ? least(columns, left / WIDTH * WIDTH) : least(vectors * LANES, left);
    part.c = p.c + column, part.accumulate = p.accumulate;
    const bool skips = p.terms.count && vectors == PANEL && p.m > 12;  // elsewhere all terms are taken
    for (long term = 0, end, picked = 0; term < p.k; term = end) {
      end = term + order.length(p.k - term);
      const long first = picked, base = skips ? 0 : term;
      while (skips && picked < p.terms.count && p.terms[picked] < end) ++picked;
      part.k = skips ? picked - first : end - term, part.terms = {skips ? p.terms.list + first : nullptr, part.k};
      part.a.data = p.a.at(0, base), part.b.data = p.b.at(base, column);
      if (part.k) multiply_panels(part, vectors, order, room.at()), part.accumulate = true;
    }
  }
}

// Threads take panels of columns, or rows if there are too few panels. Neither changes a result's order.
inline void multiply_picked(const Product& p, const Order& order) {
  const long threads = p.m * p.n * p.k < 1 << 18 ? 1 : free_threads(), panels = pieces(p.n, PANEL * LANES);
  if (threads == 1) return multiply_here(p, order);
  const bool by_panels = panels % threads == 0 || panels > 4 * threads;
  parallel(0, by_panels ? panels : p.rows.out_of(p.m), 1, [&](long first, long last) {
    Product part = p;
    if (by_panels) {
      first *= PANEL * LANES;
      part.n = least(last * PANEL * LANES, p.n) - first, part.b.data = p.b.at(0, first), part.c += first;
    } else if (p.rows.list) {
      part.rows = {p.rows.list + first, last - first};
    } else {
      part.m = last - first, part.a.data = p.a.at(first, 0), part.c += first * p.c_stride;
    }
    multiply_here(part, order);
  });
}
