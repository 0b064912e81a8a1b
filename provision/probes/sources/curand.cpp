#include "probe.h"

#include <curand.h>

void check() {
    curandGenerator_t on_gpu, on_host;
    float *drawn = probe::counting<float>(16), expected[16];
    CALL(curandCreateGenerator(&on_gpu, CURAND_RNG_PSEUDO_XORWOW));
    CALL(curandCreateGeneratorHost(&on_host, CURAND_RNG_PSEUDO_XORWOW));
    CALL(curandGenerateUniform(on_gpu, drawn, 16));
    CALL(curandGenerateUniform(on_host, expected, 16));
    for (int i = 0; i < 16; i += 5) probe::expect("a random number", probe::download(drawn + i), expected[i]);
}
