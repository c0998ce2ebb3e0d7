//! What an object's BTF holds, or lacks, that would make libbpf refuse the whole file.

use std::collections::BTreeSet;
use std::slice;

use libbpf_sys as sys;

use crate::libbpf::{quietly, text};

/// The highest kind of pinning that libbpf knows.
const PIN_BY_NAME: u32 = 1;

/// An object's BTF, parsed by libbpf, which checks that each type is whole.
pub(super) struct Types(*mut sys::btf);

fn kind(of: &sys::btf_type) -> u32 {
    of.info >> 24 & 0x7f
}

impl Types {
    pub(super) fn parse(section: &[u8]) -> Option<Self> {
        let size = u32::try_from(section.len()).ok()?;
        // SAFETY: libbpf copies `size` bytes.
        let (btf, _) = quietly(|| unsafe { sys::btf__new(section.as_ptr().cast(), size) });
        (!btf.is_null()).then(|| Self(btf))
    }

    /// The names of the functions and variables.
    pub(super) fn declared(&self) -> BTreeSet<String> {
        let declarations = self
            .all()
            .filter(|(_, found)| matches!(kind(found), sys::BTF_KIND_FUNC | sys::BTF_KIND_VAR));
        declarations.filter_map(|(_, found)| self.name(found.name_off)).collect()
    }

    /// Where in the section map definitions name a `pinning` field whose value is a loader's own,
    /// as Cilium's are.
    pub(super) fn foreign_pinning_fields(&self) -> Vec<usize> {
        let mut size = 0;
        // SAFETY: for BTF that is native and unchanged, this is the buffer that the types lie in.
        let start = unsafe { sys::btf__raw_data(self.0, &mut size) }.addr();
        self.members()
            .map(|(_, member)| member)
            .filter(|member| self.number(member.type_).is_some_and(|value| value > PIN_BY_NAME))
            .filter(|member| self.name(member.name_off).as_deref() == Some("pinning"))
            .filter_map(|member| std::ptr::from_ref(member).addr().checked_sub(start))
            .collect()
    }

    /// Whether each member lies within its structure. The kernel insists on that, but libbpf
    /// copies a struct_ops member before it asks the kernel, and would read out of bounds.
    pub(super) fn members_fit(&self) -> bool {
        self.members().all(|(structure, member)| {
            let has_bitfields = structure.info >> 31 != 0;
            let bit = if has_bitfields { member.offset & 0xff_ffff } else { member.offset };
            // SAFETY: a structure's union holds its size.
            bit / 8 <= unsafe { structure.__bindgen_anon_1.size }
        })
    }

    fn members(&self) -> impl Iterator<Item = (&sys::btf_type, &sys::btf_member)> {
        let structures = self.all().filter(|(_, found)| kind(found) == sys::BTF_KIND_STRUCT);
        structures.flat_map(|(pointer, structure)| {
            // SAFETY: a structure is followed by as many members as its `info` says.
            let members = unsafe {
                slice::from_raw_parts(pointer.add(1).cast(), (structure.info & 0xff_ffff) as usize)
            };
            members.iter().map(move |member| (structure, member))
        })
    }

    /// The number that `__uint()` encodes as a pointer to an array of that length.
    fn number(&self, id: u32) -> Option<u32> {
        let (_, pointer) = self.get(id).filter(|(_, found)| kind(found) == sys::BTF_KIND_PTR)?;
        // SAFETY: a pointer's union holds a type, and an array is followed by its description.
        unsafe {
            let (array, _) = self
                .get(pointer.__bindgen_anon_1.type_)
                .filter(|(_, found)| kind(found) == sys::BTF_KIND_ARRAY)?;
            Some((*array.add(1).cast::<sys::btf_array>()).nelems)
        }
    }

    fn all(&self) -> impl Iterator<Item = (*const sys::btf_type, &sys::btf_type)> {
        (1..).map_while(|id| self.get(id))
    }

    /// The pointer reaches what follows the type, which the reference may not.
    fn get(&self, id: u32) -> Option<(*const sys::btf_type, &sys::btf_type)> {
        // SAFETY: libbpf answers with null or a type that lives as long as `self`.
        unsafe {
            let pointer = sys::btf__type_by_id(self.0, id);
            Some((pointer, pointer.as_ref()?))
        }
    }

    fn name(&self, offset: u32) -> Option<String> {
        // SAFETY: libbpf answers with null or a terminated string.
        unsafe { text(sys::btf__name_by_offset(self.0, offset)) }
    }
}

impl Drop for Types {
    fn drop(&mut self) {
        // SAFETY: the BTF is ours, and is not used again.
        unsafe { sys::btf__free(self.0) };
    }
}
