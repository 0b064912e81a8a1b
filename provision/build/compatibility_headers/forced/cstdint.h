// From gcc 13, libstdc++'s headers no longer include <cstdint> transitively.
#pragma once
#ifdef __cplusplus
#include <cstdint>
#endif
