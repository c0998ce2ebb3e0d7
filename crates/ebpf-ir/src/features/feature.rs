//! A feature, and how surely it is needed.

use std::borrow::Cow;

use crate::KernelVersion;

/// What sort of thing a feature is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "named as in Linux")]
pub enum FeatureKind {
    Instruction,
    Helper,
    Kfunc,
    MapType,
    MapFlag,
    ProgramType,
    /// A section's name that stands for a way to attach.
    Section,
    BtfKind,
    /// Something that the verifier allows, such as loops.
    Other,
}

/// Something that kernels have had since some series.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Feature {
    /// The first series.
    pub since: KernelVersion,
    /// What sort of thing it is.
    pub kind: FeatureKind,
    /// Its name.
    pub name: Cow<'static, str>,
}

impl Feature {
    pub(super) fn new(
        kind: FeatureKind,
        name: impl Into<Cow<'static, str>>,
        (major, minor): Series,
    ) -> Feature {
        Feature { since: KernelVersion::new(major, minor), kind, name: name.into() }
    }
}

/// A version as tables spell it.
pub(super) type Series = (u16, u16);

/// How surely a kernel without a feature refuses the object, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// libbpf puts something older in its place. Other loaders may not.
    Adaptable,
    /// It is weak, or lies behind a test that is decided at load time, or in an optional program.
    Conditional,
    /// The object does not load or attach without it.
    Certain,
}
