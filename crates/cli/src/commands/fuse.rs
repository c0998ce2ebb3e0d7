use std::path::PathBuf;

use ebpf_opt::fuse::{Chain, Hook, Layout, Report};
use ebpf_opt::printable;

use super::inline::{self, SlotFlags};
use crate::failure::{Failure, Outcome, Status};
use crate::files::{self, Input};
use crate::flags::{Format, FormatFlag, TransformFlags};
use crate::merging::{RenameFlag, failure, names, print_merge};
use crate::table::{Cell, Table};
use crate::{console, summary};

const EXAMPLES: &str = "\
Examples:
  ebpf-opt fuse firewall.o balancer.o -o ingress.o --verify
  ebpf-opt fuse vendor.o mine.o:count -o tc.o --hook tcx --continue-on vendor.o=OK
  ebpf-opt fuse a.o b.o -o out.o --share counters --rename b.o:stats=b_stats --format json";

/// Join a chain of programs into one that gives the chain's verdict
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The members, in the order in which they run
    #[arg(value_name = "IN.o[:PROG]", required = true)]
    members: Vec<PathBuf>,
    /// Where to write the fused object
    #[arg(short, long, value_name = "OUT.o")]
    output: PathBuf,
    /// What to call the fused program
    #[arg(long, default_value = "fused")]
    name: String,
    /// The section to put it in, for a loader that looks for one such as xdp_prog
    #[arg(long, value_name = "NAME")]
    section: Option<String>,
    /// Count each member's runs and verdicts, for `ebpf-opt chain show`
    #[arg(long)]
    counters: bool,
    /// Let `ebpf-opt chain off` and `on` switch members while the program is loaded
    #[arg(long)]
    switches: bool,
    /// Keep each member's writable variables in maps of its own, which outlast a change of another
    #[arg(long)]
    separate_variables: bool,
    #[command(flatten)]
    rule: RuleFlags,
    /// Make one of all maps or variables with this name, instead of renaming them
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    share: Vec<String>,
    /// The output's licence, where the members' differ
    #[arg(long, value_name = "TEXT")]
    license: Option<String>,
    /// Turn tail calls into jumps. Inlined slots can no longer be changed at run time
    #[arg(long)]
    inline_tail_calls: bool,
    /// Fuse members even if their tail calls, which now count together, may pass the kernel's 33
    #[arg(long)]
    share_tail_calls: bool,
    #[command(flatten)]
    slots: SlotFlags,
    #[command(flatten)]
    format: FormatFlag,
    #[command(flatten)]
    rewrite: TransformFlags,
}

// The flags that say which members of a chain run, and what their maps are called.
#[derive(clap::Args)]
pub struct RuleFlags {
    /// Whose chain rule to follow: xdp, tc, tcx, netkit, cgroup, tracepoint, kprobe, uprobe,
    /// perf_event, raw_tracepoint, fentry, fexit, fmod_ret, lsm, sk_lookup, netfilter or lirc
    /// [default: from the section names]
    #[arg(long, value_parser = hook)]
    hook: Option<Hook>,
    /// Run the next member after these verdicts. MEMBER is a program, a file or a position from 1
    #[arg(long, value_name = "MEMBER=VERDICT,...", value_parser = continuation)]
    continue_on: Vec<(String, Vec<String>)>,
    /// Order XDP members as libxdp does: by the priority in .xdp_run_config, then by name
    #[arg(long)]
    by_priority: bool,
    #[command(flatten)]
    renames: RenameFlag,
}

impl RuleFlags {
    /// Whether any was given, which makes even one program a chain.
    #[cfg(feature = "verify")]
    pub fn are_given(&self) -> bool {
        self.hook.is_some() || !self.continue_on.is_empty() || self.by_priority
    }

    /// `names` are those that [`names`] gives the inputs.
    pub fn chain<'a>(&self, inputs: &'a [Input], names: &'a [String]) -> Chain<'a> {
        let members = inputs.iter().zip(names).map(|(input, name)| input.member(name));
        let chain = self
            .hook
            .into_iter()
            .fold(Chain::new(members), Chain::hook)
            .by_priority(self.by_priority);
        let renames = self.renames.rename.iter();
        let chain = renames.fold(chain, |chain, (member, old, new)| chain.rename(member, old, new));
        self.continue_on
            .iter()
            .fold(chain, |chain, (member, verdicts)| chain.continue_on(member, verdicts))
    }
}

fn hook(text: &str) -> Result<Hook, String> {
    let names = || Hook::all().map(Hook::name).collect::<Vec<_>>().join(", ");
    Hook::from_name(text).ok_or_else(|| format!("the hooks are {}", names()))
}

fn continuation(text: &str) -> Result<(String, Vec<String>), &'static str> {
    let (member, verdicts) = text.rsplit_once('=').ok_or("write it as in filter.o=PASS,DROP")?;
    Ok((
        member.to_owned(),
        verdicts.split([',', ' ']).filter(|v| !v.is_empty()).map(str::to_owned).collect(),
    ))
}

pub fn run(args: Args) -> Outcome {
    let mut inputs = args
        .members
        .iter()
        .map(|path| Input::read_selection(path))
        .collect::<Result<Vec<_>, _>>()?;
    let count = inputs.len();
    inputs.extend(args.slots.read()?);
    let names = names(&inputs);
    let file_name = format!("{}.o", args.name);
    let mut chain = args
        .rule
        .chain(&inputs[..count], &names)
        .name(args.name)
        .counters(args.counters)
        .switches(args.switches)
        .separate_variables(args.separate_variables)
        .inline_tail_calls(args.inline_tail_calls)
        .share_tail_calls(args.share_tail_calls);
    chain = args.slots.closed.iter().fold(chain, Chain::closed);
    chain = args.share.into_iter().fold(chain, Chain::share);
    chain = args.section.into_iter().fold(chain, Chain::section);
    chain = args.license.into_iter().fold(chain, Chain::license);
    chain =
        args.slots.slots(&inputs[count..], &names[count..]).into_iter().fold(chain, Chain::slot);
    let options = args.rewrite.options();

    let output = chain.fuse(&options).map_err(failure(&inputs))?;
    files::write_output(&args.output, file_name, &output.bytes)?;
    output.report.warnings.iter().for_each(console::warn_with_hint);
    summary::warn(&output.report.optimization);
    match args.format.format {
        Format::Table => print(&output.report)?,
        Format::Json => console::json(&output.report)?,
    }
    Ok(Status::Done)
}

fn print(report: &Report) -> Result<(), Failure> {
    let Report { program, section, hook, rule, .. } = report;
    console::print(format_args!(
        "Fused into {program}, in section {}, by the {hook} rule: {rule}.\n\n",
        printable(section)
    ))?;
    let mut members = Table::new(["File", "Program", "Slots", "Continues on", "Layout"]);
    for member in &report.members {
        let layout = match (member.layout, &member.reason) {
            (Layout::Subprogram, Some(reason)) => format!("subprogram: {reason}"),
            _ => "flat".to_owned(),
        };
        members.row([
            Cell::text(&member.file),
            Cell::text(&member.program),
            Cell::number(member.slots),
            Cell::word(&member.continues_on),
            Cell::word(layout),
        ]);
    }
    console::print(format_args!("{members}\n"))?;
    print_merge(&report.merge)?;
    report.tail_calls.iter().try_for_each(inline::print_tail_calls)?;
    summary::print(&report.optimization)
}
