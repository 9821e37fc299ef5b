//! A *way* is one port pair under test: what its answers show, and which probes would show more.

use std::net::SocketAddr;
use std::time::Duration;

use super::probe::Style;
use crate::proto::time::doubled;
use crate::proto::{PortPair, Time};
use crate::wire::Mtu;

/// Two kinds of probe are sent in equal numbers. When one has had this many answers and the other
/// none, the other is held to be blocked. Loss alone, however heavy, does that once in a million.
const CONVINCING: u32 = 20;
/// How many of each kind go in one round.
const COPIES: usize = 4;
/// The first wait for an answer.
pub(super) const FIRST_WAIT: Duration = Duration::from_millis(10);
/// The least wait between two rounds on a way that answers.
const LEAST_WAIT: Duration = Duration::from_millis(4);

/// The answers to one style of probe.
#[derive(Clone, Copy, Debug, Default)]
struct Answers {
    count: u32,
    /// The largest size among them, and how many had it.
    largest: Option<Mtu>,
    of_largest: u32,
}

#[derive(Debug)]
pub(super) struct Way {
    pub ends: PortPair,
    /// Where the peer's knocks come from, if that is not the address that it gave.
    moved: Option<SocketAddr>,
    /// Another address that a knock came from while the way worked. The knock may be a stale one,
    /// so the way moves there only once that address answers.
    claimed: Option<SocketAddr>,
    /// Whether a NAT has changed either end's address.
    nat: bool,
    echoes: Answers,
    knocks: Answers,
    /// The least and the latest round trip.
    rtt: Option<(Duration, Duration)>,
    rounds: u32,
    pub due: Time,
}

impl Way {
    pub(super) fn new(ends: PortPair, due: Time) -> Self {
        let (moved, claimed, echoes, knocks) = Default::default();
        Self { ends, moved, claimed, nat: false, echoes, knocks, rtt: None, rounds: 0, due }
    }

    /// Forgets its answers, but not where a NAT has put the peer.
    pub(super) fn start_again(&mut self, due: Time) {
        *self = Self { moved: self.moved, nat: self.nat, ..Self::new(self.ends, due) };
    }

    /// How data would have to travel, once that is known.
    pub(super) fn style(&self) -> Option<Style> {
        if self.nat && self.knocks.count > 0 {
            Some(Style::Knock)
        } else if self.echoes.count > 0 {
            Some(Style::Echo)
        } else {
            (self.knocks.count >= CONVINCING).then_some(Style::Knock)
        }
    }

    fn answers(&self) -> Answers {
        match self.style() {
            Some(Style::Echo) => self.echoes,
            Some(Style::Knock) => self.knocks,
            None => Answers::default(),
        }
    }

    pub(super) fn address(&self, style: Style) -> SocketAddr {
        self.moved.filter(|_| style == Style::Knock).unwrap_or(self.ends.addr)
    }

    /// Tells rounds apart, among few enough that they need few source sockets.
    pub(super) fn round_number(&self) -> u16 {
        (self.rounds % 8) as u16
    }

    pub(super) fn is_behind_nat(&self) -> bool {
        self.nat && self.knocks.count > 0
    }

    pub(super) fn least_rtt(&self) -> Option<Duration> {
        self.rtt.map(|(least, _)| least)
    }

    /// The largest MTU that has passed.
    pub(super) fn passes(&self) -> Option<Mtu> {
        self.answers().largest
    }

    /// Whether `goal` passes, or else it is sure that nothing above [`passes`](Self::passes) does.
    pub(super) fn is_measured(&self, goal: Mtu) -> bool {
        self.passes() >= Some(goal) || self.answers().of_largest >= CONVINCING
    }

    /// Counts an answer. Says whether that is the first to show how data would travel.
    pub(super) fn on_answer(
        &mut self,
        (style, size): (Style, Option<Mtu>),
        rtt: Duration,
        nat: bool,
    ) -> bool {
        let before = self.style();
        self.nat |= nat;
        self.rtt = Some((self.least_rtt().map_or(rtt, |least| least.min(rtt)), rtt));
        let answers = if style == Style::Echo { &mut self.echoes } else { &mut self.knocks };
        answers.count = answers.count.saturating_add(1);
        if size > answers.largest {
            (answers.largest, answers.of_largest) = (size, 1);
        } else if size.is_some() && size == answers.largest {
            answers.of_largest = answers.of_largest.saturating_add(1);
        }
        let is_news = self.style() != before;
        if is_news {
            self.rounds = 0;
        }
        is_news
    }

