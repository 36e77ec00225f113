// Writes to many rows of one tensor. One by one, each would copy the tensor, and a row that
// lives on would keep its copy. So they are collected, and go back together.
#pragma once

#include <ATen/ops/cat.h>
#include <ATen/ops/slice_copy.h>
#include <ATen/ops/unsqueeze_copy.h>

#include <map>

#include "write_back.h"

namespace GENERATED::detail {
namespace {

// Below these counts, a graph keeps its usual scatters.
constexpr size_t kWritesBeforeCollecting = 16;
constexpr size_t kPiecesWorthJoining = 8;

// The range along one dimension of its base that a step shows, with or without that dimension.
struct Piece {
  size_t dim;
  int64_t start;
  int64_t end;
};

std::optional<Piece> piece_along(const Step& step, size_t dim) {
  const Geometry &base = step.before, &view = step.after;
  const size_t dropped = base.sizes.size() - view.sizes.size();
  if (dropped > 1 || base.strides[dim] == 0 || view.is_empty()) return std::nullopt;
  for (size_t d = 0; d < base.sizes.size(); ++d) {
    if (d == dim && dropped) continue;
    const size_t own = d > dim ? d - dropped : d;
    if (view.strides[own] != base.strides[d] || (d != dim && view.sizes[own] != base.sizes[d]))
      return std::nullopt;
  }
  const int64_t shift = first_of(view) - first_of(base), stride = base.strides[dim].expect_int();
  const int64_t start = shift / stride, end = start + (dropped ? 1 : view.sizes[dim].expect_int());
  if (shift < 0 || shift % stride != 0 || end > base.sizes[dim]) return std::nullopt;
  return Piece{dim, start, end};
}

bool is_just_geometry(const Chain& chain) {
  return std::all_of(chain.begin(), chain.end(), [](const Link& link) {
    const Step* step = as_step(link);
    return step && step->is_just_geometry() && !step->repeats();
  });
}

// Writes to pieces of one parent that do not overlap. It is the only pending update, so the
// storage's root is still that of `first_generation`. Its chain is that of the last write.
class PieceWrites final : public WriteBack {
 public:
  // Null if no step of the chain picks one among several pieces.
  static std::shared_ptr<PieceWrites> start_with(const Chain& chain, size_t generation) {
    int64_t most = 1;
    std::shared_ptr<PieceWrites> writes;
    for (size_t depth = 0; depth < chain.size(); ++depth) {
      const Step& step = *as_step(chain[depth]);
      for (size_t dim = 0; dim < step.before.sizes.size(); ++dim) {
        const auto piece = piece_along(step, dim);
        const int64_t count =
            piece ? step.before.sizes[dim].expect_int() / (piece->end - piece->start) : 0;
        if (count <= most || !step.before.has_nested_strides()) continue;
        most = count;
        writes = std::make_shared<PieceWrites>(Chain(chain.begin(), chain.begin() + depth),
                                               step.before, dim, generation);
      }
    }
    return writes;
  }

  PieceWrites(Chain to_parent, Geometry parent, size_t dim, size_t generation)
      : WriteBack({}),
        first_generation(generation),
        to_parent_(std::move(to_parent)),
        parent_(std::move(parent)),
        dim_(dim) {
    reads_back = true;
  }

  const size_t first_generation;

  // Where a chain passes through a piece that is one of the written ones, or apart from them.
  struct Crossing {
    size_t depth;
    Piece piece;
    Tensor written;
  };

  std::optional<Crossing> crossing_of(const Chain& chain) const {
    if (grad_mode_ != c10::GradMode::is_enabled() || !is_just_geometry(chain)) return std::nullopt;
    for (size_t depth = 0; depth < chain.size(); ++depth) {
      const Step& step = *as_step(chain[depth]);
      if (step.before.sizes != parent_.sizes || step.before.strides != parent_.strides ||
          step.before.offset != parent_.offset)
        continue;
      const auto piece = piece_along(step, dim_);
      if (!piece || piece->end - piece->start == parent_.sizes[dim_]) continue;
      const auto next = written_.lower_bound(piece->end);
      if (next == written_.begin() || std::prev(next)->second.end <= piece->start)
        return Crossing{depth, *piece, Tensor()};
      const auto& [start, met] = *std::prev(next);
      const bool is_same = start == piece->start && met.end == piece->end &&
                           known_equal(met.value.sym_sizes(), step.after.sizes);
      return is_same ? std::optional(Crossing{depth, *piece, met.value}) : std::nullopt;
    }
    return std::nullopt;
  }

