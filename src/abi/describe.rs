//! What a vendor's plugin tells `rustnet doctor` about itself and this host.

use std::ffi::{CString, c_char};
use std::ptr::null_mut;
use std::sync::mpsc;

use serde::{Deserialize, Serialize};

use crate::devices::Devices;
use crate::events::{Labels, Level, Log};
use crate::settings::{Environment, Settings};
use crate::{Finding, Plugin, sys};

/// The name under which `export_plugin!` exports [`describe`].
pub const SYMBOL: &str = "rustnetDescribe_v1";

/// Fields may be added, with defaults: the command and the plugin are released apart.
#[derive(Serialize, Deserialize)]
pub struct Description {
    /// [`Plugin::NAME`].
    pub name: String,
    /// [`Plugin::VERSION`].
    pub version: Option<String>,
    /// The version of rustnet in it.
    pub rustnet: String,
    /// [`Plugin::SETTINGS`].
    pub settings: Vec<(String, String)>,
    /// [`Plugin::DEFAULTS`].
    pub defaults: Vec<(String, String)>,
    /// The name, speed and NUMA node of each device of its fabric that NCCL would be offered.
    pub devices: Vec<(String, u32, Option<u32>)>,
    /// Its warnings at the start, and those of [`Plugin::examine`].
    pub findings: Vec<Finding>,
}

/// A [`Description`] as JSON, which the caller frees with `free`; null after a panic.
pub extern "C" fn describe<P: Plugin>() -> *mut c_char {
    let text = sys::contain(|| CString::new(serde_json::to_vec(&examine::<P>()).ok()?).ok());
    // SAFETY: it is a C string.
    (text.ok().flatten()).map_or(null_mut(), |text| unsafe { libc::strdup(text.as_ptr()) })
}

fn examine<P: Plugin>() -> Description {
    let (warn, warnings) = mpsc::channel();
    let log = Log::new(&Labels::default(), move |level, text| {
        if level == Level::Warn {
            let _ = warn.send(Finding::warning(
                text,
                "remove that cause, and run this again",
            ));
        }
    });
    let (mut devices, mut findings) = (Vec::new(), Vec::new());
    // The command finds out for itself what keeps the plugin from starting.
    if let Ok(settings) = Settings::parse(Environment::capture(P::DEFAULTS)) {
        findings = P::examine(&settings);
        if let Ok(found) = Devices::discover::<P>(&settings, &log)
            && found.fabric().is_some()
        {
            let offered = (0..found.count()).flat_map(|dev| found.get(dev));
            devices.extend(
                offered.map(|it| (it.device.name.clone(), it.device.speed, it.device.numa_node)),
            );
        }
    }
    findings.extend(warnings.try_iter());
    let owned = |pairs: &[(&str, &str)]| pairs.iter().map(|&(a, b)| (a.into(), b.into())).collect();
    Description {
        name: P::NAME.to_string_lossy().into(),
        version: P::VERSION.map(String::from),
        rustnet: env!("CARGO_PKG_VERSION").into(),
        settings: owned(P::SETTINGS),
        defaults: owned(P::DEFAULTS),
        devices,
        findings,
    }
}