    /// The peer has knocked `from` there. Says whether that address has yet to answer a knock.
    pub(super) fn on_knock(&mut self, from: SocketAddr) -> bool {
        if from != self.address(Style::Knock) {
            self.claimed = Some(from);
            if self.style().is_some() {
                return true;
            }
            self.confirm(from);
        }
        self.moved.is_some() && self.knocks.count == 0
    }

    pub(super) fn claimed(&self) -> Option<SocketAddr> {
        self.claimed
    }

    /// Moves the way to `address`, if that is the one that was claimed.
    pub(super) fn confirm(&mut self, address: SocketAddr) {
        if self.claimed.take_if(|claimed| *claimed == address).is_some() {
            (self.moved, self.nat, self.knocks) = (Some(address), true, Answers::default());
        }
    }

    /// Whether the peer answers at the address that it gave, with no NAT between us.
    pub(super) fn is_direct(&self) -> bool {
        self.style().is_some() && !self.nat
    }

    /// The probes of the next round. An address gets only the shortest until it has answered.
    /// Sizes below `goal` are tried if the way is `to_be_measured`.
    pub(super) fn round(&self, goal: Mtu, to_be_measured: bool) -> Vec<(Style, Option<Mtu>)> {
        let Some(style) = self.style() else {
            let copies = if self.knocks.count > 0 { COPIES } else { 1 };
            return [(Style::Knock, None), (Style::Echo, None)].repeat(copies);
        };
        // The larger goes first, so that a queue that fills up does not favour the smaller.
        let sizes = Mtu::ALL.into_iter().rev().filter(|&size| size <= goal);
        let sizes: Vec<_> = match self.passes() {
            Some(passes) if passes >= goal => return vec![(style, None)],
            _ if self.rounds == 0 || !to_be_measured => vec![goal],
            None => sizes.collect(),
            Some(passes) => {
                let next = sizes.rev().find(|&size| size > passes).unwrap_or(goal);
                [vec![goal], [next, passes].repeat(COPIES)].concat()
            }
        };
        // Only a peer that answers knocks will lower its MTU with ours, so loss must not hide that.
        let knocks = if self.knocks.count == 0 && sizes.len() > 1 { COPIES } else { 0 };
        let sized = sizes.into_iter().map(|size| (style, Some(size)));
        sized.chain(std::iter::repeat_n((Style::Knock, None), knocks)).collect()
    }

    /// Ends a round. The next follows as soon as the answers could be back if it is `urgent` and
    /// there have been any. Otherwise the wait doubles up to `longest`.
    pub(super) fn rest(&mut self, now: Time, urgent: bool, longest: Duration) {
        let wait = match self.rtt {
            Some((_, latest)) if urgent => LEAST_WAIT.max(2 * latest),
            _ => doubled(FIRST_WAIT, self.rounds, longest),
        };
        (self.due, self.rounds) = (now + wait, self.rounds.saturating_add(1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn way() -> Way {
        Way::new(PortPair { local: 0, remote: 0, addr: ([10, 0, 0, 2], 2766).into() }, Time::ZERO)
    }

    fn answer(way: &mut Way, times: u32, probe: (Style, Option<Mtu>)) {
        (0..times).for_each(|_| _ = way.on_answer(probe, Duration::ZERO, false));
    }

    #[test]
    fn a_smaller_mtu_is_believed_only_after_many_answers_of_that_size() {
        let mut way = way();
        answer(&mut way, CONVINCING - 1, (Style::Echo, Some(Mtu::Mtu512)));
        answer(&mut way, CONVINCING - 1, (Style::Echo, Some(Mtu::Mtu1024)));
        assert!(!way.is_measured(Mtu::Mtu4096) && way.is_measured(Mtu::Mtu1024));
        answer(&mut way, 1, (Style::Echo, Some(Mtu::Mtu1024)));
        assert!(way.is_measured(Mtu::Mtu4096));
    }

    #[test]
    fn source_ports_are_given_up_at_once_only_for_nat() {
        let (mut filtered, mut translated) = (way(), way());
        answer(&mut filtered, CONVINCING - 1, (Style::Knock, None));
        assert_eq!(filtered.style(), None);
        answer(&mut filtered, 1, (Style::Knock, None));
        assert!(translated.on_answer((Style::Knock, None), Duration::ZERO, true));
        assert_eq!([filtered.style(), translated.style()], [Some(Style::Knock); 2]);
    }
}
