//! The most that an engine accepts. A request beyond a limit is refused with [`Error::Limit`].

use super::Error;

/// Ports, that is planes, on a device (7.5).
pub const MAX_PORTS: usize = crate::wire::PortSet::CAPACITY;
/// Port pairs of a queue pair: every port wired to every port.
pub const MAX_PORT_PAIRS: usize = MAX_PORTS * MAX_PORTS;
/// Flows in each direction of a queue pair.
pub const MAX_FLOWS: usize = crate::wire::Bits256::LEN;
/// Queue pairs on a device.
pub const MAX_QPS: usize = 65_000;
/// Memory regions on a device. More would make some key too easy to guess.
pub const MAX_REGIONS: usize = 1 << 20;
/// Memory windows on a device, each of which takes 256 keys.
pub const MAX_WINDOWS: usize = 1 << 16;
/// Work requests on one send, receive or shared receive queue.
pub const MAX_QUEUE_DEPTH: usize = 1 << 20;
/// Entries in a completion queue.
pub const MAX_CQ_DEPTH: usize = 1 << 24;
/// Scatter/gather entries in a work request.
pub const MAX_SGE: usize = 32;
/// Messages of one tag that are under way at once. Later ones wait their turn; none is refused.
pub const MESSAGE_WINDOW: u16 = 4096;
/// Asynchronous events kept until they are read. Further ones are counted.
pub const MAX_EVENTS: usize = 1 << 17;
/// Bytes in one train, which is what one GSO send can carry.
pub const MAX_TRAIN_BYTES: usize = 65_000;
/// Payload bytes in an echo request.
pub const MAX_ECHO_PAYLOAD: usize = 9000;

pub(crate) fn check(what: &'static str, asked: usize, limit: usize) -> Result<(), Error> {
    if asked > limit {
        return Err(Error::Limit { what, asked, limit });
    }
    Ok(())
}
