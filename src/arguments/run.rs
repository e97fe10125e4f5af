//! The options of `run`, most of which `explore` shares.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use clap::builder::{OsStringValueParser, PossibleValuesParser, TypedValueParser};
use hindsight_kernel::{
    CHECKER_NAME, ChoiceName, Decision, Fault, FaultsFrom, NodeCommand, Script, signal_name,
};
use hindsight_vmm::{Aim, AimSite};

use super::{Cpu, KernelChoice, PlatformChoice, parse_duration};

/// The longest label of a host name.
const LONGEST_NAME: usize = 63;

#[derive(Args)]
pub struct RunArguments {
    /// The number that decides the schedule, the faults and all randomness
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// The directory to make; it must not exist [default: under $XDG_DATA_HOME/hindsight]
    #[arg(short, long, value_name = "REC")]
    pub output: Option<PathBuf>,
    /// Of the seed's faults and preemptions, have only these, as a report names them, or `none`
    #[arg(long, value_name = "DECISIONS", value_parser = parse_decisions)]
    pub only: Option<Decisions>,
    /// Follow a schedule that `explore --exhaustive` has printed
    #[arg(long, value_name = "TURNINGS", value_parser = parse_script)]
    pub schedule: Option<Script>,
    /// Also preempt before these instructions, as `explore` has printed them
    #[arg(long, value_name = "ADDRESS:PASSES", value_delimiter = ',', value_parser = parse_aim)]
    pub preempt_at: Vec<Aims>,
    /// Give these calls of vassert_choose these values, as `explore` has printed them
    #[arg(long, value_name = "THREAD:CALL:VALUE", value_delimiter = ',', value_parser = parse_choice)]
    pub choose: Vec<(ChoiceName, u32)>,
    /// After so many system calls, go on with another seed, as `explore` has printed it
    #[arg(long, value_name = "CALLS:SEED", value_delimiter = ',', value_parser = parse_branch)]
    pub branch: Vec<(u64, u64)>,
    /// Have the program find the bytes of FILE in its file PATH
    #[arg(long, num_args = 2, value_names = ["PATH", "FILE"], action = clap::ArgAction::Set)]
    pub input: Vec<PathBuf>,
    /// Keep this file from the program, as `explore` keeps its own reports (repeatable)
    #[arg(long, value_name = "PATH")]
    pub hide: Vec<PathBuf>,
    /// Fail with 125 unless the recording has this digest
    #[arg(long, value_name = "DIGEST")]
    pub expect_digest: Option<String>,
    /// If it has not, name what the run has read otherwise than this recording did
    #[arg(long, value_name = "REC", requires = "expect_digest")]
    pub compare: Option<PathBuf>,
    /// End the run as a hang after this much virtual running time, as `explore --timeout` does
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub hang_after: Option<Duration>,
    /// Write the result, the faults and the preemptions to this file, as JSON
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    #[command(flatten)]
    pub model: ModelOptions,
}

#[derive(Clone)]
pub struct Decisions(pub Vec<Decision>);

/// Passes in a row of one instruction.
#[derive(Clone)]
pub struct Aims(pub Vec<Aim>);

/// As `--preempt-at` takes them. There is at least one.
pub fn describe_aims(row: &[Aim]) -> String {
    let Aim { site: AimSite { address, since }, passes } = row[0];
    let last = row[1..].last().map(|it| format!("-{}", it.passes)).unwrap_or_default();
    let since = if since == 0 { String::new() } else { format!("@{since}") };
    format!("{address:#x}:{passes}{last}{since}")
}

#[derive(Args)]
pub struct ModelOptions {
    /// What may go wrong, separated by commas
    #[arg(long, value_name = "FAULTS", value_delimiter = ',', value_parser = fault_parser())]
    #[arg(conflicts_with = "kernel")]
    pub faults: Vec<Fault>,
    /// Have no fault before this virtual time, or before `setup`: an Antithesis SDK's setup_complete
    #[arg(long, value_name = "TIME", value_parser = parse_start, requires = "faults")]
    pub faults_from: Option<FaultsFrom>,
    /// Have no fault after this virtual time, and end every outage by then
    #[arg(long, value_name = "TIME", value_parser = parse_duration, requires = "faults")]
    pub faults_until: Option<Duration>,
    /// Have at most this many faults in a run
    #[arg(long, value_name = "N", requires = "faults")]
    pub max_faults: Option<u64>,
    /// Let processes die of this signal, such as ABRT, and start a node again that does (repeatable)
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = parse_signal)]
    pub allow_signal: Vec<u8>,
    /// Also run this shell command on a node of its own, which suffers the faults (repeatable)
    #[arg(long = "node", value_name = "NAME=COMMAND", conflicts_with = "kernel")]
    #[arg(value_parser = OsStringValueParser::new().try_map(parse_node))]
    pub nodes: Vec<NodeCommand>,
    /// Set a variable, or with no value pass on your own (repeatable)
    #[arg(long = "env", value_name = "NAME[=VALUE]")]
    #[arg(value_parser = OsStringValueParser::new().try_map(parse_variable))]
    pub environment: Vec<(OsString, OsString)>,
    /// Give up on a run after this long (90, 500ms, 5m), and print every thread's stack: real time for
    /// run, and virtual running time for explore, where the default is 60
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
    #[command(flatten)]
    pub kernel: KernelChoice,
    #[command(flatten)]
    pub platform: PlatformChoice,
    /// The most that the program sees of this machine's CPU; replay needs as much
    #[arg(long, value_enum, default_value_t = Cpu::V3)]
    pub cpu: Cpu,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    pub command: Vec<OsString>,
}

