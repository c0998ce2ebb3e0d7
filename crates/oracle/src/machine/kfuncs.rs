//! Models of two kinds of kfunc: the iterator over numbers, and the cast that makes any address readable.

use ebpf_opt::KernelVersion;

use super::execute::{Registers, Run};
use super::fault::Fault;

/// The kfuncs that the interpreter knows. A call names one by its position here.
pub const KFUNCS: [&str; 4] =
    ["bpf_iter_num_new", "bpf_iter_num_next", "bpf_iter_num_destroy", "bpf_rdonly_cast"];
/// The one type that can be cast to: its name, and its id in this kernel's BTF.
pub const VIEW: (&str, u64) = ("rusage", 7001);

impl Run<'_, '_> {
    /// The iterator's eight bytes hold the number last given, and the end.
    pub fn kfunc(&mut self, id: i32, args: &Registers) -> Result<Option<u64>, Fault> {
        let (order, memory) = (self.machine.image.order, &mut self.machine.memory);
        let name = KFUNCS.get(id as usize).ok_or(Fault::Forbidden("the kfunc is not modelled"))?;
        if *name == "bpf_rdonly_cast" {
            if self.machine.image.kernel < KernelVersion::new(6, 2) || args.get(2)? != VIEW.1 {
                return Err(Fault::Forbidden("the kernel has no such cast"));
            }
            self.casts.insert(args.get(1)?);
            return args.get(1).map(Some);
        }
        let iterator = args.get(1)?;
        let (current, end, result) = match *name {
            "bpf_iter_num_new" => {
                ((args.get(2)? as i32).wrapping_sub(1), args.get(3)? as i32, Some(0))
            }
            "bpf_iter_num_next" => {
                let (last, end) = memory.read(iterator, 8)?.split_at(4);
                let (next, end) =
                    ((order.read(last) as i32).wrapping_add(1), order.read(end) as i32);
                if next < end { (next, end, Some(iterator)) } else { (0, 0, Some(0)) }
            }
            _ => (0, 0, None),
        };
        let words = [current, end].map(|number| order.word(number as u32));
        memory.write(iterator, 8)?.copy_from_slice(&words.concat());
        Ok(result)
    }
}
