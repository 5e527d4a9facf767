/* All kernels, for the instruction set whose file includes this. */
#include "attention.h"
#include "products.h"
#include "rows.h"

#define KERNELS(name, is_supported)                                                                          \
    {name, is_supported, quantize, multiply, transform, attend, log_sum_exp, subtract, find_above}
