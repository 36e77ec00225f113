// Built into two libraries and a program: a link that one library pairs, the other must find.
#include <dlfcn.h>

#define GENERATED library
#define GENERATED_NAME "library"
#include "gen_functionalization/runtime/cpp/compat/links.h"

using namespace library::detail;

struct Identity : ViewMeta {
  Identity() : ViewMeta(false) {}
  Tensor forward(const Tensor& base) override { return base; }
  Tensor reverse(const Tensor& /*base*/, const Tensor& view) override { return view; }
};

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT void make_pair(void* shared, Link* own, Link* pair) {
  protocol = static_cast<Protocol*>(shared);
  share_paired_links();
  *own = std::make_shared<Identity>();
  *pair = paired(std::make_shared<Identity>(), *own);
}

EXPORT void* find_own(void* shared, const Link* pair) {
  protocol = static_cast<Protocol*>(shared);
  return &own_of(*pair);
}

int main(int /*count*/, char** paths) {
  const auto symbol = [&](int library, const char* name) {
    void* handle = dlopen(paths[library], RTLD_LAZY | RTLD_LOCAL);
    if (!handle) fputs(dlerror(), stderr);
    return dlsym(handle, name);
  };
  const auto find = reinterpret_cast<decltype(&find_own)>(symbol(2, "find_own"));
  Protocol shared, apart;
  Link own, pair;
  reinterpret_cast<decltype(&make_pair)>(symbol(1, "make_pair"))(&shared, &own, &pair);
  printf("together %d, apart %d\n", find(&shared, &pair) == own.get(),
         find(&apart, &pair) == own.get());
}
