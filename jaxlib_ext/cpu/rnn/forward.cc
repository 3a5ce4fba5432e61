// For each chunk of steps: one large product for the inputs, then for each step
// the recurrent products and the gates, a block of units at a time.

#include <algorithm>
#include <vector>

#include "jaxlib_ext/cpu/rnn/kernels.h"
#include "jaxlib_ext/cpu/rnn/sequence.h"
#include "jaxlib_ext/cpu/rnn/workspace.h"

namespace jax_ext::cpu::rnn {
namespace {

// One run's weights, ready for products.
template <typename T>
struct RunWeights {
  RightMatrix<T> input;
  RightMatrix<T> recurrent[4];  // By gate.
  RightMatrix<T> projection;
  // Both biases, summed where the cell adds them together. Null if none.
  T* bias = nullptr;
  T* recurrent_bias = nullptr;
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
    const int64_t sums = s_.gates() * s_.hidden;
    std::vector<const RightMatrix<T>*> matrices;
    const auto describe = [&](RightMatrix<T>& matrix, const void* data,
                              int64_t rows, int64_t width, bool pack) {
      matrix = {data, p_.weight_dtype, width, rows, width, /*transposed=*/true};
      if (pack) arena_.Request(&matrix.packed, matrix.PackedSize());
      matrices.push_back(&matrix);
    };
    for (int64_t run = 0; run < s_.runs(); ++run) {
      const Weights& given = p_.weights[run];
      RunWeights<T>& w = weights_[run];
      describe(w.input, given.ih, sums, s_.layer_input(run / s_.directions()),
               plan_.pack_input_weights);
      for (int gate = 0; gate < s_.gates(); ++gate) {
        const int64_t offset = gate * s_.hidden * s_.output();
        describe(w.recurrent[gate], Advance(given.hh, p_.weight_dtype, offset),
                 s_.hidden, s_.output(), plan_.pack_recurrent_weights);
      }
      if (given.hr) {
        describe(w.projection, given.hr, s_.projection, s_.hidden,
                 plan_.pack_recurrent_weights);
      }
      if (given.bias_ih) {
        arena_.Request(&w.bias, sums);
        arena_.Request(&w.recurrent_bias, sums);
      }
    }
    for (Workspace<T>& work : workspaces_) {
      work.Request(arena_, s_, plan_, r_.forward_width,
                   s_.bidirectional ? 1 : s_.layers);
    }
    // The saved records hold each layer's output anyway.
    if (s_.bidirectional && results_.saved == nullptr) {
      for (int64_t i = 0; i < std::min<int64_t>(2, s_.layers - 1); ++i) {
        arena_.Request(&between_[i], s_.batch * s_.steps * s_.layer_output());
      }
    }
    if (!arena_.Allocate()) return false;

    PackAll(team_, std::move(matrices));
    // A GRU multiplies its last gate's recurrent bias by the reset gate.
    const int64_t summed = s_.cell == Cell::kGru ? 2 * s_.hidden : sums;
    for (int64_t run = 0; run < s_.runs(); ++run) {
      const RunWeights<T>& w = weights_[run];
      if (w.bias == nullptr) continue;
      LoadRow(p_.weights[run].bias_ih, p_.weight_dtype, sums, w.bias);
      LoadRow(p_.weights[run].bias_hh, p_.weight_dtype, sums, w.recurrent_bias);
      AddRows(w.recurrent_bias, 1, 0, summed, w.bias);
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
      work.LoadState(s_, run, rows, run - runs.begin, p_.h, p_.c);
    }
    Walk walk(p_, runs.begin, Walk::kStates, rows, plan_.chunk_entries);
    while (walk.Next()) {
      const std::vector<Entry>& entries = walk.entries();
      ForEachRow(team, entries.size(), s_.layer_input(input.layer),
                 [&](int64_t i) { input.Load(p_, entries[i], work.input(i)); });
      for (int64_t run = runs.begin; run < runs.end; ++run) {
        work.Link(walk, run - runs.begin);
        if (!entries.empty()) RunChunk(team, work, walk, weights_[run]);
        work.Carry(team, walk, run - runs.begin);
        HandOn(team, work, entries, run,
               run + 1 < runs.end ? nullptr : &output);
      }
    }
    for (int64_t run = runs.begin; run < runs.end; ++run) {
      work.StoreState(s_, run, rows, run - runs.begin, results_.h, results_.c);
    }
  }

