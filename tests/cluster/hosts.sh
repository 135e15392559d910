#!/usr/bin/env bash
# Usage: hosts.sh FOLDER MPIRUN ARGUMENT...
# Runs mpirun on a cluster of network namespaces: a head, and the hosts alder, birch and cedar.
# Birch is cut off once FOLDER/cut exists. FOLDER/gone then appears when no rank is left.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

case $1 in
  --agent) # Takes the place of ssh.
    exec ip netns exec "$2" unshare --uts bash -c "hostname $2; ${*:3}" ;;
  --inside) shift ;;
  *) # Everything below is private to these namespaces, and goes with them.
    exec unshare --net --uts --mount --pid --mount-proc --kill-child "$0" --inside "$@" ;;
esac
folder=$1 mpirun=$2
shift 2

hostname head
# mpirun waits for a lost host's daemon until TCP gives up, which by default takes 15 minutes.
echo 3 >/proc/sys/net/ipv4/tcp_retries2
mount -t tmpfs none /run
cp "$0" /run/hosts.sh # mpirun splits its agent's path at spaces.
ip link set lo up
ip link add name switch type bridge
ip address add 10.9.0.1/24 dev switch
ip link set switch up
number=1
for host in alder birch cedar; do
  ip netns add $host
  ip link add name to-$host type veth peer name eth0 netns $host
  ip link set to-$host master switch up
  ip -n $host address add 10.9.0.$((++number))/24 dev eth0
  # As with Docker, each host also has one address that leads only to itself.
  ip -n $host link add name docker0 type bridge
  ip -n $host address add 172.17.0.1/16 dev docker0
  for link in lo eth0 docker0; do ip -n $host link set $link up; done
done

(
  until [[ -e $folder/cut ]]; do sleep 0.05; done
  ip link set to-birch down
  while grep -qsx troupe /proc/[0-9]*/comm; do sleep 0.05; done
  touch "$folder/gone"
) &

status=0
"$mpirun" --prtemca plm_ssh_agent "/run/hosts.sh --agent" --prtemca plm_ssh_no_tree_spawn 1 \
  --prtemca prte_if_include 10.9.0.0/24 --mca btl self,sm,tcp --mca btl_tcp_if_include eth0 \
  --mca mpi_yield_when_idle 1 --bind-to none "$@" || status=$?
[[ ! -e $folder/cut ]] || wait
exit $status
