#!/bin/bash
# Runs a command under Open MPI on several hosts that are network namespaces of this machine.
#
#   [RATE=1gbit [BURST=256kb]] hosts.sh SLOTS[,SLOTS…] [MPIRUN OPTIONS] COMMAND…
#
# Each number is a host with that many ranks. A host has its own name, its own /dev/shm and one interface, link0,
# whose sending RATE limits; a link that was idle may catch up by BURST. It needs root, iproute2 and util-linux. All of
# it lives inside namespaces that end with this script, so it neither reaches nor changes the real network.
set -euo pipefail
script=$(realpath "$0")

if [ "$1" = --shell ]; then # mpirun's stand-in for ssh
    exec ip netns exec "$2" unshare --uts sh -c \
        'hostname "$0" && mount -t tmpfs tmpfs /dev/shm && eval "$*"' "${@:2}"
fi
if [ "$1" != --inside ]; then
    exec setpriv --pdeathsig KILL unshare --net --mount --uts --pid --mount-proc --kill-child "$script" --inside "$@"
fi

mount -t tmpfs tmpfs /run
export TMPDIR=/run
hostname launcher
ip link set lo up
ip link add switch up type bridge
ip address add 192.0.2.100/24 dev switch
printf '127.0.0.1 localhost\n192.0.2.100 launcher\n' >/run/names

number=0 ranks=0
for slots in ${2//,/ }; do
    number=$((number + 1)) ranks=$((ranks + slots))
    host=node$number
    ip netns add "$host"
    ip link add "port$number" up master switch type veth peer name link0 netns "$host"
    ip -netns "$host" -batch - <<<"link set lo up"$'\n'"link set link0 up"$'\n'"address add 192.0.2.$number/24 dev link0"
    if [ -n "${RATE:-}" ]; then
        tc -netns "$host" qdisc add dev link0 root tbf rate "$RATE" burst "${BURST:-256kb}" latency 100ms
    fi
    echo "192.0.2.$number $host" >>/run/names
    echo "$host slots=$slots" >>/run/hostfile
done
mount --bind /run/names /etc/hosts

# The hosts share this machine's cores without knowing it, so they must neither bind nor spin.
/usr/bin/mpirun.openmpi --allow-run-as-root --hostfile /run/hostfile -n $ranks --bind-to none \
    --mca mpi_yield_when_idle 1 --mca pml ob1 --mca btl self,vader,tcp \
    --mca plm_rsh_agent "$script --shell" --mca plm_rsh_no_tree_spawn 1 "${@:3}"
