// What a kernel calls for each of its loads and stores, once it has been built with -fsanitize=thread.
//
// The compiler's own runtimes must be in a process from its start, and each finds one kind of fault. This one loads
// into a running worker and finds three: an access beside a buffer, a read of unwritten memory, and a race.

#include <dlfcn.h>
#include <execinfo.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

namespace {

// As `Fault` in native.py has them.
enum Fault { READ_OUTSIDE, WRITE_OUTSIDE, UNWRITTEN, RACE, BAD_INDEX, BAD_ADDRESS };
using Report = void(int fault, uintptr_t address, uintptr_t buffer, long buffer_bytes, void** frames, int count);

constexpr uintptr_t PAGE = 4096;
constexpr uint32_t HEAP_POISON = 0x7ff77ff7;

// A buffer, which has the pages of its margins to itself.
struct Buffer {
  uintptr_t outer_begin, begin, end, outer_end;
  uint32_t poison;  // what its unwritten words hold, or 0 if it has none
  bool is_tensor;
};

Report* report;
bool has_threads;

[[noreturn]] void fail(Fault fault, uintptr_t address, const Buffer* buffer) {
  static pthread_mutex_t first = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&first);
  void* frames[48];
  const int count = backtrace(frames, 48);
  report(fault, address, buffer ? buffer->begin : 0, buffer ? buffer->end - buffer->begin : 0, frames, count);
  abort();
}

