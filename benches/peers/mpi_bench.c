/* The counterpart of `allhands bench --json` for any MPI, by the same method.
 *
 *   mpi_bench OPERATION[,OPERATION…] BYTES[,BYTES…] [--trips] [--non-blocking]
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define BATCHES 7
#define TRIPS 512

static int non_blocking, rank, ranks, len, part, root, *counts, *starts;
static float *in, *out;
static MPI_Request request;
static volatile int *turn;

#define F MPI_FLOAT
#define EITHER(blocking, starting, ...)                                                                                \
  non_blocking ? MPI_##starting(__VA_ARGS__, &request), MPI_Wait(&request, MPI_STATUS_IGNORE)                          \
               : MPI_##blocking(__VA_ARGS__)

/* Each row: the name, the length of the input, whether only the root has one, and the call. */
#define OPERATIONS(X)                                                                                                  \
  X(barrier, 0, 0, EITHER(Barrier, Ibarrier, WORLD))                                                                   \
  X(broadcast, len, 1, EITHER(Bcast, Ibcast, in, len, F, root, WORLD))                                                 \
  X(reduce, len, 0, EITHER(Reduce, Ireduce, in, out, len, F, MPI_SUM, root, WORLD))                                    \
  X(all_reduce, len, 0, EITHER(Allreduce, Iallreduce, in, out, len, F, MPI_SUM, WORLD))                                \
  X(reduce_scatter, len, 0, EITHER(Reduce_scatter_block, Ireduce_scatter_block, in, out, part, F, MPI_SUM, WORLD))     \
  X(reduce_scatter_v, len, 0, EITHER(Reduce_scatter, Ireduce_scatter, in, out, counts, F, MPI_SUM, WORLD))             \
  X(scan, len, 0, EITHER(Scan, Iscan, in, out, len, F, MPI_SUM, WORLD))                                                \
  X(exclusive_scan, len, 0, EITHER(Exscan, Iexscan, in, out, len, F, MPI_SUM, WORLD))                                  \
  X(gather, part, 0, EITHER(Gather, Igather, in, part, F, out, part, F, root, WORLD))                                  \
  X(gather_v, part, 0, EITHER(Gatherv, Igatherv, in, part, F, out, counts, starts, F, root, WORLD))                    \
  X(all_gather, part, 0, EITHER(Allgather, Iallgather, in, part, F, out, part, F, WORLD))                              \
  X(all_gather_v, part, 0, EITHER(Allgatherv, Iallgatherv, in, part, F, out, counts, starts, F, WORLD))                \
  X(scatter, len, 1, EITHER(Scatter, Iscatter, in, part, F, out, part, F, root, WORLD))                                \
  X(scatter_v, len, 1, EITHER(Scatterv, Iscatterv, in, counts, starts, F, out, part, F, root, WORLD))                  \
  X(all_to_all, len, 0, EITHER(Alltoall, Ialltoall, in, part, F, out, part, F, WORLD))                                 \
  X(all_to_all_v, len, 0, EITHER(Alltoallv, Ialltoallv, in, counts, starts, F, out, counts, starts, F, WORLD))         \
  X(send_recv, len, 0,                                                                                                 \
    MPI_Sendrecv(in, len, F, (rank + 1) % ranks, 0, out, len, F, (rank + ranks - 1) % ranks, 0, WORLD, MPI_STATUS_IGNORE))

/* Defines the function that gives the slowest rank's seconds for so many rounds of one operation. */
#define TIMER(name, input_len, only_root, call)                                                                        \
  static double time_##name(int rounds) {                                                                              \
    const int as_a_loop = len * sizeof(float) <= 1024;                                                                 \
    double seconds = 0, slowest;                                                                                       \
    MPI_Barrier(WORLD);                                                                                                \
    double since = MPI_Wtime();                                                                                        \
    for (int round = 0; round < rounds; round++) {                                                                     \
      root = round % ranks;                                                                                            \
      const int fresh = only_root && rank != root ? 0 : input_len;                                                     \
      for (int index = 0; index < fresh; index++) in[index] = round + rank;                                            \
      if (!as_a_loop) {                                                                                                \
        MPI_Barrier(WORLD);                                                                                            \
        since = MPI_Wtime();                                                                                           \
      }                                                                                                                \
      call;                                                                                                            \
      if (!as_a_loop || round + 1 == rounds) seconds += MPI_Wtime() - since;                                           \
    }                                                                                                                  \
    MPI_Allreduce(&seconds, &slowest, 1, MPI_DOUBLE, MPI_MAX, WORLD);                                                  \
    return slowest;                                                                                                    \
  }
