//! A queue of events with a descriptor that a program can poll.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Once;

use parking_lot::{Condvar, Mutex};
use socket2::{Domain, Socket, Type};

use crate::error::{Refusal, Result};
use crate::process::{self, Global};

/// Its descriptor holds one byte exactly while the queue has an item.
///
/// A socket, unlike an eventfd, can be waited on without consuming and drained without blocking,
/// whichever mode the program has put it in.
pub(crate) struct Mailbox<T> {
    items: Mutex<VecDeque<T>>,
    ends: Ends,
}

impl<T> Mailbox<T> {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self { items: Mutex::default(), ends: Ends::new()? })
    }

    pub(crate) fn fd(&self) -> c_int {
        self.ends.reader.as_raw_fd()
    }

    pub(crate) fn push(&self, item: T) {
        let mut items = self.items.lock();
        if items.is_empty() {
            // It fails only if the program has closed the descriptor, and then nobody listens.
            let _ = self.ends.writer.send_with_flags(&[0], libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
        }
        items.push_back(item);
    }

    /// The oldest item. `taken` is called on it under the lock, so that a concurrent
    /// [`retain`](Self::retain) finds it either still queued or already noted.
    ///
    /// If there is none, it returns [`Refusal::wait_on`], so that the entry point blocks on the
    /// descriptor and tries again.
    pub(crate) fn take(&self, taken: impl Fn(&T)) -> Result<T> {
        self.change(|items| items.pop_front().inspect(taken))
            .ok_or_else(|| Refusal::wait_on(self.fd()))
    }

    pub(crate) fn retain(&self, keep: impl FnMut(&T) -> bool) {
        self.change(|items| items.retain(keep));
    }

    /// Looks at the items, or removes some.
    pub(crate) fn change<R>(&self, remove: impl FnOnce(&mut VecDeque<T>) -> R) -> R {
        let mut items = self.items.lock();
        let had_items = !items.is_empty();
        let result = remove(&mut items);
        if had_items && items.is_empty() {
            let _ =
                self.ends.reader.recv_with_flags(&mut [MaybeUninit::uninit()], libc::MSG_DONTWAIT);
        }
        result
    }
}

/// A pair of sockets that is private to each process. Were it shared after a fork, as a server's
/// workers would share that of a context that they inherit, each would take the others' bytes.
struct Ends {
    reader: Socket,
    writer: Socket,
}

/// The descriptor numbers of each pair, and the inodes of its sockets.
type Descriptors = BTreeMap<[RawFd; 2], [Option<libc::ino_t>; 2]>;

static OPEN: Global<Descriptors> = Global::new(BTreeMap::new());

impl Ends {
    fn new() -> Result<Self> {
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| {
            // Its fork handler must be registered before ours, since they run in the child in that
            // order.
            process::init();
            // SAFETY: the handler takes no arguments, and the library is never unloaded.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        });
        let (reader, writer) = Socket::pair(Domain::UNIX, Type::STREAM, None)?;
        let ends = Self { reader, writer };
        OPEN.with(|open| open.insert(ends.descriptors(), ends.descriptors().map(inode)));
        Ok(ends)
    }

    fn descriptors(&self) -> [RawFd; 2] {
        [self.reader.as_raw_fd(), self.writer.as_raw_fd()]
    }
}

impl Drop for Ends {
    fn drop(&mut self) {
        OPEN.with(|open| open.remove(&self.descriptors()));
    }
}

extern "C" fn in_child() {
    OPEN.with(renew);
}

/// Puts new sockets behind the numbers that the program knows, in the mode that it chose.
fn renew(open: &mut Descriptors) {
    for (numbers, inodes) in open {
        // A daemon may have closed what it inherited, and given the numbers to other files.
        if numbers.map(inode) == *inodes
            && let Ok(pair) = Socket::pair(Domain::UNIX, Type::STREAM, None)
        {
            for (new, &number) in <[Socket; 2]>::from(pair).iter().zip(numbers) {
                // SAFETY: `number` belongs to a mailbox, and the child has no other thread yet.
                unsafe {
                    libc::fcntl(new.as_raw_fd(), libc::F_SETFL, libc::fcntl(number, libc::F_GETFL));
                    libc::dup3(new.as_raw_fd(), number, libc::O_CLOEXEC);
                }
            }
            *inodes = numbers.map(inode);
        }
    }
}

fn inode(number: RawFd) -> Option<libc::ino_t> {
    let mut status = MaybeUninit::uninit();
    // SAFETY: `status` is read only if the call has filled it.
    unsafe { (libc::fstat(number, status.as_mut_ptr()) == 0).then(|| status.assume_init().st_ino) }
}

/// Counts the events about an object that the program has taken and not yet acknowledged. They
/// point to the object, so its destruction waits for them.
#[derive(Default)]
pub(crate) struct Unacknowledged {
    count: Mutex<u32>,
    none: Condvar,
}

impl Unacknowledged {
    pub(crate) fn add(&self) {
        let mut count = self.count.lock();
        *count = count.saturating_add(1);
    }

    pub(crate) fn acknowledge(&self, events: u32) {
        let mut count = self.count.lock();
        *count = count.saturating_sub(events);
        self.none.notify_all();
    }

    pub(crate) fn wait(&self) {
        self.none.wait_while(&mut self.count.lock(), |count| *count > 0);
    }
}
