//! `cclscope run --ray`. A running Ray cluster starts the job's workers, so they inherit nothing from `run`. Ray takes
//! a job's runtime environment from a variable, and sets that environment before it starts a worker's Python.

use anyhow::{Context, Result};
use serde_json::{Map, Value};
use std::collections::BTreeMap;
use std::process::Command;

/// `ray.init` reads it, and `ray job submit` may have set it already.
const JOB_CONFIG: &str = "RAY_JOB_CONFIG_JSON_ENV_VAR";
/// Without it, `ray.init` fails if its caller names one of the same variables, as vLLM's engine does.
const CALLER_WINS: &str = "RAY_OVERRIDE_JOB_RUNTIME_ENV";

/// Our entries go in front of a worker's own in these.
pub struct SearchPaths {
    pub preloaded: String,
    pub python: Option<String>,
}

fn object<'a>(parent: &'a mut Map<String, Value>, key: &str) -> Option<&'a mut Map<String, Value>> {
    let value = parent.entry(key).or_insert(Value::Null);
    if value.is_null() {
        *value = Map::new().into();
    }
    value.as_object_mut()
}

/// None if `earlier` is no job's configuration.
fn job_config(earlier: &str, settings: BTreeMap<String, String>, paths: SearchPaths) -> Option<String> {
    let mut config: Map<String, Value> = serde_json::from_str(earlier).ok()?;
    let variables = object(object(&mut config, "runtime_env")?, "env_vars")?;
    variables.extend(settings.into_iter().map(|(name, value)| (name, value.into())));
    for (name, ours) in [("LD_PRELOAD", Some(paths.preloaded)), ("PYTHONPATH", paths.python)] {
        let Some(ours) = ours else { continue };
        // Ray replaces `${NAME}` with the value that the worker would have had.
        let theirs = variables.get(name).and_then(Value::as_str).map_or(format!("${{{name}}}"), str::to_owned);
        variables.insert(name.to_owned(), format!("{ours}:{theirs}").into());
    }
    Some(Value::from(config).to_string())
}

/// `settings` are the job's `CCLSCOPE_*` variables.
pub fn configure(job: &mut Command, settings: BTreeMap<String, String>, paths: SearchPaths) -> Result<()> {
    let earlier = std::env::var(JOB_CONFIG).unwrap_or_else(|_| "{}".to_owned());
    let config = job_config(&earlier, settings, paths);
    job.env(JOB_CONFIG, config.with_context(|| format!("{JOB_CONFIG} is not the JSON of a Ray job's configuration"))?);
    if std::env::var_os(CALLER_WINS).is_none() {
        job.env(CALLER_WINS, "1");
    }
    Ok(())
}
