// Finding operators by name, and walking over the tensors of a boxed call.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "../compat/dispatch.h"

#pragma GCC visibility push(hidden)
namespace GENERATED::detail {

using Arguments = c10::ArrayRef<IValue>;
using Tensors = std::vector<Tensor>;

// Takes "ns::op.overload", with or without the rest of a schema after it.
inline c10::OperatorName name_in(std::string_view text) {
  text = text.substr(0, text.find('('));
  const auto dot = text.find('.');
  const auto overload = dot == text.npos ? "" : text.substr(dot + 1);
  return {std::string(text.substr(0, dot)), std::string(overload)};
}

inline std::optional<OperatorHandle> find_operator(std::string_view name) {
  return c10::Dispatcher::singleton().findSchema(name_in(name));
}

inline bool is_aten(const c10::OperatorName& name) { return name.name.rfind("aten::", 0) == 0; }

template <class Visit>
void each_tensor(const IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    const auto items = value.toListRef();
    if (items.empty() || items[0].isInt()) return;
    for (const IValue& item : items) each_tensor(item, visit);
  } else if (value.isTuple()) {
    for (const IValue& item : value.toTupleRef().elements()) each_tensor(item, visit);
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) each_tensor(entry.value(), visit);
  }
}

template <class Visit>
void each_tensor(c10::ArrayRef<IValue> values, const Visit& visit) {
  for (const IValue& value : values) each_tensor(value, visit);
}

inline std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> tensors;
  each_tensor(values, [&](const Tensor& tensor) { tensors.push_back(tensor); });
  return tensors;
}

inline bool is_among(c10::ArrayRef<Tensor> tensors, const Tensor& tensor) {
  return std::any_of(tensors.begin(), tensors.end(),
                     [&](const Tensor& it) { return it.is_same(tensor); });
}

using TensorMap = c10::function_ref<Tensor(const Tensor&)>;

inline IValue map_tensors(const IValue& value, TensorMap map);

inline IValue map_tuple_or_dict(const IValue& value, TensorMap map) {
  if (value.isTuple()) {
    Stack items = value.toTupleRef().elements().vec();
    for (IValue& item : items) item = map_tensors(item, map);
    return c10::ivalue::Tuple::create(std::move(items));
  }
  const auto entries = value.toGenericDict().copy();
  for (const auto& entry : entries) entry.setValue(map_tensors(entry.value(), map));
  return entries;
}

// Containers are rebuilt, because the caller may still hold them.
inline IValue map_tensors(const IValue& value, TensorMap map) {
  if (value.isTensor()) {
    return value.toTensor().defined() ? IValue(map(value.toTensor())) : value;
  }
  if (value.isTuple() || value.isGenericDict()) return map_tuple_or_dict(value, map);
  if (!value.isList()) return value;
  const auto items = value.toListRef();
  if (items.empty() || items[0].isInt() || items[0].isSymInt()) return value;
  AnyList mapped(value.toList().elementType());
  mapped.reserve(items.size());
  for (const IValue& item : items) mapped.push_back(map_tensors(item, map));
  return mapped;
}

// Maps the tensors of the last `count` values in place.
template <class Map>
void map_last(Stack& stack, size_t count, const Map& map) {
  for (size_t i = stack.size() - count; i < stack.size(); ++i) {
    IValue& value = stack[i];
    if (value.isTensor()) {
      if (Tensor& tensor = value.toTensor(); tensor.defined()) tensor = map(tensor);
    } else if (value.isList() || value.isTuple() || value.isGenericDict()) {
      value = map_tensors(value, [&](const Tensor& tensor) -> Tensor { return map(tensor); });
    }
  }
}

inline c10::ArrayRef<IValue> arguments_of(const OperatorHandle& op, const Stack& stack) {
  return torch::jit::last(stack, op.schema().arguments().size());
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

// The argument that a return of the operator is, if any.
inline std::optional<size_t> returned_argument(const c10::FunctionSchema& schema,
                                               const c10::Argument& returned) {
  if (returned.alias_info() == nullptr) return std::nullopt;
  const auto sets_of = [](const c10::AliasInfo& info) -> const auto& {
    return info.containedTypes().empty() ? info.beforeSets()
                                         : info.containedTypes()[0].beforeSets();
  };
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::AliasInfo* info = schema.arguments()[i].alias_info();
    if (info != nullptr && sets_of(*info) == sets_of(*returned.alias_info())) return i;
  }
  return std::nullopt;
}

inline bool is_strided(const Tensor& tensor) {
  return tensor.layout() == c10::kStrided && !tensor.is_nested();
}

}  // namespace GENERATED::detail
#pragma GCC visibility pop