// An entry for every 2^SHIFT bytes of the address space. Only the pages that are written take memory.
template <class Entry, int SHIFT> class Shadow {
  static constexpr int PART = 26;
  static constexpr uintptr_t PARTS = 1ul << (48 - PART), BYTES = sizeof(Entry) << (PART - SHIFT);
  std::atomic<Entry*> parts[PARTS];
  std::atomic<unsigned> made[PARTS], count;

 public:
  static constexpr uintptr_t SPAN = 1ul << PART;  // the entries within one such span lie side by side

  Entry* find(uintptr_t address) {
    Entry* part = parts[address / SPAN % PARTS].load(std::memory_order_acquire);
    return part ? part + (address % SPAN >> SHIFT) : nullptr;
  }
  Entry* make(uintptr_t address) {
    if (Entry* found = find(address)) return found;
    void* part = mmap(nullptr, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (part == MAP_FAILED) abort();
    madvise(part, BYTES, MADV_NOHUGEPAGE);
    Entry* none = nullptr;
    if (parts[address / SPAN % PARTS].compare_exchange_strong(none, (Entry*)part)) made[count++] = address / SPAN % PARTS;
    else munmap(part, BYTES);
    return find(address);
  }
  void clear() {
    while (count) munmap(parts[made[--count]].exchange(nullptr), BYTES);
  }
};

Shadow<Buffer*, 12> buffers;

Buffer* buffer_at(uintptr_t address) {
  Buffer** entry = buffers.find(address);
  return entry ? *entry : nullptr;
}

void enter(const Buffer& buffer, Buffer* entry) {
  for (uintptr_t page = buffer.outer_begin; page < buffer.outer_end; page += PAGE) *buffers.make(page) = entry;
}

// Races. While threads run side by side, each byte remembers who has read and written it. So a race is found
// however the threads happen to be timed.

constexpr uint8_t SEVERAL = 255;
struct Users {
  uint8_t writer, reader;
};
Shadow<Users, 0> users;
std::atomic<int> open_sections, threads_seen;
std::atomic<bool> is_ordered;  // a lock or an atomic orders the threads, in a way that is not followed here
std::atomic<bool> has_joined;
thread_local uint8_t own_number;
thread_local int unwatched;
thread_local bool starts_threads;

void open_section() { ++open_sections; }

void close_section() {
  if (--open_sections) return;
  users.clear();
  is_ordered = has_joined = starts_threads = false;
}

void note_order() {
  if (open_sections) is_ordered = true;
}

void check_race(uintptr_t address, uintptr_t bytes, bool writes, const Buffer* buffer) {
  // A thread that starts others hands them their arguments, and reads their results once it has joined them.
  if (is_ordered || unwatched || (starts_threads && (has_joined || !buffer || !buffer->is_tensor))) return;
  const uint8_t me = own_number ? own_number : own_number = 1 + threads_seen++ % (SEVERAL - 1);
  for (uintptr_t run; bytes; address += run, bytes -= run) {
    run = users.SPAN - address % users.SPAN < bytes ? users.SPAN - address % users.SPAN : bytes;
    Users* seen = users.make(address);
    uint8_t clashes = 0;
    for (uintptr_t i = 0; i < run; ++i) {
      const Users before = seen[i];
      const bool other_wrote = before.writer && before.writer != me, other_read = before.reader && before.reader != me;
      clashes |= other_wrote | (writes & other_read);
      seen[i] = writes ? Users{me, before.reader} : Users{before.writer, other_read ? SEVERAL : me};
    }
    if (clashes) fail(RACE, address, buffer);
  }
}

inline void check(const void* pointer, uintptr_t bytes, bool writes, bool uses_values) {
  const uintptr_t address = (uintptr_t)pointer;
  const Buffer* buffer = buffer_at(address);
  if (buffer && (address < buffer->begin || address + bytes > buffer->end))
    fail(writes ? WRITE_OUTSIDE : READ_OUTSIDE, address < buffer->begin || address > buffer->end ? address : buffer->end, buffer);
  // Going by the value, this stays right where torch or BLAS has done the writing.
  if (buffer && buffer->poison && uses_values)
    for (uintptr_t word = address & ~3ul; word < address + bytes; word += 4)
      if (*(const uint32_t*)word == buffer->poison && word + 4 <= buffer->end) fail(UNWRITTEN, word, buffer);
  if (open_sections.load(std::memory_order_relaxed)) check_race(address, bytes, writes, buffer);
}

inline void reads(const void* address, uintptr_t bytes) { check(address, bytes, false, true); }
inline void writes(const void* address, uintptr_t bytes) { check(address, bytes, true, false); }
inline void copies(const void* address, uintptr_t bytes) { check(address, bytes, false, false); }

// A kernel's own memory, such as a Scratch.

void* allocate(uintptr_t alignment, uintptr_t bytes, uint32_t poison) {
  const uintptr_t margin = alignment > PAGE ? alignment : PAGE, all = (bytes + 3 * margin - 1) / margin * margin;
  const uintptr_t outer = (uintptr_t)aligned_alloc(margin, all);
  if (!outer) return nullptr;
  auto* buffer = new Buffer{outer, outer + margin, outer + margin + bytes, outer + all, poison, false};
  for (uintptr_t word = buffer->begin; word < buffer->end; word += 4) *(uint32_t*)word = poison;
  for (uintptr_t byte = buffer->begin; open_sections && byte < buffer->end; ++byte)  // another thread may have had it
    if (Users* seen = users.find(byte)) *seen = {};
  enter(*buffer, buffer);
  return (void*)buffer->begin;
}

void release(void* memory) {
  Buffer* buffer = buffer_at((uintptr_t)memory);
  if (!buffer) return free(memory);
  if (buffer->is_tensor || (uintptr_t)memory != buffer->begin) fail(BAD_ADDRESS, (uintptr_t)memory, buffer);
  enter(*buffer, nullptr);
  free((void*)buffer->outer_begin);
  delete buffer;
}

// The functions of libtorch that the kit looks up.

using Range = void(long, long, void*);
int (*real_parallel_for)(long, long, long, Range*, void*);

int parallel_for(long begin, long end, long grain, Range* range, void* work) {
  open_section();
  const int status = real_parallel_for(begin, end, grain, range, work);
  close_section();
  return status;
}

using Int = const int&;
void (*real_sgemm)(const char*, const char*, Int, Int, Int, const float&, const float*, Int, const float*, Int,
                   const float&, float*, Int);

void sgemm(const char* a_form, const char* b_form, Int m, Int n, Int k, const float& alpha, const float* a, Int a_lead,
           const float* b, Int b_lead, const float& beta, float* c, Int c_lead) {
  auto each_column = [](auto access, const char* form, const float* x, long rows, long columns, long lead) {
    const bool is_plain = *form == 'n' || *form == 'N';
    for (long j = 0; j < (is_plain ? columns : rows); ++j) access(x + j * lead, 4 * (is_plain ? rows : columns));
  };
  each_column(reads, a_form, a, m, k, a_lead);
  each_column(reads, b_form, b, k, n, b_lead);
  if (beta != 0) each_column(reads, "n", c, m, n, c_lead);
  each_column(writes, "n", c, m, n, c_lead);
  real_sgemm(a_form, b_form, m, n, k, alpha, a, a_lead, b, b_lead, beta, c, c_lead);
}

void before_start() {
  if (has_joined) note_order();
  starts_threads = true;
  open_section();
}

void after_join() {
  has_joined = true;
  close_section();
}

void on_bad_address(int, siginfo_t* info, void*) {
  fail(BAD_ADDRESS, (uintptr_t)info->si_addr, buffer_at((uintptr_t)info->si_addr));
}

}  // namespace

