//! The faults of a soak. They are dealt from a shuffled deck, so even a short run has each kind.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;

use super::crew::Crew;
use super::{HOSTS, VICTIM};
use crate::fabric::Fault;
use crate::process::PATIENCE;
use crate::traffic::Rival;

/// Longer than a queue pair waits for its peer.
const LONG_STOP: Duration = Duration::from_secs(8);
/// The most loss on a plane that is not broken, in percent.
const BACKGROUND_LOSS: f64 = 5.0;
/// What a long delay adds each way, in milliseconds.
const LONG_DELAY_MS: Range<u64> = 20..300;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Card {
    Silent,
    Down,
    Lossy,
    Flap,
    Stop,
    Kill,
    LongStop,
    Delay,
    Tcp,
}

/// The faults that also strike in the middle of a long delay, or of competing TCP.
const BRIEF: [Card; 6] =
    [Card::Silent, Card::Down, Card::Lossy, Card::Flap, Card::Stop, Card::Kill];

#[derive(Debug)]
pub(super) struct Faults {
    rng: Rng,
    /// About how long one fault lasts.
    beat: Duration,
    cards: Vec<Card>,
    deck: Vec<Card>,
    pub dealt: BTreeMap<Card, u64>,
}

impl Faults {
    pub(super) fn new(rng: Rng, duration: Duration) -> Self {
        let mut cards = [&BRIEF[..], &[Card::Delay, Card::Tcp]].concat();
        if duration >= 8 * LONG_STOP {
            cards = [&cards[..], &cards, &[Card::LongStop]].concat();
        }
        let beat = (duration / 30).min(Duration::from_secs(1));
        Self { rng, beat, cards, deck: Vec::new(), dealt: BTreeMap::new() }
    }

    /// Deals faults for about `span`, and with `whole` goes on until each kind has been dealt.
    pub(super) fn deal_for(&mut self, crew: &mut Crew, span: Duration, whole: bool) -> Result<()> {
        let start = Instant::now();
        (0..crew.fabric.planes).try_for_each(|plane| self.mend(crew, plane))?;
        while start.elapsed() < span
            || whole && !self.has_dealt_all() && start.elapsed() < span + 4 * PATIENCE
        {
            if self.deck.is_empty() {
                self.deck.clone_from(&self.cards);
                self.rng.shuffle(&mut self.deck);
            }
            let card = self.deck.pop().expect("the deck is not empty");
            self.deal(crew, card)?;
            crew.wait(self.span())?;
        }
        Ok(())
    }

    fn has_dealt_all(&self) -> bool {
        self.cards.iter().all(|card| self.dealt.contains_key(card))
    }

    fn span(&mut self) -> Duration {
        self.beat.mul_f64(2.0 * self.rng.f64())
    }

    fn deal(&mut self, crew: &mut Crew, card: Card) -> Result<()> {
        let took_effect = match card {
            Card::Delay => self.delay(crew).map(|()| true)?,
            Card::Tcp => self.compete(crew)?,
            _ => self.strike(crew, card).map(|()| true)?,
        };
        if took_effect {
            *self.dealt.entry(card).or_default() += 1;
        }
        Ok(())
    }

    /// One plane, or all of them.
    fn some_planes(&mut self, crew: &Crew) -> Range<usize> {
        let one = self.rng.usize(..crew.fabric.planes);
        if self.rng.bool() { one..one + 1 } else { 0..crew.fabric.planes }
    }

    /// Lets some time pass, with a brief fault in the middle of it.
    fn meanwhile(&mut self, crew: &mut Crew) -> Result<()> {
        let card = BRIEF[self.rng.usize(..BRIEF.len())];
        crew.wait(self.beat)?;
        self.deal(crew, card)?;
        crew.wait(self.beat)
    }

    /// The delay starts and ends at once, as when a route changes, so its end reorders packets.
    fn delay(&mut self, crew: &mut Crew) -> Result<()> {
        let (fabric, planes) = (crew.fabric, self.some_planes(crew));
        let set = |delay| planes.clone().for_each(|plane| fabric.set_delay(plane, delay));
        set(Duration::from_millis(self.rng.u64(LONG_DELAY_MS)));
        self.meanwhile(crew)?;
        set(Duration::ZERO);
        Ok(())
    }

    /// Has Cubic fill the queues to the first host. Says whether it moved any data.
    fn compete(&mut self, crew: &mut Crew) -> Result<bool> {
        let (planes, duration) = (self.some_planes(crew), 4 * self.beat);
        let rivals = planes.map(|plane| Rival::start(crew.fabric, plane, duration));
        let rivals = rivals.collect::<Result<Vec<_>>>()?;
        self.meanwhile(crew)?;
        let transfers = rivals.into_iter().map(Rival::finish).collect::<Result<Vec<_>>>()?;
        Ok(transfers.iter().flatten().any(|it| it.gbps(&(Duration::ZERO..duration)) > 0.0))
    }

    /// Breaks a plane, a peer or both, and mends them.
    fn strike(&mut self, crew: &mut Crew, card: Card) -> Result<()> {
        let (fabric, span) = (crew.fabric, self.span());
        let (plane, host) = (self.rng.usize(..fabric.planes), self.rng.usize(..HOSTS));
        let only = self.rng.bool().then_some(host);
        let fault = match card {
            Card::Down | Card::Flap => Fault::Down,
            Card::Lossy => Fault::Loss(30.0),
            // An outage that long can back TCP off beyond the timeout of set-up.
            Card::LongStop => Fault::Healed,
            // A peer may be stopped or killed during an outage too.
            _ if card == Card::Silent || self.rng.bool() => Fault::Silent,
            _ => Fault::Healed,
        };
        fabric.inject(plane, only, fault)?;
        match card {
            Card::Flap => {
                for fault in [Fault::Healed, Fault::Down].repeat(3) {
                    crew.wait(span / 6)?;
                    fabric.inject(plane, only, fault)?;
                }
            }
            Card::Stop => crew.stop(host, span / 2)?,
            Card::Kill => crew.excused(|crew| crew.kill_victim(span))?,
            Card::LongStop => crew.excused(|crew| {
                crew.stop(VICTIM, LONG_STOP)?;
                // It may yet finish a set-up whose other end has given up.
                crew.wait(self.beat)
            })?,
            _ => crew.wait(span)?,
        }
        self.mend(crew, plane)
    }

    /// Ends a plane's outage, leaving some loss.
    fn mend(&mut self, crew: &Crew, plane: usize) -> Result<()> {
        crew.fabric.inject(plane, None, Fault::Loss(BACKGROUND_LOSS * self.rng.f64().powi(2)))
    }
}
