//! A vendor's plugin, which knows its own settings and devices.

use std::ffi::{CStr, c_char};
use std::mem;

use anyhow::{Context, Result, ensure};
use plugin_loader::{Library, Source};
use rustnet::abi::describe::{Description, SYMBOL};
use rustnet::settings::{self, Environment};

use super::settings::Row;
use super::{Findings, Severity};

/// Asks the plugin, takes its findings, and puts its defaults into `env`.
pub fn describe(
    plugin: &Source,
    env: &mut Environment,
    findings: &mut Findings,
) -> Result<Description> {
    let library = Library::open(plugin.path())?;
    let symbol = library.symbol(SYMBOL).with_context(|| {
        format!(
            "{plugin} is not a vendor's plugin made with this release of rustnet or a later one"
        )
    })?;
    // SAFETY: that is the function's type, and it returns null or a string from `malloc`.
    let description: Description = unsafe {
        let text = mem::transmute::<*const _, extern "C" fn() -> *mut c_char>(symbol)();
        ensure!(!text.is_null(), "{plugin} failed to describe itself");
        let parsed = serde_json::from_slice(CStr::from_ptr(text).to_bytes());
        libc::free(text.cast());
        parsed.with_context(|| format!("cannot read what {plugin} says of itself"))?
    };
    // Its fabric's library may have left threads behind.
    mem::forget(library);
    for (name, value) in &description.defaults {
        if env.text(name).is_none() {
            env.set(name, value, settings::Source::Plugin);
        }
    }
    for finding in &description.findings {
        let severity = if finding.fatal {
            Severity::Problem
        } else {
            Severity::Warning
        };
        findings.add(severity, &finding.what, &finding.fix);
    }
    Ok(description)
}

/// Puts the plugin's own settings first among `rows`.
pub fn list_settings(description: &Description, env: &Environment, rows: &mut Vec<Row>) {
    rows.retain(|row| {
        description
            .settings
            .iter()
            .all(|(name, _)| *name != row.name)
    });
    let own = description.settings.iter().map(|(name, default)| Row {
        name: name.clone(),
        value: env.text(name).unwrap_or(default).into(),
        source: env.source(name).to_string(),
    });
    rows.splice(..0, own);
}
