#include "probe.h"

#include <cusparse.h>

void check() {
    cusparseHandle_t handle;
    const int rows[] = {0, 0, 0, 0, 2};
    int* starts = probe::counting<int>(4);
    CALL(cusparseCreate(&handle));
    CALL(cusparseXcoo2csr(handle, probe::upload(rows, 5), 5, 3, starts, CUSPARSE_INDEX_BASE_ZERO));
    probe::expect("the start of row 1", probe::download(starts + 1), 4);
    probe::expect("the end of row 2", probe::download(starts + 3), 5);
}
