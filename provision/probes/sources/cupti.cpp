#include "probe.h"

#include <cupti_result.h>

void check() {
    const char* name;
    CALL(cuptiGetResultString(CUPTI_ERROR_INVALID_DEVICE, &name));
    probe::expect("whether a result has its name", strcmp(name, "CUPTI_ERROR_INVALID_DEVICE") == 0, 1);
}
