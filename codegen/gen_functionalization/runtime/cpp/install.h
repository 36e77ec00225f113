// The runtime as a whole. One source file of a library includes it.
// The generator leaves out the lines that the library's kernels do not need.
#pragma once

// Which helpers are used depends on those lines.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-function"

#include "core/composites.h"
#include "core/registry.h"
#include "custom_ops/declared_views.h"
#include "custom_ops/definitions.h"
#include "custom_ops/tracking.h"
#include "custom_ops/view_tracking.h"
#include "mutations/calls.h"
#include "mutations/lists.h"
#include "shared_inputs/calls.h"
#include "views/calls.h"
#include "views/storage.h"

#pragma GCC diagnostic pop
