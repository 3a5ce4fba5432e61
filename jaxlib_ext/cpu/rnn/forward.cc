// For each chunk of steps: one large product for the inputs, then for each step
// the recurrent products and the gates, a block of units at a time.

#include <algorithm>
#include <vector>

#include "jaxlib_ext/cpu/rnn/cells.h"
#include "jaxlib_ext/cpu/rnn/forward_weights.h"
#include "jaxlib_ext/cpu/rnn/kernels.h"
#include "jaxlib_ext/cpu/rnn/sequence.h"
#include "jaxlib_ext/cpu/rnn/states.h"

namespace jax_ext::cpu::rnn {
namespace {

// What one share needs for a chunk.
template <typename T>
struct Workspace {
  std::vector<States<T>> states;  // For each run that is under way.
  // By entry.
  Table<T> inputs;
  Table<T> from_input;
  Table<T> unsaved_records;
  std::vector<T*> records;
  std::vector<const T*> previous;
  // By entry of one step, so that it stays in L1.
  Table<T> from_state;
};

template <typename T>
class ForwardPass {
 public:
  ForwardPass(const Problem& problem, const Results& results, ThreadPool& pool)
      : p_(problem),
        s_(problem.shape),
        r_(s_),
        results_(results),
        team_(pool),
        plan_(MakePlan(problem, team_.size(), /*weight_gradients=*/false)),
        weights_(s_.runs()),
        workspaces_(plan_.shares.size()) {}

  bool Run() {
    if (!Prepare()) return false;
    const int64_t positions = s_.batch * s_.steps;
    const Sink y = Sink::Dense(s_, results_.y, p_.x_dtype, s_.layer_output());
    AdviseHugePages(y.data, positions * s_.layer_output() * SizeOf(y.dtype));
    if (results_.saved) {
      AdviseHugePages(results_.saved,
                      s_.runs() * positions * r_.saved_width * sizeof(T));
    }
    ForEachGroup(team_, plan_, [&](int64_t share, Range rows, Team& team) {
      Workspace<T>& work = workspaces_[share];
      if (s_.bidirectional) {
        RunBidirectional(team, work, rows, y);
      } else {
        RunStack(team, work, rows, {0, s_.layers}, LayerInput::X(p_), y);
      }
    });
    ZeroSkippedSteps(team_, p_, y, s_.layer_output());
    for (int64_t run = 0; results_.saved && run < s_.runs(); ++run) {
      ZeroSkippedSteps(team_, p_, Sink::Saved(p_, results_.saved, run),
                       r_.saved_width);
    }
    return true;
  }

 private:
  bool Prepare() {
    std::vector<const RightMatrix<T>*> to_pack;
    for (int64_t run = 0; run < s_.runs(); ++run) {
      weights_[run].Request(arena_, p_, plan_, run, to_pack);
    }
    const int64_t entries = plan_.chunk_entries;
    const int64_t sums = weights_[0].input.columns;
    for (Workspace<T>& work : workspaces_) {
      work.states.resize(s_.bidirectional ? 1 : s_.layers);
      for (States<T>& states : work.states) states.Request(arena_, s_, plan_);
      arena_.Request(&work.inputs, entries, s_.widest_input());
      arena_.Request(&work.from_input, entries, sums);
      arena_.Request(&work.from_state, plan_.group_rows,
                     std::max(sums, weights_[0].inner.columns) +
                         MaxTasks(team_.size()) * gap_);
      if (results_.saved == nullptr) {
        arena_.Request(&work.unsaved_records, entries, r_.inference_width);
      }
      work.records.resize(entries + kRecordsAhead);
      work.previous.resize(entries);
    }
    // The saved records hold each layer's output anyway.
    if (s_.bidirectional && results_.saved == nullptr) {
      for (int64_t i = 0; i < std::min<int64_t>(2, s_.layers - 1); ++i) {
        arena_.Request(&between_[i], s_.batch * s_.steps * s_.layer_output());
      }
    }
    if (!arena_.Allocate()) return false;

    PackAll(team_, to_pack);
    for (int64_t run = 0; run < s_.runs(); ++run) {
      weights_[run].LoadBiases(p_, run);
    }
    return true;
  }

  // A layer needs all of the layer below, so the layers run one by one.
  void RunBidirectional(Team& team, Workspace<T>& work, Range rows,
                        const Sink& y) {
    LayerInput input = LayerInput::X(p_);
    for (int64_t layer = 0; layer < s_.layers; ++layer) {
      const Sink output = layer + 1 == s_.layers
                              ? y
                              : Sink::Dense(s_, between_[layer % 2], p_.dtype,
                                            s_.layer_output());
      for (int64_t run = 2 * layer; run < 2 * layer + 2; ++run) {
        RunStack(team, work, rows, {run, run + 1}, input,
                 output.data ? output.Shifted(run % 2 * s_.output()) : output);
      }
      if (results_.saved) {
        input = LayerInput::Saved(p_, results_.saved, layer + 1);
      } else {
        const Source below =
            Source::Dense(s_, output.data, output.dtype, s_.layer_output());
        input = {layer + 1, {below, below.Shifted(s_.output())}};
      }
    }
  }