extern "C" {

void start_watching(Report* to, int threads) {
  report = to, has_threads = threads > 1;
  void* frame;
  backtrace(&frame, 1);  // the first call loads a library, which a signal's handler should not
  struct sigaction action = {};
  action.sa_sigaction = on_bad_address, action.sa_flags = SA_SIGINFO;
  for (int signal : {SIGSEGV, SIGBUS}) sigaction(signal, &action, nullptr);
}

void watch_tensor(uintptr_t outer_begin, uintptr_t begin, uintptr_t end, uintptr_t outer_end, uint32_t poison) {
  auto* buffer = new Buffer{outer_begin, begin, end, outer_end, poison, true};
  enter(*buffer, buffer);
}

void forget_tensor(uintptr_t begin) {
  Buffer* buffer = buffer_at(begin);
  enter(*buffer, nullptr);
  delete buffer;
}

// What the compiler calls.

#define ACCESSES(kind, bytes) \
  void __tsan_##kind##read##bytes(void* address) { reads(address, bytes); } \
  void __tsan_##kind##write##bytes(void* address) { writes(address, bytes); }
ACCESSES(, 1) ACCESSES(, 2) ACCESSES(, 4) ACCESSES(, 8) ACCESSES(, 16)
ACCESSES(unaligned_, 2) ACCESSES(unaligned_, 4) ACCESSES(unaligned_, 8) ACCESSES(unaligned_, 16)

// A vector has 16, 32 or 64 bytes. Anything else is a struct, whose padding is never written.
void __tsan_read_range(void* address, long bytes) { check(address, bytes, false, bytes == 16 || bytes == 32 || bytes == 64); }
void __tsan_write_range(void* address, long bytes) { writes(address, bytes); }
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_vptr_read(void*) {}
void __tsan_vptr_update(void*, void*) {}
void __tsan_atomic_signal_fence(int) {}
void __tsan_atomic_thread_fence(int) { note_order(), __atomic_thread_fence(__ATOMIC_SEQ_CST); }
void __ubsan_handle_out_of_bounds(void*, void*) { fail(BAD_INDEX, 0, nullptr); }

#define PUBLISHES(x, order) \
  ++unwatched, writes(x, sizeof *x), --unwatched; \
  if (order != __ATOMIC_RELAXED) note_order();
#define UPDATE(bits, name, builtin) \
  uint##bits##_t __tsan_atomic##bits##_##name(uint##bits##_t* x, uint##bits##_t value, int order) { \
    PUBLISHES(x, order) return builtin(x, value, __ATOMIC_SEQ_CST); \
  }
#define SWAP(bits, strength) \
  int __tsan_atomic##bits##_compare_exchange_##strength(uint##bits##_t* x, uint##bits##_t* old, uint##bits##_t value, int order, int) { \
    PUBLISHES(x, order) return __atomic_compare_exchange_n(x, old, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST); \
  }
#define ATOMICS(bits) \
  UPDATE(bits, exchange, __atomic_exchange_n) UPDATE(bits, store, __atomic_exchange_n) \
  UPDATE(bits, fetch_add, __atomic_fetch_add) UPDATE(bits, fetch_sub, __atomic_fetch_sub) \
  UPDATE(bits, fetch_and, __atomic_fetch_and) UPDATE(bits, fetch_nand, __atomic_fetch_nand) \
  UPDATE(bits, fetch_or, __atomic_fetch_or) UPDATE(bits, fetch_xor, __atomic_fetch_xor) \
  SWAP(bits, strong) SWAP(bits, weak) \
  uint##bits##_t __tsan_atomic##bits##_load(uint##bits##_t* x, int) { return __atomic_load_n(x, __ATOMIC_SEQ_CST); } \
  uint##bits##_t __tsan_atomic##bits##_compare_exchange_val(uint##bits##_t* x, uint##bits##_t old, uint##bits##_t value, int order, int) { \
    return __tsan_atomic##bits##_compare_exchange_strong(x, &old, value, order, 0), old; \
  }
ATOMICS(8) ATOMICS(16) ATOMICS(32) ATOMICS(64)

