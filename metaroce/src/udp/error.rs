//! Why a device's sockets could not be opened.

use std::io;
use std::net::{IpAddr, SocketAddr};

/// Why a plane could not be found, or its sockets opened.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// The address is a wildcard, multicast or broadcast address.
    #[error(
        "{0} does not name one interface; give a unicast address of this host, such as 127.0.0.1"
    )]
    NotUnicast(IpAddr),
    /// No interface has the address.
    #[error(
        "{0} is not a usable address of this host; give one that `ip address` lists and does not call tentative"
    )]
    NotLocal(IpAddr),
    /// The text is neither an address nor an interface's name.
    #[error(
        "{0:?} is neither an IP address nor an interface of this host; give one that `ip address` lists"
    )]
    UnknownInterface(String),
    /// The interface has no IP address.
    #[error("interface {0} has no IP address; give it one, or choose another interface")]
    NoAddress(String),
    /// A prefix, a subnet or a list with exclusions comes to no plane.
    #[error(
        "{0:?} matches no interface with an address; see `ip address` for those that there are"
    )]
    NoMatch(String),
    /// There are no planes, or more than sixteen.
    #[error("{0} planes were given; list 1 to 16 addresses or interfaces, separated by commas")]
    PlaneCount(usize),
    /// Two planes have the same address.
    #[error("{0} is given twice; list each plane once")]
    DuplicatePlane(IpAddr),
    /// The range of UDP ports is empty or starts at zero.
    #[error("{first}-{last} is not a range of UDP ports; give one within 1-65535, lowest first")]
    PortRange {
        /// The start of the range.
        first: u16,
        /// The end of the range.
        last: u16,
    },
    /// No UDP port of the range is free on all planes.
    #[error("{} in use on {addr}; stop the program that `ss -ulpn` shows there, or choose another port or address", ports_are(*.first, *.last))]
    PortsBusy {
        /// The address on which the last port was busy.
        addr: IpAddr,
        /// The first port tried.
        first: u16,
        /// The last port tried.
        last: u16,
    },
    /// The system refused something else.
    #[error("cannot {action}: {error}{}", advice(.error))]
    System {
        /// What was being done.
        action: String,
        /// What the system said.
        error: io::Error,
    },
}

impl OpenError {
    /// Explains a failure to open a socket on `addr`.
    pub(super) fn bind(addr: IpAddr, udp_port: u16, error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::AddrNotAvailable => Self::NotLocal(addr),
            _ => Self::system(
                format!("bind a UDP socket to {}", SocketAddr::new(addr, udp_port)),
                error,
            ),
        }
    }

    pub(super) fn system(action: impl Into<String>, error: impl Into<io::Error>) -> Self {
        Self::System { action: action.into(), error: error.into() }
    }
}

fn ports_are(first: u16, last: u16) -> String {
    if first == last {
        format!("UDP port {first} is")
    } else {
        format!("UDP ports {first}-{last} are all")
    }
}

fn advice(error: &io::Error) -> &'static str {
    match error.raw_os_error() {
        Some(libc::EMFILE) => "; raise the limit with `ulimit -n`",
        Some(libc::EACCES) => {
            "; choose a port above 1023, and check that this program may use the network"
        }
        _ => "",
    }
}
