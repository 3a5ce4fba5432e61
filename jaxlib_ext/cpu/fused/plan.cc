#include "jaxlib_ext/cpu/fused/plan.h"

#include <charconv>
#include <utility>

namespace jax_ext::cpu::fused {
namespace {

// In the order of Type.
constexpr std::string_view kTypeNames[kNumTypes] = {
    "f32", "f64", "i32", "u32", "i64", "u64", "bool", "bf16", "f16"};

// Beyond any real array, and small enough that sizes in bytes cannot overflow.
constexpr int64_t kMaxElements = int64_t{1} << 44;
constexpr int64_t kMaxAxes = 64;
constexpr int64_t kMaxInstructions = 1 << 16;

template <typename T>
int64_t Count(const std::vector<T>& items) {
  return items.size();
}

// Each method returns false once it has set `error_`.
class Decoder {
 public:
  Decoder(const std::vector<Buffer>& buffers, int num_inputs,
          const OpTable& ops, std::vector<Stage>& stages)
      : buffers_(buffers),
        num_inputs_(num_inputs),
        ops_(ops),
        stages_(stages),
        writer_(buffers.size(), -1) {}

  std::string Decode(std::string_view plan) {
    while (!plan.empty()) {
      const size_t end = plan.find(';');
      if (end == plan.npos) return "the plan does not end in ';'";
      const std::string_view statement = rest_ = plan.substr(0, end);
      if (!Statement()) {
        return "in \"" + std::string(statement.substr(0, 80)) + "\", " + error_;
      }
      plan.remove_prefix(end + 1);
    }
    for (size_t i = num_inputs_; i < buffers_.size(); ++i) {
      if (writer_[i] < 0) return "nothing writes buffer " + std::to_string(i);
    }
    return "";
  }

 private:
  bool Check(bool condition, const char* otherwise) {
    if (!condition) error_ = otherwise;
    return condition;
  }

  bool AtEnd() {
    while (!rest_.empty() && rest_[0] == ' ') rest_.remove_prefix(1);
    return rest_.empty();
  }

  std::string_view Word() {
    AtEnd();
    const std::string_view word = rest_.substr(0, rest_.find(' '));
    rest_.remove_prefix(word.size());
    return word;
  }

  template <typename T>
  bool Number(T low, T high, T& value) {
    const std::string_view word = Word();
    const char* end = word.data() + word.size();
    const auto parsed = std::from_chars(word.data(), end, value);
    return Check(parsed.ec == std::errc() && parsed.ptr == end,
                 "a number is missing") &&
           Check(low <= value && value <= high, "a number is out of range");
  }

  bool Statement() {
    const std::string_view name = Word();
    if (name == "stage") return StageHeader();
    if (!Check(!stages_.empty(), "no stage has begun")) return false;
    Stage& stage = stages_.back();
    const int count = stage.instructions.size();
    if (name == "rows" || name == "columns") {
      stage.phases.push_back({name == "columns", count, count});
    } else {
      if (!Check(!stage.phases.empty(), "no phase has begun") ||
          !Check(count < kMaxInstructions, "the stage is too long")) {
        return false;
      }
      Instruction next;
      next.phase = stage.phases.size() - 1;
      next.wide = stage.phases.back().wide;
      if (!TypeName(next.type) || !Body(name, next)) return false;
      stage.instructions.push_back(std::move(next));
      ++stage.phases.back().end;
    }
    return Check(AtEnd(), "there are too many words");
  }

  bool StageHeader() {
    int64_t rows, origin, total = 1;
    if (!Number<int64_t>(0, kMaxAxes, group_axes_) ||
        !Number<int64_t>(0, kMaxAxes, rows) ||
        !Number<int64_t>(-1, num_inputs_ - 1, origin)) {
      return false;
    }
    row_axes_ = group_axes_ + rows;
    Stage stage = {1, 1, 1};
    for (sizes_.clear(); !AtEnd();) {
      int64_t size;
      if (!Number<int64_t>(1, kMaxElements / total, size)) return false;
      total *= size;
      (Rank() < group_axes_ ? stage.groups
       : Rank() < row_axes_ ? stage.rows_per_group
                            : stage.width) *= size;
      sizes_.push_back(size);
    }
    origin_ = origin < 0 ? nullptr : &buffers_[origin];
    stages_.push_back(stage);
    return Check(row_axes_ <= Rank() && Rank() <= kMaxAxes,
                 "the number of axes is wrong") &&
           Check(!origin_ || (origin_->type == Type::kI32 &&
                              origin_->shape == std::vector<int64_t>{Rank()}),
                 "the origin must have one int32 per axis");
  }

