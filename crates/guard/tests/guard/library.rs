//! The C library that the header declares and `guard` supplies.

use crate::support::{Running, each_way, need_kernel, word};

#[test]
fn kernel_runs_the_supplied_library() {
    need_kernel!();
    for options in each_way() {
        let program = Running::with("library", &options);
        let heap = program.heap();
        let (at, start) = (heap.malloc(100).unwrap().unwrap(), Vec::from_iter(1..=100u8));
        for length in [0, 1, 7, 8, 9, 33] {
            let check = |name, offset, model: &dyn Fn(&mut [u8])| {
                let mut expected = start.clone();
                model(&mut expected);
                heap.write(at, &start).unwrap();
                assert_eq!(program.call(name, at, length as u64), at + offset, "{name}");
                assert_eq!(heap.read(at, 100).unwrap(), expected, "{name} {length}");
            };
            check("copied", 41, &|bytes| bytes.copy_within(..length, 41));
            check("moved_up", 3, &|bytes| bytes.copy_within(..length, 3));
            check("moved_down", 0, &|bytes| bytes.copy_within(3..3 + length, 0));
            check("filled", 1, &|bytes| bytes[1..][..length].fill(0xff));
        }
        heap.write(at, &start).unwrap();
        program.call("filled_by_int", at, 7 << 32 | 2);
        assert_eq!(heap.read(at, 4).unwrap(), [1, 0xff, 0xff, 4]);
        heap.write(at, b"hello, you there").unwrap();
        assert_eq!(program.call("fixed_sizes", at, 0), 1);
        assert_eq!(heap.read(at, 16).unwrap(), b"---lo, yohellore");
        assert_eq!(program.call("fixed_sizes", at, 0), 0);
        assert_eq!(program.call("own_function", at, 2), u64::from(b'-') + 2);
        let found = |byte| program.call("found_in_stack", word(b"abcdefgh"), byte);
        assert_eq!([found(104), found(105)], [104, 0]);

        heap.write(at, b"abc\0x\0\0\0abc\0\xff\0\0\0").unwrap();
        let sign = |name, at, length| (program.call(name, at, length) as i32).signum();
        assert_eq!([0, 4, 5].map(|length| sign("compared", at, length)), [0, 0, -1]);
        assert_eq!([0, 8].map(|length| sign("compared_as_text", at, length)), [0, 0]);
        assert_eq!([0, 1].map(|length| sign("compared_as_text", at + 4, length)), [-1, -1]);
        assert_eq!([0, 3].map(|skipped| program.call("length", at + skipped, 0)), [3, 0]);
        assert_eq!(program.call("copied_to_stack", at, 10), word(b"\0\0c\0x\0\0\0"));
    }
}

#[test]
fn kernel_agrees_with_libc_on_texts() {
    need_kernel!();
    let program = Running::new("library");
    let heap = program.heap();
    let at = heap.malloc(72).unwrap().unwrap();
    let texts = ["", "a", "b", "ab", "aab", "abab", "AB", "Az[@", "aZ{`", "\u{e1}"];
    let cases = texts.iter().flat_map(|first| texts.map(|second| (first, second)));
    for ((first, second), count) in cases.flat_map(|texts| [0, 2, 11].map(|count| (texts, count))) {
        let mut start = [b'?'; 72];
        for (place, text) in [(0, *first), (32, second)] {
            start[place..][..=text.len()].copy_from_slice(&[text.as_bytes(), &[0]].concat());
        }
        start[64..].copy_from_slice(&(count as u64).to_ne_bytes());
        for function in 0..12 {
            let mut expected = start;
            let wanted = by_libc(function, &mut expected, count, at);
            heap.write(at, &start).unwrap();
            let result = program.call("of_texts", at, function);
            let result = if function < 10 { result } else { (result as i32).signum() as u64 };
            let found = (result, heap.read(at, 72).unwrap());
            assert_eq!(found, (wanted, expected.to_vec()), "{function} {first} {second} {count}");
        }
    }
}

/// What `of_texts` must give, if `bytes` lay at `at`.
#[allow(unsafe_code, reason = "libc is the reference")]
fn by_libc(function: u64, bytes: &mut [u8; 72], count: usize, at: u64) -> u64 {
    let (byte, first) = (bytes[32].into(), bytes.as_mut_ptr().cast::<libc::c_char>());
    let second = first.wrapping_add(32);
    let place =
        |found: *mut _| if found as u64 == 0 { 0 } else { at + found as u64 - first as u64 };
    // SAFETY: both texts end, and each has room for both and for `count` bytes.
    unsafe {
        match function {
            0 => place(libc::memchr(first.cast(), byte, count).cast()),
            1 => place(libc::strchr(first, byte)),
            2 => place(libc::strrchr(first, byte)),
            3 => place(libc::strstr(first, second)),
            4 => place(libc::strcpy(first, second)),
            5 => place(libc::stpcpy(first, second)),
            6 => place(libc::strncpy(first, second, count)),
            7 => place(libc::strcat(first, second)),
            8 => place(libc::strncat(first, second, count)),
            9 => libc::strnlen(first, count) as u64,
            10 => libc::strcasecmp(first, second).signum() as u64,
            _ => libc::strncasecmp(first, second, count).signum() as u64,
        }
    }
}

#[test]
fn kernel_keeps_the_bytes_of_a_resized_block() {
    need_kernel!();
    let program = Running::new("library");
    let (heap, bytes) = (program.heap(), Vec::from_iter(1..=200u8));
    let (mut block, mut kept) = (0, 0);
    for size in [1, 8, 9, 24, 25, 200, 30] {
        block = program.call("resized", block, size as u64);
        assert_eq!(heap.read(block, kept.min(size)).unwrap(), bytes[..kept.min(size)]);
        heap.write(block, &bytes[..size]).unwrap();
        kept = size;
    }
    assert_eq!(program.call("resized", block, 1 << 20), 0);
    assert_eq!(heap.read(block, kept).unwrap(), bytes[..kept]);
}
