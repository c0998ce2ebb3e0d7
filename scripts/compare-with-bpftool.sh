#!/bin/sh
# The part of check-arm64 that runs in the guest, on the folders objects/ and packets/.
set -u

# Prints what each program of a freshly loaded object does with each packet. Fails if it does not load.
observe() {
    # The name is the same on both sides, since maps of variables are called after the file.
    cp "$1" /tmp/subject.o
    rm -rf /sys/fs/bpf/* 2>/dev/null
    bpftool prog loadall /tmp/subject.o /sys/fs/bpf/programs 2>/tmp/log || return
    for program in /sys/fs/bpf/programs/*; do
        bpftool prog show pinned "$program" 2>/dev/null | grep -Eq '^[0-9]+: (xdp|sched_cls|sched_act) ' || continue
        for packet in packets/*; do
            : >/tmp/packet
            verdict=$(bpftool prog run pinned "$program" data_in "$packet" data_out /tmp/packet 2>&1)
            echo "${program##*/} $packet: ${verdict%%,*} $(xxd -p -c 256 /tmp/packet)"
        done
    done
}

loaded=0 runs=0 failed=0
for folder in objects/*; do
    observe "$folder/original" >/tmp/before || continue
    for output in "$folder"/speed "$folder"/size; do
        [ -e "$output" ] || continue
        if ! observe "$output" >/tmp/after; then
            echo "FAILED: $output does not load"
            tail -n 20 /tmp/log
            failed=$((failed + 1))
        elif ! diff /tmp/before /tmp/after; then
            echo "FAILED: $output behaves differently"
            failed=$((failed + 1))
        else
            loaded=$((loaded + 1)) runs=$((runs + $(grep -c 'Return value' /tmp/after)))
        fi
    done
done
echo "$(uname -rm): $loaded outputs loaded and agreed in $runs runs, and $failed did not"
[ "$failed" = 0 ] && [ "$runs" -gt 0 ]
