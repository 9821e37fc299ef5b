//! What the sockets have done and lost.

/// Declares a struct of counters that can be listed by name.
macro_rules! counters {
    ($(#[$about:meta])* $counters:ident: $($(#[$doc:meta])* $name:ident,)*) => {
        $(#[$about])*
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct $counters {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl $counters {
            /// Each counter's name and value.
            pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($name), self.$name)),*].into_iter()
            }
        }
    };
}
pub(crate) use counters;

counters! {
    /// Totals over all of a device's sockets. A failed send loses one train, and counts once.
    SocketCounters:
    /// System calls that sent, or tried to.
    send_calls,
    /// System calls that received something.
    receive_calls,
    /// Sends of datagrams above the route's MTU.
    send_mtu_errors,
    /// Sends for which the kernel had no memory.
    send_no_buffer_errors,
    /// Sends that a firewall or a full connection-tracking table refused.
    send_denied_errors,
    /// Sends with no route, or on a link that was down.
    send_unreachable_errors,
    /// Sends that failed for another reason.
    send_other_errors,
    /// Receives that failed.
    receive_errors,
    /// Planes on which the kernel refused GSO, so that it was turned off.
    gso_fallbacks,
    /// Entropy values that share a socket because their own could not be opened.
    shared_sources,
    /// Trains that waited for room in a send buffer.
    backlogged_trains,
    /// Trains dropped because the backlog was full too.
    dropped_trains,
    /// Received buffers dropped because they were cut short.
    truncated,
    /// Buffers that the kernel dropped, mostly because a receive buffer was full.
    receive_buffer_drops,
}

impl SocketCounters {
    pub(super) fn count_send_error(&mut self, error: &std::io::Error) {
        use libc::*;
        *match error.raw_os_error() {
            Some(EMSGSIZE) => &mut self.send_mtu_errors,
            Some(ENOBUFS | ENOMEM) => &mut self.send_no_buffer_errors,
            Some(EPERM | EACCES) => &mut self.send_denied_errors,
            Some(
                ENETUNREACH | EHOSTUNREACH | ENETDOWN | EHOSTDOWN | ENODEV | ECONNREFUSED
                | EADDRNOTAVAIL | EAFNOSUPPORT,
            ) => &mut self.send_unreachable_errors,
            _ => &mut self.send_other_errors,
        } += 1;
    }
}
