//! What an object uses that the named kernel lacks.

use std::fmt;

use ebpf_ir::{Object, features};
use serde::Serialize;

use crate::{KernelVersion, Options};

/// How many users a message names.
const NAMED_USERS: usize = 3;

/// Something that the object uses, and that the kernel of [`Options::kernel`] does not have. Its text
/// is a warning. Versions are upstream's, so a distribution's kernel may have more.
///
/// ```
/// # let object = std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/callbacks.o"))?;
/// use ebpf_opt::{KernelVersion, Options};
///
/// let report = ebpf_opt::optimize(&object, &Options::new().kernel(KernelVersion::new(5, 15)))?.report;
/// assert_eq!(report.missing_features[0].name, "bpf_loop");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MissingFeature {
    /// What sort of thing it is.
    pub kind: FeatureKind,
    /// Its name.
    pub name: String,
    /// The kernel that was named.
    pub kernel: KernelVersion,
    /// No kernel before this one has it.
    pub since: KernelVersion,
    /// How surely the object fails without it.
    pub need: Need,
    /// The functions or maps that have that need.
    pub used_by: Vec<String>,
}

/// What sort of thing a [`MissingFeature`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "named as in Linux")]
#[non_exhaustive]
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

/// How surely an object fails on a kernel without a feature.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Need {
    /// It does not load or attach.
    Certain,
    /// The feature is weak, or lies behind a test that is decided at load time, or in a program that
    /// is not loaded by default.
    Conditional,
    /// libbpf puts something older in the feature's place. Other loaders may not.
    Adaptable,
}

impl fmt::Display for MissingFeature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let MissingFeature { name, kernel, since, used_by, .. } = self;
        let kind = match self.kind {
            FeatureKind::Instruction | FeatureKind::Other => "",
            FeatureKind::Helper => "the helper ",
            FeatureKind::Kfunc => "the kfunc ",
            FeatureKind::MapType => "the map type ",
            FeatureKind::MapFlag => "the map flag ",
            FeatureKind::ProgramType => "the program type ",
            FeatureKind::Section => "the hook ",
            FeatureKind::BtfKind => "the BTF kind ",
        };
        write!(f, "Linux {kernel} lacks {kind}{name} (not before {since})")?;
        match used_by.len() {
            0 => {}
            1..=NAMED_USERS => write!(f, ", used by {}", used_by.join(", "))?,
            count => write!(
                f,
                ", used by {} and {} more",
                used_by[..NAMED_USERS].join(", "),
                count - NAMED_USERS
            )?,
        }
        f.write_str(match self.need {
            Need::Certain => "",
            Need::Conditional => {
                "; that does no harm if the loader or a load-time test leaves the code out"
            }
            Need::Adaptable => "; libbpf works around that, but other loaders may not",
        })
    }
}

/// Nothing is missing unless the user named a kernel.
pub(crate) fn missing(object: &Object, options: &Options) -> Vec<MissingFeature> {
    let Some(kernel) = options.kernel else { return Vec::new() };
    let describe = |features::Use { feature, need, users }| MissingFeature {
        kind: match feature.kind {
            features::FeatureKind::Instruction => FeatureKind::Instruction,
            features::FeatureKind::Helper => FeatureKind::Helper,
            features::FeatureKind::Kfunc => FeatureKind::Kfunc,
            features::FeatureKind::MapType => FeatureKind::MapType,
            features::FeatureKind::MapFlag => FeatureKind::MapFlag,
            features::FeatureKind::ProgramType => FeatureKind::ProgramType,
            features::FeatureKind::Section => FeatureKind::Section,
            features::FeatureKind::BtfKind => FeatureKind::BtfKind,
            features::FeatureKind::Other => FeatureKind::Other,
        },
        name: feature.name.into_owned(),
        kernel,
        since: KernelVersion(feature.since),
        need: match need {
            features::Need::Certain => Need::Certain,
            features::Need::Conditional => Need::Conditional,
            features::Need::Adaptable => Need::Adaptable,
        },
        used_by: users,
    };
    features::missing(object, kernel.0).into_iter().map(describe).collect()
}
