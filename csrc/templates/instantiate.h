/* Includes the header that TEMPLATE names once for each precision. */
#define BITS 32
#include "templates/precision.h"
#undef BITS
#define BITS 64
#include "templates/precision.h"
#undef BITS
#undef TEMPLATE
