use std::collections::BTreeMap;
use std::path::PathBuf;

use ebpf_opt::fuse::{Live, Location, MemberState};

use crate::console;
use crate::failure::{Outcome, Status};
use crate::flags::{Format, FormatFlag};
use crate::table::{Cell, Table};

const EXAMPLES: &str = "\
Examples:
  sudo ebpf-opt chain show /sys/fs/bpf/ingress
  sudo ebpf-opt chain off 42 port_filter
  sudo ebpf-opt chain on 42 port_filter --format json";

/// Read the counters of a fused chain that is loaded, or turn its members off and on
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show each member's switch, runs and verdicts
    Show(Chain),
    /// Skip a member from now on
    Off(Member),
    /// Run a member again
    On(Member),
}

#[derive(clap::Args)]
struct Chain {
    /// The pinned program, a folder of its pins, or its id as `ip link` and `bpftool prog` show it
    #[arg(value_name = "PIN|ID")]
    location: PathBuf,
    #[command(flatten)]
    format: FormatFlag,
}

#[derive(clap::Args)]
struct Member {
    #[command(flatten)]
    chain: Chain,
    /// Its program's name, or its position from 1
    member: String,
}

pub fn run(args: Args) -> Outcome {
    let (Command::Show(chain)
    | Command::Off(Member { chain, .. })
    | Command::On(Member { chain, .. })) = &args.command;
    let live = Live::find(&match chain.location.to_string_lossy().parse() {
        Ok(id) => Location::ProgramId(id),
        Err(_) => Location::Pin(chain.location.clone()),
    })?;
    match &args.command {
        Command::Show(_) => {}
        Command::Off(Member { member, .. }) => live.switch(member, false)?,
        Command::On(Member { member, .. }) => live.switch(member, true)?,
    }
    let members = live.members()?;
    match chain.format.format {
        Format::Table => console::print(table(&members))?,
        Format::Json => console::json(&BTreeMap::from([("members", members)]))?,
    }
    Ok(Status::Done)
}

fn table(members: &[MemberState]) -> Table {
    let mut table = Table::new(["Member", "Switch", "Runs", "Verdicts"]);
    for MemberState { name, on, runs, verdicts, .. } in members {
        let verdicts = verdicts.iter().map(|(verdict, count)| format!("{verdict}: {count}"));
        table.row([
            Cell::text(name),
            Cell::word(if *on { "on" } else { "off" }),
            Cell::optional(*runs),
            Cell::word(Vec::from_iter(verdicts).join(", ")),
        ]);
    }
    table
}
