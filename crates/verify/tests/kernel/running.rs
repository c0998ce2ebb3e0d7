use ebpf_opt_verify::testing::has_kernel;
use ebpf_opt_verify::{
    Error, Map, MapShape, MapType, Options, Program, ProgramType, load, load_sharing,
};

use crate::fixture;

const DROP: u32 = 1;
const PASS: u32 = 2;
const TX: u32 = 3;

fn udp_to(port: u16) -> Vec<u8> {
    let mut frame = vec![0; 64];
    frame[12..15].copy_from_slice(&[0x08, 0x00, 0x45]);
    frame[23] = 17;
    frame[36..38].copy_from_slice(&port.to_be_bytes());
    frame
}

fn sum_over_cpus(value: &[u8]) -> u64 {
    value.as_chunks().0.iter().map(|&count| u64::from_ne_bytes(count)).sum()
}

#[test]
fn values_and_maps_steer_a_program() {
    if !has_kernel() {
        return;
    }
    let loaded = load(&fixture("xdp_ports.o"), &Options::new().set("closed_port", 25)).unwrap();
    let verdict = |port| loaded.program("port_filter").unwrap().run(&udp_to(port)).unwrap().verdict;
    assert_eq!([23, 25, 80].map(verdict), [PASS, DROP, PASS]);

    let (ports, key) = (loaded.map("blocked_ports").unwrap(), 80u16.to_ne_bytes());
    ports.update(&key, &[0; 14]).unwrap();
    assert_eq!(verdict(80), DROP);
    assert_eq!(ports.entries().unwrap()[&key[..]][..8], 1u64.to_ne_bytes());
    assert!(ports.delete(&key).unwrap());
    assert_eq!(ports.lookup(&key).unwrap(), None);
    assert!(matches!(ports.update(&key, &[0; 13]), Err(Error::Size { size: 14, .. })));
}

#[test]
fn two_objects_can_share_a_map() {
    if !has_kernel() {
        return;
    }
    let first = load(&fixture("xdp_ports.o"), &Options::new()).unwrap();
    let counts = first.map("verdict_counts").unwrap();
    assert!(counts.pins_by_name());
    let second = load_sharing(&fixture("xdp_blocklist.o"), &Options::new(), &[counts]).unwrap();
    for loaded in [&first, &second] {
        loaded.programs()[0].run(&udp_to(80)).unwrap();
    }
    assert_eq!(sum_over_cpus(&counts.lookup(&PASS.to_ne_bytes()).unwrap().unwrap()), 2);
}

#[test]
fn program_arrays_are_filled() {
    if !has_kernel() {
        return;
    }
    let loaded = load(&fixture("tail_calls.o"), &Options::new()).unwrap();
    assert_eq!(loaded.program("dispatch").unwrap().run(&udp_to(80)).unwrap().verdict, TX);
}

#[test]
fn variables_are_found_by_name_and_in_memory() {
    if !has_kernel() {
        return;
    }
    let loaded = load(&fixture("functions.o"), &Options::new()).unwrap();
    assert_eq!(loaded.variable("errors").unwrap(), 1u32.to_ne_bytes());
    let memory = loaded.map(".data").unwrap().mmap().unwrap();
    loaded.set_variable("scale", &9u32.to_ne_bytes()).unwrap();
    assert_eq!(memory.read(0, 4).unwrap(), 9u32.to_ne_bytes());
    assert_eq!(memory.write(7, &[0; 2]), None);
}

#[test]
fn a_variable_that_starts_as_zero_takes_a_value() {
    if !has_kernel() {
        return;
    }
    let loaded = load(&fixture("externs.o"), &Options::new().set("ticks", 7)).unwrap();
    assert!(loaded.variables().any(|variable| variable == ("ticks", ".bss")));
    assert_eq!(loaded.variable("ticks").unwrap(), 7u64.to_ne_bytes());
}

#[test]
fn kernel_configuration_reaches_externs() {
    if !has_kernel() {
        return;
    }
    let loaded = load(&fixture("externs.o"), &Options::new()).unwrap();
    loaded.programs()[0].run(&udp_to(80)).unwrap();
    assert_ne!(loaded.variable("ticks").unwrap(), [0; 8]);
}

#[test]
fn a_failed_load_names_the_program() {
    if !has_kernel() {
        return;
    }
    let error = load(&fixture("verify/mixed_verdicts.o"), &Options::new()).unwrap_err();
    assert!(error.to_string().starts_with("unchecked does not load: invalid access"), "{error}");
}

#[test]
fn raw_code_reads_the_maps_it_is_given() {
    if !has_kernel() {
        return;
    }
    let map = Map::create("answer", MapShape::new(MapType::ARRAY, 4, 4, 1)).unwrap();
    map.update(&[0; 4], &42u32.to_ne_bytes()).unwrap();
    // r1 = the value of map 0; r0 = *(u32 *)r1; exit
    let code = [
        [0x18, 0x21, 0, 0, 0, 0, 0, 0],
        [0; 8],
        [0x61, 0x10, 0, 0, 0, 0, 0, 0],
        [0x95, 0, 0, 0, 0, 0, 0, 0],
    ];
    let (program, _) =
        Program::load_raw(code.as_flattened(), ProgramType::XDP, &[&map], &Options::new()).unwrap();
    let run = program.run(&udp_to(80)).unwrap();
    assert_eq!((run.verdict, run.packet), (42, udp_to(80)));
}
