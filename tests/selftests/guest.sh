#!/bin/sh
# In the guest: set the machine up, and run the tests that are named, with commas between them.
set -eu

# Busybox's shell would run its own `ip` and `ping`, whatever PATH says.
ln -sf /tools/dash /bin/sh
mkdir -p /boot /etc /mnt /run/netns /var
ln -s /run /var/run
cp config "/boot/config-$(uname -r)"
mount -t tracefs tracefs /sys/kernel/tracing
mount -t debugfs debugfs /sys/kernel/debug
mount -t cgroup2 cgroup2 /sys/fs/cgroup
while read -r module; do insmod "$module"; done <modules
ip link set lo up

./test_progs --allow "$1" || true
echo '#end'
