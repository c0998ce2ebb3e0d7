//! Runs the before-and-after files in `tests/cases`. `BLESS=1` rewrites what follows each `-->`.
//!
//! ```text
//! == What the case shows
//! passes: constants dead-code     by default the pass that the file is named after, or else all
//! section: tc                     by default xdp
//! flags: size strict 6.12 limit=3 the level, alignment, oldest kernel and frozen variables
//! seams: 1 3                      the blocks at which joined programs start, with the context in `r6`
//!     r0 = 1
//!     exit
//! fn1                             a static function
//!     exit
//! -->                             without this, nothing may change
//!     ...
//! ```
//!
//! `sym0` is a hash map, `sym1` the read-only `limit` of four bytes, `sym2` a writable variable, and
//! `sym3` another map. `core0` asks for a field's offset, and `core1` for its size. The flag `typed`, given
//! first, adds a licence and BTF.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ebpf_ir::btf::{Btf, Kind, Member, SectionVariable};
use ebpf_ir::setting::Setting;
use ebpf_ir::{
    Binding, BlockId, CoreId, CoreReloc, Endian, Entity, Object, Place, ProgramType, Reg, Seams,
    Section, Symbol, SymbolId, SymbolKind, TypeId, text,
};
use ebpf_opt_peephole::{Level, Options, optimize, optimize_observed, passes};

fn surroundings() -> Object {
    let mut object = Object::default();
    let hash_map = [1u32, 4, 64, 16, 0].map(u32::to_le_bytes).concat();
    let maps = object.sections.push(Section::data("maps", hash_map.repeat(2)));
    let rodata = object.sections.push(Section::data(".rodata", vec![0; 16]));
    let data = object.sections.push(Section::data(".data", vec![0; 64]));
    for (name, section, offset, size) in [
        ("table", maps, 0, 20),
        ("limit", rodata, 0, 4),
        ("state", data, 0, 64),
        ("other_table", maps, 20, 20),
    ] {
        object.symbols.push(Symbol {
            name: name.to_owned(),
            kind: SymbolKind::Object,
            binding: Binding::Global,
            visibility: 0,
            place: Place::Section { section, offset },
            size,
        });
    }
    for kind in [CoreReloc::FIELD_OFFSET, 1] {
        object.core_relocs.push(CoreReloc { root: TypeId(1), access: Default::default(), kind });
    }
    object
}

/// Declares the GPL, makes `core0` ask for `task_struct.tgid`, and `sym4` an array of 64-bit numbers.
fn add_types(object: &mut Object) {
    object.sections.push(Section::data("license", b"GPL\0".to_vec()));
    let mut btf = Btf::default();
    let member = |btf: &mut Btf, name, ty| Member { name: btf.add_string(name), ty, offset: 0 };
    let [int, long] =
        [4, 8].map(|size| btf.add_type("int", Kind::Int { size, encoding: 8 * size }));
    let members = vec![member(&mut btf, "tgid", int)];
    let root = btf.add_type("task_struct", Kind::Struct { size: 4, members });
    let access = btf.add_string("0:0");
    object.core_relocs[CoreId::new(0)] = CoreReloc { root, access, kind: CoreReloc::FIELD_OFFSET };
    let two = btf.add_type("", Kind::Array { element: int, index: int, length: 2 });
    let members =
        [("type", two), ("max_entries", two), ("key", int), ("value", long)].map(|(name, ty)| {
            let pointer = btf.add_type("", Kind::Pointer(ty));
            member(&mut btf, name, pointer)
        });
    let ty = btf.add_type("", Kind::Struct { size: 32, members: members.into() });
    let variable = btf.add_type("array", Kind::Variable { ty, linkage: 1 });
    let variables = vec![SectionVariable { variable, offset: 0, size: 32 }];
    btf.add_type(".maps", Kind::Section { size: 32, variables });
    let section = object.sections.push(Section::data(".maps", vec![0; 32]));
    let (name, place) = ("array".to_owned(), Place::Section { section, offset: 0 });
    object.symbols.push(Symbol {
        name,
        place,
        size: 32,
        ..object.symbols[SymbolId::new(0)].clone()
    });
    object.btf = Some(btf);
}

