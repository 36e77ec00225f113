// What a generated kernel may say. No tensor header is needed here, so that a
// file of kernels compiles in a moment.
#pragma once

#include <initializer_list>

#include "compat/release.h"

#pragma GCC visibility push(hidden)
namespace GENERATED {

// Raised whenever a kernel must be written otherwise than before.
constexpr int kRuntimeVersion = 1;

// Arguments are named by their position in the schema.
using Positions = std::initializer_list<int>;

// Which dtypes a written tensor may have, given that of the result.
enum class Dtype { same, cast, any, truth };

// Whether a written tensor takes the shape of the result.
enum class Shape { fixed, resized };

// What an out= form leaves in `out`, where that is not the functional result as it is.
enum class Stored { as_it_is, clone, contiguous, reshaped };

// What eager refuses when a written tensor overlaps itself or an input.
enum class Overlap { unchecked, elementwise, disjoint, fill, store, copy };

// What a view needs of its base: nothing, contiguity or eager's strides.
enum class Needs { any, contiguous, strides };

// How a changed view goes back into its base.
enum class Inverse {
  scatter,
  view,
  identity,
  detach,
  reshape,
  unpermute,
  reinterpret,
  select_piece,
  slice_piece,
  elements,
  storage,
  none,
};

// A view, its copying form and its inverse. Operators go by name.
struct View {
  const char* view = nullptr;
  const char* copy = nullptr;
  int base = 0;
  Inverse inverse = Inverse::none;
  const char* inverse_operator = nullptr;
  const char* inverse_copy = nullptr;
  int dim = 0;  // the argument along which pieces lie
  Needs needs = Needs::any;
  bool may_overlap = false;
  bool copy_only = false;          // `view` works in place, so `copy` serves both modes
  const char* declared = nullptr;  // the DeclaredView that a compiler gets in place of `view`
};

// One argument of a functional variant.
struct Source {
  enum How { value, dtype, device, layout, dtype_or_value, preset };

  constexpr Source(int argument) : Source(value, argument, 0) {}
  constexpr Source(How how, int argument, int target)
      : how(how), argument(argument), target(target) {}

  How how;
  int argument;
  int target;
  bool takes_dtype = false;  // of the target, as a value
  bool takes_shape = false;
};

constexpr Source dtype_of(int target) { return {Source::dtype, 0, target}; }
constexpr Source device_of(int target) { return {Source::device, 0, target}; }
constexpr Source layout_of(int target) { return {Source::layout, 0, target}; }
constexpr Source its_default() { return {Source::preset, 0, 0}; }
constexpr Source dtype_or(int argument, int target) {
  return {Source::dtype_or_value, argument, target};
}

constexpr Source with_dtype_of(Source source, int target) {
  source.target = target;
  source.takes_dtype = true;
  return source;
}
constexpr Source with_shape_of(Source source, int target) {
  source.target = target;
  source.takes_shape = true;
  return source;
}

// A result of the functional variant, where an argument could stand too.
constexpr int result(int number) { return ~number; }

struct Frame;

// One call of an operator that has a functional tensor among its arguments.
class Call {
 public:
  explicit Call(Frame& frame) : frame_(frame) {}

  // A mutation: check, compute, write each target, then finish.
  void check(Overlap policy, Positions targets);
  void compute(const char* functional, std::initializer_list<Source> sources);
  void compute_copy(int target, int source);
  void write(int target, int result, Dtype dtype, Shape shape, Stored stored = Stored::as_it_is);
  void finish(Positions returns);

  // Where the lists share storage, runs the kernel on one item at a time and
  // returns true.
  bool item_by_item(Positions lists);
  bool is_true(int flag) const;
  bool any_given(Positions tensors) const;

  void view(const View& view, Positions arguments);
  void view_in_place(const View& view, Positions arguments);

  void decompose();
  void pass_through();
  [[noreturn]] void refuse(const char* message);

  // Operators that act on storage itself.
  void resize();
  void resize_as();
  void set_empty();
  void set_tensor();
  void set_storage();
  void storage_copy();
  void storage_scatter();
  void layout_query();

 private:
  Frame& frame_;
};

// The records below add themselves to a list when the library is loaded.

struct Kernel {
  Kernel(const char* schema, void (*run)(Call&));

  const char* schema;
  void (*run)(Call&);
  const Kernel* next;
};

// A custom operator whose kernel is not registered, but runs in place of PyTorch's fallback.
// A compiler then still makes its writes in place.
struct AsFallback {
  explicit AsFallback(const char* name);
};

// Positions that outlive the expression that lists them.
class PositionSet {
 public:
  PositionSet(Positions positions);
  bool has(int position) const;
  bool empty() const { return count_ == 0; }
  int operator[](int index) const { return positions_[index]; }

 private:
  const int* positions_;
  int count_;
};

// An operator to define where the process lacks it. `arguments` are those that
// a functional variant clones, or the base of a view. Where a rule says which argument
// each return is, `returns` has their positions, or -1.
struct Variant {
  enum Role { functional, copy, scatter };

  Variant(Role role, const char* schema, const char* source, Positions arguments,
          Positions returns = {});

  Role role;
  const char* schema;
  const char* source;
  PositionSet arguments;
  PositionSet returns;
  const Variant* next;
};

// An operator to define for the view `source`, whose own schema shows no alias.
struct DeclaredView {
  DeclaredView(const char* schema, const char* source);

  const char* schema;
  const char* source;
  const DeclaredView* next;
};

// A custom operator whose writes or aliases autograd must learn of.
// `arguments` are those that it mutates, or the base of the view. A variant that
// its author declared counts as a mutation of no argument. Those that are also
// `conditional` are mutated only where the argument `flag` is true.
struct Tracked {
  enum Role { mutation, view, view_in_place };

  Tracked(Role role, const char* name, Positions arguments, Positions conditional = {},
          int flag = 0);

  Role role;
  const char* name;
  PositionSet arguments;
  PositionSet conditional;
  int flag;
  const Tracked* next;
};

// Ends a source file. The last of `parts` to be loaded installs all records.
struct EndOfPart {
  explicit EndOfPart(int parts);
};

}  // namespace GENERATED
#pragma GCC visibility pop

#undef FUNCTIONALIZE
#define FUNCTIONALIZE(function, schema)                    \
  static void function(Call& call);                        \
  namespace records {                                      \
  static const Kernel function{schema, kernels::function}; \
  }                                                        \
  static void function(Call& call)
