// Runs one warp of a kernel, from one barrier to the next.
#include <algorithm>
#include <string>

#include "checker.h"

// These follow the tables in ptx.py.
enum Kind {
  ARITHMETIC, BRANCH, EXIT, BARRIER, PARAMETER, LOAD, STORE, ATOMIC,
  SHUFFLE, REDUCE, VOTE, LOAD_MATRIX, STORE_MATRIX
};
enum Combination { ADD, MAX, MIN, OR, AND, XOR, EXCHANGE };
enum Shuffle { BUTTERFLY, INDEX, UP, DOWN };
enum Vote { BALLOT, ANY, ALL };
enum SpecialRegister { THREAD_ID, LANE_ID, PROGRAM_ID, PROGRAM_COUNT };

struct Instruction {
  s64 kind;
  s64 target;           // A branch's instruction, or an arithmetic instruction's function.
  s64 guard, negated;   // The predicate register, or -1.
  s64 operation;        // One of the enums above, or a parameter's number.
  s64 bytes, count;     // The size and number of the values that an access moves.
  s64 shared, is_signed, transposed, offset;
  s64 line;
  s64 operands[10];     // Registers.
};

struct Kernel {
  std::string name;
  std::vector<Instruction> code;
  std::vector<u64> initial_values;  // Of the registers.
  std::vector<std::string> lines;   // Such as "scans.py:12".
};

// Bytes are those of global memory. A vector load is 16 bytes a thread; the others are scalars and scratch.
struct Counts {
  u64 programs, warp_instructions, barriers, vector_bytes_loaded, other_bytes_loaded, bytes_stored, atomics;
};

struct Launch {
  const Kernel& kernel;
  void** parameters;
  std::vector<char> shared_memory;
  Checker* checker;  // Null unless checking.
  bool skip_barriers;
  Counts counts;
};

const u32 ALL_LANES = ~0u;
#define FOR_LANES(mask) \
  for (int lane = 0; lane < 32; lane++) \
    if ((mask) >> lane & 1)

class Warp {
 public:
  static const int FINISHED = -1;

  Warp(Launch& launch, int index, unsigned programs) : launch(launch), first_thread(32 * index) {
    registers.reserve(32 * launch.kernel.initial_values.size());
    for (u64 value : launch.kernel.initial_values) registers.insert(registers.end(), 32, value);
    FOR_LANES(ALL_LANES) {
      at(THREAD_ID, lane) = first_thread + lane;
      at(LANE_ID, lane) = lane;
      at(PROGRAM_COUNT, lane) = programs;
    }
  }

  void start(unsigned program) {
    alive = ALL_LANES;
    FOR_LANES(alive) next[lane] = 0, at(PROGRAM_ID, lane) = program;
  }

  // Returns the place of the barrier that it stopped at, or FINISHED. After a branch that divides the lanes,
  // those furthest behind run first, until they catch up with others.
  int run() {
    while (alive) {
      int place = INT32_MAX, rejoin = INT32_MAX;
      u32 together = 0;
      FOR_LANES(alive) place = std::min(place, next[lane]);
      FOR_LANES(alive) {
        if (next[lane] == place) together |= 1u << lane;
        else rejoin = std::min(rejoin, next[lane]);
      }
      u32 branching = 0;
      const Instruction* instruction;
      do {
        instruction = &launch.kernel.code[place++];
        u32 active = together & guard(*instruction);
        launch.counts.warp_instructions++;
        if (!active) continue;
        if (instruction->kind == ARITHMETIC) {
          ((void (*)(u64*, const s64*, u32))instruction->target)(registers.data(), instruction->operands, active);
        } else if (instruction->kind == BRANCH) {
          branching = active;
          break;
        } else if (instruction->kind == EXIT) {
          alive &= ~active;
          break;
        } else if (instruction->kind != BARRIER) {
          execute(*instruction, active);
        } else if (!launch.skip_barriers) {
          if (active != ALL_LANES) throw Fault{"a barrier that only some lanes reach", instruction->line};
          FOR_LANES(active) next[lane] = place;
          return place - 1;
        }
      } while (place != rejoin);
      FOR_LANES(together) next[lane] = branching >> lane & 1 ? instruction->target : place;
    }
    return FINISHED;
  }

 private:
  Launch& launch;
  int first_thread;
  std::vector<u64> registers;
  int next[32];  // Each lane's next instruction.
  u32 alive;

  u64& at(s64 number, int lane) { return registers[number * 32 + lane]; }

  u32 lanes_where(s64 predicate) {
    u32 mask = 0;
    for (int lane = 0; lane < 32; lane++) mask |= (u32)(at(predicate, lane) & 1) << lane;
    return mask;
  }

  u32 guard(const Instruction& in) {
    return in.guard < 0 ? ALL_LANES : in.negated ? ~lanes_where(in.guard) : lanes_where(in.guard);
  }

  static u64 extend(const Instruction& in, u64 value, int bytes) {
    int spare = 64 - 8 * bytes;
    return in.is_signed ? (s64)(value << spare) >> spare : value << spare >> spare;
  }

  static u64 read(const Instruction& in, const char* memory) {
    u64 value = 0;
    copy(&value, memory, in.bytes);
    return extend(in, value, in.bytes);
  }

  // A memcpy of a constant size is one instruction.
  static void copy(void* to, const void* from, int bytes) {
    if (bytes == 4) memcpy(to, from, 4);
    else if (bytes == 8) memcpy(to, from, 8);
    else memcpy(to, from, bytes);
  }

