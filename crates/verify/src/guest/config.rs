//! Finding the configuration that a kernel image was built with.

use std::fs::{self, File};
use std::io::Read;
use std::iter;
use std::path::{Path, PathBuf};

/// As many links as Linux follows.
const MAX_LINKS: usize = 40;
/// Where an x86 boot image says "HdrS".
pub(super) const BOOT_MAGIC: std::ops::Range<usize> = 0x202..0x206;
/// A boot image's header has the offset of its version string here, counted from its second sector.
const VERSION_POINTER: usize = 0x20e;
const SECTOR_BYTES: usize = 0x200;
const SETUP_BYTES: u64 = 1 << 17;

/// The file that goes with `image`: `config-X` beside `vmlinuz-X` as in `/boot`, or a build tree's
/// `.config`. A link's target counts before the link.
pub(super) fn find(image: &Path) -> Option<Vec<u8>> {
    let release = release(image);
    let follow = |path: &PathBuf| Some(path.parent()?.join(fs::read_link(path).ok()?));
    let names = Vec::from_iter(iter::successors(Some(image.to_owned()), follow).take(MAX_LINKS));
    let candidates = names.iter().rev().flat_map(|name| candidates(name, release.as_deref()));
    let mut files = candidates.filter(|path| path.is_file()).flat_map(fs::read_to_string);
    files.find(|text| suits(text, release.as_deref())).map(String::into_bytes)
}

fn candidates(image: &Path, release: Option<&str>) -> Vec<PathBuf> {
    let name = image.file_name().unwrap_or_default().to_string_lossy();
    let suffix = ["vmlinuz", "vmlinux", "bzImage"].iter().find_map(|stem| name.strip_prefix(stem));
    let in_tree = match &*name {
        "vmlinux" => Some(".config"),
        "bzImage" => Some("../../../.config"),
        _ => None,
    };
    let names = [
        release.map(|release| format!("config-{release}")),
        suffix.map(|suffix| format!("config{suffix}")),
        in_tree.map(str::to_owned),
    ];
    names.into_iter().flatten().map(|name| image.with_file_name(name)).collect()
}

/// Whether `text` is a configuration, and not one whose heading names another series.
fn suits(text: &str, release: Option<&str>) -> bool {
    let heading = text.lines().find_map(|line| line.strip_suffix(" Kernel Configuration"));
    let version = heading.and_then(|heading| heading.rsplit(' ').next());
    let series = |version| Vec::from_iter(str::split(version, ['.', '-']).take(2));
    text.lines().any(|line| line.starts_with("CONFIG_"))
        && version.zip(release).is_none_or(|(version, release)| series(version) == series(release))
}

/// What `uname -r` will print, if the image is a compressed one.
fn release(image: &Path) -> Option<String> {
    let mut setup = Vec::new();
    File::open(image).ok()?.take(SETUP_BYTES).read_to_end(&mut setup).ok()?;
    setup.get(BOOT_MAGIC).filter(|magic| *magic == b"HdrS")?;
    let pointer = u16::from_le_bytes(*setup.get(VERSION_POINTER..)?.first_chunk()?);
    let version = setup.get(SECTOR_BYTES + usize::from(pointer)..)?;
    let release = str::from_utf8(version.split(|byte| b" \0".contains(byte)).next()?).ok()?;
    release.starts_with(|first: char| first.is_ascii_digit()).then(|| release.to_owned())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// What is found for `image` among `files`, where each configuration names itself.
    fn found(image: &str, files: &[&str], series: &str) -> Option<String> {
        let folder = tempfile::tempdir().unwrap();
        let header = [&[0; 0x202][..], b"HdrS", &[0; 8], &[0x10, 0], b"6.1.0-9-amd64 (by us)\0"];
        for file in files {
            let path = folder.path().join(file.split(" -> ").next().unwrap());
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            let config = format!("# Linux/x86 {series}.7 Kernel Configuration\nCONFIG_FILE={file}");
            match file.split_once(" -> ") {
                Some((_, target)) => symlink(target, path),
                None if file.contains("config") => fs::write(path, config),
                None => fs::write(path, header.concat()),
            }
            .unwrap();
        }
        let text = String::from_utf8(find(&folder.path().join(image))?).unwrap();
        Some(text.split_once('=').unwrap().1.to_owned())
    }

    #[test]
    fn the_configuration_is_found_wherever_it_is_usually_put() {
        for files in [
            &["vmlinuz-a", "config-a"][..],
            &["vmlinuz -> b/next", "b/next -> vmlinuz-a", "b/vmlinuz-a", "config", "b/config-a"],
            &["vmlinuz-a -> store/image", "store/image", "config-a"],
            &["renamed", "config-6.1.0-9-amd64"],
            &["modules/vmlinuz", "modules/config"],
            &["arch/x86/boot/bzImage", ".config"],
        ] {
            let image = files[0].split(" -> ").next().unwrap();
            assert_eq!(found(image, files, "6.1").as_deref(), files.last().copied());
        }
    }

    #[test]
    fn another_kernels_configuration_is_not_taken() {
        assert_eq!(found("vmlinuz-a", &["vmlinuz-a", "config-b"], "6.1"), None);
        assert_eq!(found("vmlinuz", &["vmlinuz", "config"], "6.12"), None);
    }
}
