//! Stands in for `kernel.rs` in a build without the `verify` feature.

use super::question::{OnHang, Question};
use super::{Verification, Verifier};
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub(crate) struct Guests {}

pub(super) fn ask(
    _: &Verifier,
    _: &[Question<'_>],
    _: OnHang,
    _: Option<&Guests>,
) -> Result<Vec<Vec<Verification>>> {
    let message = "this build cannot ask a kernel; build it again with the `verify` feature";
    Err(Error::new(ErrorKind::NoKernel, message))
}