fn fault_parser() -> impl TypedValueParser<Value = Fault> {
    PossibleValuesParser::new(Fault::ALL.map(Fault::name))
        .try_map(|name| Fault::named(&name).ok_or("there is no such fault"))
}

fn parse_decisions(text: &str) -> Result<Decisions, String> {
    let decisions = text.split(',').filter(|_| text != "none").map(str::parse::<Decision>);
    decisions.collect::<Result<_, _>>().map(Decisions).map_err(|error| error.to_string())
}

fn parse_start(text: &str) -> anyhow::Result<FaultsFrom> {
    Ok(match text {
        "setup" => FaultsFrom::Setup,
        _ if text.trim_end_matches(char::is_alphabetic).parse() == Ok(0.0) => {
            FaultsFrom::Time(Duration::ZERO)
        }
        _ => FaultsFrom::Time(parse_duration(text)?),
    })
}

fn parse_signal(text: &str) -> Result<u8, &'static str> {
    let text = text.trim().to_ascii_uppercase();
    let name = format!("SIG{}", text.trim_start_matches("SIG"));
    (1..=64)
        .find(|&it| signal_name(it) == name || text.parse() == Ok(it))
        .ok_or("there is no such signal")
}

const AS_PRINTED: &str = "it must be as explore prints it";

fn parse_aim(text: &str) -> Result<Aims, &'static str> {
    const MOST_IN_A_ROW: u64 = 1 << 16;
    let parse = |(address, passes): (&str, &str)| {
        let address = u64::from_str_radix(address.strip_prefix("0x")?, 16).ok()?;
        let (passes, since) = passes.split_once('@').unwrap_or((passes, "0"));
        let site = AimSite { address, since: since.parse().ok()? };
        let (first, last) = passes.split_once('-').unwrap_or((passes, passes));
        let (first, last) = (first.parse().ok()?, last.parse::<u64>().ok()?);
        (last.checked_sub(first)? < MOST_IN_A_ROW)
            .then(|| Aims((first..=last).map(|passes| Aim { site, passes }).collect()))
    };
    text.split_once(':').and_then(parse).ok_or(AS_PRINTED)
}

fn parse_choice(text: &str) -> Result<(ChoiceName, u32), &'static str> {
    let parse = |[thread, call, value]: [&str; 3]| {
        Some(((thread.parse().ok()?, call.parse().ok()?), value.parse().ok()?))
    };
    Vec::from_iter(text.split(':')).try_into().ok().and_then(parse).ok_or(AS_PRINTED)
}

fn parse_branch(text: &str) -> Result<(u64, u64), &'static str> {
    text.split_once(':')
        .and_then(|(calls, seed)| calls.parse().ok().zip(seed.parse().ok()))
        .ok_or(AS_PRINTED)
}

fn parse_script(text: &str) -> Result<Script, &'static str> {
    let parse = |turning: &str| {
        let (fork, way) = turning.split_once(':')?;
        Some((fork.parse().ok()?, way.parse().ok()?))
    };
    let turnings: Option<_> = text.split(',').filter(|_| text != "none").map(parse).collect();
    turnings.ok_or("it must be as explore prints it, such as 3:1,17:2 or none")
}

fn split_assignment(text: &OsStr) -> Option<(&OsStr, &OsStr)> {
    let (name, rest) = text.as_bytes().split_at(text.as_bytes().iter().position(|&it| it == b'=')?);
    Some((OsStr::from_bytes(name), OsStr::from_bytes(&rest[1..])))
}

fn parse_node(text: OsString) -> Result<NodeCommand, String> {
    let (name, command) = split_assignment(&text).ok_or("it must be NAME=COMMAND")?;
    let is_host_name = |name: &&str| {
        name.starts_with(|c: char| c.is_ascii_alphabetic())
            && name.len() <= LONGEST_NAME
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    };
    let name = name.to_str().filter(is_host_name).ok_or(
        "a node's name is its host name: a letter and then up to 62 letters, digits, - or _",
    )?;
    if ["localhost", CHECKER_NAME].iter().any(|taken| taken.eq_ignore_ascii_case(name)) {
        return Err(format!("the name {name} is taken"));
    }
    if command.as_bytes().trim_ascii().is_empty() {
        return Err("the command is empty".into());
    }
    Ok(NodeCommand { name: name.into(), command: command.into() })
}

fn parse_variable(text: OsString) -> Result<(OsString, OsString), &'static str> {
    match split_assignment(&text) {
        Some((name, _)) if name.is_empty() => Err("the name is empty"),
        Some((name, value)) => Ok((name.into(), value.into())),
        None => std::env::var_os(&text).map(|value| (text, value)).ok_or("it is not set"),
    }
}