  // Saves the records, and passes h to `output`, or if that is null to the next
  // layer's inputs.
  void HandOn(Team& team, Workspace<T>& work, const std::vector<Entry>& entries,
              int64_t run, const Sink* output) {
    const int64_t width = s_.output();
    const Sink saved =
        results_.saved ? Sink::Saved(p_, results_.saved, run) : Sink();
    ForEachRow(team, entries.size(), width + saved.row_stride, [&](int64_t i) {
      const T* record = work.record(i);
      const Entry& entry = entries[i];
      if (saved.data) {
        StoreRow(record, r_.saved_width, saved.At(entry), saved.dtype);
      }
      if (output == nullptr) {
        std::copy_n(record, width, work.input(i));
        LayerInput::Drop(p_, run, entry, {0, width}, work.input(i));
      } else if (output->data) {
        StoreRow(record, width, output->At(entry), output->dtype);
      }
    });
  }

  void RunChunk(Team& team, Workspace<T>& work, const Walk& walk,
                const RunWeights<T>& w) {
    const Range all = {0, static_cast<int64_t>(walk.entries().size())};
    MultiplyTogether<T>(team, {all.size(), work.inputs, work.input_stride},
                        w.input, work.WriteTo(all, r_.gates, w.bias));

    const int64_t rows = CeilDiv(all.size(), walk.steps().size());
    const int64_t grain = TileColumns<T>();
    const Grid by_hidden =
        MakeGrid(rows, s_.hidden, s_.gates() * s_.output(), grain, team.size());
    const Grid by_output =
        MakeGrid(rows, s_.output(), s_.hidden, grain, team.size());
    const Pass pass = MainPass(s_);
    for (const Range step : walk.steps()) {
      const auto phase = [&](const Grid& grid, const auto& body) {
        team.ParallelFor(grid.tasks(), [&](int64_t task, int) {
          body(walk.EntriesOfPart(step, grid.row_parts, grid.RowPart(task)),
               grid.Columns(task));
        });
      };
      phase(by_hidden, [&](Range entries, Range units) {
        const LeftMatrix<T> h = work.Linked(entries);
        for (int gate = 0; gate < (s_.is_gru() ? 2 : s_.gates()); ++gate) {
          Multiply(h, w.recurrent[gate], units,
                   work.AddTo(entries, r_.gate(gate)));
        }
        if (pass == Pass::kGru) {
          const T* bias = w.bias ? w.recurrent_bias + 2 * s_.hidden : nullptr;
          Multiply(h, w.recurrent[2], units,
                   work.WriteTo(entries, r_.extra, bias));
        }
        ApplyGates(pass == Pass::kGruCandidate ? Pass::kGruResetGate : pass,
                   work.Units(r_, entries, units));
      });
      if (pass == Pass::kGruCandidate) {
        phase(by_hidden, [&](Range entries, Range units) {
          Multiply(work.Field(entries, r_.extra), w.recurrent[2], units,
                   work.AddTo(entries, r_.gate(2)));
          ApplyGates(pass, work.Units(r_, entries, units));
        });
      } else if (pass == Pass::kProjectedLstm) {
        phase(by_output, [&](Range entries, Range units) {
          Multiply(work.Field(entries, r_.extra), w.projection, units,
                   work.WriteTo(entries, 0));
        });
      }
    }
  }

  const Problem& p_;
  const Shape& s_;
  const Record r_;
  const Results& results_;
  Team team_;
  const Plan plan_;
  Arena<T> arena_;
  std::vector<RunWeights<T>> weights_;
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
