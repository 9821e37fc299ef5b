//! What the engine has finished with, and must not drop where it is.

use std::fmt;

use super::{SgList, Sge};

/// Something of the application's that the engine no longer needs. Dropping it may run any code,
/// or give a gigabyte back to the system.
#[expect(dead_code, reason = "it is held only to be dropped")]
pub struct Discard(Held);

#[expect(dead_code, reason = "it is held only to be dropped")]
enum Held {
    /// Not boxed, since each unsignalled request makes one.
    Buffers(SgList),
    Other(Box<dyn Send>),
}

impl fmt::Debug for Discard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Discard")
    }
}

/// Keeps discards for an owner that has promised to collect them, and otherwise drops them at once.
#[derive(Debug, Default)]
pub(crate) struct Discards(Option<Vec<Discard>>);

impl Discards {
    pub(crate) fn keep_from_now_on(&mut self) {
        self.0.get_or_insert_default();
    }

    #[inline]
    pub(crate) fn buffers(&mut self, list: SgList) {
        if let Some(kept) = &mut self.0
            && list.iter().any(|sge| matches!(sge, Sge::Shared(_) | Sge::Owned(_)))
        {
            kept.push(Discard(Held::Buffers(list)));
        }
    }

    pub(crate) fn other(&mut self, thing: impl Send + 'static) {
        if let Some(kept) = &mut self.0 {
            kept.push(Discard(Held::Other(Box::new(thing))));
        }
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Discard> {
        self.0.as_mut()?.pop()
    }
}
