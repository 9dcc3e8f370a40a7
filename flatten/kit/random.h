// The draws of torch's generator for CPUs, which is a Mersenne Twister, many at a time.

constexpr long TWISTER_WORDS = 624;

// The start of what `Generator.get_state` gives.
struct __attribute__((visibility("default"))) GeneratorState {
  unsigned long seed;
  int left, is_seeded;  // `left` is one more than the words that have not been drawn
  unsigned long next, words[TWISTER_WORDS];
};

inline void twist(unsigned* words) {
  constexpr long N = TWISTER_WORDS, M = 397;
  auto next = [](unsigned word, unsigned following, unsigned far) {
    return far ^ ((word & 0x80000000) | (following & 0x7fffffff)) >> 1 ^ (-(following & 1) & 0x9908b0df);
  };
  for (long i = 0; i < N - M; ++i) words[i] = next(words[i], words[i + 1], words[i + M]);
  for (long i = N - M; i < N - 1; ++i) words[i] = next(words[i], words[i + 1], words[i + M - N]);
  words[N - 1] = next(words[N - 1], words[0], words[M - 1]);
}

inline unsigned tempered(unsigned word) {
  word ^= word >> 11, word ^= word << 7 & 0x9d2c5680, word ^= word << 15 & 0xefc60000;
  return word ^ word >> 18;
}

// As `bernoulli_` does. An element takes two words, and is 1 if their low 53 bits, as a fraction, are below `chance`.
inline void bernoulli(GeneratorState& state, float* mask, long count, double chance) {
  Timed timed("bernoulli", count);
  const unsigned long limit = __builtin_ceil(chance * 0x1p53);
  const unsigned high_limit = limit >> 32, low_limit = limit;
  alignas(64) unsigned words[TWISTER_WORDS], drawn[TWISTER_WORDS + 1];
  FOR(i, 0, TWISTER_WORDS) words[i] = state.words[i];
  long next = TWISTER_WORDS + 1 - state.left;
  for (long held = 0; count > 0;) {  // an element's two words may come from different twists
    if (next == TWISTER_WORDS) twist(words), next = 0;
    const long fresh = least(TWISTER_WORDS - next, 2 * count - held), elements = (held + fresh) / 2;
    FOR(i, 0, fresh) drawn[held + i] = tempered(words[next + i]);
    FOR(i, 0, elements) {
      const unsigned high = drawn[2 * i] & 0x1fffff;
      mask[i] = (high < high_limit) | ((high == high_limit) & (drawn[2 * i + 1] < low_limit));
    }
    drawn[0] = drawn[held + fresh - 1], held = (held + fresh) % 2;
    mask += elements, count -= elements, state.next = next += fresh;
  }
  FOR(i, 0, TWISTER_WORDS) state.words[i] = words[i];
  state.left = TWISTER_WORDS + 1 - next;
}
