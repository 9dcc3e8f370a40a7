// The profile's view into a library: the time of each of the kit's functions, by shape.

extern "C" __attribute__((visibility("default"))) int clock_gettime(int, struct timespec*) noexcept;

struct Lap {
  const char* name;
  long shape[3];
  double flops, seconds;
  long calls;
};

// What else a product tells the profile.
struct LapNote {
  double left_out_flops;
  long block;
  bool even_end, onto_zero, has_order;
};

inline struct {
  Lap laps[256];
  LapNote notes[256];
  long count;
  bool is_on;
} stopwatch;

// Times the rest of its scope, if the profile asks for it, this is the step's thread and no outer one is running.
class Timed {
  Lap* lap = nullptr;
  static double now() {
    long time[2];
    clock_gettime(1, (timespec*)time);
    return time[0] + 1e-9 * time[1];
  }

 public:
  static inline thread_local bool may_start;
  static inline thread_local LapNote* running;
  Timed(const char* name, long a, long b = 0, long c = 0, double flops = 0) {
    if (!stopwatch.is_on || !may_start) return;
    auto is_ours = [&](Lap& x) { return x.name == name && x.shape[0] == a && x.shape[1] == b && x.shape[2] == c; };
    for (lap = stopwatch.laps; lap < stopwatch.laps + stopwatch.count && !is_ours(*lap);) ++lap;
    if (lap == stopwatch.laps + 256) --lap;
    else if (lap == stopwatch.laps + stopwatch.count) *lap = {name, {a, b, c}}, stopwatch.notes[stopwatch.count++] = {};
    running = stopwatch.notes + (lap - stopwatch.laps);
    may_start = false, ++lap->calls, lap->flops += flops, lap->seconds -= now();
  }
  Timed(const Timed&) = delete;
  ~Timed() {
    if (lap) lap->seconds += now(), may_start = true, running = nullptr;
  }
  void note_order(long block, bool even_end, bool onto_zero) {
    if (lap) *running = {running->left_out_flops, block, even_end, onto_zero, true};
  }
  static void note_left_out(double flops) {
    if (stopwatch.is_on && running) running->left_out_flops += flops;
  }
};

// `TIMED(f)(x, y);` gives that call a row in the profile.
#define TIMED(f) Timed(#f, 0), f

// Turns it on or off, and gives the laps since the last call.
extern "C" __attribute__((visibility("default"))) long switch_stopwatch(bool on, Lap** laps) {
  const long count = stopwatch.count;
  *laps = stopwatch.laps, stopwatch.count = 0, stopwatch.is_on = Timed::may_start = on;
  return count;
}
extern "C" __attribute__((visibility("default"))) void read_note(long lap, LapNote* note) { *note = stopwatch.notes[lap]; }
