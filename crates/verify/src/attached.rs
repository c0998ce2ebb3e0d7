//! Attaching tracers to the hooks that their sections name. That is for guests: they see the whole machine.

use libbpf_sys as sys;

use crate::libbpf::attempt;
use crate::load::load_prepared;
use crate::prepare::{Prepared, summary};
use crate::{Error, Events, Loaded, Map, Options, verify};

/// An object whose programs run on this kernel's events, until it is dropped.
pub struct Attached {
    _links: Vec<Link>,
    /// Its buffers.
    pub events: Events,
    /// Its programs and maps.
    pub loaded: Loaded,
    /// The programs that are attached.
    pub programs: Vec<String>,
    /// The others, each with the reason.
    pub skipped: Vec<(String, String)>,
    _prepared: Prepared,
}

struct Link(*mut sys::bpf_link);

impl Drop for Link {
    fn drop(&mut self) {
        // SAFETY: the link is ours, and is not used again.
        crate::libbpf::quietly(|| unsafe { sys::bpf_link__destroy(self.0) });
    }
}

impl Attached {
    /// Loads the programs that this kernel takes, and attaches those whose hooks it has. Each of
    /// `shared` stands in for the object's own map of that name.
    pub fn new(object: &[u8], options: &Options, shared: &[&Map]) -> Result<Attached, Error> {
        let (mut accepted, mut skipped) =
            (Options { only: Vec::new(), ..options.clone() }, Vec::new());
        for program in verify(object, options)?.programs {
            match program.verdict.failure() {
                Some(failure) => skipped.push((program.name, failure.reason.clone())),
                None => accepted.only.push(program.name),
            }
        }
        if let ([], Some((name, reason))) = (&accepted.only[..], skipped.first()) {
            return Err(Error::Object(format!("{name} does not load: {reason}")));
        }
        let (loaded, prepared) = load_prepared(object, &accepted, shared)?;
        let (events, mut links, mut programs) =
            (Events::open(loaded.maps())?, Vec::new(), Vec::new());
        for (name, program) in prepared.object.programs().filter(|it| accepted.selects(&it.0)) {
            // SAFETY: the program is loaded, and the link is destroyed before its object is closed.
            let attached = attempt(|| unsafe {
                let link = sys::bpf_program__attach(program);
                links.extend((!link.is_null()).then(|| Link(link)));
                if link.is_null() {
                    -std::io::Error::last_os_error().raw_os_error().unwrap_or(libc::EINVAL)
                } else {
                    0
                }
            });
            match attached {
                Ok(_) => programs.push(name),
                Err(warnings) => skipped.push((
                    name,
                    format!("it cannot be attached by its section's name ({})", summary(&warnings)),
                )),
            }
        }
        Ok(Attached { _links: links, events, loaded, programs, skipped, _prepared: prepared })
    }
}
