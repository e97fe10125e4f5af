//! The options of `run`, most of which `explore` shares.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use clap::builder::{OsStringValueParser, PossibleValuesParser, TypedValueParser};
use hindsight_kernel::{CHECKER_NAME, Decision, Fault, NodeCommand, Script};

use super::{Cpu, PlatformChoice, parse_duration};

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

#[derive(Args)]
pub struct ModelOptions {
    /// What may go wrong, separated by commas
    #[arg(long, value_name = "FAULTS", value_delimiter = ',', value_parser = fault_parser())]
    pub faults: Vec<Fault>,
    /// Also run this shell command on a node of its own, which suffers the faults (repeatable)
    #[arg(long = "node", value_name = "NAME=COMMAND")]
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