void* __tsan_memmove(void* to, const void* from, size_t bytes) {
  if (bytes) copies(from, bytes), writes(to, bytes);
  return memmove(to, from, bytes);
}
void* __tsan_memcpy(void* to, const void* from, size_t bytes) { return __tsan_memmove(to, from, bytes); }
void* __tsan_memset(void* to, int value, size_t bytes) {
  if (bytes) writes(to, bytes);
  return memset(to, value, bytes);
}

// The linker sends a kernel's calls of each `name` to `__wrap_name`.

void* __wrap_memmove(void* to, const void* from, size_t bytes) { return __tsan_memmove(to, from, bytes); }
void* __wrap_memcpy(void* to, const void* from, size_t bytes) { return __tsan_memmove(to, from, bytes); }
void* __wrap_memset(void* to, int value, size_t bytes) { return __tsan_memset(to, value, bytes); }

void* __wrap_aligned_alloc(size_t alignment, size_t bytes) { return allocate(alignment, bytes, HEAP_POISON); }
void* __wrap_malloc(size_t bytes) { return allocate(1, bytes, HEAP_POISON); }
void* __wrap_calloc(size_t count, size_t bytes) { return allocate(1, count * bytes, 0); }
void __wrap_free(void* memory) { release(memory); }
int __wrap_posix_memalign(void** to, size_t alignment, size_t bytes) { return !(*to = allocate(alignment, bytes, HEAP_POISON)); }
void* __wrap_realloc(void* memory, size_t bytes) {
  const Buffer* old = buffer_at((uintptr_t)memory);
  if (!old) return realloc(memory, bytes);
  void* moved = allocate(1, bytes, HEAP_POISON);
  if (moved) memcpy(moved, memory, old->end - old->begin < bytes ? old->end - old->begin : bytes), release(memory);
  return moved;
}

// new, which std::vector uses, and new[]; then the forms of delete.
void* __wrap__Znwm(size_t bytes) { return allocate(1, bytes, 0); }
void* __wrap__Znam(size_t bytes) { return allocate(1, bytes, HEAP_POISON); }
void __wrap__ZdlPv(void* memory) { release(memory); }
void __wrap__ZdlPvm(void* memory, size_t) { release(memory); }
void __wrap__ZdaPv(void* memory) { release(memory); }
void __wrap__ZdaPvm(void* memory, size_t) { release(memory); }

void* __wrap_dlsym(void* library, const char* name) {
  void* found = dlsym(library, name);
  if (found && !strcmp(name, "sgemm_")) return real_sgemm = (decltype(real_sgemm))found, (void*)sgemm;
  if (found && has_threads && !strcmp(name, "torch_parallel_for"))
    return real_parallel_for = (decltype(real_parallel_for))found, (void*)parallel_for;
  return found;
}

// One thread sets a static variable up while the others wait.
int __cxa_guard_acquire(void*);
void __cxa_guard_release(void*);
int __wrap___cxa_guard_acquire(void* guard) { return __cxa_guard_acquire(guard) && ++unwatched; }
void __wrap___cxa_guard_release(void* guard) { --unwatched, __cxa_guard_release(guard); }

int __wrap_pthread_mutex_lock(pthread_mutex_t* mutex) { return note_order(), pthread_mutex_lock(mutex); }
int __wrap_pthread_barrier_wait(pthread_barrier_t* barrier) { return note_order(), pthread_barrier_wait(barrier); }
int __wrap_pthread_create(pthread_t* thread, const pthread_attr_t* how, void* (*run)(void*), void* argument) {
  return before_start(), pthread_create(thread, how, run, argument);
}
int __wrap_pthread_join(pthread_t thread, void** result) {
  const int status = pthread_join(thread, result);
  return after_join(), status;
}

// The start and the join of a std::thread.
void _ZNSt6thread15_M_start_threadESt10unique_ptrINS_6_StateESt14default_deleteIS1_EEPFvvE(void*, void*, void*);
void _ZNSt6thread4joinEv(void*);
void __wrap__ZNSt6thread15_M_start_threadESt10unique_ptrINS_6_StateESt14default_deleteIS1_EEPFvvE(void* a, void* b, void* c) {
  before_start(), _ZNSt6thread15_M_start_threadESt10unique_ptrINS_6_StateESt14default_deleteIS1_EEPFvvE(a, b, c);
}
void __wrap__ZNSt6thread4joinEv(void* thread) { _ZNSt6thread4joinEv(thread), after_join(); }
}
