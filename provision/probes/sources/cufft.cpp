#include "probe.h"

#include <cufft.h>

void check() {
    cufftHandle plan;
    float *signal = probe::counting<float>(8), *spectrum = probe::counting<float>(10);
    CALL(cufftPlan1d(&plan, 8, CUFFT_R2C, 1));
    CALL(cufftExecR2C(plan, signal, (cufftComplex*)spectrum));
    probe::expect("the constant term", probe::download(spectrum), 36);
    probe::expect("the highest term", probe::download(spectrum + 8), -4);
}
