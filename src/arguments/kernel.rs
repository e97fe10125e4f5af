//! `--kernel`, which the verbs that start a program take.

use std::ffi::OsString;

use clap::Args;
use clap::builder::{NonEmptyStringValueParser, TypedValueParser};
use hindsight_kernel::GuestKernel;

#[derive(Args)]
pub struct KernelChoice {
    /// Boot this User-Mode Linux, such as linux.uml, and run the program inside it as root
    #[arg(long, value_name = "FILE")]
    kernel: Option<OsString>,
    /// Add this to its command line, such as mem=4G (repeatable)
    #[arg(long, value_name = "ARGUMENT", requires = "kernel")]
    #[arg(value_parser = NonEmptyStringValueParser::new().try_map(parse_argument))]
    kernel_arg: Vec<OsString>,
}

impl KernelChoice {
    pub fn resolve(&self) -> Option<GuestKernel> {
        let arguments = self.kernel_arg.clone();
        self.kernel.clone().map(|file| GuestKernel { file, arguments })
    }
}

fn parse_argument(text: String) -> Result<OsString, &'static str> {
    match text.as_str() {
        "--" => Err("what follows it would go to init, which is Hindsight's"),
        _ => Ok(text.into()),
    }
}
