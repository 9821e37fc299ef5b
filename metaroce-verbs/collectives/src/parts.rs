//! The buffers that a request takes: one slice, or several that count as one.

use crate::Element;
use crate::memory::Extents;

/// Several buffers, which a [`Request`](crate::Request) takes end to end as if they were one.
/// Nothing is copied for that, and each rank may cut its own in another way.
///
/// ```
/// # use metaroce_collectives::*;
/// # let ranks = Communicator::loopback(2, &Options::default())?;
/// # let run = |communicator: Communicator| -> Result<()> {
/// // On each of two ranks:
/// let (mut weights, mut bias) = ([1.0_f32; 6], [2.0; 2]);
/// let both = Parts::new([&mut weights[..], &mut bias[..]]);
/// communicator.run(Request::all_reduce(both, Op::Sum))?;
/// assert_eq!((weights, bias), ([2.0; 6], [4.0; 2]));
/// # Ok(()) };
/// # let threads = Vec::from_iter(ranks.into_iter().map(|rank| std::thread::spawn(move || run(rank))));
/// # threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Parts<B>(Vec<B>);

impl<B> Parts<B> {
    /// Any of the buffers may be empty.
    pub fn new(buffers: impl Into<Vec<B>>) -> Self {
        Self(buffers.into())
    }

    /// Gives the buffers back.
    pub fn into_inner(self) -> Vec<B> {
        self.0
    }
}

/// What a call can read: anything that is `AsRef<[T]>`, or [`Parts`] of those.
pub trait Readable<T: Element>: Reads<T> {}

/// What a call can write: anything that is `AsMut<[T]>`, or [`Parts`] of those.
pub trait Writable<T: Element>: Writes<T> {}

impl<T: Element, B: Reads<T>> Readable<T> for B {}
impl<T: Element, B: Writes<T>> Writable<T> for B {}

/// Other crates cannot name this trait and the next, which seals the two above.
pub trait Reads<T> {
    fn to_read(&self) -> Extents;
}

pub trait Writes<T> {
    fn to_write(&mut self) -> Extents;
}

impl<T: Element, B: AsRef<[T]>> Reads<T> for B {
    fn to_read(&self) -> Extents {
        Extents::new([self.as_ref().into()])
    }
}

impl<T: Element, B: AsMut<[T]>> Writes<T> for B {
    fn to_write(&mut self) -> Extents {
        Extents::new([self.as_mut().into()])
    }
}

impl<T: Element, B: AsRef<[T]>> Reads<T> for Parts<B> {
    fn to_read(&self) -> Extents {
        Extents::new(self.0.iter().map(|part| part.as_ref().into()))
    }
}

impl<T: Element, B: AsMut<[T]>> Writes<T> for Parts<B> {
    fn to_write(&mut self) -> Extents {
        Extents::new(self.0.iter_mut().map(|part| part.as_mut().into()))
    }
}
