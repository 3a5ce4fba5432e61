// One pseudo-layer at a time from the top, and in each against time, a chunk at
// a time. Only the gates' and the state's gradients are sequential: those of
// the input and the weights are large products over the chunk.

#include <algorithm>
#include <vector>

#include "jaxlib_ext/cpu/rnn/cells.h"
#include "jaxlib_ext/cpu/rnn/kernels.h"
#include "jaxlib_ext/cpu/rnn/sequence.h"
#include "jaxlib_ext/cpu/rnn/states.h"
#include "jaxlib_ext/cpu/rnn/weight_sums.h"

namespace jax_ext::cpu::rnn {
namespace {

// Where one pseudo-layer's gradients come from and go to.
struct Flow {
  int64_t pseudo_layer;
  Source dy;  // With no data, zeros.
  LayerInput input;
  Sink dx;     // May have no data.
  Source sum;  // If it has data, the other direction's term of dx.
};

// What one slice needs for a chunk.
template <typename T>
struct Workspace {
  LeftMatrix<T> Field(Range entries, int64_t field) const {
    return LeftMatrix<T>::Dense(entries.size(),
                                records.From(entries.begin, field));
  }

  States<T> initial;
  States<T> gradients;
  // By entry.
  Table<T> inputs;
  Table<T> records;
  std::vector<const T*> links;
  std::vector<const T*> saved;
  std::vector<const T*> previous;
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
        plan_(MakePlan(
            problem, want_weights_ ? Job::kBackwardWithWeights : Job::kBackward,
            team_.size())),
        workspaces_(plan_.slices.size()),
        sums_(problem, plan_) {}

