/* A thread pool that runs numbered tasks. fastlogit/_threads.py admits one caller at a time.
 *
 * OpenMP is not used because Apple's clang lacks it, and GNU's hangs in a forked child.
 */
#define _POSIX_C_SOURCE 200809L
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "common.h"

enum { MAX_THREADS = 1024, ACCEPTING_WORKERS = 1 << 30 };

/* Long enough to span the Python between two kernels, short enough not to starve other pools. */
static const int64_t SPIN_NANOSECONDS = 200000;

static struct {
    fl_task task;
    void *arguments;
    int thread_count;
    fenv_t caller_fenv; /* flush-to-zero and rounding modes, which are per thread */
    /* Each thread starts on its own queue, which keeps its data in its cache between calls. */
    struct {
        ALIGNED _Atomic int64_t next;
        int64_t end;
    } queues[MAX_THREADS];
    ALIGNED atomic_uint generation;
    ALIGNED atomic_int state; /* the ACCEPTING_WORKERS flag, plus the number of active workers */
    atomic_int sleeping_count;
    int worker_count;
} pool;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t work_available = PTHREAD_COND_INITIALIZER;

static void pause_spin_loop(unsigned iteration) {
    if (iteration % 256 == 255) sched_yield(); /* the awaited thread may need this core */
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t get_monotonic_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* With work stealing, no thread waits for one that is slow to wake. */
static void drain_queues(int thread_index) {
    for (int k = 0; k < pool.thread_count; k++) {
        int queue = (thread_index + k) % pool.thread_count;
        while (atomic_load(&pool.queues[queue].next) < pool.queues[queue].end) {
            int64_t task_index = atomic_fetch_add(&pool.queues[queue].next, 1);
            if (task_index < pool.queues[queue].end) pool.task(pool.arguments, task_index);
        }
    }
}

static void wait_for_work(unsigned last_generation, int should_spin) {
    int64_t deadline = should_spin ? get_monotonic_nanoseconds() + SPIN_NANOSECONDS : 0;
    for (unsigned iteration = 0; atomic_load(&pool.generation) == last_generation; iteration++) {
        pause_spin_loop(iteration);
        if (iteration % 16 == 0 && get_monotonic_nanoseconds() > deadline) {
            pthread_mutex_lock(&mutex);
            atomic_fetch_add(&pool.sleeping_count, 1);
            while (atomic_load(&pool.generation) == last_generation)
                pthread_cond_wait(&work_available, &mutex);
            atomic_fetch_sub(&pool.sleeping_count, 1);
            pthread_mutex_unlock(&mutex);
        }
    }
}

static void *run_worker(void *context) {
    int thread_index = (int)(intptr_t)context;
    for (;;) {
        unsigned generation = atomic_load(&pool.generation);
        int is_accepting = atomic_fetch_add(&pool.state, 1) & ACCEPTING_WORKERS;
        int is_needed = !is_accepting || thread_index < pool.thread_count;
        if (is_accepting && is_needed) {
            fesetenv(&pool.caller_fenv);
            drain_queues(thread_index);
        }
        atomic_fetch_sub(&pool.state, 1);
        wait_for_work(generation, is_needed);
    }
    return NULL;
}

static void reset_pool_after_fork(void) {
    pool.worker_count = 0;
    atomic_store(&pool.state, 0);
    atomic_store(&pool.sleeping_count, 0);
    pthread_mutex_init(&mutex, NULL);
    pthread_cond_init(&work_available, NULL);
}

__attribute__((constructor)) static void register_fork_handler(void) {
    pthread_atfork(NULL, NULL, reset_pool_after_fork);
}

/* If pthread_create fails, the existing threads drain the remaining queues. */
static void start_workers(int worker_count) {
    sigset_t all_signals, original_mask;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &original_mask); /* workers inherit the mask */
    for (pthread_t thread; pool.worker_count < worker_count; pool.worker_count++) {
        void *thread_index = (void *)(intptr_t)(pool.worker_count + 1);
        if (pthread_create(&thread, NULL, run_worker, thread_index)) break;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &original_mask, NULL);
}

void fl_parallel_for(fl_task task, void *arguments, int64_t n_tasks, int64_t thread_count) {
    thread_count = MIN(MIN(thread_count, n_tasks), MAX_THREADS);
    if (thread_count < 2) {
        for (int64_t task_index = 0; task_index < n_tasks; task_index++)
            task(arguments, task_index);
        return;
    }
    if (pool.worker_count < thread_count - 1) start_workers((int)thread_count - 1);
    pool.task = task;
    pool.arguments = arguments;
    pool.thread_count = (int)thread_count;
    fegetenv(&pool.caller_fenv);
    for (int k = 0; k < thread_count; k++) {
        atomic_store(&pool.queues[k].next, n_tasks * k / thread_count);
        pool.queues[k].end = n_tasks * (k + 1) / thread_count;
    }
    atomic_fetch_or(&pool.state, ACCEPTING_WORKERS);
    atomic_fetch_add(&pool.generation, 1);
    if (atomic_load(&pool.sleeping_count)) {
        pthread_mutex_lock(&mutex);
        pthread_cond_broadcast(&work_available);
        pthread_mutex_unlock(&mutex);
    }
    drain_queues(0);
    atomic_fetch_and(&pool.state, ~ACCEPTING_WORKERS);
    for (unsigned iteration = 0; atomic_load(&pool.state); iteration++) pause_spin_loop(iteration);
}
