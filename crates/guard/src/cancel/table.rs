//! Gives a stack word to each resource that a run may hold when it is cancelled.

use std::collections::{BTreeSet, HashMap};

use ebpf_ir::resources::Handle;
use ebpf_ir::{Callee, Object};
use petgraph::unionfind::UnionFind;

use crate::Error;
use crate::bodies::name_of;
use crate::kinds::{Analysis, Holdings, InstanceId, Point, Role, Site, SiteId};
use crate::loops::Choice;

/// The sites that one call may release, which are never held together.
pub(crate) struct Resource {
    pub handle: Handle,
    pub release: Callee,
    /// What is added to the pointer, or to the frame pointer for an object on the stack.
    pub offset: i64,
    /// Whose pad releases it. A callback may not return with one, and a frame's go with the frame.
    owner: InstanceId,
    /// Its position among those of its run.
    pub word: usize,
}

pub(crate) struct Table {
    resources: Vec<Resource>,
    of_site: HashMap<SiteId, usize>,
    /// By instance: what may be held when it or a callee is cancelled, if that can happen.
    at_risk: Vec<Option<Holdings>>,
    /// By root: how many stack words the run has.
    words: HashMap<InstanceId, usize>,
}

fn is_resource(site: &Site) -> bool {
    site.is_released || matches!(site.acquire.undo, Some(Callee::Helper(_)))
}

/// Whether a pad can give back what a site has acquired, if that is anything.
pub(super) fn is_releasable(analysis: &Analysis, holdings: &Holdings, id: SiteId) -> bool {
    let site = &analysis.sites[id];
    !is_resource(site) || !holdings.held_twice.contains(&id) && resource(analysis, site).is_some()
}

impl Table {
    pub fn new(
        object: &Object,
        analysis: &Analysis,
        choices: &[Choice],
        gates: &[Vec<Point>],
    ) -> Result<Table, Error> {
        let mut table = Table {
            resources: Vec::new(),
            of_site: HashMap::new(),
            at_risk: vec![None; choices.len()],
            words: HashMap::new(),
        };
        let (mut groups, mut everywhere) =
            (UnionFind::new(analysis.sites.len()), Holdings::default());
        for (id, instance) in analysis.instances.iter().enumerate() {
            for fact in instance.facts.values() {
                fact.releases
                    .iter()
                    .zip(fact.releases.iter().skip(1))
                    .for_each(|(&a, &b)| _ = groups.union(a, b));
            }
            let latches = choices[id].cancellable.iter().flat_map(|it| &it.shape.latches);
            let at_gates = gates[id].iter().map(|point| {
                let before = instance.facts.get(point).map(|fact| &fact.holdings);
                before.or(instance.holdings.get(&point.0))
            });
            let at_frames =
                instance.facts.values().filter(|it| it.moves_top).map(|it| Some(&it.holdings));
            for holdings in
                latches.map(|latch| instance.holdings.get(latch)).chain(at_gates).chain(at_frames)
            {
                let holdings = holdings.cloned().unwrap_or_default();
                analysis.callers(id).for_each(|caller| {
                    table.at_risk[caller].get_or_insert_default().join(&holdings)
                });
                everywhere.join(&holdings);
            }
        }
        let held = everywhere.held.iter().copied().chain(everywhere.unreleased.iter().copied());
        for id in held.filter(|&id| is_resource(&analysis.sites[id])) {
            if table.of_site.contains_key(&id) {
                continue;
            }
            let site = &analysis.sites[id];
            let group =
                Vec::from_iter((0..analysis.sites.len()).filter(|&other| groups.equiv(id, other)));
            let refuse = |problem: &str| {
                let name = name_of(object, site.callee);
                let reason = format!(
                    "what {name} takes is held where the run may be cancelled, and {problem}"
                );
                Error::refusal(
                    object,
                    analysis.instances[site.instance].function,
                    site.line,
                    reason,
                )
            };
            if group.iter().any(|id| everywhere.held_twice.contains(id)) {
                return Err(refuse(
                    "a cancellation cannot release two of them; hold one at a time",
                ));
            }
            let Some(mut resource) = resource(analysis, site) else {
                if everywhere.held.contains(&id) {
                    return Err(refuse(
                        "nothing is known to release it; release it before the loop, or on some path after it",
                    ));
                }
                continue;
            };
            let count =
                table.words.entry(analysis.callers(site.instance).last().unwrap_or(0)).or_default();
            (resource.word, *count) = (*count, *count + 1);
            table.of_site.extend(group.into_iter().map(|id| (id, table.resources.len())));
            table.resources.push(resource);
        }
        Ok(table)
    }

    pub fn can_cancel(&self, id: InstanceId) -> bool {
        self.at_risk[id].is_some()
    }

    pub fn words_of(&self, root: InstanceId) -> usize {
        self.words.get(&root).copied().unwrap_or(0)
    }

    /// The resources that these sites stand for, each once.
    pub fn resources<'a>(&self, sites: impl IntoIterator<Item = &'a SiteId>) -> Vec<&Resource> {
        let indices: BTreeSet<_> =
            sites.into_iter().filter_map(|site| self.of_site.get(site)).collect();
        indices.into_iter().map(|&index| &self.resources[index]).collect()
    }

    /// All that a cancellation in the instance or its callees may have to release.
    pub fn at_risk(&self, id: InstanceId) -> Vec<&Resource> {
        self.resources(self.at_risk[id].iter().flat_map(|holdings| &holdings.unreleased))
    }

    /// What an instance's pad releases, in order. Under a spin lock no other helper may be called.
    pub fn released_in(&self, id: InstanceId) -> Vec<&Resource> {
        let mut own = self.at_risk(id);
        own.retain(|resource| resource.owner == id || resource.handle == Handle::SpinLock);
        own.reverse();
        own.sort_by_key(|resource| resource.handle != Handle::SpinLock);
        own
    }
}

fn resource(analysis: &Analysis, site: &Site) -> Option<Resource> {
    let (release, mut offset) = site.freed_by.or(site.acquire.undo.map(|undo| (undo, 0)))?;
    let mut owner =
        analysis.callers(site.instance).find(|&id| analysis.instances[id].role != Role::Called)?;
    if let Handle::Stack(_) = site.acquire.handle {
        (owner, offset) = site.object?;
    }
    Some(Resource { handle: site.acquire.handle, release, offset, owner, word: 0 })
}