  void add(const Chain& chain, const Crossing& crossing, const Tensor& root, Tensor value) {
    const auto inside = chain.begin() + crossing.depth + 1;
    if (inside != chain.end()) {
      const Tensor old = crossing.written.defined()
                             ? crossing.written
                             : replayed(root, c10::ArrayRef(chain).slice(0, crossing.depth + 1));
      value = WriteBack(Chain(inside, chain.end())).reverse(old, value);
    }
    written_[crossing.piece.start] = {crossing.piece.end, chain[crossing.depth], std::move(value)};
    chain_ = chain;
  }

  Tensor reverse(const Tensor& root, const Tensor& /*last_written*/) override {
    const Replaying mark;
    const c10::AutoGradMode guard(grad_mode_);
    Tensor parent = replayed(root, to_parent_);
    if (written_.size() >= kPiecesWorthJoining) {
      parent = reapply_ ? restrided(joined(parent), parent_) : joined(parent);
    } else {
      for (const auto& [start, piece] : written_)
        parent = own_of(piece.link).reverse(parent, piece.value);
    }
    return WriteBack(to_parent_, *this).reverse(root, parent);
  }

 private:
  struct Written {
    int64_t end;
    Link link;
    Tensor value;
  };

  Tensor joined(const Tensor& parent) const {
    const auto dim = static_cast<int64_t>(dim_);
    Tensors parts;
    int64_t done = 0;
    const auto keep_until = [&](int64_t end) {
      // An empty part keeps the parent in the graph, for eager's gradient of zero.
      if (end > done || (parts.empty() && parent.requires_grad()))
        parts.push_back(reapply_ ? parent.slice(dim, done, end)
                                 : at::slice_copy(parent, dim, done, end));
    };
    for (const auto& [start, piece] : written_) {
      keep_until(start);
      const Tensor& value = piece.value;
      parts.push_back(value.dim() == parent.dim() ? value
                      : reapply_                  ? value.unsqueeze(dim)
                                                  : at::unsqueeze_copy(value, dim));
      done = piece.end;
    }
    keep_until(parent_.sizes[dim_].expect_int());
    return at::cat(parts, dim);
  }

  Chain to_parent_;
  Geometry parent_;
  size_t dim_;
  std::map<int64_t, Written> written_;
};

inline PieceWrites* collected_writes(SharedStorage& storage) {
  const auto& updates = pending_updates(storage);
  if (updates.size() != 1 || updates[0].view_metas.size() != 1) return nullptr;
  ViewMeta& link = *updates[0].view_metas[0];
  return &typeid(link) == &typeid(PieceWrites) ? static_cast<PieceWrites*>(&link) : nullptr;
}

// The value that the tensor had before the collected writes.
const Tensor& value_before(const PieceWrites& writes, Wrapper& wrapper) {
  if (generation_of(wrapper) != writes.first_generation) {
    const SkipFunctionalize guard;
    set_value(wrapper, replayed(storage_of(wrapper).base(), chain_of(wrapper)));
    set_generation(wrapper, writes.first_generation);
  }
  return wrapper.value();
}

// Undefined unless the tensor can be read while the collected writes go on waiting.
Tensor read_beside(const PieceWrites& writes, Wrapper& wrapper) {
  const auto crossing = writes.crossing_of(chain_of(wrapper));
  if (!crossing) return Tensor();
  if (!crossing->written.defined()) return value_before(writes, wrapper);
  const SkipFunctionalize guard;
  return replayed(crossing->written, c10::ArrayRef(chain_of(wrapper)).slice(crossing->depth + 1));
}

// Returns false if the write must go back by itself.
bool collect_write(Wrapper& wrapper, const Tensor& value) {
  SharedStorage& storage = storage_of(wrapper);
  const Chain& chain = chain_of(wrapper);
  if (storage.generation() < kWritesBeforeCollecting || !under_transform() ||
      !has_all_in_place_views)
    return false;
  Link link;
  PieceWrites* writes = collected_writes(storage);
  auto crossing = writes ? writes->crossing_of(chain) : std::nullopt;
  if (crossing) {
    link = pending_updates(storage)[0].view_metas[0];
    drop_newest_update(storage);
  } else {
    const auto started =
        is_just_geometry(chain) ? PieceWrites::start_with(chain, storage.generation()) : nullptr;
    if (!started || !(crossing = started->crossing_of(chain))) return false;
    root_value(wrapper);
    if (!c10::GradMode::is_enabled()) started->in_graphs = in_graphs(storage);
    link = started;
    writes = started.get();
  }
  storage.add_update(value, {std::move(link)});
  writes->add(chain, *crossing, storage.base(), value);
  return true;
}

}  // namespace
}  // namespace GENERATED::detail
