// Memory for large tensors that is kept from step to step. New pages from the system can cost a third of a step.

extern "C" {
__attribute__((visibility("default"))) void* mmap(void*, unsigned long, int, int, int, long) noexcept;
__attribute__((visibility("default"))) int madvise(void*, unsigned long, int) noexcept;
}

// One range of addresses, of which only the pages that have been used take memory. The lowest gap that fits is taken.
class KeptMemory {
  static constexpr long MOST_BLOCKS = 1 << 14, HUGE_PAGE = 2 << 20;
  struct Gap {
    char *start, *end;
  } gaps[MOST_BLOCKS + 1];
  long count, blocks;
  char *start, *end;
  bool is_busy;

  struct Turn {
    bool& flag;
    explicit Turn(bool& flag) : flag(flag) {
      while (__atomic_exchange_n(&flag, true, __ATOMIC_ACQUIRE)) continue;
    }
    ~Turn() { __atomic_store_n(&flag, false, __ATOMIC_RELEASE); }
  };
  void remove(long i) { __builtin_memmove(gaps + i, gaps + i + 1, sizeof(Gap) * (--count - i)); }

 public:
  void reserve(long bytes) {
    const int read_and_write = 3, private_anonymous_unreserved = 0x4022, huge_pages = 14;
    Turn turn(is_busy);
    void* range = start ? nullptr : mmap(nullptr, bytes, read_and_write, private_anonymous_unreserved, -1, 0);
    if (!range || range == (void*)-1) return;
    madvise(range, bytes, huge_pages);
    gaps[count++] = {start = (char*)range, end = (char*)range + bytes};
  }
  bool owns(const void* block) const { return start <= block && block < end; }

  // Null if there is no room, or before `reserve`.
  void* take(long bytes) {
    if (!start) return nullptr;
    Turn turn(is_busy);
    bytes = pieces(bytes, 64) * 64;
    for (long i = 0; i < count && blocks < MOST_BLOCKS; ++i) {
      char* block = gaps[i].start;
      if (gaps[i].end - block < bytes) continue;
      if ((gaps[i].start += bytes) == gaps[i].end) remove(i);
      return ++blocks, block;
    }
    return nullptr;
  }

  void give_back(void* block, long bytes) {
    Turn turn(is_busy);
    Gap gap = {(char*)block, (char*)block + pieces(bytes, 64) * 64};
    long i = 0;
    while (i < count && gaps[i].end < gap.start) ++i;
    if (i < count && gaps[i].end == gap.start) gap.start = gaps[i].start, remove(i);
    if (i < count && gaps[i].start == gap.end) gap.end = gaps[i].end, remove(i);
    __builtin_memmove(gaps + i + 1, gaps + i, sizeof(Gap) * (count++ - i));
    gaps[i] = gap, --blocks;
  }

  // Returns the pages of the gaps to the system.
  void release() {
    const int not_needed = 4;
    Turn turn(is_busy);
    for (long i = 0; i < count; ++i) {
      const long first = pieces(long(gaps[i].start), HUGE_PAGE) * HUGE_PAGE;
      if (const long bytes = long(gaps[i].end) - first; bytes >= HUGE_PAGE)
        madvise((void*)first, bytes / HUGE_PAGE * HUGE_PAGE, not_needed);
    }
  }
};
inline KeptMemory kept_memory;

#pragma GCC visibility push(default)
extern "C" {
void kit_reserve(long bytes) { kept_memory.reserve(bytes); }
void* kit_take(long bytes) { return kept_memory.take(bytes); }
void kit_give_back(void* block, long bytes) { kept_memory.give_back(block, bytes); }
void kit_release() { kept_memory.release(); }
}
#pragma GCC visibility pop

// Floats that are yours until the end of the scope. Unlike a Scratch, they then serve for tensors again.
struct Borrowed {
  const long bytes;
  float* data;
  explicit Borrowed(long count) : bytes(pieces(count, 16) * 64), data((float*)kept_memory.take(bytes)) {
    if (!data && !(data = (float*)aligned_alloc(64, bytes))) abort();
  }
  Borrowed(const Borrowed&) = delete;
  ~Borrowed() { kept_memory.owns(data) ? kept_memory.give_back(data, bytes) : free(data); }
};
