#!/bin/bash
# The simulator's checks and timings on one GPU of 80 GB, in 200 s at most. tests/gpu/hardware.sh calls it:
#
#     sim/gpu-checks.sh DIRECTORY
#
# DIRECTORY holds the binaries of tests/gpu/build.sh. CIRCUITS may name a folder of circuits with known answers and the
# check.py that compares with them. TIMED may list OpenQASM files of 30 qubits, which are timed too.
set -uo pipefail
bin=$(realpath "${1:?usage: gpu-checks.sh DIRECTORY}")
cd "$(dirname "$0")"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# The double has neither the memory nor the speed for more.
if [ -n "${GPU_DOUBLE_DIRECTORY:-}" ]; then widest=18 timed=17 patience=10; else widest=33 timed=30 patience=1; fi

# check NAME SECONDS LINES_SHOWN COMMAND…
check() {
    local output verdict=passed
    output=$(timeout --kill-after 2 $(($2 * patience)) "${@:4}" 2>&1) || { verdict="FAILED with code $?" && touch "$work/failed"; }
    printf -- '-- %s: %s\n%s\n' "$1" "$verdict" "$(grep . <<<"$output" | tail -n "$([ "$verdict" = passed ] && echo "$3" || echo 8)" | cut -c -200)"
}

run=("$bin/allhands-sim" run --device gpu)
# With a host name each, NCCL lets two ranks share the GPU.
over_nccl=(env ALLHANDS_TRANSPORT=nccl "$bin/allhands" run -n 2 --no-pin sh -c 'NCCL_HOSTID=rank$ALLHANDS_RANK exec "$@"' sh)

check "property tests" 100 1 env ALLHANDS_TEST_DEVICE=gpu "$bin/sim-test" --include-ignored --test-threads 4 \
    gpu:: unitary:: gradient:: branching:: state_files:: noise:: &
if [ -f "${CIRCUITS:-}/check.py" ]; then
    check "known answers on one rank" 100 1 python3 "$CIRCUITS/check.py" "$CIRCUITS" -- "${run[@]}" --threads 2 &
    check "known answers on two ranks" 100 1 python3 "$CIRCUITS/check.py" "$CIRCUITS" -- "${run[@]}" --threads 1 --ranks 2 &
else
    echo "-- known answers: skipped, as CIRCUITS names no folder with a check.py"
fi
wait

# ghz QUBITS COMMAND…
ghz() {
    sed "s/n = 20/n = $1/" examples/circuits/ghz.qasm | "${@:2}" - --precision f32 --seed 1 | tee /dev/stderr |
        grep -P '^[01]+\t' | cut -f 1 | sort | diff - <(printf "%0${1}d\n" 0 && printf "%0${1}d\n" 0 | tr 0 1)
}
export -f ghz
check "GHZ on $widest qubits" 12 2 bash -c 'ghz "$@"' - "$widest" "${run[@]}"
check "GHZ on two ranks over NCCL" 15 2 bash -c 'ghz "$@"' - "$timed" "${over_nccl[@]}" "${run[@]}"

if PATH=$PATH:/usr/local/cuda/bin && command -v compute-sanitizer >/dev/null; then
    for tool in memcheck racecheck; do
        check "compute-sanitizer's $tool" 35 1 compute-sanitizer --tool $tool --error-exitcode 1 \
            "$bin/sim-test" --include-ignored gpu::deep &
    done
    wait
else
    echo "-- compute-sanitizer: skipped, as it is not installed"
fi

# shellcheck disable=SC2086 # TIMED is a list.
check timings 35 40 "$bin/gpu_times-example" "$timed" ${TIMED:-}
[ ! -e "$work/failed" ]
