//! Completion queues.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::{self, Poll, Waker};
use std::time::Duration;

use metaroce::device::Ticket;
use metaroce::proto::{Engine, Notification};

use crate::context::deadline;
use crate::{Context, CqId, Result, Wc};

/// How many completions in a row are awaited before other tasks get a turn.
const BEFORE_YIELD: u8 = 64;

/// A completion queue. Clones refer to the same queue, and each completion goes to one caller.
///
/// Poll it, block on it, await it, use it as a `Stream` that never ends, or get a
/// [descriptor](crate::CqFd) for it.
///
/// ```
/// # use metaroce_verbs::*;
/// # let context = Context::loopback()?;
/// # let (pd, cq) = (context.alloc_pd(), context.create_cq(16)?);
/// # let qp = pd.create_qp(&QpInitAttr::new(&cq, &cq))?;
/// # qp.handshake(&qp.endpoint(), Mtu::Mtu4096)?;
/// // `qp` is connected to itself, and completes on `cq`.
/// qp.post_recv(RecvWr::new(1, BytesMut::zeroed(64)))?;
/// assert!(cq.poll().is_none());
/// qp.post_send(SendWr::send(2, b"hello").unsignaled())?;
///
/// let wc = cq.wait().ok()?;
/// assert_eq!((wc.wr_id, wc.opcode, wc.byte_len), (1, WcOpcode::Recv, 5));
/// let buffer: BytesMut = wc.sg_list.into_buffer().unwrap();
/// qp.post_recv(RecvWr::new(3, buffer))?;
/// # Ok::<(), metaroce_verbs::Error>(())
/// ```
#[derive(Debug)]
pub struct Cq {
    handle: Arc<Handle>,
    /// The registration of the task that waits on this clone. Each clone has its own.
    ticket: Option<Ticket>,
}

#[derive(Debug)]
struct Handle {
    context: Context,
    id: CqId,
    /// The completions that tasks have taken since one of them last had to wait.
    streak: AtomicU8,
}

impl Cq {
    pub(crate) fn new(context: &Context, cqe: usize) -> Result<Self> {
        let id = context.device.with(|engine, _| engine.create_cq(cqe))?;
        let handle = Handle { context: context.clone(), id, streak: AtomicU8::new(0) };
        Ok(Self { handle: Arc::new(handle), ticket: None })
    }

    /// For a queue that serves one connection: makes a wait report the failure of that connection,
    /// even if it has no work to flush.
    pub(crate) fn report_idle_failure(&self) {
        self.context().device.with(|engine, _| engine.want_failure_report(self.id()));
    }

    pub(crate) fn signal(&self) -> Notification {
        Notification::Completion(self.id())
    }

    /// What [`Event::CqErr`](crate::Event::CqErr) calls it.
    pub fn id(&self) -> CqId {
        self.handle.id
    }

    /// The device that it belongs to.
    pub fn context(&self) -> &Context {
        &self.handle.context
    }

    /// Gives it room for `cqe` completions, if it holds no more than that.
    #[doc(alias = "ibv_resize_cq")]
    pub fn resize_cq(&self, cqe: usize) -> Result<()> {
        Ok(self.handle.context.device.with(|engine, _| engine.resize_cq(self.handle.id, cqe))?)
    }

    /// The equivalent of `ibv_req_notify_cq`. Its first poll arms the queue, and its waker is
    /// called when the next completion arrives, whatever the queue holds already. It takes no
    /// completion, and is ready whenever it is polled a second time.
    #[doc(hidden)] // For the C library.
    pub fn next_arrival(&self) -> impl Future<Output = ()> + use<> {
        let (cq, mut armed) = (self.clone(), false);
        let woken = move |_: &mut Engine| std::mem::replace(&mut armed, true).then_some(());
        async move { cq.context().device.wait_async(cq.signal(), woken).await }
    }

    /// Drops the completions of one tag, as verbs does when that is destroyed or reset.
    #[doc(hidden)]
    pub fn purge(&self, qp_num: crate::QpNum, tag: crate::Tag) {
        self.handle.context.device.with(|engine, _| engine.purge_cq(self.handle.id, qp_num, tag));
    }

    fn take(&self) -> impl FnMut(&mut Engine) -> Option<Wc> + use<> {
        let id = self.handle.id;
        move |engine| engine.poll_completion(id)
    }

