-- A Wireshark dissector for Meta-RoCE 1.0. Numbers such as (8.2) are sections of the specification.
-- SPDX-License-Identifier: MIT OR Apache-2.0

local metaroce = Proto("metaroce", "Meta-RoCE")

local BASE_LEN, MCRC_LEN, VECTOR_LEN = 12, 4, 32
local SHORTEST = BASE_LEN + MCRC_LEN
-- The largest MTU behind the headers of a write with immediate.
local LONGEST = 8192 + 56

---------------------------------------------------------------------------------------------------
-- Names

local CONTROL_TYPES = { [0] = "Echo Request", [1] = "Echo Response" }

local HANDSHAKE_KINDS = { "Hello", "Response", "Refusal" }

local ECHO_STATES = {
    [0] = "OK",
    [1] = "No such queue pair",
    [3] = "No such tag",
    [4] = "Foreign source address",
    [5] = "Foreign destination address",
    [6] = "No such flow",
}

local IN_ORDER, OUT_OF_ORDER, HRNR, BRNR, NAK = 0x00, 0x01, 0x20, 0x40, 0x60
local STATUSES = {
    [IN_ORDER] = "ACK",
    [OUT_OF_ORDER] = "SACK",
    [NAK] = "NAK (flow unsupported)",
    [NAK + 1] = "NAK (invalid request)",
    [NAK + 2] = "NAK (address invalid)",
    [NAK + 3] = "NAK (operational error)",
}
for code = 0, 31 do
    STATUSES[HRNR + code], STATUSES[BRNR + code] = "HRNR", "BRNR"
end

-- Table 8.1: each opcode's name, and the headers that follow the base header.
local OPCODES = {
    [0xc0] = { "Send", "meth" },
    [0xc1] = { "Send Immediate Present", "meth", "imm" },
    [0xc2] = { "Write Immediate Present", "meth", "reth", "imm" },
    [0xc3] = { "Send Invalidate", "meth", "ieth" },
    [0xc4] = { "Send Last", "meth" },
    [0xc6] = { "Write", "meth", "reth" },
    [0xc7] = { "Write Immediate", "meth", "reth" },
    [0xcc] = { "Read", "meth", "reth" },
    [0xcd] = { "Read Immediate Present", "meth", "reth", "imm" },
    [0xcf] = { "Read Response", "meth" },
    [0xd0] = { "RNR-Cancel", "cancel" },
    [0xd1] = { "Acknowledgment", "ack" },
    [0xd2] = { "Atomic Ack", "meth", "atomic_ack" },
    [0xd4] = { "Fetch Add", "meth", "atomic" },
    [0xd5] = { "Compare Swap", "meth", "atomic" },
    [0xde] = { "Reliable Control", "meth", "control" },
    [0xdf] = { "Control", "control" },
    -- An extension: see docs/wire.md.
    [0x64] = { "Datagram", "datagram" },
    [0x65] = { "Datagram Immediate", "datagram", "imm" },
}
local OPCODE_NAMES = {}
for opcode, entry in pairs(OPCODES) do OPCODE_NAMES[opcode] = entry[1] end

---------------------------------------------------------------------------------------------------
-- Fields

local fields, experts = {}, {}

local function field(kind, name, label, ...)
    fields[name] = ProtoField[kind]("metaroce." .. name, label, ...)
end

