#ifdef __x86_64__
#define SET avx2
#define NAME "AVX2"
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define ROWS 4
#include "kernels.h"
#endif