    /// What ends a wait: a completion, or the news that none will ever come.
    fn take_or_report_failure(&self) -> impl FnMut(&mut Engine) -> Option<Wc> + use<> {
        let id = self.id();
        move |engine| engine.poll_completion(id).or_else(|| engine.poll_failure_report(id))
    }

    /// The oldest completion, if there is one. Polling an empty queue runs the device for one
    /// short turn, so a loop around this has the lowest latency there is.
    #[inline]
    pub fn poll(&self) -> Option<Wc> {
        self.handle.context.device.poll(self.take())
    }

    /// Like [`poll`](Self::poll), but appends up to `num_entries` to `wcs` and says how many.
    #[doc(alias = "ibv_poll_cq")]
    pub fn poll_cq(&self, num_entries: usize, wcs: &mut Vec<Wc>) -> usize {
        let (before, mut take) = (wcs.len(), self.take());
        self.handle.context.device.poll(|engine| {
            wcs.extend(std::iter::from_fn(|| take(engine)).take(num_entries));
            (wcs.len() > before).then_some(())
        });
        wcs.len() - before
    }

    /// Blocks until there is a completion. It sleeps when no packets flow.
    ///
    /// If the queue is that of a [`Connection`](crate::Connection) which fails with nothing posted,
    /// one wait of any kind gets a completion with the cause, whose `wr_id` is [`Wc::NO_REQUEST`].
    #[doc(alias = "ibv_get_cq_event")]
    pub fn wait(&self) -> Wc {
        loop {
            if let Some(wc) =
                self.handle.context.device.wait(self.signal(), None, self.take_or_report_failure())
            {
                return wc;
            }
        }
    }

    /// Like [`wait`](Self::wait), for `timeout` at most.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Wc> {
        self.handle.context.device.wait(
            self.signal(),
            deadline(timeout),
            self.take_or_report_failure(),
        )
    }

    /// Awaits the next completion, under tokio or any other runtime. Dropping the future loses
    /// none, so it can be used in `select!`. A loop around it lets other tasks run now and then.
    ///
    /// ```
    /// # use metaroce_verbs::*;
    /// # let context = Context::loopback()?;
    /// # let (pd, cq) = (context.alloc_pd(), context.create_cq(16)?);
    /// # let qp = pd.create_qp(&QpInitAttr::new(&cq, &cq))?;
    /// # qp.handshake(&qp.endpoint(), Mtu::Mtu4096)?;
    /// # let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    /// qp.post_recv(RecvWr::new(1, BytesMut::zeroed(64)))?;
    /// qp.post_send(SendWr::send(2, b"hello").unsignaled())?;
    /// let wc = runtime.block_on(async { cq.next().await.ok() })?;
    /// assert_eq!(wc.data(), Some(&b"hello"[..]));
    /// # Ok::<(), metaroce_verbs::Error>(())
    /// ```
    pub async fn next(&self) -> Wc {
        let mut own = self.clone();
        poll_fn(|context| own.poll_fairly(context.waker())).await
    }

    fn poll_fairly(&mut self, waker: &Waker) -> Poll<Wc> {
        if self.handle.streak.fetch_add(1, Ordering::Relaxed) >= BEFORE_YIELD {
            self.handle.streak.store(0, Ordering::Relaxed);
            waker.wake_by_ref();
            return Poll::Pending;
        }
        let next = self.poll_or_register(waker);
        if next.is_pending() {
            self.handle.streak.store(0, Ordering::Relaxed);
        }
        next
    }

    /// The oldest completion, or else `waker` is called when there may be one.
    pub(crate) fn poll_or_register(&mut self, waker: &Waker) -> Poll<Wc> {
        let (signal, take) = (self.signal(), self.take_or_report_failure());
        self.handle.context.device.poll_wait(signal, &mut self.ticket, waker, take)
    }
}

impl futures_core::Stream for Cq {
    type Item = Wc;

    fn poll_next(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Option<Wc>> {
        self.get_mut().poll_fairly(context.waker()).map(Some)
    }
}

impl Clone for Cq {
    fn clone(&self) -> Self {
        Self { handle: Arc::clone(&self.handle), ticket: None }
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        self.context().device.cancel_wait(self.signal(), self.ticket);
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.context.device.with(|engine, _| engine.destroy_cq(self.id));
    }
}