OPERATIONS(TIMER)

static int compare(const void *left, const void *right) {
  const double difference = *(const double *)left - *(const double *)right;
  return difference < 0 ? -1 : difference > 0;
}

/* The nanoseconds that a cache line takes between ranks 0 and 1, or 0 if nobody asked. */
static double trip(void) {
  double since = 0;
  if (!turn) return 0;
  if (rank == 0) *turn = 0;
  MPI_Barrier(WORLD);
  for (int own = rank; rank < 2 && own < TRIPS + 4; own += 2) {
    while (*turn != own) continue;
    if (own == 2) since = MPI_Wtime();
    *turn = own + 1;
  }
  const double seconds = MPI_Wtime() - since;
  MPI_Barrier(WORLD);
  return seconds * 1e9 / TRIPS;
}

static void report(const char *name, double (*timer)(int), long bytes) {
  const int rounds = bytes <= 1 << 10 ? 2000 : bytes <= 1 << 18 ? 200 : bytes <= 1 << 22 ? 20 : 2;
  double batches[BATCHES];
  len = bytes / sizeof(float);
  part = len > ranks ? len / ranks : 1;
  for (int other = 0; other < ranks; other++) counts[other] = part, starts[other] = other * part;
  const double before = trip();
  timer(rounds);
  for (int batch = 0; batch < BATCHES; batch++) batches[batch] = timer(rounds);
  const double after = trip();
  qsort(batches, BATCHES, sizeof(double), compare);
  if (rank == 0)
    printf("{\"operation\": \"%s\", \"bytes\": %ld, \"microseconds\": %f, \"trip_nanoseconds\": [%f, %f]}\n", name,
           bytes, batches[BATCHES / 2] / rounds * 1e6, before, after);
}

int main(int argc, char **argv) {
  long sizes[64], largest = 0;
  int size_count = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(WORLD, &rank);
  MPI_Comm_size(WORLD, &ranks);
  if (argc < 3) MPI_Abort(WORLD, 2);
  MPI_Win window = MPI_WIN_NULL;
  for (int arg = 3; arg < argc; arg++) {
    non_blocking |= strcmp(argv[arg], "--non-blocking") == 0;
    if (strcmp(argv[arg], "--trips") != 0) continue;
    MPI_Aint bytes;
    int unit;
    MPI_Win_allocate_shared(4096, 1, MPI_INFO_NULL, WORLD, &turn, &window);
    MPI_Win_shared_query(window, 0, &bytes, &unit, &turn);
  }
  for (char *word = strtok(argv[2], ","); word && size_count < 64; word = strtok(NULL, ",")) {
    sizes[size_count++] = atol(word);
    if (atol(word) > largest) largest = atol(word);
  }
  in = calloc(largest + ranks * sizeof(float), 1), out = calloc(largest + ranks * sizeof(float), 1);
  counts = calloc(ranks, sizeof(int)), starts = calloc(ranks, sizeof(int));
  if (!in || !out || !counts || !starts) MPI_Abort(WORLD, 1);
  for (char *word = strtok(argv[1], ","); word; word = strtok(NULL, ",")) {
#define RUN(name, input_len, only_root, call)                                                                          \
  for (int size = 0; strcmp(word, #name) == 0 && size < size_count; size++) report(#name, time_##name, sizes[size]);
    if (strcmp(word, "barrier") == 0) {
      report(word, time_barrier, 0);
    } else {
      OPERATIONS(RUN)
    }
  }
  if (turn) MPI_Win_free(&window);
  return MPI_Finalize();
}
