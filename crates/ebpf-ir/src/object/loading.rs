//! What a loader is likely to make of an object's functions.

use super::Object;
use crate::context::Field;
use crate::{CoreId, FuncId, Op, ProgramType, Reloc, btf};

impl Object {
    /// The type that some loader gives a program for its section. cilium/ebpf takes `tc/entry` for `tc`.
    pub fn likely_type(&self, id: FuncId) -> Option<ProgramType> {
        let section = &self.sections[self.functions[id].section].name;
        self.program_type(id).or_else(|| ProgramType::of_section(section.split_once('/')?.0))
    }

    /// A guess at a program's type that is good enough for an estimate: by its section, by the
    /// context that it declares, or by the pointers to a packet that it loads.
    pub fn probable_type(&self, id: FuncId) -> Option<ProgramType> {
        let function = &self.functions[id];
        let section = self.sections[function.section].name.trim_start_matches('?');
        let declared = || {
            let btf = self.btf.as_ref()?;
            let context = btf.pointee(btf.signature(function.btf?)?.1.first()?.ty)?;
            ProgramType::with_context(&btf.name(btf.resolve(context)))
        };
        let loads = |ty: ProgramType, field: Field| {
            let mut accesses =
                function.code.slots.iter().filter_map(|slot| Op::decode(&[*slot])?.access());
            accesses.any(|(at, size)| {
                at.const_offset().is_some_and(|offset| ty.context_field(offset, size) == field)
            })
        };
        let has_packet = |ty: ProgramType| {
            (loads(ty, Field::Packet) && loads(ty, Field::PacketEnd)).then_some(ty)
        };
        (self.likely_type(id).filter(|&ty| ty != ProgramType::Ext))
            .or_else(declared)
            .or_else(|| ProgramType::of_section(section))
            .or_else(|| section.starts_with("xdp").then_some(ProgramType::Xdp))
            .or_else(|| has_packet(ProgramType::SchedCls))
    }

    /// Whether the verifier checks the function by its prototype, apart from its callers. libbpf has a
    /// hidden function verified as a static one.
    pub fn is_verified_alone(&self, id: FuncId) -> bool {
        let Some(function) = self.functions.get(id) else { return false };
        let is_global = |(btf, ty): (&btf::Btf, crate::TypeId)| {
            matches!(btf[ty].kind, btf::Kind::Function { linkage: btf::GLOBAL, .. })
        };
        function.symbol.is_some_and(|symbol| self.symbols[symbol].visibility == 0)
            && self.btf.as_ref().zip(function.btf).is_some_and(is_global)
    }

    /// The names of the structure that a CO-RE relocation starts from, and of its member that it leads into.
    pub fn relocated_field(&self, id: CoreId) -> Option<(&[u8], &[u8])> {
        let (btf, reloc) = (self.btf.as_ref()?, self.core_relocs.get(id)?);
        let root = &btf[btf.resolve(reloc.root)];
        let btf::Kind::Struct { members, .. } = &root.kind else { return None };
        let index: usize = btf.string(reloc.access).split(':').nth(1)?.parse().ok()?;
        Some((btf.bytes(root.name), btf.bytes(members.get(index)?.name)))
    }

    /// `program` and all that it leads to, in the order in which libbpf puts them end to end: each
    /// function when it is first met, and its own callees straight after it.
    pub fn linked_functions(&self, program: FuncId) -> Vec<FuncId> {
        let (mut linked, mut seen) = (vec![program], std::collections::HashSet::from([program]));
        let mut path = vec![self.functions[program].code.referenced_functions()];
        while let Some(rest) = path.last_mut() {
            match rest.find(|&callee| seen.insert(callee)) {
                Some(callee) => {
                    linked.push(callee);
                    path.push(self.functions[callee].code.referenced_functions());
                }
                None => _ = path.pop(),
            }
        }
        linked
    }

    /// Marks each instruction that holds one of `numbers`, which a loader finds by value and replaces.
    pub fn mark_placeholders(&mut self, numbers: &[u64]) {
        for id in
            Vec::from_iter(self.functions.iter().map(|(id, _)| id).filter(|_| !numbers.is_empty()))
        {
            let code = &mut self.functions[id].code;
            code.slots_holding(numbers)
                .into_iter()
                .for_each(|index| code.slots[index].reloc = Some(Reloc::Placeholder));
        }
    }
}
