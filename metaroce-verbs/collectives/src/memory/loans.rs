//! One memory region through which the device reaches the buffers of all calls.
//!
//! Every message that is written has a *ticket* at each end, and its addresses are that ticket and
//! an offset. So each packet tells which step it belongs to, whatever order they come in. A packet
//! for a call that has ended is dropped, and does its queue pair no harm.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use metaroce_verbs::{Access, Key, Memory, Mr, Pd, RemoteAddr, Sge};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::workspace::{Lent, Workspace};
use crate::DataType;
use crate::plan::{Action, Plan, Span};

/// Names a message. A call has consecutive tickets: first one for each of its steps, used if that
/// step sends, and then one for each message that it receives.
pub(crate) type Ticket = u32;

/// From its high bits down, an address is a ticket, this flag, and an offset. The flag says that
/// the elements have the plan's scratch type, which is wider than the call's.
const WIDE: usize = 1 << 27;
const TICKET_SHIFT: u32 = 28;

/// What has become of the message of one step.
#[derive(Debug, Default)]
struct Slot {
    /// Whether all the steps that this one waits for are done.
    open: bool,
    /// Whether the device may yet read it.
    sending: bool,
    /// The elements that have come.
    filled: usize,
    /// Those elements, if they came too early to go to their place.
    staged: Option<(DataType, Vec<u8>)>,
}

#[derive(Debug)]
struct Loan {
    workspace: Workspace,
    slots: Vec<Slot>,
    has_sent: bool,
}

impl Loan {
    /// Takes the bytes at `offset` of the message for `step`. Those that do not fit are dropped.
    fn land(&mut self, step: usize, wide: bool, offset: usize, bytes: &[u8], by_device: bool) {
        let (plan, slot) = (&self.workspace.plan, &mut self.slots[step]);
        let Action::Receive { to, base, .. } = plan.steps[step].action else { return };
        let data_type = if wide { plan.type_of(to.buffer) } else { plan.call.data_type };
        let (size, total) = (data_type.size(), to.len * data_type.size());
        let (at, len) = (offset / size, bytes.len() / size);
        let is_aligned = (offset | bytes.len()).is_multiple_of(size);
        if len == 0 || !is_aligned || at + len > to.len || plan.bytes(to) == 0 {
            return;
        }
        slot.filled += len;
        // A final result may overwrite a range whose send is not yet acknowledged. The device may
        // do that, since it is not sending while it writes. Our own thread may not.
        let is_result = by_device && base.is_none() && plan.stores_results();
        if slot.staged.is_none() && (slot.open || is_result) {
            let part = |span: Span| Span { at: span.at + at, len, ..span };
            return self.workspace.receive(part(to), base.map(part), (data_type, bytes));
        }
        let staged = slot.staged.get_or_insert_with(|| (data_type, vec![0; total]));
        if staged.0 == data_type {
            staged.1[offset..][..bytes.len()].copy_from_slice(bytes);
        }
    }

    fn is_filled(&self, step: usize) -> bool {
        let plan = &self.workspace.plan;
        let Action::Receive { to, .. } = plan.steps[step].action else { return false };
        plan.bytes(to) == 0 || self.slots[step].filled == to.len
    }

    /// What `step` sends, while the device may read it.
    fn source(&self, step: usize) -> Option<Span> {
        let Action::Send { from, .. } = self.workspace.plan.steps.get(step)?.action else {
            return None;
        };
        self.slots[step].sending.then_some(from)
    }
}

#[derive(Debug, Default)]
struct Table {
    /// By their first tickets.
    loans: BTreeMap<Ticket, Loan>,
    /// Copies of what was still being sent when its call was given up. The peer may yet use it.
    orphans: FxHashMap<Ticket, Vec<u8>>,
}

impl Table {
    /// The call that `ticket` may belong to, and its place among that call's.
    fn find(&mut self, ticket: Ticket) -> Option<(Ticket, &mut Loan, usize)> {
        let (&first, loan) = self.loans.range_mut(..=ticket).next_back()?;
        Some((first, loan, (ticket - first) as usize))
    }

    fn arrival(&mut self, ticket: Ticket) -> Option<(Ticket, &mut Loan, usize)> {
        let (first, loan, place) = self.find(ticket)?;
        let step = loan.workspace.plan.arrival(place.checked_sub(loan.slots.len())?)?;
        Some((first, loan, step))
    }

