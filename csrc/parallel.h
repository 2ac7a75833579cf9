/* Splits a range into tasks and reduces their results. */

enum {
    BLOCK_SIZE = 256, /* rows processed at once, in stack buffers */
    MAX_TASKS = 256,  /* in one parallel_reduce call */
    GRAIN_SIZE = 4096 /* the minimum number of elements in an elementwise task */
};

typedef fl_result (*range_kernel)(const void *arguments, int64_t start, int64_t stop);

typedef struct {
    range_kernel kernel;
    const void *arguments;
    int64_t n, task_size;
    fl_result results[MAX_TASKS];
} reduction_state;

INLINE void accumulate_result(fl_result *total, fl_result term) {
    total->sum_0 += term.sum_0;
    total->sum_1 += term.sum_1;
    total->sum_2 += term.sum_2;
    total->status |= term.status;
}

static void run_reduction_task(void *context, int64_t task) {
    reduction_state *state = context;
    int64_t start = task * state->task_size;
    int64_t stop = MIN(start + state->task_size, state->n);
    state->results[task] = state->kernel(state->arguments, start, stop);
}

/* The task bounds depend only on n and grain_size, so the sums are bitwise identical at any
 * thread count. */
static fl_result parallel_reduce(int thread_count, range_kernel kernel, const void *arguments,
                                 int64_t n, int64_t grain_size) {
    reduction_state state;
    state.kernel = kernel;
    state.arguments = arguments;
    state.n = n;
    state.task_size = grain_size * ((n - 1) / (grain_size * MAX_TASKS) + 1);
    fl_result total = {0};
    int64_t n_tasks = n ? (n - 1) / state.task_size + 1 : 0;
    fl_parallel_for(run_reduction_task, &state, n_tasks, thread_count);
    for (int64_t task = 0; task < n_tasks; task++) accumulate_result(&total, state.results[task]);
    return total;
}
