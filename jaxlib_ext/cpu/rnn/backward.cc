// Run by run from the top, and in each against time, a chunk at a time. Only
// the gates' and the state's gradients are sequential: those of the input and
// the weights are large products over the chunk.

#include <algorithm>
#include <vector>

#include "jaxlib_ext/cpu/rnn/kernels.h"
#include "jaxlib_ext/cpu/rnn/sequence.h"
#include "jaxlib_ext/cpu/rnn/weight_sums.h"
#include "jaxlib_ext/cpu/rnn/workspace.h"

namespace jax_ext::cpu::rnn {
namespace {

// Where one run's gradients come from and go to.
struct Flow {
  int64_t run;
  Source dy;
  LayerInput input;
  Sink dx;     // May have no data.
  Source sum;  // If it has data, the other direction's share of dx.
};

template <typename T>
class BackwardPass {
 public:
  BackwardPass(const Problem& problem, const void* saved,
               const Cotangents& cotangents, const Gradients& gradients,
               ThreadPool& pool)
      : p_(problem),
        s_(problem.shape),
        r_(s_),
        saved_(saved),
        cotangents_(cotangents),
        gradients_(gradients),
        want_weights_(!gradients.weights.empty()),
        team_(pool),
        plan_(MakePlan(problem, team_.size(), want_weights_)),
        workspaces_(plan_.shares.size()),
        sums_(problem, plan_) {}

  bool Run() {
    if (!Allocate()) return false;
    const Sink dx = Sink::Dense(s_, gradients_.x, p_.x_dtype, s_.input);
    if (dx.data) {
      AdviseHugePages(dx.data,
                      s_.batch * s_.steps * s_.input * SizeOf(dx.dtype));
    }
    Source dy = Source::Dense(s_, cotangents_.y, p_.x_dtype, s_.layer_output());
    for (int64_t layer = s_.layers; layer-- > 0;) {
      const int64_t width = s_.layer_input(layer);
      T* buffer = layer > 0 ? between_[s_.bidirectional ? (layer - 1) % 2 : 0]
                            : first_dx_;
      const Sink wide = buffer ? Sink::Dense(s_, buffer, p_.dtype, width) : dx;
      const Source written = Source::Dense(s_, wide.data, wide.dtype, width);
      const LayerInput input = LayerInput::Saved(p_, saved_, layer);
      const int64_t run = layer * s_.directions();
      RunOne({run, dy, input, wide, {}});
      if (s_.bidirectional) {
        RunOne({run + 1, dy.Shifted(s_.output()), input, layer > 0 ? wide : dx,
                written});
      }
      dy = written;
    }
    if (dx.data) ZeroSkippedSteps(team_, p_, dx, s_.input);
    return true;
  }

 private:
  // A GRU's last gate has its own operand, so its rows are a matrix apart.
  int64_t main_sums() const {
    return (s_.is_gru() ? 2 : s_.gates()) * s_.hidden;
  }

  bool Allocate() {
    const int64_t widest = std::max(s_.input, s_.layer_input(s_.layers - 1));
    const auto describe = [&](RightMatrix<T>& matrix, int64_t rows,
                              int64_t width, bool pack) {
      matrix = {nullptr, p_.weight_dtype, rows, width, width};
      if (pack && rows > 0) arena_.Request(&matrix.packed, matrix.PackedSize());
    };
    const int64_t sums = s_.gates() * s_.hidden;
    describe(input_, sums, widest, plan_.pack_input_weights);
    const bool pack = plan_.pack_recurrent_weights;
    describe(recurrent_, main_sums(), s_.output(), pack);
    describe(candidate_, sums - main_sums(), s_.output(), pack);
    describe(projection_, s_.projection, s_.hidden, pack);
    for (Workspace<T>& work : workspaces_) {
      work.Request(arena_, s_, plan_, r_.backward_width, /*slots=*/1);
    }
    if (want_weights_) sums_.Request(arena_);
    const int64_t positions = s_.batch * s_.steps;
    // One direction overwrites each row of dy with dx once it has read it.
    for (int i = 0; i < std::min<int64_t>(s_.directions(), s_.layers - 1);
         ++i) {
      arena_.Request(&between_[i], positions * s_.layer_output());
    }
    if (s_.bidirectional && gradients_.x && p_.x_dtype != p_.dtype) {
      arena_.Request(&first_dx_, positions * s_.input);
    }
    return arena_.Allocate();
  }

