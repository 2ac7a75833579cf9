/* Runs the elementwise kernels for check.py, on two threads.
 *
 * Usage: driver ITEMSIZE N FUNCTION. It reads N values and N labels from standard input, and
 * writes the function's values, the losses, the gradients and the Hessians.
 */
#include <stdio.h>
#include <stdlib.h>

#include "common.h"

enum { THREAD_COUNT = 2 };

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    size_t itemsize = atoi(argv[1]);
    size_t n = atoi(argv[2]);
    size_t nbytes = itemsize * n;
    fl_dtype dtype = itemsize == 4 ? FL_F32 : FL_F64;
    char *input = malloc(2 * nbytes);
    char *output = malloc(4 * nbytes);
    if (!input || !output || fread(input, nbytes, 2, stdin) != 2) return 1;
    fl_apply_elementwise(THREAD_COUNT, atoi(argv[3]), n, dtype, input, output);
    fl_result result =
        fl_evaluate_logistic_loss(THREAD_COUNT, n, dtype, input + nbytes, dtype, input, FL_ONES,
                                  NULL, 1, 0, output + nbytes, output + 2 * nbytes,
                                  output + 3 * nbytes);
    return result.status & FL_INVALID_LABEL || fwrite(output, nbytes, 4, stdout) != 4;
}
