#ifdef __x86_64__
#define SET avx512
#define NAME "AVX-512"
#define TARGET __attribute__((target("avx512f,avx512dq,fma")))
#define LANES 16
#define ROWS 8
#include "kernels.h"
#endif
