#!/bin/bash
# Runs a command with the test double of tests/gpu/double in place of the CUDA driver, NVRTC and NCCL:
#
#     tests/rigs/emulated-gpu.sh cargo test -p allhands --features nccl
#
# Kernels are emulated on the CPU, and compiled with g++. The double's lib.rs lists its variables.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
target=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")
cargo build --quiet --manifest-path "$root/Cargo.toml" --package allhands-gpu-double --target-dir "$target"

export GPU_DOUBLE_DIRECTORY=$target/gpu-double
mkdir -p "$GPU_DOUBLE_DIRECTORY/lib"
for name in libcuda.so libnvrtc.so libnccl.so.2; do
    ln -sf "$target/debug/liballhands_gpu_double.so" "$GPU_DOUBLE_DIRECTORY/lib/$name"
done
export LD_LIBRARY_PATH=$GPU_DOUBLE_DIRECTORY/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export XDG_CACHE_HOME=$GPU_DOUBLE_DIRECTORY/cache
exec "$@"
