# Programs that connect through librdmacm.
needs rping ucmatose udaddy rdma_server rdma_client ib_write_bw cc

pair "rping -V" "$tidily "'rping -s -a $SERVER -p $PORT -V -C 50 -S 9000' \
    "$tidily "'rping -c -a $SERVER -p $PORT -V -C 50 -S 9000'
pair "rping -V -q" 'rping -s -a 0.0.0.0 -p $PORT -V -q -C 10' 'rping -c -a $SERVER -p $PORT -V -q -C 10'
pair "ucmatose" 'ucmatose -p $PORT' 'ucmatose -s $SERVER -p $PORT'
pair "ucmatose -c 50 -m" 'ucmatose -p $PORT -c 50 -m' 'ucmatose -s $SERVER -p $PORT -c 50 -m'
pair "rdma_server, rdma_client" 'rdma_server -p $PORT' 'rdma_client -s $SERVER -p $PORT'

for program in ib_{send,write,read,atomic}_{bw,lat} "ib_write_bw -q 4" "ib_send_bw -b"; do
    pair "$program -R" "$program -R -F -n 100 -p \$PORT" "$program -R -F -n 100 -p \$PORT \$SERVER"
done

compile cm_cases "$HERE/programs/cm_cases.c" -lrdmacm -libverbs
if [[ $WHERE == loopback ]]; then
    for name in life-cycle own-qp datagrams rejections misuse crowd trickle cancelled killed-peer \
        stopped-peer breakpoint longest-backlog behind-nat few-files; do
        meanwhile solo "rdma_cm $name" "cm_cases $name"
    done
fi

if [[ $WHERE == lab ]]; then
    solo 'rdma_cm any-address' 'cm_cases any-address'

    # Its port is fixed, so it needs a network of its own.
    pair_after 0 udaddy udaddy 'until metaroce-lab on h1 ss -Hlun | grep -q :7174; do sleep 0.05; done; udaddy -s $SERVER'

    # A full pipe holds the client up for longer than the ten seconds after which a silent peer
    # counts as dead. The remaining pings and the disconnection then run with the plane still cut.
    pair "rping -V, with the set-up plane cut" 'rping -s -a $SERVER -p $PORT -V -S 4000' '
        rping -c -a $SERVER -p $PORT -V -v -S 4000 -C 300 | {
            read -r first && metaroce-lab fault p0 silent && sleep 12 &&
                [ "$(grep -c "ping data")" = 299 ]
        }
        status=$?; metaroce-lab fault p0 heal; exit $status'
fi
