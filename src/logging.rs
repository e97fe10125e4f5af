//! `HINDSIGHT_LOG`: Hindsight's own diagnostics, for whoever works on it.

use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::terminal::{self, Impatient};

const VARIABLE: &str = "HINDSIGHT_LOG";

/// Nothing is logged unless the variable is set.
pub fn start() {
    let Some(value) = std::env::var_os(VARIABLE).filter(|value| !value.is_empty()) else { return };
    match value.to_string_lossy().parse::<Targets>() {
        Ok(targets) => {
            let lines = tracing_subscriber::fmt::layer().log_internal_errors(false);
            let lines = lines.with_writer(|| Impatient(std::io::stderr()));
            tracing_subscriber::registry().with(lines).with(targets).init();
        }
        Err(error) => {
            terminal::warn(format_args!("{VARIABLE} is {value:?}, and is ignored: {error}"))
        }
    }
}