    /// These `bytes` of the message that is being sent with `ticket`, as one slice for each part of
    /// the caller's buffer that they lie in.
    fn outgoing(
        &mut self,
        ticket: Ticket,
        bytes: Range<usize>,
    ) -> Option<impl Iterator<Item = &[u8]>> {
        let (_, loan, step) = self.find(ticket)?;
        loan.workspace.read(loan.source(step)?, bytes)
    }

    fn loan(&mut self, first: Ticket) -> &mut Loan {
        self.loans.get_mut(&first).expect("a call that runs has a loan")
    }
}

#[derive(Debug)]
struct Region(Arc<Mutex<Table>>);

fn address(ticket: Ticket) -> usize {
    (ticket as usize) << TICKET_SHIFT
}

fn ticket_and_offset(address: usize) -> (Ticket, usize) {
    ((address >> TICKET_SHIFT) as Ticket, address % WIDE)
}

impl Memory for Region {
    fn size(&self) -> usize {
        address(Ticket::MAX)
    }

    fn read(&self, address: usize, mut out: &mut [u8]) {
        let (mut table, (ticket, offset)) = (self.0.lock(), ticket_and_offset(address));
        let bytes = offset..offset + out.len();
        if let Some(copy) = table.orphans.get(&ticket).and_then(|copy| copy.get(bytes.clone())) {
            return out.copy_from_slice(copy);
        }
        for run in table.outgoing(ticket, bytes).into_iter().flatten() {
            out.split_off_mut(..run.len()).expect("the runs fill it").copy_from_slice(run);
        }
        out.fill(0);
    }

    fn slice(&self, address: usize, len: usize) -> Option<&[u8]> {
        let (mut table, (ticket, offset)) = (self.0.lock(), ticket_and_offset(address));
        let first = table.outgoing(ticket, offset..offset + len)?.next();
        let bytes: *const [u8] = first.filter(|run| run.len() == len)?;
        // SAFETY: no step writes to a message while it is being sent, and `Loans::end` waits for
        // this borrow of `self` to end before it gives the memory back.
        Some(unsafe { &*bytes })
    }

    fn write(&mut self, address: usize, bytes: &[u8]) {
        let (ticket, offset) = ticket_and_offset(address);
        if let Some((_, loan, step)) = self.0.lock().arrival(ticket) {
            loan.land(step, address & WIDE != 0, offset, bytes, true);
        }
    }
}

/// The memory of all calls that run. A call is named by its first ticket.
///
/// The device takes its own lock before ours, so it is never called with ours held.
#[derive(Debug)]
pub(crate) struct Loans {
    table: Arc<Mutex<Table>>,
    region: Mr,
    next: Ticket,
    /// The largest scratch buffer so far, since fresh pages cost more than a reduction.
    spare: Vec<u8>,
    /// The emptied slots of the last call to end, kept to save an allocation.
    slots: Vec<Slot>,
}

impl Loans {
    pub(crate) fn new(pd: &Pd) -> metaroce_verbs::Result<Self> {
        let table = Arc::<Mutex<Table>>::default();
        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
        let region = pd.reg_memory(0, Box::new(Region(Arc::clone(&table))), access)?;
        Ok(Self { table, region, next: 1, spare: Vec::new(), slots: Vec::new() })
    }

    /// What peers need, besides a ticket, to write to us.
    pub(crate) fn key(&self) -> Key {
        self.region.rkey()
    }

    /// Where to write the message that has `ticket` at the peer with `key`.
    pub(crate) fn target(key: Key, ticket: Ticket, wide: bool) -> RemoteAddr {
        RemoteAddr { addr: (address(ticket) + usize::from(wide) * WIDE) as u64, rkey: key }
    }

    pub(crate) fn begin(&mut self, plan: Arc<Plan>, lent: Lent) -> Ticket {
        let tickets = |steps: usize| 2 * steps as Ticket + 1;
        let (count, mut table) = (tickets(plan.steps.len()), self.table.lock());
        // Tickets wrap. Skip those of any call that has lasted since the previous wrap.
        let first = loop {
            let end = self.next.checked_add(count + 1).map_or(1 + count, |end| end - 1);
            let before = table.loans.range(..end).next_back();
            self.next = before.map_or(0, |(first, loan)| first + tickets(loan.slots.len()));
            if self.next <= end - count {
                break end - count;
            }
        };
        self.next = first + count;
        let mut slots = std::mem::take(&mut self.slots);
        slots.resize_with(plan.steps.len(), Slot::default);
        let workspace = Workspace::new(plan, lent, &mut self.spare);
        table.loans.insert(first, Loan { workspace, slots, has_sent: false });
        first
    }

