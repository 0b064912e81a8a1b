// Recent CUB and Thrust headers no longer include <cfloat> transitively.
#pragma once
#include <float.h>
