// Reductions of a row. Each thread adds its own elements to a fold, and then the threads merge theirs.

struct Sum {
  float value = 0;
  DEVICE void add(float x) { value += x; }
  DEVICE void add(float x, float y) { value = fmaf(x, y, value); }
  DEVICE void merge(Sum other) { value += other.value; }
};

// It passes over a NaN, which reaches a softmax through the sum all the same.
struct Max {
  float value = -INF;
  DEVICE void add(float x) { value = fmaxf(value, x); }
  DEVICE void merge(Max other) { add(other.value); }
};

// Welford's mean and sum of squared deviations, as in ATen's layer norm.
struct Moments {
  float mean = 0, squares = 0, count = 0;
  DEVICE void add(float x) {
    const float delta = x - mean;
    count += 1;
    mean = fmaf(delta, 1 / count, mean);
    squares = fmaf(delta, x - mean, squares);
  }
  DEVICE void merge(Moments other) {
    const float both = count + other.count;
    if (both == 0) return;
    const float inverse = 1 / both, own_share = count * inverse, delta = mean - other.mean;
    mean = fmaf(other.mean, other.count * inverse, own_share * mean);
    squares = fmaf(own_share, delta * delta * other.count, squares + other.squares);
    count = both;
  }
};

template <class Fold, int N> DEVICE Fold in_order(const Fold (&folds)[N]) {
  Fold all = folds[0];
  UNROLLED(i, N - 1) all.merge(folds[i + 1]);
  return all;
}

template <class Fold> using Fields = Floats<sizeof(Fold) / sizeof(float)>;

// Each of the warp's 32 threads gets the fold of the thread that it names.
template <class Fold> DEVICE Fold from_lane(Fold fold, int lane) {
  Fields<Fold> fields;
  memcpy(&fields, &fold, sizeof fold);
  UNROLLED(i, sizeof fold / sizeof(float)) fields[i] = __shfl_sync(~0u, fields[i], lane);
  memcpy(&fold, &fields, sizeof fold);
  return fold;
}

// Lane i takes in lane i + LANES / 2, then lane i + LANES / 4, and so on. All get the result of lane 0.
template <int LANES, class Fold> DEVICE Fold across_lanes(Fold fold) {
  _Pragma("unroll") for (int half = LANES / 2; half; half /= 2) fold.merge(from_lane(fold, threadIdx.x % 32 + half));
  return from_lane(fold, 0);
}

// Lane w of every warp gets the fold of warp w, and the lanes after the last warp get an empty one.
template <int THREADS, class Fold> DEVICE Fold of_each_warp(Fold fold) {
  const int lane = threadIdx.x % 32;
  if constexpr (THREADS > 32) {
    __shared__ Fields<Fold> shared[THREADS / 32];
    __syncthreads();  // an earlier call may still be reading
    if (lane == 0) memcpy(&shared[threadIdx.x / 32], &fold, sizeof fold);
    __syncthreads();
    if (lane < THREADS / 32) memcpy(&fold, &shared[lane], sizeof fold);
  }
  return lane < THREADS / 32 ? fold : Fold();
}

// A tree within each warp, and then a tree over WARPS warps, of which only the first THREADS threads need exist.
// With more than 32 threads the row has the whole block, and all its threads must call this.
template <int THREADS, int WARPS, class Fold> DEVICE Fold across_threads(Fold fold) {
  fold = across_lanes<32>(fold);
  return WARPS == 1 ? fold : across_lanes<WARPS>(of_each_warp<THREADS>(fold));
}

template <int LANES, class Fold> DEVICE Fold lanes_in_order(Fold fold) {
  Fold all;
  UNROLLED(lane, LANES) all.merge(from_lane(fold, lane));
  return all;
}

// The same with no trees: lane after lane, and then warp after warp.
template <int THREADS, class Fold> DEVICE Fold threads_in_order(Fold fold) {
  return lanes_in_order<THREADS / 32>(of_each_warp<THREADS>(lanes_in_order<32>(fold)));
}
