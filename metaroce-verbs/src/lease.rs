//! Borrowing parts of a region.

use std::ops::{Deref, DerefMut};

use metaroce::proto::{Loan, SharedLoan};

use crate::Mr;

/// A range of an [`Mr`] that only its holder can touch. It derefs to the bytes.
///
/// It cannot outlive its region:
///
/// ```compile_fail,E0505
/// # use metaroce_verbs::{Access, BytesMut, Context};
/// let mr = Context::loopback()?.alloc_pd().reg_mr(BytesMut::zeroed(8), Access::all())?;
/// let lease = mr.try_lease(..)?;
/// drop(mr);
/// assert_eq!(lease[0], 0);
/// # Ok::<(), metaroce_verbs::Error>(())
/// ```
#[derive(Debug)]
pub struct Lease<'a> {
    mr: &'a Mr,
    /// Taken only by `drop`.
    loan: Option<Loan>,
}

impl<'a> Lease<'a> {
    pub(crate) fn new(mr: &'a Mr, loan: Loan) -> Self {
        Self { mr, loan: Some(loan) }
    }
}

impl Deref for Lease<'_> {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        self.loan.as_deref().unwrap_or_default()
    }
}

impl DerefMut for Lease<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.loan.as_deref_mut().unwrap_or_default()
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        if let Some(loan) = self.loan.take() {
            self.mr.context.device.with(|engine, _| engine.end_lease(loan));
        }
    }
}

/// A range of an [`Mr`] that nobody can change, from [`Mr::share`]. It derefs to the bytes.
#[derive(Debug)]
pub struct SharedLease<'a> {
    mr: &'a Mr,
    /// Taken only by `drop`.
    loan: Option<SharedLoan>,
}

impl<'a> SharedLease<'a> {
    pub(crate) fn new(mr: &'a Mr, loan: SharedLoan) -> Self {
        Self { mr, loan: Some(loan) }
    }
}

impl Deref for SharedLease<'_> {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        self.loan.as_deref().unwrap_or_default()
    }
}

impl Drop for SharedLease<'_> {
    fn drop(&mut self) {
        if let Some(loan) = self.loan.take() {
            self.mr.context.device.with(|engine, _| engine.end_share(loan));
        }
    }
}
