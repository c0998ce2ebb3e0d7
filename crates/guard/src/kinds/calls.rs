//! How calls change the kinds, and what they acquire and release.

use ebpf_ir::btf::Kind;
use ebpf_ir::dataflow::LiveRegisters;
use ebpf_ir::helpers::{Effect, Helper, Parameter, Returns};
use ebpf_ir::kfuncs;
use ebpf_ir::resources::{Handle, Release};
use ebpf_ir::{Callee, FuncId, LineId, Reg, RegSet, TypeId};

use super::analysis::{Fact, Length, Role, Site};
use super::analyzer::Analyzer;
use super::buffers::has_length;
use super::ids::{InstanceId, SiteId};
use super::origin::Origins;
use super::transfer::returned;
use super::value::{Kinds, State, Value};
use crate::Error;
use crate::bodies::Body;
use crate::resources::{self, kfunc_name};

const GIVEN: &str = "a pointer into the heap is given to a function that cannot be guarded";
const RECURSIVE: &str = "this call is recursive, and a frame on its way cannot move into the heap";
const RECURSIVE_WITHOUT_HEAP: &str =
    "this call is recursive, which takes a stack in the heap; declare one with HEAP(bytes);";

impl Analyzer<'_> {
    pub(super) fn call(
        &mut self,
        id: InstanceId,
        line: Option<LineId>,
        callee: Callee,
        args: RegSet,
        state: &mut State,
        fact: &mut Fact,
    ) -> Result<(), Error> {
        if !matches!(callee, Callee::Function(id) if self.bodies.get(id).is_some() && self.object.is_static(id))
        {
            args.iter().for_each(|reg| self.found.exposed.extend(&state[reg].variables));
        }
        if let Callee::Function(function) = callee
            && self.bodies.get(function).is_some()
        {
            return self.call_function(id, function, state, fact);
        }
        fact.calls_kernel = true;
        let mut result = match callee.helper() {
            Some(helper) => self.call_helper(helper, state, fact),
            None => self.call_kfunc(callee, args, state, fact),
        };
        self.call_back(id, callee, args, state, fact)?;
        self.release(callee, state, fact);
        let gives_object = result.may_be(Kinds::OBJECT) && !result.is_cast;
        if let Some(acquire) = resources::acquired_by(self.object, callee, gives_object) {
            let site = *fact.acquires.get_or_insert_with(|| {
                let (object, freed_by, is_released) = (None, None, false);
                let site =
                    Site { instance: id, line, callee, acquire, object, freed_by, is_released };
                self.found.sites.push(site);
                self.found.sites.len() - 1
            });
            self.hold(site, state, &mut result);
        }
        returned(state, result);
        Ok(())
    }

    /// Notes that a site has run, and ties it to the value that names its resource.
    fn hold(&mut self, site: SiteId, state: &mut State, result: &mut Value) {
        state.holdings.unreleased.insert(site);
        if !state.holdings.held.insert(site) {
            state.holdings.held_twice.insert(site);
        }
        let Site { instance, acquire, .. } = self.found.sites[site];
        match acquire.handle {
            Handle::Result => (result.sites, result.exact) = ([site].into(), Some(0)),
            Handle::Stack(reg) => {
                let pointer = state[reg].clone();
                let owner = pointer.stack.and_then(|(frame, _)| {
                    self.found.callers(instance).nth(state.frames.len().checked_sub(frame + 1)?)
                });
                self.found.sites[site].object = owner.zip(pointer.exact);
                state.write_stack(
                    &pointer,
                    Value { sites: [site].into(), ..Value::of(Kinds::NUMBER) },
                );
            }
            Handle::SpinLock | Handle::Section(_) => {}
        }
    }

    fn call_function(
        &mut self,
        id: InstanceId,
        function: FuncId,
        state: &mut State,
        fact: &mut Fact,
    ) -> Result<(), Error> {
        let instances = &self.found.instances;
        if self.found.callers(id).any(|caller| instances[caller].function == function) {
            fact.fault = Some(if self.has_heap { RECURSIVE } else { RECURSIVE_WITHOUT_HEAP });
            self.bodies[function]
                .arguments
                .iter()
                .for_each(|reg| self.found.locals.must_move(&state[reg]));
            returned(state, Value::number(Origins::MEMORY));
            return Ok(());
        }
        let (caller, (block, index)) = (instances[id].function, self.point);
        let callee = match fact.callees.first() {
            Some(&callee) => callee,
            None => self.add_instance(function, Role::Called, Some(id))?,
        };
        fact.callees.insert(callee);
        let mut entry = state.entered();
        self.bodies[function].arguments.iter().for_each(|reg| entry[reg] = state[reg].clone());
        // It cannot reach its callers' frames, and need not be followed again for each change in them.
        let is_apart = crate::layout::is_allocators(&self.object.function_name(function))
            && self.bodies[function].arguments.iter().all(|reg| state[reg].is_scalar());
        if is_apart {
            entry.frames.fill(Default::default());
        }
        let exit = self.run(callee, &entry)?;
        let result = exit.as_ref().map(|exit| exit[Reg::R0].clone()).unwrap_or_default();
        // The verifier lets no function return a pointer into the stack. `memcpy` returns zero instead.
        let is_read = || {
            let Body { cfg, order, .. } = &self.bodies[caller];
            let signature = self.bodies.signature(self.object, Callee::Function(caller));
            signature.is_none_or(|(returns, _)| self.is_pointer(returns))
                && LiveRegisters::new(cfg, order).before(cfg, block, index + 1).contains(Reg::R0)
        };
        if result.may_be(Kinds::STACK) && (!self.bodies.supplied.contains(&function) || is_read()) {
            self.found.locals.must_move(&result);
        }
        let is_zeroed = result.may_be(Kinds::STACK) && self.bodies.supplied.contains(&function);
        let result = if is_zeroed { Value::at(Kinds::LITERAL, 0) } else { result };
        if let Some((returns, parameters)) =
            self.bodies.signature(self.object, Callee::Function(function))
        {
            let passed = parameters
                .iter()
                .map(|it| it.ty)
                .zip(RegSet::ARGUMENTS.iter().map(|reg| &entry[reg]));
            let defies =
                |(ty, value): (TypeId, &Value)| self.is_pointer(ty) && value.may_be(Kinds::NUMBER);
            let defies = self.has_heap && passed.chain([(returns, &result)]).any(defies);
            self.found.instances[callee].defies_prototype |= defies;
        }
        if let Some(mut exit) = exit.filter(|_| !is_apart) {
            exit.frames.pop();
            (state.frames, state.holdings) = (exit.frames, exit.holdings);
        }
        returned(state, result);
        Ok(())
    }

    fn call_helper(&mut self, helper: &Helper, state: &mut State, fact: &mut Fact) -> Value {
        self.pass_addresses(helper, state, fact);
        for (reg, parameter) in helper.signature() {
            self.pass_buffer(helper, (reg, parameter), state, fact);
            let follows_heap_buffer = fact.heap.contains(Reg::ALL[reg.index() - 1])
                && helper.signature().any(|it| it.0.index() + 1 == reg.index() && has_length(it.1));
            if self.variables.bounds_lengths
                && follows_heap_buffer
                && state[reg].literal().is_none()
            {
                fact.lengths.push(Length { reg, may_be_zero: !helper.has(Effect::NeedsBytes) });
            } else if parameter == Parameter::Bounded || parameter.is_special() {
                fact.bounded.insert(reg);
            }
        }
        let first = &state[Reg::R1];
        match helper.returns {
            Returns::Scalar | Returns::Invariant => Value::number(Origins::of_result(helper)),
            Returns::Lookup | Returns::Memory if first.may_be(Kinds::OBJECT_MAP) => {
                Value::of(Kinds::OBJECT)
            }
            Returns::Lookup | Returns::Memory => Value::of(Kinds::MEMORY),
            Returns::Pointer if helper.has(Effect::ReturnsSized) => Value::of(Kinds::MEMORY),
            // A socket may be released through what it was cast to.
            Returns::Pointer if helper.arguments().len() == 1 => {
                Value { sites: first.sites.clone(), is_cast: true, ..Value::at(Kinds::OBJECT, 0) }
            }
            Returns::Pointer => Value::of(Kinds::OBJECT),
        }
    }

    fn call_kfunc(
        &mut self,
        callee: Callee,
        args: RegSet,
        state: &State,
        fact: &mut Fact,
    ) -> Value {
        fact.bounded = args;
        let effect = kfuncs::effect(kfunc_name(self.object, callee));
        let Some(((result, parameters), btf)) =
            self.bodies.signature(self.object, callee).zip(self.object.btf.as_ref())
        else {
            args.iter().for_each(|reg| self.found.locals.seal(&state[reg], None));
            return Value::of(Kinds::UNKNOWN);
        };
        for (parameter, reg) in parameters.iter().zip(args.iter()) {
            let pointee = btf.pointee(parameter.ty).map(|ty| btf.resolve(ty));
            let is_kernels = pointee.is_some_and(|ty| {
                ["bpf_iter_", "bpf_dynptr"].iter().any(|it| btf.name(ty).starts_with(it))
            });
            match callee {
                Callee::Function(_) => self.found.locals.seal(&state[reg], None),
                _ if is_kernels || kfunc_name(self.object, callee).contains("irq") => {
                    let bytes = pointee.and_then(|ty| btf.size_of(ty));
                    self.found.locals.seal(&state[reg], bytes.map(|bytes| bytes as i64))
                }
                _ => self.touch(&state[reg], None),
            }
            if self.is_pointer(parameter.ty) && state[reg].may_be_heap_buffer() {
                match callee {
                    Callee::Function(_) => fact.fault = self.has_heap.then_some(GIVEN),
                    _ if effect == kfuncs::Effect::CastsNumber => {}
                    _ => self.follow(state, reg, fact),
                }
            }
        }
        match btf.pointee(result).map(|ty| &btf[btf.resolve(ty)].kind) {
            Some(Kind::Int { .. }) => Value::of(Kinds::MEMORY),
            Some(_) if effect == kfuncs::Effect::Slices => Value::of(Kinds::MEMORY),
            Some(_) => Value::of(Kinds::OBJECT),
            None => Value::of(Kinds::NUMBER),
        }
    }

    fn release(&mut self, callee: Callee, state: &mut State, fact: &mut Fact) {
        let Some(release) = resources::released_by(self.object, callee) else { return };
        let mut offset = Some(0);
        fact.releases = match release {
            Release::Frees(reg) | Release::Consumes(reg) if state[reg].may_be(Kinds::STACK) => {
                state.read_stack(&state[reg]).sites
            }
            Release::Frees(reg) | Release::Consumes(reg) => {
                offset = state[reg].exact;
                state[reg].sites.clone()
            }
            Release::Ends(handle) => {
                let is_ended = |site: &usize| self.found.sites[*site].acquire.handle == handle;
                state.holdings.unreleased.iter().copied().filter(is_ended).collect()
            }
        };
        for id in &fact.releases {
            let site = &mut self.found.sites[*id];
            site.is_released = true;
            if matches!(release, Release::Frees(_)) {
                site.freed_by = offset.map(|offset| (callee, offset)).or(site.freed_by);
            }
            let holdings = &mut state.holdings;
            holdings.unreleased.remove(id);
            // Of two that were held, one still is.
            if !holdings.held_twice.remove(id) {
                holdings.held.remove(id);
            }
        }
    }

    fn is_pointer(&self, ty: TypeId) -> bool {
        self.object.btf.as_ref().is_some_and(|btf| btf.pointee(ty).is_some())
    }
}