  void RunOne(const Flow& flow) {
    const Weights& given = p_.weights[flow.run];
    input_.data = given.ih;
    input_.columns = input_.stride = s_.layer_input(flow.input.layer);
    recurrent_.data = given.hh;
    candidate_.data =
        Advance(given.hh, p_.weight_dtype, main_sums() * s_.output());
    projection_.data = given.hr;
    std::vector<const RightMatrix<T>*> used = {&recurrent_, &candidate_,
                                               &projection_};
    if (flow.dx.data) used.push_back(&input_);
    PackAll(team_, std::move(used));

    if (want_weights_) sums_.Begin(flow.run, gradients_.weights[flow.run]);
    ForEachGroup(team_, plan_, [&](int64_t share, Range rows, Team& team) {
      Workspace<T>& work = workspaces_[share];
      work.LoadState(s_, flow.run, rows, 0, cotangents_.h, cotangents_.c);
      Walk walk(p_, flow.run, Walk::kGradients, rows, plan_.chunk_entries);
      while (walk.Next()) {
        if (const int64_t entries = walk.entries().size(); entries > 0) {
          Restore(team, work, walk.entries(), flow);
          work.Link(walk, 0);
          RunSteps(team, work, walk);
          if (want_weights_) sums_.Add(team, share, work, entries);
          if (flow.dx.data) InputGradient(team, work, walk.entries(), flow);
        }
        work.Carry(team, walk, 0);
      }
      work.StoreState(s_, flow.run, rows, 0, gradients_.h, gradients_.c);
    });
    if (want_weights_) sums_.Finish(team_);
  }

  // Fills the chunk's records and inputs from what the forward pass saved.
  void Restore(Team& team, Workspace<T>& work,
               const std::vector<Entry>& entries, const Flow& flow) {
    const Source saved = Source::Saved(p_, saved_, flow.run);
    const int64_t first = flow.run % s_.directions() * s_.output();
    ForEachRow(team, entries.size(), r_.backward_width, [&](int64_t i) {
      const Entry& entry = entries[i];
      T* record = work.record(i);
      LoadRow(saved.At(entry), saved.dtype, r_.saved_width, record);

      T* previous = record + r_.previous;
      const int64_t step = PreviousStep(p_, flow.run, entry.row, entry.step);
      if (step == kZeroState) {
        std::fill_n(previous, r_.state_width(), T(0));
      } else if (step == kCarriedState) {
        work.ReadState(s_, flow.run, entry.row, p_.h, p_.c, previous);
      } else {
        LoadRow(saved.At(entry.row, step), saved.dtype, r_.state_width(),
                previous);
      }

      LoadRow(flow.dy.At(entry), flow.dy.dtype, s_.output(), record + r_.dy);
      LayerInput::Drop(p_, flow.input.layer, entry,
                       {first, first + s_.output()}, record + r_.dy);
      if (want_weights_) flow.input.Load(p_, entry, work.input(i));
    });
  }

  // Completes the gradient of the previous h with its share through W_hh.
  void Propagate(Workspace<T>& work, Range entries, Range units) {
    Multiply(work.Field(entries, r_.gates), recurrent_, units,
             s_.is_gru() ? work.AddTo(entries, 0) : work.WriteTo(entries, 0));
    if (s_.cell == Cell::kGru) {
      Multiply(work.Field(entries, r_.extra), candidate_, units,
               work.AddTo(entries, 0));
    }
  }

