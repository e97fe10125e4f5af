//! `--shard`: which of several machines this is.

use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use hindsight_analysis::Shard;

/// `I/N`, `auto`, or `auto/N` for a scheduler that does not tell how many tasks there are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShardChoice {
    Fixed(Shard),
    Auto(Option<u64>),
}

impl FromStr for ShardChoice {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let number = |digits: &str| digits.parse().ok().context("a shard is I/N, auto or auto/N");
        Ok(match text.split_once('/').unwrap_or((text, "")) {
            _ if text == "auto" => Self::Auto(None),
            ("auto", count) => Self::Auto(Some(number(count)?)),
            (index, count) => Self::Fixed(Shard::new(number(index)?, number(count)?)?),
        })
    }
}

impl ShardChoice {
    pub fn resolve(self) -> Result<Shard> {
        let variable = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into_owned());
        match self {
            Self::Fixed(shard) => Ok(shard),
            Self::Auto(count) => from_scheduler(count, &variable).context("--shard auto"),
        }
    }
}

fn from_scheduler(given: Option<u64>, variable: &dyn Fn(&str) -> Option<String>) -> Result<Shard> {
    let optional = |name: &str| {
        let value = variable(name).filter(|value| !value.is_empty());
        let parse = |it: String| it.parse::<u32>().with_context(|| format!("{name} is {it:?}"));
        value.map(|value| parse(value).map(u64::from)).transpose()
    };
    let required = |name: &str| optional(name)?.with_context(|| format!("{name} is not set"));
    let (index, count) = if let Some(task) = optional("SLURM_ARRAY_TASK_ID")? {
        let count = required("SLURM_ARRAY_TASK_COUNT")?;
        let first = required("SLURM_ARRAY_TASK_MIN")?;
        let step = optional("SLURM_ARRAY_TASK_STEP")?.unwrap_or(1).max(1);
        let last = first + count.saturating_sub(1) * step;
        ensure!(
            optional("SLURM_ARRAY_TASK_MAX")?.is_none_or(|it| it == last)
                && task.checked_sub(first).is_some_and(|offset| offset % step == 0),
            "this Slurm array has gaps; use --shard \"$SLURM_ARRAY_TASK_ID/N\""
        );
        ((task - first) / step + 1, count)
    } else if let Some(index) = optional("JOB_COMPLETION_INDEX")? {
        let problem = "Kubernetes does not tell a pod how many there are; \
                       use --shard auto/N, where N is the Job's `completions`";
        (index + 1, given.context(problem)?)
    } else if let Some(index) = optional("CI_NODE_INDEX")? {
        (index, required("CI_NODE_TOTAL")?)
    } else {
        bail!(
            "this is no task of a Slurm array (SLURM_ARRAY_TASK_ID), a Kubernetes indexed Job \
             (JOB_COMPLETION_INDEX) or a parallel GitLab job (CI_NODE_INDEX)"
        )
    };
    let given = given.unwrap_or(count);
    ensure!(given == count, "the scheduler has {count} tasks, not {given}");
    Ok(Shard::new(index, count)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn auto(given: Option<u64>, environment: &str) -> Option<String> {
        let environment = environment.replace('@', "SLURM_ARRAY_TASK_");
        let pairs = || environment.split(' ').filter_map(|pair| pair.split_once('='));
        let variable = |name: &str| Some(pairs().find(|pair| pair.0 == name)?.1.to_owned());
        from_scheduler(given, &variable).ok().map(|shard| shard.to_string())
    }

    #[test]
    fn each_scheduler_counts_in_its_own_way() {
        for (given, environment, shard) in [
            (None, "@ID=0 @MIN=0 @MAX=3 @COUNT=4", Some("1/4")),
            (None, "@ID=4 @MIN=1 @MAX=4 @COUNT=4 @STEP=1", Some("4/4")),
            (None, "@ID=15 @MIN=10 @MAX=20 @COUNT=3 @STEP=5", Some("2/3")),
            (None, "@ID=2 @MIN=1 @MAX=7 @COUNT=3 @STEP=1", None),
            (None, "@ID=0 @MIN=1 @COUNT=3", None),
            (Some(3), "JOB_COMPLETION_INDEX=0", Some("1/3")),
            (Some(3), "JOB_COMPLETION_INDEX=3", None),
            (None, "JOB_COMPLETION_INDEX=0", None),
            (None, "CI_NODE_INDEX=2 CI_NODE_TOTAL=2", Some("2/2")),
            (Some(3), "CI_NODE_INDEX=2 CI_NODE_TOTAL=2", None),
            (None, "CI_NODE_INDEX=x CI_NODE_TOTAL=2", None),
            (None, "CI_NODE_TOTAL=1", None),
        ] {
            assert_eq!(auto(given, environment).as_deref(), shard, "{environment}");
        }
    }
}
