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

// What one station of one slice needs for a chunk.
template <typename T>
struct Workspace {
  std::vector<States<T>> states;  // For each pseudo-layer that is under way.
  // By entry.
  Table<T> inputs;
  Table<T> arriving[2];  // From the station below, for alternate chunks.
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
        plan_(MakePlan(problem, Job::kForward, team_.size())),
        weights_(s_.pseudo_layers()),
        workspaces_(plan_.slices.size() * plan_.stations) {}

  bool Run() {
    if (plan_.short_steps) team_.ShunCrowds();
    if (plan_.is_parallel && !Crew::IsNested(plan_)) team_.Summon();
    if (!Prepare()) return false;
    const int64_t positions = s_.batch * s_.steps;
    const Sink y = Sink::Dense(s_, results_.y, p_.x_dtype, s_.layer_output());
    if (y.data) {
      AdviseHugePages(y.data, positions * s_.layer_output() * SizeOf(y.dtype));
    }
    if (results_.saved) {
      AdviseHugePages(results_.saved, s_.pseudo_layers() * positions *
                                          r_.saved_width * sizeof(T));
    }
    ForEachGroup(team_, plan_, [&](int64_t slice, Range rows, Crew& crew) {
      Workspace<T>* work = &workspaces_[slice * plan_.stations];
      if (s_.bidirectional) {
        RunBidirectional(crew, work, rows, y);
      } else if (plan_.stations > 1) {
        RunPipeline(crew, work, rows, y);
      } else {
        RunStack(crew.team(), *work, rows, {0, s_.layers}, LayerInput::X(p_),
                 y);
      }
    });
    if (y.data) ZeroSkippedSteps(team_, p_, y, s_.layer_output());
    for (int64_t pseudo_layer = 0;
         results_.saved && pseudo_layer < s_.pseudo_layers(); ++pseudo_layer) {
      ZeroSkippedSteps(team_, p_, Sink::Saved(p_, results_.saved, pseudo_layer),
                       r_.saved_width);
    }
    return true;
  }

