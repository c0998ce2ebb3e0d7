//! Filters as people save them, and files that are not filters.

use ebpf_opt_seccomp::{Abi, Encoding, Fault, Filter, Raw, ReadError};

use crate::support::*;

const TEXT: &str = "4\n32 0 0 0\n21 0 1 450\n6 0 0 2147483648\n6 0 0 2147418112\n";
const BASE64: &str = "IAAAAAAAAAAVAAABwgEAAAYAAAAAAACABgAAAAAA/38=\n";

fn expected() -> Filter {
    checked(&fixture("kfuse-synthetic")).remove(0)
}

fn complaint(bytes: impl AsRef<[u8]>) -> String {
    Filter::read(bytes.as_ref()).unwrap_err().to_string()
}

#[test]
fn each_encoding_reads_back() {
    assert_eq!(expected().write(Encoding::Text), TEXT.as_bytes());
    assert_eq!(expected().write(Encoding::Base64), BASE64.as_bytes());
    for filter in checked(&fixture("systemd-redis+podman-tree")) {
        for encoding in [Encoding::Raw, Encoding::Base64, Encoding::Text] {
            assert_eq!(Filter::read(&filter.write(encoding)).as_ref(), Ok(&filter));
        }
    }
}

#[test]
fn text_as_people_save_it() {
    let mut saved = vec![
        TEXT.replace('\n', ","),
        TEXT.replace(' ', "\t"),
        TEXT.replace(' ', "\u{a0}"),
        TEXT.replace("2147483648", "-2147483648"),
        format!("# caf\u{e9}, 2 rules\n{}", TEXT.replace("450\n", "450  # the call\n")),
        format!("{}\n{}", &BASE64[..20], &BASE64[20..]),
        BASE64.replace('=', ""),
    ];
    for text in [TEXT, BASE64] {
        saved.extend([
            format!("\u{feff}{text}"),
            format!("\n\n{text}\n \n"),
            text.replace('\n', "\r\n"),
            text.replace('\n', "\r"),
            text.replace('\n', "  \n  "),
            text.trim_end().to_owned(),
        ]);
        let utf16: Vec<_> =
            format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(Filter::read(&utf16), Ok(expected()));
    }
    for text in saved {
        assert_eq!(Filter::read(text.as_bytes()), Ok(expected()), "{text:?}");
    }
}

#[test]
fn damaged_files_are_named_for_what_they_are() {
    let raw = expected().write(Encoding::Raw);
    let swapped =
        |Raw { code, jt, jf, k }| [&code.to_be_bytes()[..], &[jt, jf], &k.to_be_bytes()].concat();
    let big_endian: Vec<_> = expected().raw().into_iter().flat_map(swapped).collect();
    for (found, wanted) in [
        (complaint(""), "empty"),
        (complaint("\n \n"), "empty"),
        (complaint(&raw[..30]), "30 bytes"),
        (complaint(&raw[..16]), "instruction 1: it jumps past the end"),
        (complaint(big_endian), "big-endian"),
        (complaint(b"\x7fELF\x02\x01\x01\0"), "an ELF object"),
        (complaint(vec![0; (1 << 20) + 8]), "larger than 1 MiB"),
        (complaint(raw.repeat(8193)), "32772 instructions"),
        (complaint("{\n \"defaultAction\": \"SCMP_ACT_ERRNO\",\n}"), "an OCI or Docker"),
        (complaint("\u{feff} {\"linux\":{\"seccomp\":{\"defaultAction\":0}}}"), "an OCI or Docker"),
        (complaint("{\"vmm\": {\"default_action\": \"trap\"}}"), "JSON, not a compiled filter"),
        (complaint("(000) ld [0]\n"), "not a seccomp filter"),
        (complaint(&TEXT[2..]), "line 1: `tcpdump -ddd` text begins with the number"),
        (complaint(TEXT.replacen('4', "5", 1)), "announces 5 instructions, but 4 follow"),
        (
            complaint(TEXT.replace("21 0 1", "21 256 1").replace('\n', "\r\n")),
            "line 3: jt is \"256\"",
        ),
        (complaint(TEXT.replace("21 0 1", "21 1")), "line 3: an instruction is 4 numbers"),
        (
            complaint("2\n40 0 0 12\n6 0 0 262144\n"),
            "instruction 0: seccomp does not accept opcode 0x28, a load that only packet",
        ),
    ] {
        assert!(found.contains(wanted), "{found}");
    }
}

/// Filters that the kernel rejects, each with the instruction at fault.
pub fn rejected() -> Vec<(Vec<Raw>, usize, Fault)> {
    let end = ret(ALLOW);
    vec![
        (vec![end, op(0x94, 3), end], 1, Fault::Opcode(0x94)),
        (vec![op(0x0e, 0)], 0, Fault::Opcode(0x0e)),
        (vec![op(0x106, ALLOW)], 0, Fault::Opcode(0x106)),
        (vec![op(LD, 64), end], 0, Fault::Offset(64)),
        (vec![op(LD, 2), end], 0, Fault::Offset(2)),
        (vec![op(ST, 16), end], 0, Fault::Slot(16)),
        (vec![LD_NR, op(0x34, 0), end], 1, Fault::DivisionByZero),
        (vec![op(0x74, 32), end], 0, Fault::Shift(32)),
        (vec![op(JA, u32::MAX), end], 0, Fault::JumpPastEnd),
        (vec![jump(JEQ, 0, 0, 1), end], 0, Fault::JumpPastEnd),
        (vec![end, LD_NR], 1, Fault::NoReturn),
        (vec![jump(JEQ, 0, 1, 0), op(ST, 3), op(LD_M, 3), end], 2, Fault::Unwritten(3)),
        // No path reads the word unwritten, but the kernel lets the return fall through.
        (
            vec![jump(JEQ, 0, 2, 0), op(ST, 3), op(JA, 1), end, op(LD_M, 3), end],
            4,
            Fault::Unwritten(3),
        ),
    ]
}

#[test]
fn what_the_kernel_rejects_is_refused_with_the_instruction() {
    for (code, index, fault) in rejected() {
        assert_eq!(Filter::new(&code), Err(ReadError::Rejected { index, fault }));
    }
}

#[test]
fn names_follow_each_abi() {
    let number =
        |abi: Abi, name| abi.calls().find(|&(_, other)| other == name).map(|(number, _)| number);
    let numbers = |name| Abi::all().map(|abi| number(abi, name)).collect::<Vec<_>>();
    assert_eq!(numbers("execve"), [Some(59), Some(11), Some(0x4000_0208), Some(221)]);
    assert_eq!(numbers("pwritev2"), [Some(328), Some(379), Some(0x4000_0223), Some(287)]);
    assert_eq!(numbers("uselib"), [Some(134), Some(86), None, None]);
    assert_eq!(numbers("futex_time64"), [None, Some(422), None, None]);
    assert_eq!(numbers("break"), [None, Some(17), None, None]);
}
