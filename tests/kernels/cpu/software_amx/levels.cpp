#include "levels.h"

namespace tune {
namespace levels {
extern const Level amx;
}

std::vector<const Level*> runnable_levels() { return {&levels::amx}; }

}  // namespace tune
