//! Inputs for the tests.

use ebpf_ir::btf::{Kind, Parameter};
use ebpf_ir::text::assemble;
use ebpf_ir::{Binding, Object, Section, TypeId};
use ebpf_opt::fuse::{Chain, Member, Report};
use ebpf_opt::{Error, Options, Output};
use ebpf_opt_oracle::generate::{self, Recipe};
use ebpf_opt_oracle::isa::Order;
use ebpf_opt_verify::{Loaded, kernel_release};

/// The bytes of a file in `fixtures/`.
pub fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/../../fixtures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// These programs of one object.
pub fn chain_of<'a>(bytes: &'a [u8], programs: &'a [impl AsRef<str>]) -> Chain<'a> {
    Chain::new(programs.iter().map(|name| Member::new("in.o", bytes).program(name.as_ref())))
}

/// Whether the running kernel lacks tcx, netkit and netfilter programs.
pub fn is_linux_6_1() -> bool {
    kernel_release().starts_with("6.1.")
}

/// Where Debian's libxdp keeps its dispatcher and xdp-filter's programs.
pub fn libxdp_objects() -> String {
    format!("/usr/lib/{}-linux-gnu/bpf", std::env::consts::ARCH)
}

/// Whole objects, called `1.o`, `2.o` and so on.
pub fn chain_of_files<'a>(objects: &[&'a [u8]]) -> Chain<'a> {
    let names = ["1.o", "2.o", "3.o"];
    Chain::new(objects.iter().zip(names).map(|(bytes, name)| Member::new(name, bytes)))
}

pub fn fuse(chain: Chain) -> Output<Report> {
    chain.fuse(&Options::new()).unwrap()
}

/// The chain is refused, with a message that has all of `parts`.
#[track_caller]
pub fn assert_refused(chain: Chain, parts: &[&str]) -> Error {
    let error = chain.fuse(&Options::new()).map(|output| output.report).unwrap_err();
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error}");
    error
}

pub fn edited(bytes: &[u8], edit: impl FnOnce(&mut Object)) -> Vec<u8> {
    let mut object = Object::read(bytes).unwrap();
    edit(&mut object);
    object.write().unwrap()
}

/// A generated XDP program, in an object that libbpf takes, whose `jumps` has this many slots.
pub fn generated(recipe: &Recipe, slots: u32) -> Object {
    let mut image =
        Recipe { style: recipe.style / 6 * 3 + 1, ..recipe.clone() }.image(Order::Little);
    image.maps[generate::JUMPS as usize].max_entries = slots as usize;
    let mut object = generate::object(&image);
    let zeros = object.section_named(".bss").unwrap();
    object.sections[zeros] = Section::zeros(".bss", 512);
    object
}

/// An object with these functions, each a section, a name and a text. They can refer to `.bss` as
/// `sym1`, to an array as `sym2`, and to `jumps`, a program array of 64 slots, as `sym6`.
pub fn assembled(functions: &[(&str, &str, &str)]) -> Vec<u8> {
    let mut object = generated(&Recipe { style: 0, steps: Vec::new() }, 64);
    object.functions = Default::default();
    for &(section, name, text) in functions {
        let binding = if section == Section::TEXT { Binding::Local } else { Binding::Global };
        let known = object.section_named(section);
        let section = known.unwrap_or_else(|| object.sections.push(Section::code(section)));
        object.add_function(name, binding, section, assemble(&text.replace("; ", "\n")).unwrap());
    }
    let generated = object.symbol_named(generate::PROGRAM).unwrap();
    object.symbols.remove(generated);
    describe_functions(&mut object);
    object.write().unwrap()
}

/// An Ethernet frame with a UDP datagram for this port.
pub fn datagram(port: u16) -> Vec<u8> {
    let mut frame = vec![0; 64];
    (frame[12], frame[14], frame[17], frame[23], frame[39]) = (8, 0x45, 50, 17, 30);
    frame[36..38].copy_from_slice(&port.to_be_bytes());
    frame
}

pub fn load(bytes: &[u8]) -> Loaded {
    ebpf_opt_verify::load(bytes, &Default::default()).unwrap()
}

pub fn verdict(loaded: &Loaded, program: &str, packet: &[u8]) -> u32 {
    loaded.program(program).unwrap().run(packet).unwrap().verdict
}

/// Gives each function a type, without which the kernel allows no tail call in a subprogram.
pub fn describe_functions(object: &mut Object) {
    let ids = Vec::from_iter(object.functions.iter().map(|(id, _)| id));
    for id in ids {
        let (name, linkage) = (object.function_name(id).into_owned(), object.is_program(id).into());
        let btf = object.btf.as_mut().unwrap();
        let (int, ty) = (TypeId(1), btf.add_type("", Kind::Pointer(TypeId(0))));
        let parameters = vec![Parameter { name: btf.add_string("ctx"), ty }];
        let prototype = btf.add_type("", Kind::Prototype { result: int, parameters });
        object.functions[id].btf = Some(btf.add_type(&name, Kind::Function { prototype, linkage }));
    }
}
