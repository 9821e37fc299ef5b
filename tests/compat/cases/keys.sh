# The same programs with a key, and with keys that do not match.
needs rping ibv_rc_pingpong ibv_ud_pingpong
for name in one other; do
    [[ -e $SCRATCH/$name.key ]] || metaroce keygen "$SCRATCH/$name.key" >/dev/null
done
key='METAROCE_KEY_FILE=$SCRATCH/one.key' other_key='METAROCE_KEY_FILE=$SCRATCH/other.key'

# The log shows that keys were made.
pair 'ibv_rc_pingpong with a key' "$key ibv_rc_pingpong -n 20 -s 50000 -p \$PORT" \
    "$key METAROCE_KEYLOG=\$REPORTS.keys ibv_rc_pingpong -n 20 -s 50000 -p \$PORT \$SERVER &&
    [ -s \$REPORTS.keys ]"
pair 'ibv_ud_pingpong with a key' "$key ibv_ud_pingpong -n 20 -p \$PORT" \
    "$key ibv_ud_pingpong -n 20 -p \$PORT \$SERVER"
pair 'rping with a key' "$key rping -s -a \$SERVER -p \$PORT -V -C 20" \
    "$key rping -c -a \$SERVER -p \$PORT -V -C 20"

# refused SERVER_KEY WORDS CLIENT_KEY WORDS: each side must say its words.
refused() {
    local says='>$REPORTS.$$ 2>&1 & until grep -qs "$words" $REPORTS.$$; do sleep 0.05; done; sleep 1; kill $! || true'
    pair "rdma_cm with a client that $2" "words='$2'; $1 rping -s -a \$SERVER -p \$PORT $says" \
        "words='$4'; $3 rping -c -a \$SERVER -p \$PORT $says"
}

if [[ $WHERE == loopback ]]; then
    refused "$key" 'has another key' "$other_key" 'has another key'
    refused "$key" 'has no key' '' 'has a key'
    refused '' 'has a key' "$key" 'has no key'
fi
