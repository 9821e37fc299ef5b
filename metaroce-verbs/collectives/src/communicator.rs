//! The collectives, as one rank calls them.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use metaroce_verbs::Context;
use metaroce_verbs::stats::QpStats;
use parking_lot::Mutex;

use crate::memory::{Lent, Operands};
use crate::node::{Envelope, Group, Node, Task, Underway};
use crate::plan::Network;
use crate::request::Arguments;
use crate::schedule::{Algorithm, Collective, share};
use crate::{Cause, Element, Error, Fault, Op, Received, Request, Result, v1};

/// One rank's handle on a group of ranks.
///
/// All ranks make the same collective calls in the same order. The methods named after a collective
/// block until it is done. [`run`](Self::run) does the same for any [`Request`], and
/// [`start`](Self::start) begins one without blocking. After an error the output is unspecified,
/// and every later collective fails too.
///
/// Dropping it aborts its calls, delivers what the others still need and tells them that it has
/// left, so let it drop before calling [`std::process::exit`].
#[derive(Debug)]
pub struct Communicator {
    rank: usize,
    size: usize,
    timeout: Duration,
    protocol: Protocol,
    context: Context,
}

#[derive(Debug)]
enum Protocol {
    V1(Box<Mutex<v1::Rank>>),
    V2 { node: Arc<Node>, group: Arc<Group>, network: Network },
}

/// A call that was made.
#[derive(Debug)]
pub(crate) enum Started {
    Running(Underway),
    Ended(Result<Envelope>),
}

impl Communicator {
    /// One more communicator of all the ranks of the job.
    pub(crate) fn whole(
        node: &Arc<Node>,
        rank: usize,
        network: Network,
        timeout: Duration,
    ) -> Self {
        let group = node.group(None, rank, (0..node.hosts.len()).collect(), network);
        Self::of_group(node, group, network, timeout)
    }

    fn of_group(node: &Arc<Node>, group: Arc<Group>, network: Network, timeout: Duration) -> Self {
        let (rank, size, context) = (group.rank, group.members.len(), node.context.clone());
        Self {
            rank,
            size,
            timeout,
            protocol: Protocol::V2 { node: Arc::clone(node), group, network },
            context,
        }
    }

    pub(crate) fn of_version_1(
        (rank, size): (usize, usize),
        own: v1::Rank,
        context: &Context,
        timeout: Duration,
    ) -> Self {
        Self {
            rank,
            size,
            timeout,
            protocol: Protocol::V1(Box::new(own.into())),
            context: context.clone(),
        }
    }