  // Takes each chunk up through `runs`, which go in one direction, so that no
  // output but the last is ever stored whole. `output` may have no data.
  void RunStack(Team& team, Workspace<T>& work, Range rows, Range runs,
                const LayerInput& input, const Sink& output) {
    for (int64_t run = runs.begin; run < runs.end; ++run) {
      work.states[run - runs.begin].Load(run, rows, p_.h, p_.c);
    }
    Walk walk(p_, runs.begin, Walk::kStates, rows, plan_.chunk_entries);
    while (walk.Next()) {
      const std::vector<Entry>& entries = walk.entries();
      ForEachRow(
          team, entries.size(), s_.layer_input(input.layer),
          [&](int64_t i) { input.Load(p_, entries, i, work.inputs[i]); });
      for (int64_t run = runs.begin; run < runs.end; ++run) {
        States<T>& states = work.states[run - runs.begin];
        PlaceRecords(work, entries, run);
        states.Link(walk, work.records, work.previous.data());
        if (!entries.empty()) RunChunk(team, work, walk, weights_[run]);
        states.Carry(team, walk, work.records);
        HandOn(team, work, entries, run,
               run + 1 < runs.end ? nullptr : &output);
      }
    }
    for (const States<T>& states : work.states) {
      states.Store(results_.h, results_.c);
    }
  }

  // Records that are to be saved are written in place.
  void PlaceRecords(Workspace<T>& work, const std::vector<Entry>& entries,
                    int64_t run) const {
    const Sink saved =
        results_.saved ? Sink::Saved(p_, results_.saved, run) : Sink();
    for (size_t i = 0; i < entries.size(); ++i) {
      work.records[i] = saved.data ? static_cast<T*>(saved.At(entries[i]))
                                   : work.unsaved_records[i];
    }
  }

  // Passes h to `output`, or if that is null to the next layer's inputs.
  void HandOn(Team& team, Workspace<T>& work, const std::vector<Entry>& entries,
              int64_t run, const Sink* output) {
    const int64_t width = s_.output();
    ForEachRow(team, entries.size(), width, [&](int64_t i) {
      if (output == nullptr) {
        std::copy_n(work.records[i], width, work.inputs[i]);
        LayerInput::Drop(p_, run, entries[i], {0, width}, work.inputs[i]);
      } else if (output->data) {
        output->PrefetchAfter(entries, i, width);
        StoreRow(work.records[i], width, output->At(entries[i]), output->dtype);
      }
    });
  }

  void RunChunk(Team& team, Workspace<T>& work, const Walk& walk,
                const ForwardWeights<T>& w) {
    const int64_t count = walk.entries().size(), steps = walk.steps().size();
    MultiplyTogether<T>(team, count, work.inputs, w.input, work.from_input,
                        w.input_bias);

    const int64_t lanes = VectorLanes<T>();
    const StepGrids grids =
        ForwardGrids(p_, CeilDiv(count, steps), team.size());
    // Multiplies a field of the records in `left`, for a task's rows and units.
    const auto multiply = [&](int64_t step, const Grid& grid, int64_t task,
                              const T* const* left, int64_t field,
                              const RightMatrix<T>& right, const T* bias) {
      const Range entries = walk.EntriesOfTask(step, grid, task);
      const Range units = grid.Columns(task);
      const Table<T> sums =
          work.from_state.From(entries.begin - walk.steps()[step].begin,
                               grid.ColumnPart(task) * gap_);
      const auto a =
          LeftMatrix<T>::Scattered(entries.size(), left + entries.begin, field);
      Fetch(grid, a, right.depth);
      Multiply(a, right,
               {right.groups * units.begin,
                right.groups * RoundUp(units.end, lanes)},
               ResultMatrix<T>::Overwrite(sums, bias));
      return ForwardBlock<T>{&r_,
                             entries.size(),
                             units,
                             work.from_input.From(entries.begin),
                             sums,
                             work.previous.data() + entries.begin,
                             work.records.data() + entries.begin,
                             results_.saved != nullptr};
    };
    const Pass pass = MainPass(s_);
    const auto recur = [&](int64_t step, int64_t task) {
      ApplyGates(pass == Pass::kGruCandidate ? Pass::kGruResetGate : pass,
                 multiply(step, grids.first, task, work.previous.data(), 0,
                          w.recurrent, w.state_bias));
    };
    const auto finish = [&](int64_t step, int64_t task) {
      const ForwardBlock<T> block =
          multiply(step, grids.second, task, work.records.data(), r_.extra,
                   w.inner, nullptr);
      if (pass == Pass::kGruCandidate) return ApplyGates(pass, block);
      for (int64_t row = 0; row < block.rows; ++row) {
        std::copy_n(block.from_state[row] + block.units.begin,
                    block.units.size(), block.records[row] + block.units.begin);
      }
    };
    ForEachStep(team, steps, grids, recur, finish);
  }

  const Problem& p_;
  const Shape& s_;
  const Record r_;
  const Results& results_;
  Team team_;
  const Plan plan_;
  // Between the tasks' sums in a short step, where it shows if one core's
  // prefetcher runs on into the lines of the next.
  const int64_t gap_ = plan_.shares.size() == 1 && plan_.group_rows <= kTileRows
                           ? 1024 / sizeof(T)
                           : 0;
  Arena<T> arena_;
  std::vector<ForwardWeights<T>> weights_;
  std::vector<Workspace<T>> workspaces_;
  T* between_[2] = {};  // The outputs of alternate bidirectional layers.
};

}  // namespace

bool Forward(const Problem& problem, const Results& results, ThreadPool& pool) {
  return problem.dtype == DType::kF64
             ? ForwardPass<double>(problem, results, pool).Run()
             : ForwardPass<float>(problem, results, pool).Run();
}

}  // namespace jax_ext::cpu::rnn
