#!/bin/bash
# Runs a command, such as srun, beside a Slurm cluster of one node.
#
#   slurm.sh COMMAND…
#
# It needs root, slurm-wlm and munge. The daemons live inside namespaces that have only a loopback interface and that
# end with this script.
set -euo pipefail
if [ "$1" != --inside ]; then
    exec setpriv --pdeathsig KILL unshare --net --mount --uts --pid --mount-proc --kill-child "$(realpath "$0")" --inside "$@"
fi

mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/{munge,slurm,spool,tmp}
export SLURM_CONF=/run/slurm.conf TMPDIR=/run/tmp
hostname localhost
ip link set lo up
ip address add 192.0.2.1/32 dev lo # name resolution wants one address besides 127.0.0.1
printf '%s\n' ClusterName=test SlurmctldHost=localhost SlurmUser=root StateSaveLocation=/run/slurm \
    SlurmdSpoolDir=/run/spool TmpFS=/run/tmp ProctrackType=proctrack/linuxproc SlurmdParameters=config_overrides \
    'NodeName=localhost CPUs=16' 'PartitionName=all Nodes=ALL Default=YES' >$SLURM_CONF

mungekey --create --keyfile /run/munge/key
munged --key-file /run/munge/key --log-file /run/munge/log --seed-file /run/munge/seed
slurmctld -L /run/slurmctld.log
slurmd -L /run/slurmd.log
timeout 30 sh -c 'until sinfo --noheader --states idle | grep -q idle; do sleep 0.1; done' || { cat /run/*.log >&2; exit 1; }
"${@:2}"
