// All the kernels, for the instruction set that the including file describes.

#include "vectors.h"

#include "attention.h"
#include "delta_rule.h"
#include "rows.h"

const InstructionSet SET = {NAME, PAIR, quantise, swiglu, delta_rule, attention};
