//! Reads that may fault, and the helpers that read the current task.

use ebpf_opt::KernelVersion;

use super::execute::{Registers, Run};
use super::fault::Fault;
use super::maps::{EFAULT, ERANGE};
use super::surroundings::USER_LIMIT;
use ebpf_opt_prove::helpers::{PROBE_READ_KERNEL, PROBE_READ_USER};

/// From here on `bpf_get_current_comm` fills the rest of its buffer.
const PADS_NAMES: KernelVersion = KernelVersion::new(6, 4);

impl Run<'_, '_> {
    /// The bytes at any address, unless one of them is not mapped.
    pub fn probe(&self, address: u64, size: usize) -> Result<Option<Vec<u8>>, Fault> {
        let machine = &self.machine;
        let byte = |index| {
            let at = address.wrapping_add(index as u64);
            Ok(machine.memory.probe(at)?.or(machine.circumstances.byte(machine.image.order, at)))
        };
        (0..size).map(byte).collect()
    }

    /// Each of these helpers clears the whole buffer when it fails.
    pub fn probe_read(&mut self, helper: i32, args: &Registers) -> Result<i64, Fault> {
        let (size, from) = (args.get(2)? as u32 as usize, args.get(3)?);
        self.note_buffer(from, 1);
        let bytes = match (helper, from < USER_LIMIT) {
            (PROBE_READ_KERNEL, true) => Err(ERANGE),
            (PROBE_READ_USER, false) => Err(EFAULT),
            _ => self.probe(from, size)?.ok_or(EFAULT),
        };
        self.fill(args.get(1)?, bytes.as_ref().unwrap_or(&vec![0; size]))?;
        Ok(bytes.err().unwrap_or(0))
    }

    pub fn read_string(&mut self, args: &Registers) -> Result<i64, Fault> {
        let (to, size, from) = (args.get(1)?, args.get(2)? as u32 as usize, args.get(3)?);
        let mut string = Vec::new();
        while string.len() < size && string.last() != Some(&0) {
            let next = self.probe(from.wrapping_add(string.len() as u64), 1)?;
            let Some(byte) = next.filter(|_| from >= USER_LIMIT) else {
                self.fill(to, &vec![0; size])?;
                return Ok(if from < USER_LIMIT { ERANGE } else { EFAULT });
            };
            string.extend(byte);
        }
        string.last_mut().into_iter().for_each(|last| *last = 0);
        self.fill(to, &string)?;
        Ok(string.len() as i64)
    }

    pub fn task_name(&mut self, args: &Registers) -> Result<i64, Fault> {
        let size = args.get(2)? as u32 as usize;
        let field = self.machine.circumstances.task_name;
        let mut name = Vec::from_iter(field.into_iter().take_while(|&byte| byte != 0));
        name.truncate(size.saturating_sub(1));
        // Older kernels copy by words while whole ones fit, and clear no more than the last of them.
        let written = match (name.len() + 1).next_multiple_of(8) {
            _ if self.machine.image.kernel >= PADS_NAMES => size,
            words if words <= size => words,
            _ => name.len() + 1,
        };
        name.resize(written, 0);
        self.fill(args.get(1)?, &name).map(|()| 0)
    }
}
