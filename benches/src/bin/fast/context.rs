//! Turns kprobes and tracepoints into raw tracepoints, which the kernel can run on made-up arguments.
//!
//! All get the same twelve [`Argument`]s. Each load from a context is pointed at the one that suits its hook.

use anyhow::Result;
use ebpf_ir::analysis::{Environment, Flow, Globals, Kind};
use ebpf_ir::{Code, FuncId, Object, Offset, Op, Order, ProgramType, Target};

/// What the context holds, in this order.
#[derive(Clone, Copy)]
pub enum Argument {
    Task,
    File,
    Dentry,
    Socket,
    Sock,
    /// Memory in which each word points to the task.
    Tasks,
    /// The same, for the file.
    Files,
    /// A process's array of three strings, as `execve` takes. It is a short string too.
    User,
    Zero,
    One,
    /// `AF_INET`, and `TCP_SYN_SENT`.
    Two,
    Tcp,
}

use Argument::*;

/// By a part of the hook's name. Any other hook gets the task.
#[rustfmt::skip]
const PARAMETERS: &[(&str, &[Argument])] = &[
    ("inet_bind", &[Socket]), ("inet6_bind", &[Socket]), ("inet_listen", &[Socket, One]),
    ("tcp_", &[Sock, One, One]),
    ("vfs_create", &[Task, Task, Dentry]), ("vfs_unlink", &[Task, Task, Dentry]), ("inode_create", &[Task, Dentry]),
    ("vfs_", &[File, User, One]), ("file_read", &[Files]), ("file_write", &[Files]), ("file_", &[File, File]),
    ("oom_kill", &[Tasks]), ("sched_switch", &[Zero, Task, Task]), ("irq", &[One, Task]),
    ("cap_capable", &[Task, Task, One, Zero]), ("handle_entry", &[User]),
];

/// The offsets of x86-64's argument registers in `struct pt_regs`.
const REGISTERS: [i16; 5] = [112, 104, 96, 88, 72];

fn argument(section: &str, ty: Option<ProgramType>, offset: i16, field: &[u8]) -> Argument {
    let parameter = |index: usize| match PARAMETERS.iter().find(|row| section.contains(row.0)) {
        Some((_, parameters)) => parameters.get(index).copied().unwrap_or(Zero),
        None => Task,
    };
    match (ty, field) {
        (_, b"skaddr") => Sock,
        (_, b"protocol") => Tcp,
        (_, b"family" | b"oldstate") => Two,
        (_, b"newstate") => One,
        (Some(ProgramType::Tracepoint), _) if section.contains("sys_enter") && offset >= 16 => User,
        (Some(ProgramType::RawTracepoint), _) => parameter(offset as usize / 8),
        (Some(ProgramType::Kprobe), _) => {
            REGISTERS.iter().position(|&it| it == offset).map_or(Zero, parameter)
        }
        _ => Zero,
    }
}

/// Points the loads of one function, which runs for `program`.
fn remap(object: &Object, globals: &Globals, program: FuncId, id: FuncId) -> Result<Code> {
    let section = &object.sections[object.functions[program].section].name;
    let mut cfg = object.functions[id].lift()?;
    let env = Environment::new(object, globals, id, Target::default());
    let (mut edits, mut index) = (Vec::new(), 0);
    Flow::walk(&cfg, &Order::new(&cfg), &env, |block, op, state| {
        if let Some(&Op::Load { from, .. }) = op {
            let (offset, (root, field)) = match from.offset {
                Offset::Const(offset) => (offset, Default::default()),
                Offset::Core(core) => {
                    (core.local, object.relocated_field(core.reloc).unwrap_or_default())
                }
            };
            if state[from.base].kind == Kind::Context
                || root == b"pt_regs"
                || root.starts_with(b"trace_event_raw")
            {
                edits.push((
                    block,
                    index,
                    argument(section, object.program_type(program), offset, field),
                ));
            }
        }
        index = if op.is_some() { index + 1 } else { 0 };
    });
    for (block, index, argument) in edits {
        if let Some(from) = cfg[block].insns[index].op.address_mut() {
            from.offset = Offset::Const(8 * argument as i16);
        }
    }
    Ok(cfg.lower()?)
}

/// The object with only the programs that can be run so, and their names.
pub fn as_raw_tracepoints(bytes: &[u8]) -> Result<(Vec<u8>, Vec<String>)> {
    let original = Object::read(bytes)?;
    let (globals, mut object, mut names) = (Globals::new(&original), original.clone(), Vec::new());
    for program in original.programs() {
        if !original.program_type(program).is_some_and(ProgramType::has_scalar_context) {
            continue;
        }
        for id in original.reachable_functions(program) {
            object.functions[id].code = remap(&original, &globals, program, id)?;
        }
        let section = original.functions[program].section;
        object.sections[section].name = format!("raw_tp/{}", original.sections[section].name);
        names.push(original.function_name(program).into_owned());
    }
    Ok((object.write()?, names))
}
