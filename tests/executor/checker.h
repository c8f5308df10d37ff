// Finds races and bad addresses, by remembering the last write and the last reads of every byte.
//
// Time is counted in intervals: a new one starts at each launch, each program and each barrier. Two threads'
// accesses to a byte race if they lie in one interval, or in two programs of a launch, unless both are reads
// or both atomics. Two cases are let through: a warp's lanes in shared memory, and writes of the same value.
#include <cstdint>
#include <cstring>
#include <memory>
#include <unordered_map>
#include <vector>

typedef uint64_t u64;
typedef uint32_t u32;
typedef int64_t s64;

// Thrown at the first fault, which ends the launch. Lines are indices into the kernel's table.
struct Fault {
  const char* what;
  s64 line, earlier_line = -1;
};

struct Access {
  enum Kind { READ, WRITE, ATOMIC } kind;
  bool shared;
  u64 address;
  int bytes, thread;
  s64 line;
};

class Checker {
 public:
  std::vector<std::pair<u64, u64>> bounds;  // Of the global memory that the next launch may touch.

  void start_launch() {
    if (pages.size() > MAX_PAGES || now > 1u << 31) {
      pages.clear();
      last_page = nullptr;
      now = 0;
    }
    launch_start = ++now;
  }
  void start_program() { program_start = ++now; }
  void pass_barrier() { ++now; }

  // For a write, `written` is the new bytes and `memory` the old ones.
  void record(const Access& access, const char* written, const char* memory) {
    if (access.address % access.bytes) throw Fault{"a misaligned access", access.line};
    if (!access.shared && !in_bounds(access)) throw Fault{"an access out of bounds", access.line};
    History* histories = history_of(access.address);  // An aligned access lies within a page.
    if (access.shared && access.kind == Access::READ && histories->written_at < program_start)
      throw Fault{"a read of shared memory that nothing wrote", access.line};
    for (int i = 0; i < access.bytes; i++) {
      History& history = histories[i];
      check_against_write(access, history, access.kind == Access::WRITE && written[i] == memory[i]);
      if (access.kind == Access::READ) {
        note_read(access, history);
      } else {
        check_against_reads(access, history);
        history.written_at = now;
        history.writer = access.thread;
        history.write_line = access.line;
        history.atomic = access.kind == Access::ATOMIC;
      }
    }
  }

 private:
  struct History {
    u32 written_at, read_at;
    uint16_t write_line, read_line;
    uint16_t writer : 10, atomic : 1;
    uint16_t reader : 10, several_readers : 1, several_warps : 1, read_by_earlier_program : 1;
  };
  static const u64 PAGE = 1024, MAX_PAGES = 8192;
  std::unordered_map<u64, std::unique_ptr<History[]>> pages;  // Shared memory lies below any host address.
  History* last_page = nullptr;
  u64 last_page_number;
  u32 now = 0, launch_start, program_start;

  History* history_of(u64 address) {
    if (!last_page || address / PAGE != last_page_number) {
      auto& page = pages[last_page_number = address / PAGE];
      if (!page) page.reset(new History[PAGE]());
      last_page = page.get();
    }
    return last_page + address % PAGE;
  }

  bool in_bounds(const Access& access) const {
    for (auto [start, stop] : bounds)
      if (access.address >= start && access.address + access.bytes <= stop) return true;
    return bounds.empty();
  }

  bool in_earlier_program(u32 time) const { return time >= launch_start && time < program_start; }

  void check_against_write(const Access& access, const History& history, bool same_value) const {
    if (history.written_at < launch_start || (access.kind == Access::ATOMIC && history.atomic)) return;
    if (!access.shared && in_earlier_program(history.written_at))
      throw Fault{"a race between programs", access.line, history.write_line};
    if (history.written_at != now || history.writer == access.thread) return;
    if ((same_value && !history.atomic) || (access.shared && history.writer / 32 == access.thread / 32)) return;
    const char* what = access.kind == Access::READ ? "a race (read after write)" : "a race (write after write)";
    throw Fault{what, access.line, history.write_line};
  }

  void check_against_reads(const Access& access, const History& history) const {
    if (history.read_at < launch_start) return;
    if (!access.shared && (in_earlier_program(history.read_at) || history.read_by_earlier_program))
      throw Fault{"a race between programs", access.line, history.read_line};
    if (history.read_at != now || (history.reader == access.thread && !history.several_readers)) return;
    if (access.shared && !history.several_warps && history.reader / 32 == access.thread / 32) return;
    throw Fault{"a race (write after read)", access.line, history.read_line};
  }

  void note_read(const Access& access, History& history) const {
    if (history.read_at == now) {
      history.several_readers |= history.reader != access.thread;
      history.several_warps |= history.reader / 32 != access.thread / 32;
    } else {
      history.read_by_earlier_program =
          history.read_at >= launch_start && (history.read_at < program_start || history.read_by_earlier_program);
      history.read_at = now;
      history.reader = access.thread;
      history.several_readers = history.several_warps = false;
    }
    history.read_line = access.line;
  }
};
