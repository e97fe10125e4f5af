//! The options of `debug`.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};

use anyhow::{Result, anyhow};
use clap::Args;

use super::{RecordingChoice, ReplaySettings};
use crate::debug_info::DebugInfoArguments;
use crate::place::Place;

#[derive(Args)]
pub struct DebugArguments {
    #[command(flatten)]
    pub recording: RecordingChoice,
    /// Where gdb opens: start, end, failure[:N], blame[:N], crash[:N], output:REGEX, time:HH:MM:SS (in
    /// UTC) or a moment
    #[arg(long, value_name = "WHERE", default_value = "start")]
    pub at: Place,
    /// The process to debug [default: the one that runs, fails or crashes there]
    #[arg(long, value_parser = clap::value_parser!(i32).range(1..))]
    pub pid: Option<i32>,
    /// Wait for a debugger at HOST:PORT, or at a PORT on loopback (0 picks a free one)
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    pub listen: Option<SocketAddr>,
    #[command(flatten)]
    pub settings: ReplaySettings,
    #[command(flatten)]
    pub debug_info: DebugInfoArguments,
    /// Print a launch.json with which VS Code does the same
    #[arg(long, conflicts_with = "gdb_arguments")]
    pub print_launch_json: bool,
    /// Only fetch debug files, for the Hindsight that started this one
    #[arg(long, hide = true, exclusive = true)]
    pub serve_debuginfod: bool,
    /// Arguments for gdb
    #[arg(last = true, value_name = "GDB-ARG", conflicts_with = "listen")]
    pub gdb_arguments: Vec<OsString>,
}

fn parse_address(text: &str) -> Result<SocketAddr> {
    if let Ok(port) = text.strip_prefix(':').unwrap_or(text).parse::<u16>() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    text.to_socket_addrs()?.next().ok_or_else(|| anyhow!("the host has no address"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_without_a_host_is_on_loopback() {
        for text in ["1234", ":1234", "127.0.0.1:1234"] {
            assert_eq!(parse_address(text).unwrap().to_string(), "127.0.0.1:1234");
        }
        assert_eq!(parse_address("[::1]:5").unwrap().to_string(), "[::1]:5");
        assert!(parse_address("65536").is_err());
    }
}
