//! The NCCL that a job would use, and whether it would choose this plugin.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use plugin_loader::Library;
use rustnet::settings::Environment;
use serde::{Deserialize, Serialize};

use super::{Findings, Severity};
use crate::commands::nccl::find_nccl;

const USE_RUN: &str = "start jobs with `rustnet run -- COMMAND`, or use what `rustnet env` prints";
const USE_NAME: &str = "this NCCL takes no file name: set NCCL_NET_PLUGIN=rustnet, which `rustnet run` \
                        keeps, and add the directory of libnccl-net-rustnet.so to LD_LIBRARY_PATH";

#[derive(Clone, Serialize, Deserialize)]
pub struct Nccl {
    pub path: PathBuf,
    pub version: String,
}

pub fn examine(given: Option<&Path>, env: &Environment, findings: &mut Findings) -> Option<Nccl> {
    let found = find_nccl(given).and_then(|path| Ok((release(&path)?, path)));
    if let Err(error) = &found {
        // A program may bring its own.
        let severity = given.map_or(Severity::Warning, |_| Severity::Problem);
        let fix = "give the NCCL that jobs use with --nccl PATH";
        findings.add(severity, format!("{error:#}"), fix);
    }
    let release = found.as_ref().ok().map(|(release, _)| *release);
    if release.is_some_and(|release| release < [2, 13, 0]) {
        let what = "NCCL before 2.13 knows none of this plugin's tables";
        findings.problem(what, "use a newer NCCL");
    }
    selection(env, release, findings);
    let ([major, minor, patch], path) = found.ok()?;
    let version = format!("{major}.{minor}.{patch}");
    Some(Nccl { path, version })
}

fn release(path: &Path) -> Result<[i32; 3]> {
    // NCCL is not made to be unloaded.
    let library = std::mem::ManuallyDrop::new(Library::open(path)?);
    let function = library.symbol("ncclGetVersion");
    let function = function.with_context(|| format!("{} is not NCCL", path.display()))?;
    let mut code = 0;
    // SAFETY: this is the function's signature in every release.
    let result = unsafe {
        std::mem::transmute::<*const _, extern "C" fn(&mut i32) -> i32>(function)(&mut code)
    };
    ensure!(result == 0, "{} gives no version", path.display());
    let scale = if code < 10_000 { 1000 } else { 10_000 };
    Ok([code / scale, code % scale / 100, code % 100])
}

fn selection(env: &Environment, release: Option<[i32; 3]>, findings: &mut Findings) {
    // NCCL takes these two as they are, quotes and all.
    let raw = |name| env.text(name).and_then(|_| std::env::var(name).ok());
    let (plugin, net) = (raw("NCCL_NET_PLUGIN"), raw("NCCL_NET"));
    let required = (net.as_ref()).is_some_and(|net| net.eq_ignore_ascii_case("rustnet"));
    let severity = if required {
        Severity::Problem
    } else {
        Severity::Warning
    };
    let Some(plugin) = plugin else {
        let what = "NCCL_NET_PLUGIN is not set, so NCCL would not load rustnet";
        return findings.add(severity, what, USE_RUN);
    };
    let takes_files = release.is_none_or(|release| release >= [2, 21, 0] && release != [2, 27, 3]);
    let mut files = plugin.split(',').flat_map(|name| {
        let long = format!("libnccl-net-{name}.so");
        takes_files
            .then(|| name.to_owned())
            .into_iter()
            .chain([long])
    });
    match (files.find_map(|file| table_name(&file)).as_deref(), net) {
        (None, _) => {
            let what = format!("NCCL could not load NCCL_NET_PLUGIN={plugin:?}");
            findings.add(severity, what, if takes_files { USE_RUN } else { USE_NAME });
        }
        (Some("rustnet"), None) => findings.warning(
            "if the plugin failed to start, NCCL would silently use its own transport",
            "set NCCL_NET=rustnet",
        ),
        (Some("rustnet"), Some(net)) if !required => {
            let (severity, effect) = match net.to_ascii_lowercase().as_str() {
                "socket" | "ib" => (Severity::Warning, "makes NCCL pass over rustnet"),
                _ => (Severity::Problem, "names no network that NCCL has"),
            };
            findings.add(
                severity,
                format!("NCCL_NET={net:?} {effect}"),
                "set NCCL_NET=rustnet",
            );
        }
        (Some("rustnet"), _) => {}
        (Some(other), _) => {
            let what = format!("NCCL_NET_PLUGIN={plugin:?} loads {other}, not rustnet");
            findings.add(severity, what, USE_RUN);
        }
    }
}

/// The name of the net plugin that the dynamic linker finds for `file`, as it would for NCCL.
fn table_name(file: &str) -> Option<String> {
    // SAFETY: jobs in this environment load the same library. A net table begins with its name,
    // and the library stays loaded.
    unsafe {
        let library = std::mem::ManuallyDrop::new(libloading::Library::new(file).ok()?);
        let mut symbols = (2..=12).rev().map(|n| format!("ncclNetPlugin_v{n}"));
        let table =
            symbols.find_map(|n| library.get::<*const *const libc::c_char>(n.as_bytes()).ok())?;
        let name = std::ffi::CStr::from_ptr((**table).as_ref()?);
        Some(name.to_string_lossy().into())
    }
}