  void RunSteps(Team& team, Workspace<T>& work, const Walk& walk) {
    const int64_t rows = CeilDiv(walk.entries().size(), walk.steps().size());
    const int64_t grain = TileColumns<T>();
    const Grid by_output =
        MakeGrid(rows, s_.output(), s_.gates() * s_.hidden, grain, team.size());
    const Grid by_hidden =
        MakeGrid(rows, s_.hidden, s_.output(), grain, team.size());
    const Pass pass = MainPass(s_);
    // The product that ends one step and the gates that begin the next concern
    // the same units, so they are one task, and a step needs one meeting.
    Range before;
    for (size_t i = 0; i <= walk.steps().size(); ++i) {
      const Range step = i < walk.steps().size() ? walk.steps()[i] : Range();
      const auto part = [&](const Grid& grid, Range whole, int64_t task) {
        return walk.EntriesOfPart(whole, grid.row_parts, grid.RowPart(task));
      };
      team.ParallelFor(by_output.tasks(), [&](int64_t task, int) {
        const Range units = by_output.Columns(task);
        Propagate(work, part(by_output, before, task), units);
        const Block<T> block =
            work.Units(r_, part(by_output, step, task), units);
        if (pass != Pass::kProjectedLstm)
          return DifferentiateGates(pass, block);
        for (int64_t row = 0; row < block.rows; ++row) {
          AddRows(block.links[row] + units.begin, 1, 0, units.size(),
                  block.records + row * block.stride + r_.dy + units.begin);
        }
      });
      before = step;
      const bool projected = pass == Pass::kProjectedLstm;
      if (!projected && pass != Pass::kGruCandidate) continue;
      team.ParallelFor(by_hidden.tasks(), [&](int64_t task, int) {
        const Range entries = part(by_hidden, step, task);
        const Range units = by_hidden.Columns(task);
        Multiply(work.Field(entries, projected ? r_.dy : r_.gate(2)),
                 projected ? projection_ : candidate_, units,
                 work.WriteTo(entries, r_.inner));
        DifferentiateGates(projected ? pass : Pass::kGruResetGate,
                           work.Units(r_, entries, units));
      });
    }
  }

  // Overwrites the chunk's inputs with their gradients, and stores those.
  void InputGradient(Team& team, Workspace<T>& work,
                     const std::vector<Entry>& entries, const Flow& flow) {
    const Range all = {0, static_cast<int64_t>(entries.size())};
    MultiplyTogether(
        team, work.Field(all, r_.gates), input_,
        ResultMatrix<T>::Overwrite(work.inputs, work.input_stride));
    ForEachRow(team, all.size(), input_.columns, [&](int64_t i) {
      if (flow.sum.data) {
        AddRows(static_cast<const T*>(flow.sum.At(entries[i])), 1, 0,
                input_.columns, work.input(i));
      }
      StoreRow(work.input(i), input_.columns, flow.dx.At(entries[i]),
               flow.dx.dtype);
    });
  }

  const Problem& p_;
  const Shape& s_;
  const Record r_;
  const void* const saved_;
  const Cotangents& cotangents_;
  const Gradients& gradients_;
  const bool want_weights_;
  Team team_;
  const Plan plan_;
  Arena<T> arena_;
  std::vector<Workspace<T>> workspaces_;
  WeightSums<T> sums_;
  // The current run's weights.
  RightMatrix<T> input_, recurrent_, candidate_, projection_;
  // The gradients of the outputs of alternate layers.
  T* between_[2] = {};
  // The first direction's share of dx, where x's dtype would round it.
  T* first_dx_ = nullptr;
};

}  // namespace

bool Backward(const Problem& problem, const void* saved,
              const Cotangents& cotangents, const Gradients& gradients,
              ThreadPool& pool) {
  if (problem.dtype == DType::kF64) {
    return BackwardPass<double>(problem, saved, cotangents, gradients, pool)
        .Run();
  }
  return BackwardPass<float>(problem, saved, cotangents, gradients, pool).Run();
}

}  // namespace jax_ext::cpu::rnn
