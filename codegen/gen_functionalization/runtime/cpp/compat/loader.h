// Refusing to load into another PyTorch than the one that the library was compiled against.
#pragma once

#include "dispatch.h"

namespace GENERATED::detail {
namespace {

#ifdef __ELF__
// Each is null in a process without Python.
[[gnu::weakref("Py_IsInitialized")]] static int python_is_running();
[[gnu::weakref("PyGILState_Check")]] static int holds_python_lock();
[[gnu::weakref("PyErr_SetString")]] static void set_python_error(void* type, const char* message);
[[gnu::weakref("PyExc_ImportError")]] static void* import_error;
#endif

// No exception can leave the loader, but Python looks for its own once that returns.
inline bool raise_in_python([[maybe_unused]] const std::string& message) {
#ifdef __ELF__
  if (python_is_running && python_is_running() && holds_python_lock()) {
    set_python_error(import_error, message.c_str());
    return true;
  }
#endif
  return false;
}

}  // namespace
}  // namespace GENERATED::detail