fn parse(source: &str, file: &str) -> (Object, Options) {
    let only = passes().any(|pass| pass.name == file).then(|| vec![file.to_owned()]);
    let mut options = Options { only, check: true, ..Options::default() };
    let (mut section, mut bodies) = ("xdp", vec![String::new()]);
    let mut starts = Vec::new();
    for line in source.lines().skip(1) {
        match line.split_once(": ") {
            Some(("passes", "all")) => options.only = None,
            Some(("passes", names)) => {
                options.only = Some(names.split(' ').map(String::from).collect())
            }
            Some(("seams", blocks)) => {
                starts.extend(blocks.split(' ').map(|block| BlockId::new(block.parse().unwrap())))
            }
            Some(("section", name)) => section = name,
            Some(("flags", flags)) => flags.split(' ').for_each(|flag| set(&mut options, flag)),
            _ if line.starts_with("fn") => bodies.push(String::new()),
            _ => writeln!(bodies.last_mut().unwrap(), "{line}").unwrap(),
        }
    }
    let mut object = surroundings();
    if source.contains("flags: big-endian") {
        object.endian = Endian::Big;
    }
    if source.contains("flags: settings") {
        let rodata = object.section_named(".rodata").unwrap();
        object.sections[rodata].name = ".rodata.config".to_owned();
    }
    if source.contains("flags: typed") {
        add_types(&mut object);
    }
    let sections = [section, Section::TEXT].map(|name| object.sections.push(Section::code(name)));
    for (index, body) in bodies.iter().enumerate() {
        let code = text::assemble(body).unwrap_or_else(|error| panic!("{error} in {source}"));
        let name = format!("fn{index}");
        let function = object.add_function(&name, Binding::Local, sections[index.min(1)], code);
        object.functions[function].btf = object.btf.as_mut().map(|btf| {
            let prototype =
                btf.add_type("", Kind::Prototype { result: TypeId::new(1), parameters: vec![] });
            btf.add_type(&name, Kind::Function { prototype, linkage: 0 })
        });
    }
    if !starts.is_empty() {
        object.mark_placeholders(&options.placeholders);
        let program = object.programs().next().unwrap();
        let cfg = object.functions[program].lift().unwrap();
        object.functions[program].code = cfg.lower().unwrap();
        object.functions[program].seams = Some(Arc::new(Seams {
            cfg,
            starts,
            speculating: Vec::new(),
            context: Reg::R6,
            program_type: ProgramType::Xdp,
            arrays: Vec::new(),
        }));
    }
    (object, options)
}

fn set(options: &mut Options, flag: &str) {
    match (flag, flag.split_once('=')) {
        ("size", _) => options.level = Level::Size,
        ("fast", _) => options.level = Level::Fast,
        ("privileged", _) => options.target.privileged = true,
        ("strict", _) => options.target.strict_alignment = true,
        ("big-endian" | "settings" | "typed", _) => {}
        (_, Some(("placeholder", number))) => options.placeholders.push(number.parse().unwrap()),
        (_, Some(("keep", name))) => options.keep.push(name.to_owned()),
        (_, Some((name, value))) => options.set.push(Setting::new(name, value)),
        _ => options.target.kernel = flag.parse().unwrap(),
    }
}

fn print(object: &Object) -> String {
    let mut text = String::new();
    for (id, function) in object.functions.iter() {
        let heading = if object.is_program(id) { String::new() } else { format!("{id}\n") };
        write!(text, "{heading}{}", function.lift().unwrap()).unwrap();
    }
    text
}

/// The case as it should stand in its file.
fn run(case: &str, file: &str) -> Result<String, String> {
    let (source, expected) = case.split_once("-->\n").map_or((case, None), |(a, b)| (a, Some(b)));
    let (mut object, options) = parse(source, file);
    let before = print(&object);
    // A step that makes the code longer is thrown away, and only an observer sees it.
    let has_grown = AtomicBool::new(false);
    let watch = |step: &ebpf_ir::Step| {
        has_grown.fetch_or(step.after.slots() > step.before.slots(), Ordering::Relaxed);
    };
    optimize_observed(&mut object, &options, &watch).map_err(|error| error.to_string())?;
    let after = print(&object);
    optimize(&mut object, &options).map_err(|error| error.to_string())?;
    match expected {
        _ if print(&object) != after => Err(format!("a second run gave\n{}", print(&object))),
        None if after == before && has_grown.into_inner() => {
            Err("a rule made it longer".to_owned())
        }
        None if after == before => Ok(case.to_owned()),
        None => Err(format!("it must not change, and became\n{after}")),
        Some(_) if after == before => Err("it did not change".to_owned()),
        Some(text) if text.trim() == after.trim() || std::env::var_os("BLESS").is_some() => {
            Ok(format!("{source}-->\n{after}\n"))
        }
        Some(_) => Err(format!("it became\n{after}")),
    }
}

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cases")
}

#[test]
fn cases_come_out_as_written() {
    let mut failures = String::new();
    for entry in fs::read_dir(folder()).unwrap() {
        let path = entry.unwrap().path();
        let file = path.file_stem().unwrap().to_str().unwrap();
        let (text, mut blessed) = (fs::read_to_string(&path).unwrap(), String::new());
        for case in format!("\n{text}").split("\n== ").skip(1).map(|case| format!("{case}\n")) {
            let case = run(&case, file).unwrap_or_else(|fault| {
                writeln!(failures, "{file}: {}: {fault}", case.lines().next().unwrap()).unwrap();
                case
            });
            write!(blessed, "== {}\n\n", case.trim_end()).unwrap();
        }
        if std::env::var_os("BLESS").is_some() && blessed.trim() != text.trim() {
            fs::write(&path, format!("{}\n", blessed.trim_end())).unwrap();
        }
    }
    assert!(failures.is_empty(), "\n{failures}");
}

#[test]
fn each_pass_has_a_case_that_fires_and_one_that_does_not() {
    for pass in passes() {
        let text = fs::read_to_string(folder().join(pass.name).with_extension("txt")).unwrap();
        let (cases, firing) = (text.split("\n== ").count(), text.matches("\n-->").count());
        assert!(0 < firing && firing < cases, "{}", pass.name);
    }
}
