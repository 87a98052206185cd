#!/bin/bash
# Builds what hardware.sh runs, into a directory that can be carried to a machine with a GPU and no Rust:
#
#     tests/gpu/build.sh DIRECTORY
#
# PROFILE is cargo's profile; the default is release.
set -euo pipefail
directory=$(realpath -m "${1:?usage: build.sh DIRECTORY}")
cd "$(dirname "$0")/../.."
mkdir -p "$directory"

# Builds with these arguments of cargo, and keeps each executable as NAME or NAME-KIND, such as ranks-test.
build() {
    cargo build --quiet --profile "${PROFILE:-release}" --message-format json-render-diagnostics "$@" |
        jq -r 'select(.executable) | "\(.executable) \(.target.name)\(.target.kind[0] | if . == "bin" then "" else "-" + . end)"' |
        while read -r executable name; do strip -o "$directory/$name" "$executable"; done
}

build -p allhands -p allhands-tests -p allhands-benches -p allhands-sim \
    --features allhands-tests/nccl,allhands-benches/nccl,allhands-sim/cuda \
    --bin allhands --test ranks --bench gpu --bin allhands-sim --test sim --example gpu_times --example library_times
du -sh "$directory"/*
