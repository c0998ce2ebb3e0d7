//! What an object asks of a kernel: each feature that it uses, with the first series that has it.
//!
//! Versions are those of upstream Linux on x86-64. Where one is not known exactly, the table has
//! one that is too early, so that no kernel is said to lack what it has.

mod code;
mod declarations;
mod facts;
mod feature;
mod guards;

use std::collections::BTreeMap;

use self::code::Body;
pub use self::feature::{Feature, FeatureKind, Need};
use crate::{Entity, FuncId, KernelVersion, Object};

/// A feature of an object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Use {
    /// The feature.
    pub feature: Feature,
    /// The greatest need for it.
    pub need: Need,
    /// The functions or maps with that need, in the object's order. BTF has none.
    pub users: Vec<String>,
}

#[derive(Default)]
struct Uses(BTreeMap<Feature, (Need, Vec<String>)>);

impl Uses {
    fn add(&mut self, feature: Feature, need: Need, user: Option<&str>) {
        let (known, users) = self.0.entry(feature).or_insert((need, Vec::new()));
        if need > *known {
            (*known, *users) = (need, Vec::new());
        }
        let is_new = |user: &&str| need == *known && users.last().is_none_or(|last| last != user);
        let user = user.filter(is_new).map(str::to_owned);
        users.extend(user);
    }
}

/// The features that `object` uses and `kernel` lacks, the oldest first.
pub fn missing(object: &Object, kernel: KernelVersion) -> Vec<Use> {
    let mut uses = Uses::default();
    let mut add = |feature: Feature, need, user: Option<&str>| {
        if feature.since > kernel {
            uses.add(feature, need, user);
        }
    };
    let facts = facts::Facts::new(object);
    let mut bodies = vec![Body::default(); object.functions.id_bound()];
    object.functions.iter().for_each(|(id, _)| bodies[id.index()] = Body::of(&facts, id));
    let loaded = loaded_functions(object, &bodies);
    for (id, _) in object.functions.iter() {
        let Some(is_certain) = loaded[id.index()] else { continue };
        let most = if is_certain { Need::Certain } else { Need::Conditional };
        let name = object.function_name(id);
        let hook = declarations::of_program(object, id).map(|feature| (feature, Need::Certain));
        for (feature, need) in bodies[id.index()].features.clone().into_iter().chain(hook) {
            add(feature, need.min(most), Some(&name));
        }
    }
    for map in object.maps() {
        let name = object.symbol_name(map.symbol);
        declarations::of_map(&map).for_each(|feature| add(feature, Need::Certain, Some(name)));
    }
    declarations::of_types(object).for_each(|(feature, need)| add(feature, need, None));
    uses.0.into_iter().map(|(feature, (need, users))| Use { feature, need, users }).collect()
}

/// By function index: nothing if no program takes it along, or else whether it is sure to be verified.
fn loaded_functions(object: &Object, bodies: &[Body]) -> Vec<Option<bool>> {
    let mut loaded = vec![None; bodies.len()];
    let is_optional =
        |id: FuncId| object.sections[object.functions[id].section].name.starts_with('?');
    let mut pending = Vec::from_iter(object.programs().map(|id| (id, !is_optional(id))));
    if pending.is_empty() {
        // A library, of which a linker may take any part.
        pending.extend(object.functions.iter().map(|(id, _)| (id, false)));
    }
    let pointers = object.sections.values().flat_map(|section| section.relocs());
    pending.extend(pointers.filter_map(|p| Some((object.pointed_function(p.target)?, false))));
    while let Some((id, is_certain)) = pending.pop() {
        if loaded[id.index()] < Some(is_certain) {
            loaded[id.index()] = Some(is_certain);
            let callees = bodies[id.index()].callees.iter();
            pending
                .extend(callees.map(|(&callee, &is_reached)| (callee, is_certain && is_reached)));
        }
    }
    loaded
}