  static u64 combine(const Instruction& in, u64 a, u64 b) {
    bool less = in.is_signed ? (s64)a < (s64)b : a < b;
    switch (in.operation) {
      case ADD: return a + b;
      case MAX: return less ? b : a;
      case MIN: return less ? a : b;
      case OR: return a | b;
      case AND: return a & b;
      case XOR: return a ^ b;
      default: return b;
    }
  }

  void execute(const Instruction& in, u32 active) {
    switch (in.kind) {
      case PARAMETER:
        FOR_LANES(active) at(in.operands[0], lane) = read(in, (char*)launch.parameters[in.operation] + in.offset);
        break;
      case LOAD: FOR_LANES(active) load(in, lane); break;
      case STORE: FOR_LANES(active) store(in, lane); break;
      case ATOMIC: FOR_LANES(active) atomic(in, lane); break;
      case SHUFFLE: shuffle(in, active); break;
      case REDUCE: reduce(in, active); break;
      case VOTE: vote(in, active); break;
      default: FOR_LANES(active) move_matrices(in, lane);
    }
  }

  // Where an address lies on the host, once the access is checked.
  char* locate(const Instruction& in, Access::Kind kind, int lane, u64 address, int bytes, const void* written) {
    char* memory = (char*)address;
    if (in.shared) {
      address = (u32)address;
      if (address + bytes > launch.shared_memory.size())
        throw Fault{"an access out of shared memory's bounds", in.line};
      memory = launch.shared_memory.data() + address;
    }
    Access access{kind, (bool)in.shared, address, bytes, first_thread + lane, in.line};
    if (launch.checker) launch.checker->record(access, (const char*)written, memory);
    return memory;
  }

  u64 address(const Instruction& in, int lane) { return at(in.operands[0], lane) + in.offset; }

  void load(const Instruction& in, int lane) {
    int bytes = in.bytes * in.count;
    const char* memory = locate(in, Access::READ, lane, address(in, lane), bytes, nullptr);
    for (int i = 0; i < in.count; i++) at(in.operands[1 + i], lane) = read(in, memory + i * in.bytes);
    if (!in.shared) (bytes < 16 ? launch.counts.other_bytes_loaded : launch.counts.vector_bytes_loaded) += bytes;
  }

  void store(const Instruction& in, int lane) {
    int bytes = in.bytes * in.count;
    char values[32];
    for (int i = 0; i < in.count; i++) copy(values + i * in.bytes, &at(in.operands[1 + i], lane), in.bytes);
    copy(locate(in, Access::WRITE, lane, address(in, lane), bytes, values), values, bytes);
    if (!in.shared) launch.counts.bytes_stored += bytes;
  }

  void atomic(const Instruction& in, int lane) {
    char* memory = locate(in, Access::ATOMIC, lane, address(in, lane), in.bytes, nullptr);
    u64 old = read(in, memory), result = combine(in, old, extend(in, at(in.operands[1], lane), in.bytes));
    copy(memory, &result, in.bytes);
    at(in.operands[2], lane) = old;
    launch.counts.atomics += !in.shared;
  }

  // Each matrix is 8 x 8 halves. Lane 8 * m + r has the address of row r of matrix m, and each lane two halves.
  void move_matrices(const Instruction& in, int lane) {
    for (int matrix = 0; matrix < in.count; matrix++) {
      u64& pair = at(in.operands[1 + matrix], lane);
      if (in.kind == LOAD_MATRIX) pair = 0;
      for (int half = 0; half < 2; half++) {
        int row = lane / 4, column = lane % 4 * 2 + half;
        if (in.transposed) std::swap(row, column);
        u64 place = address(in, matrix * 8 + row) + column * 2;
        char* value = (char*)&pair + 2 * half;
        if (in.kind == LOAD_MATRIX) memcpy(value, locate(in, Access::READ, lane, place, 2, nullptr), 2);
        else memcpy(locate(in, Access::WRITE, lane, place, 2, value), value, 2);
      }
    }
  }

  // Operands: result, value, lane or distance, and the clamp with the segment's mask above it.
  void shuffle(const Instruction& in, u32 active) {
    if (active != ALL_LANES) throw Fault{"a shuffle that only some lanes reach", in.line};
    u64 values[32];
    memcpy(values, &at(in.operands[1], 0), sizeof values);
    FOR_LANES(active) {
      int given = at(in.operands[2], lane) & 31, packed = at(in.operands[3], lane), segment = packed >> 8 & 31;
      int limit = (lane & segment) | (packed & 31 & ~segment);
      int source = in.operation == BUTTERFLY ? lane ^ given
                   : in.operation == INDEX   ? (lane & segment) | (given & ~segment)
                   : in.operation == UP      ? lane - given
                                             : lane + given;
      bool valid = in.operation == UP ? source >= limit : source <= limit;
      at(in.operands[0], lane) = values[valid ? source : lane];
    }
  }

  // Operands: result, value, and the mask of the lanes that take part.
  void reduce(const Instruction& in, u32 active) {
    while (active) {
      int first = __builtin_ctz(active);
      u32 members = at(in.operands[2], first) | 1u << first;
      if (members & ~active) throw Fault{"a reduction that only some lanes reach", in.line};
      u64 total = extend(in, at(in.operands[1], first), 4);
      FOR_LANES(members & (members - 1)) total = combine(in, total, extend(in, at(in.operands[1], lane), 4));
      FOR_LANES(members) at(in.operands[0], lane) = (u32)total;
      active &= ~members;
    }
  }

  void vote(const Instruction& in, u32 active) {
    u32 ayes = lanes_where(in.operands[1]) & active;
    u32 result = in.operation == BALLOT ? ayes : in.operation == ANY ? ayes != 0 : ayes == active;
    FOR_LANES(active) at(in.operands[0], lane) = result;
  }
};
