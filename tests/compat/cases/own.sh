# Our own C programs, and the loading of the library.
needs cc nm unshare
for program in one_process two_processes processes placement windows files; do
    compile $program "$HERE/programs/$program.c" -libverbs
done

# two TEST [REMARK]
two() {
    pair "two_processes $*" "two_processes $1 \$PORT" "two_processes $1 \$PORT \$SERVER"
}

two crowd
# The order of completions is promised only without reordering, so this keeps to one plane.
one_plane='METAROCE_PLANES=${METAROCE_PLANES%%,*}'
pair 'two_processes order' "$one_plane two_processes order \$PORT" \
    "$one_plane two_processes order \$PORT \$SERVER"
two late
if [[ $WHERE == lab ]]; then
    # ibv_rc_pingpong exchanges one address, and its payload must still cross the second plane.
    sent="awk '\$1 == \"p1:\" { print \$10 }' /proc/net/dev"
    pair 'every plane is used' 'ibv_rc_pingpong -n 20 -s 500000 -p $PORT' \
        "before=\$($sent) && ibv_rc_pingpong -n 20 -s 500000 -p \$PORT \$SERVER &&
        [ \$((\$($sent) - before)) -gt 1000000 ]"
    # Loss reorders packets, and takes some of the last acks.
    for plane in p0 p1; do metaroce-lab fault $plane loss=3; done
    for test in sizes leave vanish overlap; do two $test with loss; done
    for plane in p0 p1; do metaroce-lab fault $plane heal; done
    return
fi

for test in sizes leave vanish; do two $test; done
for test in refusals slots leftovers shared_limit events extended tags reported reregistration \
    late_faults newer_calls; do
    solo "one_process $test" "one_process $test"
done
for test in breakpoint absent; do meanwhile solo "processes $test" "processes $test"; done
for test in forks preforked interrupted cancelled busy_exit; do solo "processes $test" "processes $test"; done
for test in whole_words rising long_send bad_key; do solo "placement $test" "placement $test"; done
for test in first_type second_type built resize; do solo "windows $test" "windows $test"; done

# alone NAME COMMAND: runs in a network namespace of its own, where nothing else has a port.
alone() {
    export COMMAND=$2
    solo "$1" 'unshare -rn sh -c "ip link set lo up && $COMMAND"'
}
alone 'processes ranks' 'processes ranks'
alone 'one_process narrow_route' \
    'ip route replace local 127.0.0.1 dev lo table local mtu 1500 && one_process narrow_route'
alone 'the UDP port can be chosen' "METAROCE_UDP_PORT=4791 METAROCE_SHARE_ADDRESS=0 files own_port"
solo 'files under /sys' 'METAROCE_PLANES=127.0.0.1,127.0.0.2 files tree &&
    [ "$(ls /sys/class/infiniband)" = metaroce0 ] && grep -q ACTIVE /sys/class/infiniband/*/ports/1/state'
compile sanitized "$HERE/programs/one_process.c" -fsanitize=address -libverbs
solo 'a program built with AddressSanitizer' 'ASAN_OPTIONS=detect_leaks=0 sanitized slots'
solo 'one_process tidy' "$tidily one_process tidy"
solo 'one_process vectors' 'METAROCE_PLANES=127.0.0.1,127.0.0.2 one_process vectors'
solo 'a refusal names the field' \
    'log=$(METAROCE_LOG=warn one_process refusals 2>&1) && echo "$log" | grep "modify_qp.*path_mtu"'
solo 'an unreachable peer names the setting' \
    'log=$(one_process unreachable 2>&1) && echo "$log" | grep METAROCE_PLANES'
solo 'a namespace with one oddly named interface' \
    'unshare -rn sh -c "ip link set lo name odd.0 up && METAROCE_PLANES=odd.0 one_process slots"'

# Every symbol of the system's libraries and of the newest release's. Private ones have no version.
export system_libraries="$(cc -print-file-name=libibverbs.so) $(cc -print-file-name=librdmacm.so)"
solo 'symbol versions' 'symbols() { nm -D --defined-only "$@" | sed -n "s/@@IBVERBS_PRIVATE.*//; s/.* [BDRT] //p"; }
    symbols libmetaroce_capi.so | sort >ours && symbols $system_libraries | grep -v "[^@]@[^@]" >theirs &&
    [ -s theirs ] && ! grep -hv "^#" theirs "$HERE/newest-symbols" | sort -u | comm -23 - ours | grep .'
