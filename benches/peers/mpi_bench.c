/* The counterpart of `allhands bench --json` for any MPI, by the same method.
 *
 *   mpi_bench OPERATION[,OPERATION…] BYTES[,BYTES…]
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define BATCHES 7

static int rank, ranks, len, part, root, *counts, *starts;
static float *in, *out;

/* Each row: the name, the length of the input, whether only the root has one, and the call. */
#define OPERATIONS(X)                                                                                                  \
  X(barrier, 0, 0, MPI_Barrier(WORLD))                                                                                 \
  X(broadcast, len, 1, MPI_Bcast(in, len, MPI_FLOAT, root, WORLD))                                                     \
  X(reduce, len, 0, MPI_Reduce(in, out, len, MPI_FLOAT, MPI_SUM, root, WORLD))                                         \
  X(all_reduce, len, 0, MPI_Allreduce(in, out, len, MPI_FLOAT, MPI_SUM, WORLD))                                        \
  X(reduce_scatter, len, 0, MPI_Reduce_scatter_block(in, out, part, MPI_FLOAT, MPI_SUM, WORLD))                        \
  X(reduce_scatter_v, len, 0, MPI_Reduce_scatter(in, out, counts, MPI_FLOAT, MPI_SUM, WORLD))                          \
  X(scan, len, 0, MPI_Scan(in, out, len, MPI_FLOAT, MPI_SUM, WORLD))                                                   \
  X(exclusive_scan, len, 0, MPI_Exscan(in, out, len, MPI_FLOAT, MPI_SUM, WORLD))                                       \
  X(gather, part, 0, MPI_Gather(in, part, MPI_FLOAT, out, part, MPI_FLOAT, root, WORLD))                               \
  X(gather_v, part, 0, MPI_Gatherv(in, part, MPI_FLOAT, out, counts, starts, MPI_FLOAT, root, WORLD))                  \
  X(all_gather, part, 0, MPI_Allgather(in, part, MPI_FLOAT, out, part, MPI_FLOAT, WORLD))                              \
  X(all_gather_v, part, 0, MPI_Allgatherv(in, part, MPI_FLOAT, out, counts, starts, MPI_FLOAT, WORLD))                 \
  X(scatter, len, 1, MPI_Scatter(in, part, MPI_FLOAT, out, part, MPI_FLOAT, root, WORLD))                              \
  X(scatter_v, len, 1, MPI_Scatterv(in, counts, starts, MPI_FLOAT, out, part, MPI_FLOAT, root, WORLD))                 \
  X(all_to_all, len, 0, MPI_Alltoall(in, part, MPI_FLOAT, out, part, MPI_FLOAT, WORLD))                                \
  X(all_to_all_v, len, 0, MPI_Alltoallv(in, counts, starts, MPI_FLOAT, out, counts, starts, MPI_FLOAT, WORLD))         \
  X(send_recv, len, 0,                                                                                                 \
    MPI_Sendrecv(in, len, MPI_FLOAT, (rank + 1) % ranks, 0, out, len, MPI_FLOAT, (rank + ranks - 1) % ranks, 0, WORLD, \
                 MPI_STATUS_IGNORE))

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

static void report(const char *name, double (*timer)(int), long bytes) {
  const int rounds = bytes <= 1 << 10 ? 2000 : bytes <= 1 << 18 ? 200 : bytes <= 1 << 22 ? 20 : 2;
  double batches[BATCHES];
  len = bytes / sizeof(float);
  part = len > ranks ? len / ranks : 1;
  for (int other = 0; other < ranks; other++) counts[other] = part, starts[other] = other * part;
  timer(rounds);
  for (int batch = 0; batch < BATCHES; batch++) batches[batch] = timer(rounds);
  qsort(batches, BATCHES, sizeof(double), compare);
  if (rank == 0)
    printf("{\"operation\": \"%s\", \"bytes\": %ld, \"microseconds\": %f}\n", name, bytes,
           batches[BATCHES / 2] / rounds * 1e6);
}

int main(int argc, char **argv) {
  long sizes[64], largest = 0;
  int size_count = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(WORLD, &rank);
  MPI_Comm_size(WORLD, &ranks);
  if (argc != 3) MPI_Abort(WORLD, 2);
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
  return MPI_Finalize();
}
