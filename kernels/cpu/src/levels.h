// Which of the compiled levels this processor can run.
#pragma once

#include <vector>

#include "ops.h"

namespace tune {

// The fastest comes first.
std::vector<const Level*> runnable_levels();

}  // namespace tune
