"""Holds our PSP packets to Scapy's implementation, both ways.

    python3 tests/compat/scapy_psp.py target/debug/metaroce

A relay sits between `metaroce ping` and a server. It opens each packet with the logged keys, and
passes on only one that Scapy has sealed, with another header and IV. So an echo comes back only if
each implementation reads the other. `metaroce check` then reads both kinds from a capture.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from scapy.contrib.psp import PSP
from scapy.layers.inet import IP, UDP
from scapy.utils import wrpcap

SERVER, CLIENT, RELAY = (f"127.77.{os.getpid() % 256}.{host}" for host in (1, 2, 3))
PORT = 2766
ECHOES = 5


def reseal(datagram, log):
    packet = PSP(datagram)
    keys = dict(line.split() for line in log.read_text().splitlines())
    key = bytes.fromhex(keys[f"{packet.spi:08x}"])
    packet.decrypt(key)
    contents = bytes(packet.data)
    iv = (int.from_bytes(packet.iv, "big") + 2**40).to_bytes(8, "big")
    clear_words = min(3, len(contents) // 4)
    packet = PSP(nexthdr=253, cryptoffset=clear_words, sample=1, spi=packet.spi, iv=iv)
    packet.data = contents
    packet.encrypt(key)
    return bytes(packet)


def relay(sock, ping, log):
    """Returns the frames that came, and those that left."""
    came, left = [], []
    while ping.poll() is None:
        try:
            datagram, (source, _) = sock.recvfrom(65536)
        except TimeoutError:
            continue
        to = CLIENT if source == SERVER else SERVER
        passed = datagram if datagram.startswith(b"MRKX") else reseal(datagram, log)
        sock.sendto(passed, (to, PORT))
        for frames, payload in ((came, datagram), (left, passed)):
            frames.append(IP(src=source, dst=to) / UDP(sport=50000, dport=PORT) / payload)
    return came, left


def main(metaroce, folder):
    key, log, capture = (folder / name for name in ("key", "log", "pcap"))
    subprocess.run([metaroce, "keygen", key], check=True, stdout=subprocess.DEVNULL)
    os.environ.update(METAROCE_KEY_FILE=str(key), METAROCE_KEYLOG=str(log))
    sock = socket.socket(type=socket.SOCK_DGRAM)
    sock.bind((RELAY, PORT))
    sock.settimeout(0.05)
    serve = [metaroce, "perf", "serve", "--listen", f"{SERVER}:0", "--planes", SERVER]
    ask = [metaroce, "ping", RELAY, "--planes", CLIENT, "--json", "--count", str(ECHOES)]
    ask += ["--interval", "50ms", "--timeout", "10s"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            ping = subprocess.Popen(ask, stdout=subprocess.PIPE)
            captures = relay(sock, ping, log)
        finally:
            server.kill()
    assert json.load(ping.stdout)["planes"][0]["received"] == ECHOES
    for frames in captures:
        wrpcap(str(capture), frames)
        report = json.loads(subprocess.check_output([metaroce, "check", "--json", capture]))
        assert report["opened"] == len(frames) - report["handshakes"] >= 2 * ECHOES, report
        assert report["violations"] == 0, report
    print(f"Scapy opened {report['opened']} packets of ours, and we opened as many of its own")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