  int64_t Rank() const { return sizes_.size(); }

  bool TypeName(Type& type) {
    const auto* end = kTypeNames + kNumTypes;
    const auto* found = std::find(kTypeNames, end, Word());
    type = static_cast<Type>(found - kTypeNames);
    return Check(found != end && InTile(type) == type, "the type is unknown");
  }

  bool Body(std::string_view name, Instruction& next) {
    // The axes that the instruction loops over.
    const int64_t rank = next.wide ? Rank() : row_axes_;
    strides_.assign(rank, 0);
    index_strides_.assign(rank, 0);
    if (name == "const") {
      next.kind = Kind::kConst;
      next.same_in_all_rows = true;
      return Check(!next.wide, "constants belong to rows") &&
             Number<uint64_t>(0, UINT64_MAX, next.bits);
    }
    if (name == "load") {
      next.kind = Kind::kLoad;
      return Access(next, /*writes=*/false, 0) && Source(next);
    }
    if (name == "iota") {
      next.kind = Kind::kIota;
      int64_t axis;
      if (!Number<int64_t>(0, rank - 1, axis)) return false;
      index_strides_[axis] = 1;
      return Check(ops_.MovesOf(next.type).count, "it needs an integer type") &&
             Source(next);
    }
    if (name == "expand") {
      next.kind = Kind::kExpand;
      return Check(next.wide, "it belongs to columns") &&
             Value(next, next.type, /*wide=*/false);
    }
    if (name == "store" || name == "sum") return Write(name == "sum", next);
    return Operation(name, next);
  }

  bool Random(Instruction& next) {
    next.kind = Kind::kRandom;
    if (!Number(1, next.op->max_parameter, next.parameter)) return false;
    for (int64_t& stride : index_strides_) {
      if (!Number<int64_t>(0, kMaxElements, stride)) return false;
    }
    return Access(next, /*writes=*/false, /*seed_words=*/2) && Source(next);
  }

  bool Write(bool sums, Instruction& next) {
    next.kind = sums ? Kind::kSum : Kind::kStore;
    if (!Value(next, next.type, next.wide) ||
        !Access(next, /*writes=*/true, 0)) {
      return false;
    }
    for (int64_t axis = 0; axis < Count(strides_); ++axis) {
      const bool summed = sums && group_axes_ <= axis && axis < row_axes_;
      if (!Check((strides_[axis] == 0) == summed,
                 "the result's axes are wrong")) {
        return false;
      }
    }
    MakeWalk(next, sums);
    return Check(!sums || ops_.MovesOf(next.buffer->type).accumulate,
                 "that type cannot be summed");
  }

  bool Operation(std::string_view name, Instruction& next) {
    const auto found = ops_.ops.find(name);
    if (!Check(found != ops_.ops.end(), "the operation is unknown")) {
      return false;
    }
    const Op& op = found->second[static_cast<int>(next.type)];
    next.op = &op;
    if (op.draw) return Random(next);
    next.kind = op.reduce ? Kind::kReduce : Kind::kMap;
    next.type = op.result;
    for (int i = 0; i < op.arity; ++i) {
      if (!Value(next, op.operands[i], next.wide)) return false;
    }
    return Check(op.arity > 0, "the operation does not take that type") &&
           Check(next.wide || op.map, "it belongs to columns");
  }

  // Reads the number of an earlier instruction, as the next operand.
  bool Value(Instruction& next, Type type, bool wide) {
    const std::vector<Instruction>& earlier = stages_.back().instructions;
    int& number = next.operands[next.arity++];
    if (!Number<int>(0, static_cast<int>(earlier.size()) - 1, number)) {
      return false;
    }
    const Instruction& value = earlier[number];
    const bool reduced = value.kind == Kind::kReduce;
    return Check(value.kind != Kind::kStore && value.kind != Kind::kSum,
                 "an operand has no value") &&
           Check(value.type == type, "an operand has the wrong type") &&
           Check((value.wide && !reduced) == wide,
                 "an operand has the wrong width") &&
           Check(!reduced || value.phase < next.phase,
                 "a reduction is read before its phase ends");
  }

