// Troupe's C++ API. docs/api.md is the guide.
#pragma once

#include "api/control_flow.h"
#include "api/creation.h"
#include "api/graph.h"
#include "api/launch.h"
#include "api/layers.h"
#include "api/module.h"
#include "api/ops.h"
#include "api/optimizer.h"
#include "api/placement.h"
#include "api/scope.h"
#include "api/state_dict.h"
#include "api/tensor.h"