 private:
  bool Prepare() {
    std::vector<const RightMatrix<T>*> to_pack;
    for (int64_t pseudo_layer = 0; pseudo_layer < s_.pseudo_layers();
         ++pseudo_layer) {
      weights_[pseudo_layer].Request(arena_, p_, plan_, pseudo_layer, to_pack);
    }
    const int64_t entries = plan_.chunk_entries;
    const int64_t sums = weights_[0].input.columns;
    for (Workspace<T>& work : workspaces_) {
      work.states.resize(s_.bidirectional ? 1
                                          : CeilDiv(s_.layers, plan_.stations));
      for (States<T>& states : work.states) states.Request(arena_, s_, plan_);
      arena_.Request(&work.inputs, entries, s_.widest_input());
      if (plan_.stations > 1 && !s_.bidirectional) {
        for (Table<T>& table : work.arriving)
          arena_.Request(&table, entries, s_.output());
      }
      arena_.Request(&work.from_input, entries, sums);
      arena_.Request(&work.from_state, plan_.group_rows,
                     std::max(sums, weights_[0].inner.columns) +
                         MaxTasks(plan_.team_size) * gap_);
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
    for (int64_t pseudo_layer = 0; pseudo_layer < s_.pseudo_layers();
         ++pseudo_layer) {
      weights_[pseudo_layer].LoadBiases(p_, pseudo_layer);
    }
    return true;
  }

  // A layer needs all of the layer below, so the layers run one by one.
  void RunBidirectional(Crew& crew, Workspace<T>* work, Range rows,
                        const Sink& y) {
    LayerInput input = LayerInput::X(p_);
    for (int64_t layer = 0; layer < s_.layers; ++layer) {
      const Sink output = layer + 1 == s_.layers
                              ? y
                              : Sink::Dense(s_, between_[layer % 2], p_.dtype,
                                            s_.layer_output());
      crew.leaders().ParallelFor(2, [&](int64_t direction, int) {
        const int64_t pseudo_layer = 2 * layer + direction,
                      station = direction % plan_.stations;
        RunStack(crew.team(station), work[station], rows,
                 {pseudo_layer, pseudo_layer + 1}, input,
                 output.Shifted(direction * s_.output()));
      });
      if (results_.saved) {
        input = LayerInput::Saved(p_, results_.saved, layer + 1);
      } else {
        const Source below =
            Source::Dense(s_, output.data, output.dtype, s_.layer_output());
        input = {layer + 1, {below, below.Shifted(s_.output())}};
      }
    }
  }

  // Takes each chunk up through `pseudo_layers`, which go in one direction, so
  // that no output but the last is ever stored whole. `output` may have no
  // data.
  void RunStack(Team& team, Workspace<T>& work, Range rows, Range pseudo_layers,
                const LayerInput& input, const Sink& output) {
    LoadStates(work, rows, pseudo_layers);
    Walk walk(p_, pseudo_layers.begin, Walk::kStates, rows,
              plan_.chunk_entries);
    while (walk.Next()) {
      LoadInputs(team, work, walk, input);
      TakeChunkUp(team, work, walk, pseudo_layers, work.inputs);
      Output(team, work, walk.entries(), output);
    }
    StoreStates(work, pseudo_layers);
  }

  // Each station has some layers, and works on the chunk before that of the
  // station below.
  void RunPipeline(Crew& crew, Workspace<T>* work, Range rows, const Sink& y) {
    const int stations = plan_.stations;
    const Walk start(p_, 0, Walk::kStates, rows, plan_.chunk_entries);
    int64_t chunks = 0;
    for (Walk walk = start; walk.Next();) ++chunks;
    std::vector<Walk> walks(stations, start);
    const auto advance = [&](int64_t phase, int64_t station) {
      const int64_t chunk = phase - station;
      if (chunk < 0 || chunk >= chunks) return;
      Team& team = crew.team(station);
      Workspace<T>& own = work[station];
      Walk& walk = walks[station];
      const Range pseudo_layers = Part(s_.layers, stations, station);
      walk.Next();
      if (chunk == 0) LoadStates(own, rows, pseudo_layers);
      if (station == 0) LoadInputs(team, own, walk, LayerInput::X(p_));
      TakeChunkUp(team, own, walk, pseudo_layers,
                  station == 0 ? own.inputs : own.arriving[chunk % 2]);
      if (station + 1 < stations) {
        HandOn(team, own, walk.entries(), pseudo_layers.end - 1,
               work[station + 1].arriving[chunk % 2]);
      } else {
        Output(team, own, walk.entries(), y);
      }
      if (chunk + 1 == chunks) StoreStates(own, pseudo_layers);
    };
    crew.leaders().ParallelPhases(chunks + stations - 1, stations, advance);
  }

  void LoadStates(Workspace<T>& work, Range rows, Range pseudo_layers) {
    for (int64_t i = 0; i < pseudo_layers.size(); ++i) {
      work.states[i].Load(pseudo_layers.begin + i, rows, p_.h, p_.c);
    }
  }

  void StoreStates(const Workspace<T>& work, Range pseudo_layers) {
    for (int64_t i = 0; i < pseudo_layers.size(); ++i) {
      work.states[i].Store(results_.h, results_.c);
    }
  }

  void LoadInputs(Team& team, Workspace<T>& work, const Walk& walk,
                  const LayerInput& input) {
    const std::vector<Entry>& entries = walk.entries();
    ForEachRow(team, entries.size(), s_.layer_input(input.layer),
               [&](int64_t i) { input.Load(p_, entries, i, work.inputs[i]); });
  }

  // Leaves the last pseudo-layer's records in `work`.
  void TakeChunkUp(Team& team, Workspace<T>& work, const Walk& walk,
                   Range pseudo_layers, Table<T> inputs) {
    const std::vector<Entry>& entries = walk.entries();
    for (int64_t pseudo_layer = pseudo_layers.begin;
         pseudo_layer < pseudo_layers.end; ++pseudo_layer) {
      if (pseudo_layer > pseudo_layers.begin) {
        inputs = work.inputs;
        HandOn(team, work, entries, pseudo_layer - 1, inputs);
      }
      States<T>& states = work.states[pseudo_layer - pseudo_layers.begin];
      PlaceRecords(work, entries, pseudo_layer);
      states.Link(walk, work.records, work.previous.data());
      if (!entries.empty())
        RunChunk(team, work, walk, inputs, weights_[pseudo_layer]);
      states.Carry(team, walk, work.records);
    }
  }

  // Records that are to be saved are written in place.
  void PlaceRecords(Workspace<T>& work, const std::vector<Entry>& entries,
                    int64_t pseudo_layer) const {
    const Sink saved =
        results_.saved ? Sink::Saved(p_, results_.saved, pseudo_layer) : Sink();
    for (size_t i = 0; i < entries.size(); ++i) {
      work.records[i] = saved.data ? static_cast<T*>(saved.At(entries[i]))
                                   : work.unsaved_records[i];
    }
  }

  // Makes the h of `pseudo_layer` the next layer's inputs.
  void HandOn(Team& team, const Workspace<T>& work,
              const std::vector<Entry>& entries, int64_t pseudo_layer,
              Table<T> inputs) {
    const int64_t width = s_.output();
    ForEachRow(team, entries.size(), width, [&](int64_t i) {
      std::copy_n(work.records[i], width, inputs[i]);
      LayerInput::Drop(p_, pseudo_layer, entries[i], {0, width}, inputs[i]);
    });
  }

  void Output(Team& team, const Workspace<T>& work,
              const std::vector<Entry>& entries, const Sink& output) {
    if (output.data == nullptr) return;
    const int64_t width = s_.output();
    ForEachRow(team, entries.size(), width, [&](int64_t i) {
      output.PrefetchAfter(entries, i, width);
      StoreRow(work.records[i], width, output.At(entries[i]), output.dtype);
    });
  }

  void RunChunk(Team& team, Workspace<T>& work, const Walk& walk,
                Table<T> inputs, const ForwardWeights<T>& w) {
    const int64_t count = walk.entries().size(), steps = walk.steps().size();
    const int64_t lanes = VectorLanes<T>();
    const StepGrids grids =
        ForwardGrids(p_, CeilDiv(count, steps), team.size());
    const auto columns = [&](const RightMatrix<T>& right, Range units) {
      return Range{right.groups * units.begin,
                   right.groups * RoundUp(units.end, lanes)};
    };
    // A lone step's tasks multiply their own inputs, which saves a meeting.
    const bool own_inputs =
        steps == 1 && w.input.depth <= 2 * w.recurrent.depth;
    if (!own_inputs) {
      MultiplyTogether<T>(team, count, inputs, w.input, work.from_input,
                          w.input_bias);
    }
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
      Multiply(a, right, columns(right, units),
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
      if (own_inputs) {
        const Range entries = walk.EntriesOfTask(step, grids.first, task);
        Multiply(
            LeftMatrix<T>::Dense(entries.size(), inputs.From(entries.begin)),
            w.input, columns(w.input, grids.first.Columns(task)),
            ResultMatrix<T>::Overwrite(work.from_input.From(entries.begin),
                                       w.input_bias));
      }
      ApplyGates(pass == Pass::kGruCandidate ? Pass::kGruResetGate : pass,
                 multiply(step, grids.first, task, work.previous.data(), 0,
                          w.recurrent, w.state_bias));
    };
    const auto finish = [&](int64_t step, int64_t task) {
      const ForwardBlock<T> block =
          multiply(step, grids.second, task, work.records.data(),
                   r_.inner_operand(), w.inner, nullptr);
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
  const WorkPlan plan_;
  // Padding between tasks' outputs, so one core does not prefetch lines that
  // another writes. It only shows in short steps.
  const int64_t gap_ = plan_.team_size > 1 && plan_.group_rows <= kTileRows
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
