# UCX, libfabric, Open MPI and NCCL over IPv4. They open ports on every address and skip loopback
# interfaces, so they run only in the lab.
[[ $WHERE == lab ]] || return 0
needs ucx_perftest fi_pingpong mpirun nm

for transports in rc_v ud_v; do
    ucx="UCX_TLS=$transports ucx_perftest -p \$PORT"
    pair "UCX $transports" "$ucx" "$ucx \$SERVER -t tag_bw -s 100000 -n 50 -w 2"
done

pair 'libfabric msg' 'fi_pingpong -p verbs -e msg -c -I 5 -B $PORT' \
    'fi_pingpong -p verbs -e msg -c -I 5 -P $PORT $SERVER'

# With neither shared memory nor TCP, payload has no way but the verbs device.
mpi='mpirun --allow-run-as-root --oversubscribe -n 2 --mca btl self'
sums='/usr/bin/python3 "$HERE/programs/mpi_sums.py"'
solo 'Open MPI over UCX' \
    "UCX_TLS=rc_v,self $mpi --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any $sums"

if [[ NCCL =~ $PATTERN ]]; then
    [[ -e libnccl.so.2 ]] || die "LIBNCCL does not name libnccl.so.2; see .ci/run"
    compile nccl_transport "$HERE/programs/nccl_transport.c" -libverbs
    table=$(nm libnccl.so.2 | awk '$3 == "ncclNetIb" { print $1 }')
    solo NCCL "NCCL_SOCKET_IFNAME=p0 nccl_transport ./libnccl.so.2 $table"
fi