field("uint8", "opcode", "Opcode", base.HEX, OPCODE_NAMES)
field("uint16", "version", "Version", base.DEC, nil, 0xf000)
field("uint16", "flow", "Flow", base.DEC, nil, 0x0fff)
field("uint32", "dst_qp", "Destination QP", base.HEX)
field("uint32", "src_qp", "Source QP", base.HEX)
field("uint16", "fsn", "FSN")
field("uint16", "una", "Oldest unacknowledged FSN")
field("uint8", "tag", "Tag")
field("bool", "ack_request", "Ack request (A)", 8, nil, 0x80)
field("bool", "retransmission", "Retransmission (R)", 8, nil, 0x40)
field("bool", "timeout", "Timeout (T)", 8, nil, 0x20)
field("uint8", "pad", "Padding length", base.DEC, nil, 0x0f)
field("uint16", "posn", "POSN")
field("uint16", "csn", "CSN")
field("uint16", "msn", "MSN")
field("uint32", "desired_gbps", "Desired rate (Gbit/s)")
field("uint32", "timestamp", "Timestamp")
field("uint64", "addr", "Virtual address", base.HEX)
field("uint32", "rkey", "R_Key", base.HEX)
field("uint32", "dma_len", "Message length")
field("uint32", "imm", "Immediate", base.HEX)
field("uint32", "invalidate", "R_Key to invalidate", base.HEX)
field("uint64", "atomic.swap_or_add", "Swap or add")
field("uint64", "atomic.compare", "Compare")
field("uint64", "atomic.original", "Original value")
field("uint8", "ack.cnp", "CE-marked packets", base.DEC, nil, 0x0f)
field("uint16", "ack.cumulative", "Cumulative FSN")
field("uint16", "ack.max", "Max FSN")
field("uint8", "ack.status", "Status", base.HEX, STATUSES)
field("uint32", "ack.backoff_us", "Backoff (microseconds)")
field("uint16", "ack.cdmsn", "CDMSN")
field("uint32", "ack.echo", "Echoed timestamp")
field("uint16", "ack.delivered", "Delivered FSN")
field("uint16", "ack.refused", "Refused FSN")
field("uint16", "active_ports", "Active ports", base.HEX)
field("uint16", "rate_gbps", "Rate hint (Gbit/s)")
field("uint16", "flows", "Supported flows")
field("uint16", "cancel.posted_csn", "Posted CSN")
field("uint16", "control.type", "Type", base.DEC, CONTROL_TYPES)
field("uint16", "control.id", "Identifier")
field("uint8", "echo.state", "Error state", base.DEC, ECHO_STATES)
field("uint32", "datagram.qkey", "Q_Key", base.HEX)
field("uint8", "datagram.pad", "Padding length", base.DEC, nil, 0x03)
field("bytes", "payload", "Payload")
field("uint32", "payload_len", "Payload length")
field("uint32", "mcrc", "mCRC", base.HEX)
field("bool", "mcrc.good", "mCRC is correct")
field("uint8", "psp.next_header", "Next header")
field("uint8", "psp.clear_words", "Words in the clear", base.DEC, nil, 0x3f)
field("uint8", "psp.version", "PSP version", base.DEC, nil, 0x3c)
field("uint32", "psp.spi", "SPI", base.HEX)
field("uint64", "psp.iv", "IV")
field("bytes", "psp.icv", "ICV")
field("uint8", "handshake", "Key exchange", base.DEC, HANDSHAKE_KINDS)
field("uint32", "train", "Packets in this datagram")

local function problem(name, group, severity, text)
    experts[name] = ProtoExpert.new(
        "metaroce.expert." .. name, text, expert.group[group], expert.severity[severity])
end

problem("retransmission", "SEQUENCE", "NOTE", "Retransmission")
problem("timeout", "SEQUENCE", "WARN", "Retransmission after a timeout")
problem("gap", "SEQUENCE", "NOTE", "Packets arrived out of order")
problem("rnr", "RESPONSE_CODE", "NOTE", "The receiver is not ready")
problem("nak", "RESPONSE_CODE", "WARN", "A packet was rejected")
problem("bad_mcrc", "CHECKSUM", "ERROR", "The mCRC is wrong")
problem("too_short", "MALFORMED", "ERROR", "The packet is too short for its opcode")
problem("foreign", "MALFORMED", "ERROR", "The opcode belongs to another transport")
problem("version", "MALFORMED", "ERROR", "The version is not supported")
problem("reserved_opcode", "PROTOCOL", "WARN", "The opcode is reserved")
problem("snapped", "UNDECODED", "NOTE", "The capture holds only part of the packet")

metaroce.fields, metaroce.experts = fields, experts

---------------------------------------------------------------------------------------------------
-- The mCRC (4.1), and trains

local band, bxor, rshift = bit.band, bit.bxor, bit.rshift

local CRC_TABLE = {}
for byte = 0, 255 do
    local crc = byte
    for _ = 1, 8 do crc = bxor(rshift(crc, 1), band(crc, 1) * 0xedb88320) end
    CRC_TABLE[byte] = crc
