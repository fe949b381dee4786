// For any CPU. Every 64-bit ARM has NEON, which the compiler then uses.

#define SET plain
#define TARGET
#define LANES 4
#ifdef __aarch64__
#define NAME "NEON"
#define ROWS 8
#else
#define NAME "plain"
#define ROWS 4
#endif
#include "kernels.h"