    /// Gives the memory back to the caller, whether or not the call is done.
    pub(crate) fn end(&mut self, call: Ticket) {
        let mut table = self.table.lock();
        let Some(loan) = table.loans.remove(&call) else { return };
        if loan.has_sent {
            let unsent = |step| {
                let runs = Vec::from_iter(loan.workspace.read_all(loan.source(step)?));
                Some((call + step as Ticket, runs.concat()))
            };
            table.orphans.extend((0..loan.slots.len()).filter_map(unsent));
            drop(table);
            // No call has ticket zero, so this write does nothing. But it needs the device's lock,
            // so once it returns the device no longer holds a slice of the call's memory.
            self.region.write(0, &[0]).expect("the region is registered, and is never leased");
        }
        self.slots = loan.slots;
        self.slots.clear();
        let scratch = loan.workspace.into_scratch();
        if scratch.len() > self.spare.len() {
            self.spare = scratch;
        }
    }

    /// The ticket of the first message that `peer` of the plan writes to us.
    pub(crate) fn invitation(call: Ticket, plan: &Plan, peer: usize) -> Ticket {
        call + (plan.steps.len() + plan.peers()[peer].first_arrival) as Ticket
    }

    /// Gives `append` the bytes of `span`, in order.
    pub(crate) fn copy_out(&self, call: Ticket, span: Span, append: impl FnMut(&[u8])) {
        self.table.lock().loan(call).workspace.read_all(span).for_each(append);
    }

    /// Lets the device read the message of `step`, until [`on_sent`](Self::on_sent).
    pub(crate) fn lend_out(&self, call: Ticket, step: usize, bytes: usize) -> (Ticket, Sge) {
        let (mut table, ticket) = (self.table.lock(), call + step as Ticket);
        let loan = table.loan(call);
        (loan.slots[step].sending, loan.has_sent) = (true, true);
        (ticket, self.region.sge(address(ticket)..address(ticket) + bytes))
    }

    /// The call and the step that sent `ticket`, if that call still runs.
    pub(crate) fn on_sent(&self, ticket: Ticket) -> Option<(Ticket, usize)> {
        let mut table = self.table.lock();
        table.orphans.remove(&ticket);
        let (call, loan, step) = table.find(ticket)?;
        std::mem::take(&mut loan.slots.get_mut(step)?.sending).then_some((call, step))
    }

    /// The call and the step that a peer has written `ticket` for, if all of it is there.
    pub(crate) fn on_written(&self, ticket: Ticket) -> Option<(Ticket, usize)> {
        let mut table = self.table.lock();
        let (call, loan, step) = table.arrival(ticket)?;
        loan.is_filled(step).then_some((call, step))
    }

    /// Takes a message that came as a copy, and says whether it was whole.
    pub(crate) fn copy_in(&self, call: Ticket, step: usize, wide: bool, bytes: &[u8]) -> bool {
        let mut table = self.table.lock();
        let loan = table.loan(call);
        loan.land(step, wide, 0, bytes, false);
        loan.is_filled(step)
    }

    pub(crate) fn open(&self, call: Ticket, step: usize) {
        self.table.lock().loan(call).slots[step].open = true;
    }

    /// Does a step that has no message, or brings a staged message to its place.
    pub(crate) fn apply(&self, call: Ticket, step: usize) {
        let mut table = self.table.lock();
        let Loan { workspace, slots, .. } = table.loan(call);
        slots[step].open = false;
        match (workspace.plan.steps[step].action, slots[step].staged.take()) {
            (Action::Copy { from, to }, _) => workspace.copy(from, to),
            (Action::Divide(sums), _) => workspace.divide(sums),
            (Action::Receive { to, base, .. }, Some((data_type, bytes))) => {
                workspace.receive(to, base, (data_type, &bytes));
            }
            _ => {}
        }
    }
}