end
-- What the CRC register holds after any bytes and their own CRC.
local RESIDUE = bit.tobit(0xdebb20e3)

-- Whether the `len` bytes at `offset` end in their own mCRC, and the shortest prefix that does.
local function scan(bytes, offset, len)
    if offset + len > #bytes then return false end
    local crc, byte, shortest = -1, string.byte, nil
    for count = 1, len do
        crc = bxor(rshift(crc, 8), CRC_TABLE[band(bxor(crc, byte(bytes, offset + count)), 0xff)])
        if crc == RESIDUE and count >= SHORTEST then shortest = shortest or count end
    end
    return crc == RESIDUE, shortest
end

-- GSO and GRO join packets of one size, of which the last may be shorter. Only mCRCs show that size.
-- The second result is true for a lone packet that is intact.
local function segment_size(bytes, len)
    local sealed, first = scan(bytes, 0, #bytes)
    -- A lone packet may carry a whole packet as data, but its own mCRC is then right too.
    if sealed and #bytes == len then return len, true end
    if first and first <= LONGEST then return first end
    -- If the first packet is the damaged one, the second shows the size: it has the same QPs.
    local qps, at = bytes:sub(5, BASE_LEN), SHORTEST + 4
    for _ = 1, 8 do
        at = bytes:find(qps, at + 1, true)
        if not at or at - 5 > LONGEST then break end
        local size = at - 5
        if scan(bytes, size, math.min(size, len - size)) then return size end
    end
    return len
end

---------------------------------------------------------------------------------------------------
-- Headers
--
-- A header lists its fields as { name, offset, size }. Its `finish` adds what follows from them.
-- The packet `p` has the offsets `at` (the next header) and `stop` (the end of the payload), the
-- `values` of the fields so far, and the `words` of its summary.

local function say(p, format, ...)
    p.words[#p.words + 1] = format:format(...)
end

local function hex(uint64)
    return "0x" .. uint64:tohex():match("^0*(.+)$")
end

local function flag(p, name)
    p.tree:add_proto_expert_info(experts[name])
end

-- Flags what ends the dissection of a packet.
local function give_up(p, name, word)
    flag(p, name)
    say(p, "[%s]", word)
    p.failed = true
end

local function drop_padding(p, len)
    p.stop = p.stop - len
    if p.stop < p.at then give_up(p, "too_short", "Too short") end
end

local HEADERS = {}

local function read_header(p, name)
    local header = HEADERS[name]
    if p.failed then return end
    if p.at + header.len > p.stop then return give_up(p, "too_short", "Too short") end
    if p.at + header.len > p.tvb:len() then
        p.failed = true
        return
    end
    local tree = p.tree:add(p.tvb(p.at, header.len), header.title)
    for _, place in ipairs(header) do
        local range = p.tvb(p.at + place[2], place[3])
        tree:add(fields[place[1]], range)
        p.values[place[1]] = place[3] == 8 and range:uint64() or range:uint()
    end
    p.at = p.at + header.len
    header.finish(p, p.values, tree)
end

HEADERS.base = { -- 8.1
    title = "Base header", len = BASE_LEN,
    { "opcode", 0, 1 }, { "version", 2, 2 }, { "flow", 2, 2 }, { "dst_qp", 4, 4 }, { "src_qp", 8, 4 },
    finish = function(p, v)
        p.name = OPCODE_NAMES[v.opcode] or ("Opcode 0x%02x"):format(v.opcode)
        say(p, "QP=0x%06x>0x%06x Flow=%d", v.src_qp, v.dst_qp, v.flow % 0x1000)
        if rshift(v.opcode, 5) ~= 6 and not OPCODES[v.opcode] then
            return give_up(p, "foreign", "Another transport")
        end
        if v.version >= 0x1000 then return give_up(p, "version", "Another version") end
        if not OPCODES[v.opcode] then return give_up(p, "reserved_opcode", "Reserved") end
    end,
}

HEADERS.meth = { -- 8.2
    title = "METH", len = 20,
    { "fsn", 0, 2 }, { "una", 2, 2 }, { "tag", 4, 1 },
    { "ack_request", 5, 1 }, { "retransmission", 5, 1 }, { "timeout", 5, 1 }, { "pad", 5, 1 },
    { "posn", 6, 2 }, { "csn", 8, 2 }, { "msn", 10, 2 },
    { "desired_gbps", 12, 4 }, { "timestamp", 16, 4 },
    finish = function(p, v)
        local flags = v.pad
        say(p, "FSN=%d Tag=%d MSN=%d POSN=%d", v.fsn, v.tag, v.msn, v.posn)
        if band(flags, 0x80) ~= 0 then say(p, "[A]") end
        if band(flags, 0x40) ~= 0 then say(p, "[R]"); flag(p, "retransmission") end
        if band(flags, 0x20) ~= 0 then say(p, "[T]"); flag(p, "timeout") end
        drop_padding(p, band(flags, 0x0f))
    end,
}

HEADERS.datagram = {
    title = "Datagram header", len = 8,
    { "datagram.qkey", 0, 4 }, { "datagram.pad", 7, 1 },
    finish = function(p, v)
        say(p, "QKey=0x%08x", v["datagram.qkey"])
        drop_padding(p, band(v["datagram.pad"], 0x03))
    end,
}

HEADERS.reth = { -- 8.3
    title = "RETH", len = 16,
    { "addr", 0, 8 }, { "rkey", 8, 4 }, { "dma_len", 12, 4 },
    finish = function(p, v) say(p, "VA=%s Total=%d", hex(v.addr), v.dma_len) end,
}

HEADERS.imm = {
    title = "Immediate data", len = 4,
    { "imm", 0, 4 },
    finish = function(p, v) say(p, "Imm=0x%08x", v.imm) end,
}

HEADERS.ieth = { -- 8.8.4
    title = "IETH", len = 4,
    { "invalidate", 0, 4 },
    finish = function(p, v) say(p, "Invalidate=0x%08x", v.invalidate) end,
}

HEADERS.atomic = { -- 8.8.1
    title = "AtomicETH", len = 28,
    { "addr", 0, 8 }, { "rkey", 8, 4 }, { "atomic.swap_or_add", 12, 8 }, { "atomic.compare", 20, 8 },
    finish = function(p, v) say(p, "VA=%s", hex(v.addr)) end,
}

HEADERS.atomic_ack = { -- 8.8.2
    title = "AtomicAckETH", len = 8,
    { "atomic.original", 0, 8 },
    finish = function(p, v) say(p, "Original=%s", tostring(v["atomic.original"])) end,
}

-- Lists the FSNs that a bit vector names (8.5.9), and sums them up as runs. Absent bits are zero.
local function read_vector(p, tree, name, title)
    local len = math.min(VECTOR_LEN, math.min(p.stop, p.tvb:len()) - p.at)
    len = len - len % 4
    if len == 0 then return end
    tree = tree:add(p.tvb(p.at, len), title)
    local runs, first, last = {}, nil, nil
    for index = 0, len * 8 - 1 do
        local word = p.tvb(p.at + rshift(index, 5) * 4, 4)
        if band(rshift(word:uint(), index % 32), 1) == 1 then
            local fsn = (p.values["ack.cumulative"] + 1 + index) % 0x10000
            tree:add(fields[name], word, fsn)
            if last and fsn == last + 1 then
                runs[#runs] = ("%d-%d"):format(first, fsn)
            else
                first, runs[#runs + 1] = fsn, ("%d"):format(fsn)
            end
            last = fsn
        end
    end
    p.at = p.at + len
    if #runs == 0 then return end
    tree:append_text(": " .. table.concat(runs, ", "))
    say(p, "%s=%s%s", title, table.concat(runs, ",", 1, math.min(#runs, 4)), #runs > 4 and ",..." or "")
end

HEADERS.ack = { -- 8.5
    title = "Acknowledgment", len = 20,
    { "ack.cnp", 0, 1 }, { "tag", 1, 1 }, { "ack.cumulative", 2, 2 }, { "ack.max", 4, 2 },
    { "ack.status", 6, 1 }, { "ack.cdmsn", 8, 2 }, { "active_ports", 10, 2 }, { "ack.echo", 16, 4 },
    finish = function(p, v, tree)
        local status, marks = v["ack.status"], v["ack.cnp"] % 16
        local class, code = band(status, 0xe0), band(status, 0x1f)
        -- A flow NAK has the number of flows in place of the rate hint.
        tree:add(status == NAK and fields.flows or fields.rate_gbps, p.tvb(p.at - 6, 2))
        p.name = STATUSES[status] or ("NAK (status 0x%02x)"):format(status)
        say(p, "Cum=%d Max=%d Tag=%d CDMSN=%d", v["ack.cumulative"], v["ack.max"], v.tag, v["ack.cdmsn"])
        if marks > 0 then say(p, "CE=%d", marks) end
        if status == OUT_OF_ORDER then
            flag(p, "gap")
            read_vector(p, tree, "ack.delivered", "Delivered")
        elseif class == HRNR or class == BRNR then
            flag(p, "rnr")
            local backoff = code == 0 and 0 or bit.lshift(5, math.min(code, 15)) -- Table 8.4
            tree:add(fields["ack.backoff_us"], p.tvb(p.at - 14, 1), backoff):set_generated()
            say(p, "Backoff=%dus", backoff)
            if class == BRNR and p.stop - p.at >= VECTOR_LEN then
                read_vector(p, tree, "ack.delivered", "Delivered")
                read_vector(p, tree, "ack.refused", "Refused")
            end
        elseif status ~= IN_ORDER then
            flag(p, "nak")
        end
        -- Whatever else follows is ignored.
        p.at = p.stop
    end,
}

HEADERS.cancel = { -- 8.6
    title = "RNR-Cancel", len = 8,
    { "flows", 0, 1 }, { "tag", 1, 1 }, { "cancel.posted_csn", 2, 2 }, { "rate_gbps", 6, 2 },
    finish = function(p, v) say(p, "Tag=%d PostedCSN=%d", v.tag, v["cancel.posted_csn"]) end,
}

HEADERS.control = { -- 8.7
    title = "Control header", len = 8,
    { "control.type", 0, 2 }, { "control.id", 2, 2 }, { "timestamp", 4, 4 },
    finish = function(p, v)
        local echo = not v.fsn and CONTROL_TYPES[v["control.type"]]
        say(p, "Id=%d", v["control.id"])
        if not echo then return say(p, "Type=%d", v["control.type"]) end
        p.name = echo
        read_header(p, "echo")
    end,
}

HEADERS.echo = { -- 8.7.1
    title = "Echo header", len = 8,
    { "tag", 0, 1 }, { "echo.state", 1, 1 }, { "flows", 2, 2 }, { "active_ports", 6, 2 },
    finish = function(p, v)
        local state = v["echo.state"]
        if state ~= 0 then say(p, "[%s]", ECHO_STATES[state] or ("State %d"):format(state)) end
    end,
}

---------------------------------------------------------------------------------------------------
-- Packets and datagrams

local function read_payload(p)
    local len, captured = p.stop - p.at, math.min(p.stop, p.tvb:len()) - p.at
    if p.failed then return end
    if captured > 0 then p.tree:add(fields.payload, p.tvb(p.at, captured)) end
    p.tree:add(fields.payload_len, len):set_generated()
    if len > 0 then say(p, "Len=%d", len) end
end

-- Dissects the `len` bytes at `offset`, and returns their summary. `is_intact` may be nil.
local function read_packet(tvb, root, offset, len, is_intact)
    local captured = math.min(len, tvb:len() - offset)
    local tree = root:add(metaroce, tvb(offset, captured))
    local p = { tvb = tvb, tree = tree, at = offset, stop = offset + len - MCRC_LEN }
    p.name, p.values, p.words = "Packet", {}, {}
    read_header(p, "base")
    local headers = OPCODES[p.values.opcode] or {}
    for index = 2, #headers do read_header(p, headers[index]) end
    read_payload(p)
    if captured < len then
        give_up(p, "snapped", "Not all captured")
    elseif len >= SHORTEST then
        local mcrc = tvb(offset + len - MCRC_LEN, MCRC_LEN)
        tree:add_le(fields.mcrc, mcrc)
        if is_intact then
            local good = is_intact(offset, len)
            tree:add(fields["mcrc.good"], mcrc, good):set_generated()
            if not good then give_up(p, "bad_mcrc", "Bad mCRC") end
        end
    end
    local summary = p.name .. " " .. table.concat(p.words, " ")
    tree:append_text(", " .. summary)
    return summary, tree
end

-- With a key (docs/security.md), a datagram is a message of key exchange or holds PSP packets.
local PSP_LEN, ICV_LEN = 16, 16

local function is_psp(tvb)
    if tvb:len() < PSP_LEN or tvb:reported_len() < PSP_LEN + ICV_LEN then return false end
    local next_header, extension, _, flags = tvb:raw(0, 4):byte(1, 4)
    return (next_header == 253 or next_header == 59) and extension == 1 and band(flags, 3) == 1
end

-- The packets of a train differ only from the IV on.
local function psp_segment_size(tvb)
    local bytes = tvb:raw(0, tvb:len())
    local second = bytes:find(bytes:sub(1, 8), PSP_LEN + ICV_LEN + 1, true)
    return second and second - 1 or tvb:reported_len()
end

local function read_psp(tvb, root, offset, len)
    local captured = math.min(len, tvb:len() - offset)
    local tree = root:add(metaroce, tvb(offset, captured))
    if captured < PSP_LEN or len < PSP_LEN + ICV_LEN then return "...", tree end
    local spi, iv = tvb(offset + 4, 4), tvb(offset + 8, 8)
    tree:add(fields["psp.next_header"], tvb(offset, 1))
    tree:add(fields["psp.clear_words"], tvb(offset + 2, 1))
    tree:add(fields["psp.version"], tvb(offset + 3, 1))
    tree:add(fields["psp.spi"], spi)
    tree:add(fields["psp.iv"], iv)
    if captured == len then tree:add(fields["psp.icv"], tvb(offset + len - ICV_LEN, ICV_LEN)) end
    local summary = ("PSP SPI=0x%08x IV=%s Len=%d"):format(
        spi:uint(), tostring(iv:uint64()), len - PSP_LEN - ICV_LEN)
    tree:append_text(", " .. summary)
    return summary, tree
end

local function read_handshake(tvb, root)
    local tree = root:add(metaroce, tvb())
    tree:add(fields.handshake, tvb(5, 1))
    return "Key exchange: " .. (HANDSHAKE_KINDS[tvb(5, 1):uint()] or "unknown"), tree
end

function metaroce.dissector(tvb, pinfo, root)
    local captured, len = tvb:len(), tvb:reported_len()
    if captured == 0 then return 0 end
    local read, size, is_intact = read_packet, len, nil
    if captured >= 8 and tvb:raw(0, 4) == "MRKX" then
        read = read_handshake
    elseif is_psp(tvb) then
        read, size = read_psp, psp_segment_size(tvb)
    elseif metaroce.prefs.check_mcrc then
        local bytes, lone = tvb:raw(0, captured), nil
        size, lone = segment_size(bytes, len)
        is_intact = function(offset, count) return lone or (scan(bytes, offset, count)) end
    end
    local info, first = read(tvb, root, 0, size, is_intact)
    if size < len then
        local count, last = math.ceil(len / size), "..."
        first:add(fields.train, count):set_generated()
        for offset = size, captured - 1, size do
            last = read(tvb, root, offset, math.min(size, len - offset), is_intact)
        end
        info = ("[%d packets] %s | %s%s"):format(count, info, count > 2 and "... | " or "", last)
    end
    pinfo.cols.protocol = "Meta-RoCE"
    pinfo.cols.info = info
    return captured
end

local DEFAULT_PORTS = "2766-2893"
metaroce.prefs.ports = Pref.range("UDP ports", DEFAULT_PORTS, "The ports that devices listen on", 65535)
metaroce.prefs.check_mcrc = Pref.bool("Check the mCRC", true,
    "Also needed to split the datagrams that GSO or GRO has joined. Large captures load faster without")

local udp = DissectorTable.get("udp.port")
udp:add(DEFAULT_PORTS, metaroce)

function metaroce.prefs_changed()
    udp:remove_all(metaroce)
    if metaroce.prefs.ports ~= "" then udp:add(metaroce.prefs.ports, metaroce) end
end