    /// A communicator of these `ranks` of this one, which it numbers from zero in that order.
    ///
    /// Only the ranks in the list call this, each with the same list. The call neither sends nor
    /// waits. It shares the device and the queue pairs, but its calls and its failures are its own.
    ///
    /// ```
    /// # use metaroce_collectives::*;
    /// # let ranks = Communicator::loopback(3, &Options::default())?;
    /// # let run = |communicator: Communicator| -> Result<()> {
    /// // On each of three ranks:
    /// if communicator.rank() != 1 {
    ///     let mut data = [communicator.rank() as i32];
    ///     communicator.subgroup(&[2, 0])?.broadcast(&mut data, 0)?;
    ///     assert_eq!(data, [2]);
    /// }
    /// # Ok(()) };
    /// # let threads = Vec::from_iter(ranks.into_iter().map(|rank| std::thread::spawn(move || run(rank))));
    /// # threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn subgroup(&self, ranks: &[usize]) -> Result<Self> {
        let Protocol::V2 { node, group, network } = &self.protocol else {
            return Err(v1::lacks("subgroups"));
        };
        let mut is_free = vec![true; self.size];
        if let Some(rank) =
            ranks.iter().find(|&&rank| !is_free.get_mut(rank).is_some_and(std::mem::take))
        {
            let size = self.size;
            return Err(Error::Usage(format!(
                "a subgroup needs distinct ranks below {size}, but has {rank}"
            )));
        }
        let outsider =
            || Error::Usage(format!("rank {} is not in the subgroup that it makes", self.rank));
        let rank = ranks.iter().position(|&rank| rank == self.rank).ok_or_else(outsider)?;
        let members = ranks.iter().map(|&rank| group.members[rank]).collect();
        Ok(Self::of_group(
            node,
            node.group(Some(group), rank, members, *network),
            *network,
            self.timeout,
        ))
    }

    /// This rank, from zero.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// This rank's [`share`] of `len` elements in a reduce-scatter or an all-gather.
    pub fn share(&self, len: usize) -> Range<usize> {
        share(len, self.size, self.rank)
    }

    /// The device, for its statistics or to drain a plane.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// The statistics of the queue pair to another rank, which sibling communicators share.
    /// Until a call needs that rank, they are those of a queue pair in RESET.
    pub fn stats(&self, peer: usize) -> Option<QpStats> {
        match &self.protocol {
            Protocol::V1(own) => own.lock().stats(peer),
            Protocol::V2 { node, group, .. } => {
                node.stats(*group.members.get(peer).filter(|_| peer != self.rank)?)
            }
        }
    }

    /// The pattern that the last collective followed.
    pub fn last_algorithm(&self) -> Algorithm {
        match &self.protocol {
            Protocol::V1(own) => own.lock().algorithm(),
            Protocol::V2 { node, group, .. } => node.algorithm(group),
        }
    }

    /// Replaces `data` with the reduction of all ranks' `data`. All get the same bits.
    pub fn all_reduce<T: Element>(&mut self, data: &mut [T], op: Op) -> Result<()> {
        self.run(Request::all_reduce(data, op)).map(drop)
    }

    /// Fills `output` with this rank's [`share`](Self::share) of the reduction of all inputs.
    ///
    /// ```
    /// # use metaroce_collectives::*;
    /// # let ranks = Communicator::loopback(2, &Options::default())?;
    /// # let run = |mut communicator: Communicator| -> Result<()> {
    /// // On each of two ranks:
    /// let mut mine = vec![0; communicator.share(3).len()];
    /// communicator.reduce_scatter(&[1, 2, 3], &mut mine, Op::Sum)?;
    /// assert_eq!(mine, [2, 4, 6][communicator.share(3)]);
    /// # Ok(()) };
    /// # let threads = Vec::from_iter(ranks.into_iter().map(|rank| std::thread::spawn(move || run(rank))));
    /// # threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn reduce_scatter<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        op: Op,
    ) -> Result<()> {
        self.run(Request::reduce_scatter(input, output, op)).map(drop)
    }

    /// Fills `output` with all inputs in rank order. `input` is this rank's
    /// [`share`](Self::share) of it.
    ///
    /// ```
    /// # use metaroce_collectives::*;
    /// # let ranks = Communicator::loopback(2, &Options::default())?;
    /// # let run = |mut communicator: Communicator| -> Result<()> {
    /// // On each of two ranks:
    /// let mut all = [0; 2];
    /// communicator.all_gather(&[10 + communicator.rank() as i32], &mut all)?;
    /// assert_eq!(all, [10, 11]);
    /// # Ok(()) };
    /// # let threads = Vec::from_iter(ranks.into_iter().map(|rank| std::thread::spawn(move || run(rank))));
    /// # threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn all_gather<T: Element>(&mut self, input: &[T], output: &mut [T]) -> Result<()> {
        self.run(Request::all_gather(input, output)).map(drop)
    }

    /// Replaces `data` with that of rank `root`.
    ///
    /// ```
    /// # use metaroce_collectives::*;
    /// # let ranks = Communicator::loopback(2, &Options::default())?;
    /// # let run = |mut communicator: Communicator| -> Result<()> {
    /// // On each of two ranks:
    /// let mut data = [communicator.rank() as f64; 4];
    /// communicator.broadcast(&mut data, 1)?;
    /// assert_eq!(data, [1.0; 4]);
    /// # Ok(()) };
    /// # let threads = Vec::from_iter(ranks.into_iter().map(|rank| std::thread::spawn(move || run(rank))));
    /// # threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn broadcast<T: Element>(&mut self, data: &mut [T], root: usize) -> Result<()> {
        self.run(Request::broadcast(data, root)).map(drop)
    }

    /// Sends block `j` of `input` to rank `j`, and fills block `j` of `output` from rank `j`.
    /// Both have the same length, which is a multiple of the number of ranks.
    ///
    /// ```
    /// # use metaroce_collectives::*;
    /// # let ranks = Communicator::loopback(2, &Options::default())?;
    /// # let run = |mut communicator: Communicator| -> Result<()> {
    /// // On each of two ranks:
    /// let (me, mut received) = (communicator.rank() as i32, [0; 2]);
    /// communicator.all_to_all(&[10 * me, 10 * me + 1], &mut received)?;
    /// assert_eq!(received, [me, 10 + me]);
    /// # Ok(()) };
    /// # let threads = Vec::from_iter(ranks.into_iter().map(|rank| std::thread::spawn(move || run(rank))));
    /// # threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn all_to_all<T: Element>(&mut self, input: &[T], output: &mut [T]) -> Result<()> {
        self.run(Request::all_to_all(input, output)).map(drop)
    }

    /// Returns once all ranks have called it.
    pub fn barrier(&mut self) -> Result<()> {
        self.run(Request::barrier())
    }

    /// Runs a [`Request::reduce`].
    pub fn reduce<T: Element>(&mut self, data: &mut [T], op: Op, root: usize) -> Result<()> {
        self.run(Request::reduce(data, op, root)).map(drop)
    }

    /// Runs a [`Request::gather`].
    pub fn gather<T: Element>(&mut self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        self.run(Request::gather(input, output, root)).map(drop)
    }

    /// Runs a [`Request::scatter`].
    pub fn scatter<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        root: usize,
    ) -> Result<()> {
        self.run(Request::scatter(input, output, root)).map(drop)
    }

    /// Runs a [`Request::send`].
    pub fn send<T: Element>(&self, data: &[T], to: usize, tag: u64) -> Result<()> {
        self.run(Request::send(data, to, tag)).map(drop)
    }

    /// Runs a [`Request::receive`].
    ///
    /// ```
    /// # use metaroce_collectives::*;
    /// # let ranks = Communicator::loopback(2, &Options::default())?;
    /// # let run = |communicator: Communicator| -> Result<()> {
    /// // On each of two ranks:
    /// let (other, mut room) = (1 - communicator.rank(), [0; 64]);
    /// communicator.send(b"hello", other, 7)?;
    /// let Received { source, len, .. } = communicator.receive(&mut room, None, 7)?;
    /// assert_eq!((source, &room[..len]), (other, &b"hello"[..]));
    /// # Ok(()) };
    /// # let threads = Vec::from_iter(ranks.into_iter().map(|rank| std::thread::spawn(move || run(rank))));
    /// # threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn receive<'a, T: Element>(
        &self,
        buffer: &'a mut [T],
        from: Option<usize>,
        tag: u64,
    ) -> Result<Received<&'a mut [T]>> {
        self.run(Request::receive(buffer, from, tag))
    }

    /// Says what is wrong with the arguments of `request`, if anything, and changes nothing.
    ///
    /// Actually making a collective with bad arguments fails it on all ranks, since the others
    /// would otherwise wait for ever.
    pub fn check<B>(&self, request: &mut Request<B>) -> Result<()> {
        let operands = (request.operands)(&mut request.buffers);
        let (_, complaint) = self.examine(request.arguments.clone(), &operands)?;
        complaint.map_or(Ok(()), |complaint| Err(Error::Usage(complaint)))
    }

    fn examine(&self, arguments: Arguments, operands: &Operands) -> Result<(Task, Option<String>)> {
        let (task, complaint) = arguments.task(operands, (self.rank, self.size), self.timeout);
        if let Protocol::V1(_) = self.protocol {
            v1::check(&task.spec)?;
            if !operands.are_whole() {
                return Err(v1::lacks("buffers in parts"));
            }
        }
        Ok((task, complaint))
    }

    pub(crate) fn task(&self, arguments: Arguments, operands: &Operands) -> Result<Task> {
        let (task, complaint) = self.examine(arguments, operands)?;
        let Some(complaint) = complaint else { return Ok(task) };
        let fault = Fault::new(self.rank, Cause::Invalid(task.spec.call));
        match (&self.protocol, task.spec.call.collective) {
            (_, Collective::Send { .. } | Collective::Receive { .. }) => {}
            (Protocol::V1(own), _) => own.lock().stop(fault),
            (Protocol::V2 { node, group, .. }, _) => node.broadcast_fault(group, fault),
        }
        Err(Error::Usage(complaint))
    }

    /// Starts `task`. `lent` is dropped by the time that the call has ended.
    pub(crate) fn begin(&self, task: Task, lent: Lent) -> Started {
        match &self.protocol {
            Protocol::V1(own) => {
                Started::Ended(own.lock().run(task, lent).map(|()| Envelope::default()))
            }
            Protocol::V2 { node, group, .. } => match node.start(group, task, lent) {
                Ok(call) => Started::Running(call),
                Err(error) => Started::Ended(Err(error)),
            },
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if let Protocol::V2 { node, group, .. } = &self.protocol {
            node.leave(group);
        }
    }
}