  bool Run() {
    if (!Allocate()) return false;
    if (plan_.short_steps) team_.ShunCrowds();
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
      const int64_t pseudo_layer = layer * s_.directions();
      RunOne({pseudo_layer, dy, input, wide, {}});
      if (s_.bidirectional) {
        RunOne({pseudo_layer + 1, dy.Shifted(s_.output()), input,
                layer > 0 ? wide : dx, written});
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
    const auto describe = [&](RightMatrix<T>& matrix, int64_t rows,
                              int64_t width, bool pack) {
      matrix = RightMatrix<T>::Straight(nullptr, p_.weight_dtype, rows, width,
                                        width);
      matrix.packed_half = pack && plan_.keep_half;
      if (pack && rows > 0) arena_.Request(&matrix.packed, matrix.PackedSize());
    };
    const int64_t sums = s_.gates() * s_.hidden;
    describe(input_, sums, s_.widest_input(), plan_.pack_input_weights);
    const bool pack = plan_.pack_recurrent_weights;
    describe(recurrent_, main_sums(), s_.output(), pack);
    describe(candidate_, sums - main_sums(), s_.output(), pack);
    describe(projection_, s_.projection, s_.hidden, pack);
    for (Workspace<T>& work : workspaces_) {
      const int64_t entries = plan_.chunk_entries;
      work.initial.Request(arena_, s_, plan_);
      work.gradients.Request(arena_, s_, plan_);
      arena_.Request(&work.inputs, entries, s_.widest_input());
      arena_.Request(&work.records, entries, r_.backward_width);
      work.links.resize(entries);
      work.saved.resize(entries + kRecordsAhead);
      work.previous.resize(entries + kRecordsAhead);
    }
    if (want_weights_) sums_.Request(arena_, plan_.team_size);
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
    const Weights& given = p_.weights[flow.pseudo_layer];
    input_.data = given.ih;
    input_.columns = input_.stride = s_.layer_input(flow.input.layer);
    recurrent_.data = given.hh;
    candidate_.data =
        Advance(given.hh, p_.weight_dtype, main_sums() * s_.output());
    projection_.data = given.hr;
    std::vector<const RightMatrix<T>*> to_pack;
    for (const RightMatrix<T>* m :
         {&input_, &recurrent_, &candidate_, &projection_}) {
      if (m->packed && (m != &input_ || flow.dx.data)) to_pack.push_back(m);
    }
    PackAll(team_, to_pack);

    if (want_weights_)
      sums_.Begin(flow.pseudo_layer, gradients_.weights[flow.pseudo_layer]);
    ForEachGroup(team_, plan_, [&](int64_t slice, Range rows, Crew& crew) {
      Team& team = crew.team();
      Workspace<T>& work = workspaces_[slice];
      work.initial.Load(flow.pseudo_layer, rows, p_.h, p_.c);
      work.gradients.Load(flow.pseudo_layer, rows, cotangents_.h,
                          cotangents_.c);
      Walk walk(p_, flow.pseudo_layer, Walk::kGradients, rows,
                plan_.chunk_entries);
      while (walk.Next()) {
        if (const int64_t entries = walk.entries().size(); entries > 0) {
          Gather(team, work, walk.entries(), flow);
          work.gradients.Link(walk, work.records, work.links.data());
          RunSteps(team, work, walk);
          if (want_weights_) {
            sums_.Add(
                team, slice,
                {entries, work.records, work.inputs, work.previous.data()});
          }
          if (flow.dx.data) InputGradient(team, work, walk.entries(), flow);
        }
        work.gradients.Carry(team, walk, work.records);
      }
      work.gradients.Store(gradients_.h, gradients_.c);
    });
    if (want_weights_) sums_.Finish(team_);
  }

  // Finds what the forward pass saved for the chunk, and copies dy and the
  // inputs.
  void Gather(Team& team, Workspace<T>& work, const std::vector<Entry>& entries,
              const Flow& flow) {
    const Source saved = Source::Saved(p_, saved_, flow.pseudo_layer);
    const int64_t first = flow.pseudo_layer % s_.directions() * s_.output();
    const int64_t width = s_.output() + s_.layer_input(flow.input.layer);
    ForEachRow(team, entries.size(), width, [&](int64_t i) {
      const Entry& entry = entries[i];
      const int64_t step =
          PreviousStep(p_, flow.pseudo_layer, entry.row, entry.step);
      work.saved[i] = static_cast<const T*>(saved.At(entry));
      work.previous[i] = step < 0
                             ? work.initial.Outside(step, entry.row)
                             : static_cast<const T*>(saved.At(entry.row, step));
      T* dy = work.records[i] + r_.dy;
      if (flow.dy.data) {
        flow.dy.PrefetchAfter(entries, i, s_.output());
        LoadRow(flow.dy.At(entry), flow.dy.dtype, s_.output(), dy);
      } else {
        std::fill_n(dy, s_.output(), T(0));
      }
      LayerInput::Drop(p_, flow.input.layer, entry,
                       {first, first + s_.output()}, dy);
      if (want_weights_) flow.input.Load(p_, entries, i, work.inputs[i]);
    });
  }

  // Completes the gradient of the previous h with its term through W_hh.
  void Propagate(Workspace<T>& work, Range entries, Range units) {
    const Table<T> dh = work.records.From(entries.begin);
    Multiply(work.Field(entries, r_.gates), recurrent_, units,
             s_.is_gru() ? ResultMatrix<T>::Accumulate(dh)
                         : ResultMatrix<T>::Overwrite(dh));
    if (s_.cell == Cell::kGru) {
      Multiply(work.Field(entries, r_.candidate_from_h()), candidate_, units,
               ResultMatrix<T>::Accumulate(dh));
    }
  }

  void RunSteps(Team& team, Workspace<T>& work, const Walk& walk) {
    const int64_t steps = walk.steps().size();
    const StepGrids grids =
        BackwardGrids(p_, CeilDiv(walk.entries().size(), steps), team.size());
    const Grid &first = grids.first, &second = grids.second;
    const auto block_of = [&](Range entries, Range units) {
      return BackwardBlock<T>{&r_,
                              entries.size(),
                              units,
                              work.records.From(entries.begin),
                              work.links.data() + entries.begin,
                              work.saved.data() + entries.begin,
                              work.previous.data() + entries.begin};
    };
    const Pass pass = MainPass(s_);
    const bool projected = pass == Pass::kProjectedLstm;
    // The product that ends one step and the gates that begin the next concern
    // the same units, so they are one task, and a step needs one meeting.
    const auto recur = [&](int64_t step, int64_t task) {
      const Range units = first.Columns(task);
      const Range before = walk.EntriesOfTask(step - 1, first, task);
      Fetch(first, work.Field(before, r_.state_width()),
            r_.dy - r_.state_width());
      Propagate(work, before, units);
      const BackwardBlock<T> block =
          block_of(walk.EntriesOfTask(step, first, task), units);
      if (!projected) return DifferentiateGates(pass, block);
      for (int64_t row = 0; row < block.rows; ++row) {
        AddRows(block.links[row] + units.begin, 1, 0, units.size(),
                block.records[row] + r_.dy + units.begin);
      }
    };
    const auto finish = [&](int64_t step, int64_t task) {
      const Range entries = walk.EntriesOfTask(step, second, task);
      const Range units = second.Columns(task);
      Multiply(work.Field(entries, projected ? r_.dy : r_.gate(2)),
               projected ? projection_ : candidate_, units,
               ResultMatrix<T>::Overwrite(
                   work.records.From(entries.begin, r_.inner)));
      DifferentiateGates(projected ? pass : Pass::kGruResetGate,
                         block_of(entries, units));
    };
    ForEachStep(team, steps + 1, grids, recur, finish);
  }

  // Overwrites the chunk's inputs with their gradients, and stores those.
  void InputGradient(Team& team, Workspace<T>& work,
                     const std::vector<Entry>& entries, const Flow& flow) {
    MultiplyTogether(team, entries.size(), work.records.From(0, r_.gates),
                     input_, work.inputs);
    ForEachRow(team, entries.size(), input_.columns, [&](int64_t i) {
      flow.dx.PrefetchAfter(entries, i, input_.columns);
      if (flow.sum.data) {
        AddRows(static_cast<const T*>(flow.sum.At(entries[i])), 1, 0,
                input_.columns, work.inputs[i]);
      }
      StoreRow(work.inputs[i], input_.columns, flow.dx.At(entries[i]),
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
  const WorkPlan plan_;
  Arena<T> arena_;
  std::vector<Workspace<T>> workspaces_;
  WeightSums<T> sums_;
  // The current pseudo-layer's weights.
  RightMatrix<T> input_, recurrent_, candidate_, projection_;
  // The gradients of the outputs of alternate layers.
  T* between_[2] = {};
  // The first direction's term of dx, where x's dtype would round it.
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