  // Reads a buffer and its axes into `strides_`. A seed has a last dimension
  // of its own.
  bool Access(Instruction& next, bool writes, int64_t seed_words) {
    int64_t number;
    if (!Number<int64_t>(writes ? num_inputs_ : 0, Count(buffers_) - 1,
                         number)) {
      return false;
    }
    const Buffer& buffer = *(next.buffer = &buffers_[number]);
    const int64_t stage = stages_.size() - 1;
    int64_t& writer = writer_[number];
    if (!Check(InTile(buffer.type) == (seed_words ? Type::kU32 : next.type),
               "the buffer has the wrong dtype") ||
        !Check(!writes || writer < 0, "the buffer is written twice") ||
        !Check(
            writes || number < num_inputs_ || (0 <= writer && writer < stage),
            "no earlier stage writes the buffer") ||
        !Check(!seed_words ||
                   (!buffer.shape.empty() && buffer.shape.back() == seed_words),
               "the buffer holds no seeds")) {
      return false;
    }
    if (writes) writer = stage;
    std::vector<int64_t> axes(buffer.shape.size() - (seed_words ? 1 : 0));
    for (int64_t& axis : axes) {
      if (!Number<int64_t>(0, Count(strides_) - 1, axis)) return false;
    }
    int64_t stride = seed_words ? seed_words : 1;
    for (size_t i = axes.size(); i-- > 0;) {
      if (!Check(buffer.shape[i] == sizes_[axes[i]],
                 "the buffer has the wrong shape") ||
          !Check(strides_[axes[i]] == 0, "an axis is repeated")) {
        return false;
      }
      strides_[axes[i]] = stride;
      stride *= buffer.shape[i];
    }
    return true;
  }

  bool Source(Instruction& next) {
    next.same_in_all_rows = true;
    for (int64_t axis = 0; axis < row_axes_; ++axis) {
      next.same_in_all_rows &= !strides_[axis] && !index_strides_[axis];
    }
    MakeWalk(next, /*skip_rows=*/false);
    return true;
  }

  void MakeWalk(Instruction& next, bool skip_rows) const {
    std::vector<Walk::Axis>& axes = next.walk.axes;
    for (int64_t i = Count(strides_); i-- > 0;) {
      if (origin_) {
        next.walk.first_index += static_cast<uint64_t>(index_strides_[i]) *
                                 static_cast<const int32_t*>(origin_->data)[i];
      }
      if (sizes_[i] == 1 || (skip_rows && group_axes_ <= i && i < row_axes_)) {
        continue;
      }
      const auto continues = [&](int64_t outer, int64_t inner) {
        return outer % axes.back().size == 0 &&
               outer / axes.back().size == inner;
      };
      if (!axes.empty() && continues(strides_[i], axes.back().stride) &&
          continues(index_strides_[i], axes.back().index_stride)) {
        axes.back().size *= sizes_[i];
      } else {
        axes.push_back({sizes_[i], strides_[i], index_strides_[i]});
      }
    }
    if (axes.empty()) axes.push_back({1, 0, 0});
  }

  const std::vector<Buffer>& buffers_;
  const int num_inputs_;
  const OpTable& ops_;
  std::vector<Stage>& stages_;
  std::vector<int64_t> writer_;  // The stage that writes each buffer, or -1.
  std::string error_;
  std::string_view rest_;  // Of the statement.

  // Of the stage. Its row axes include its group axes.
  std::vector<int64_t> sizes_;
  int64_t group_axes_ = 0, row_axes_ = 0;
  const Buffer* origin_ = nullptr;

  // Of the instruction.
  std::vector<int64_t> strides_, index_strides_;
};

}  // namespace

std::string Decode(std::string_view plan, const std::vector<Buffer>& buffers,
                   int num_inputs, const OpTable& ops,
                   std::vector<Stage>& stages) {
  return Decoder(buffers, num_inputs, ops, stages).Decode(plan);
}

}  // namespace jax_ext::cpu::fused
