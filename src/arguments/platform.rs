//! `--platform`, which every verb that runs a guest takes.

use anyhow::{Result, anyhow};
use clap::{Args, ValueEnum};
use hindsight_vmm::PlatformKind;

const PLATFORM_VARIABLE: &str = "HINDSIGHT_PLATFORM";

#[derive(Args)]
pub struct PlatformChoice {
    /// What runs the program [default: $HINDSIGHT_PLATFORM, or auto]
    #[arg(long, value_enum)]
    platform: Option<Platform>,
}

impl PlatformChoice {
    pub fn resolve(&self) -> Result<PlatformKind> {
        Ok(self.named()?.unwrap_or_else(PlatformKind::auto))
    }

    /// On kvm each system call of the host's needs an exit.
    pub fn resolve_for_recording(&self) -> Result<PlatformKind> {
        Ok(self.named()?.unwrap_or(PlatformKind::Process))
    }

    fn named(&self) -> Result<Option<PlatformKind>> {
        let variable = std::env::var_os(PLATFORM_VARIABLE).filter(|value| !value.is_empty());
        let platform = match (self.platform, variable) {
            (Some(platform), _) => platform,
            (None, Some(name)) => {
                Platform::from_str(&name.to_string_lossy(), false).map_err(|_| {
                    anyhow!("{PLATFORM_VARIABLE} is {name:?}, but must be auto, kvm or process")
                })?
            }
            (None, None) => Platform::Auto,
        };
        Ok(match platform {
            Platform::Auto => None,
            Platform::Kvm => Some(PlatformKind::Kvm),
            Platform::Process => Some(PlatformKind::Process),
        })
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Platform {
    Auto,
    Kvm,
    Process,
}
