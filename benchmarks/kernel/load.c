// One pool's work, for a guest whose clock counts instructions.
//
//   load jobs START JOB_S ARRIVALS WAITS   serve one job for each arrival time
//   load spin START SECONDS THREADS        keep that many threads runnable
//
// START is on CLOCK_MONOTONIC. ARRIVALS holds doubles, in seconds from START. WAITS receives one
// for each: the time from its arrival to its end that the job did not spend on a CPU.
#include <err.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>

enum { WORKERS = 64, MOST_THREADS = 256, MOST_JOBS = 1 << 22 };

static double start_s, length_s, times_s[MOST_JOBS];
static long job_count;

static double read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void sleep_to(double time_s) {
    struct timespec wake = {.tv_sec = time_s};
    wake.tv_nsec = (time_s - wake.tv_sec) * 1e9;
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &wake, NULL);
}

// 5 µs of the guest's time. The emulator counts NOPs without running them, and at a PAUSE it
// turns to the next CPU, so that all CPUs advance together.
static void take_turn(void) {
    for (int block = 0; block < 10; block++) asm volatile(".rept 498\n nop\n .endr");
    asm volatile("pause");
}

// Reading the clock is slow to emulate. A turn takes at least 5 µs, and longer as more CPUs are
// busy, so this looks less often while the end is far.
static void spin_to(double time_s) {
    for (double left_s; (left_s = time_s - read_clock(CLOCK_MONOTONIC)) > 0;)
        for (int turns = left_s > 0.02 ? 64 : 1 + left_s / 300e-6; turns; turns--) take_turn();
}

static void *serve(void *first_job) {
    prctl(PR_SET_TIMERSLACK, 1);
    for (long job = (long)first_job; job < job_count; job += WORKERS) {
        double arrival_s = start_s + times_s[job], served_s = 0;
        sleep_to(arrival_s);
        double used_s = read_clock(CLOCK_THREAD_CPUTIME_ID);
        while (served_s < length_s) {
            spin_to(read_clock(CLOCK_MONOTONIC) + length_s - served_s);
            served_s = read_clock(CLOCK_THREAD_CPUTIME_ID) - used_s;
        }
        times_s[job] = read_clock(CLOCK_MONOTONIC) - arrival_s - served_s;
    }
    return NULL;
}

static void *spin(void *unused) {
    sleep_to(start_s);
    spin_to(start_s + length_s);
    return unused;
}

static void run_threads(void *(*work)(void *), long count) {
    pthread_t threads[MOST_THREADS];
    for (long index = 0; index < count; index++)
        if (index == MOST_THREADS || pthread_create(&threads[index], NULL, work, (void *)index))
            errx(1, "cannot start %ld threads", count);
    while (count--) pthread_join(threads[count], NULL);
}

static FILE *open_or_die(const char *path, const char *mode) {
    FILE *file = fopen(path, mode);
    if (!file) err(1, "%s", path);
    return file;
}

int main(int count, char **words) {
    int serving = count == 6 && !strcmp(words[1], "jobs");
    if (!serving && (count != 5 || strcmp(words[1], "spin"))) errx(2, "see the top of load.c");
    start_s = atof(words[2]);
    length_s = atof(words[3]);
    if (!serving) {
        run_threads(spin, atol(words[4]));
        return 0;
    }
    job_count = fread(times_s, sizeof *times_s, MOST_JOBS, open_or_die(words[4], "r"));
    if (job_count == MOST_JOBS) errx(1, "too many jobs");
    run_threads(serve, WORKERS);
    FILE *waits = open_or_die(words[5], "w");
    fwrite(times_s, sizeof *times_s, job_count, waits);
    return fclose(waits) != 0;
}
