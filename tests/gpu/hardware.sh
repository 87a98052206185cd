#!/bin/bash
# Runs every check and benchmark that needs a GPU, on one GPU and within 8 minutes:
#
#     tests/gpu/hardware.sh DIRECTORY
#
# DIRECTORY holds the binaries of build.sh. NCCL and NVRTC come from the library path, or else from the pip packages
# that python3 sees, such as PyTorch's. Each step has a time limit, and a failure does not stop the later ones. The whole
# output goes to $OUT/hardware.log, and the verdicts and figures to standard output too. All traffic stays on loopback.
set -uo pipefail
bin=$(realpath "${1:?usage: hardware.sh DIRECTORY}")
root=$(cd "$(dirname "$0")/../.." && pwd)
log=${OUT:-$bin}/hardware.log
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

from_pip=$(python3 -c '
import glob, nvidia
print(":".join(path for base in nvidia.__path__ for path in glob.glob(base + "/*/lib")))' 2>/dev/null)
LD_LIBRARY_PATH=$(printf '%s\n' "${LD_LIBRARY_PATH:-}" "$from_pip" /usr/local/cuda/lib64 | grep . | paste -sd:)
export LD_LIBRARY_PATH CRITERION_HOME=$work ALLHANDS_TIMEOUT=60
export NCCL_SOCKET_IFNAME=lo NCCL_NET=Socket NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0

failed=()
# step NAME SECONDS COMMAND…
step() {
    local start=$SECONDS verdict=passed
    timeout --kill-after 2 "$2" "${@:3}" >"$work/step" 2>&1 || { verdict="FAILED with code $?" && failed+=("$1"); }
    { echo "== $1" && cat "$work/step"; } >>"$log"
    echo "== $1: $verdict after $((SECONDS - start)) s"
    if [ "$verdict" != passed ]; then
        tail -n 15 "$work/step" | cut -c -200
    elif ! sed -n '/^Medians /,$p' "$work/step" | grep -v ' raw-nccl ' | tr -s ' ' | grep .; then
        tail -n "${LINES_SHOWN:-2}" "$work/step" | grep .
    fi
}

: >"$log"
if [ -n "${GPU_DOUBLE_DIRECTORY:-}" ]; then
    echo "This is a dry run on the test double. It is no run on hardware, and its figures mean nothing."
    export LARGEST=${LARGEST:-65536}
else
    step device 5 nvidia-smi --query-gpu=name,driver_version,memory.total --format=csv
fi

# With a host name each, NCCL lets two ranks share the GPU, and joins them by a socket.
two_ranks=("$bin/allhands" run -n 2 --no-pin sh -c 'NCCL_HOSTID=rank$ALLHANDS_RANK exec "$@"' sh)
# The limits add up to 285 s, with the 5 above.
step "suites on one rank and on two" 65 "$bin/ranks-test" --include-ignored --test-threads 3 gpu::suites
step "element types and our kernels" 35 "$bin/ranks-test" --include-ignored --test-threads 3 gpu::elements
step "threads, message patterns and killed ranks" 45 "$bin/ranks-test" --include-ignored --test-threads 4 gpu:: \
    --skip gpu::suites --skip gpu::elements --skip gpu::long
step "counts beyond 32 bits" 40 "$bin/ranks-test" --include-ignored --test-threads 2 gpu::long
step "benchmarks on one rank" 15 "$bin/gpu-bench" --bench --noplot 'host_time|reduce_local'
step "benchmarks on two ranks" 70 "${two_ranks[@]}" "$bin/gpu-bench" --bench --noplot
step "host time with a blocking NCCL" 10 env NCCL_COMM_BLOCKING=1 "${two_ranks[@]}" "$bin/gpu-bench" --bench --noplot host_time

if [ -x "$bin/allhands-sim" ]; then
    LINES_SHOWN=60 step simulator $((475 - SECONDS)) "$root/sim/gpu-checks.sh" "$bin"
fi

echo "== ${#failed[@]} steps failed in $SECONDS s${failed:+: ${failed[*]}}"
[ ${#failed[@]} -eq 0 ]
