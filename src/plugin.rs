//! What sets one plugin apart from another.

use std::ffi::CStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::settings::Settings;
use crate::transport::verbs::Verbs;
use crate::transport::{Device, Transport};

/// A plugin: a name, and whatever differs from plain TCP with our defaults.
pub trait Plugin: 'static {
    /// What NCCL logs, and what `NCCL_NET` selects.
    const NAME: &'static CStr;

    /// The plugin's own release, for its start-up line, the counters and `rustnet doctor`.
    const VERSION: Option<&'static str> = None;

    /// The plugin's own variables, each with what holds while it is unset. `rustnet doctor` lists
    /// them.
    const SETTINGS: &'static [(&'static str, &'static str)] = &[];

    /// Values for `RUSTNET_*` variables, and for the `NCCL_*` ones that the plugin reads, which
    /// hold unless the user sets them. NCCL itself does not see them.
    const DEFAULTS: &'static [(&'static str, &'static str)] = &[];

    /// The fabric to use in place of TCP. `None` means that this host has no such hardware. An
    /// error means that it has some but cannot use it, and is shown to the user as the reason.
    /// One of the kind `InvalidUsage`, as for a bad setting, fails the plugin's start instead.
    fn fabric(_settings: &Settings) -> Result<Option<Arc<dyn Transport>>> {
        Ok(None)
    }

    /// Says whether to use `device`, and may change what NCCL is told about it. `transport` is
    /// `"tcp"` or the fabric's name.
    fn select_device(_transport: &str, _device: &mut Device) -> bool {
        true
    }

    /// The traffic class for a communicator that asked for `requested`.
    fn traffic_class(requested: Option<u8>) -> Option<u8> {
        requested
    }

    /// What `rustnet doctor` should say about this host, besides any error from
    /// [`fabric`](Self::fabric).
    fn examine(_settings: &Settings) -> Vec<Finding> {
        Vec::new()
    }
}

/// Something wrong with a host, and what to do about it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    /// Whether a job would fail.
    pub fatal: bool,
    /// What is wrong.
    pub what: String,
    /// The remedy.
    pub fix: String,
}

impl Finding {
    /// A job would be slower, or less safe, than it could be.
    pub fn warning(what: impl ToString, fix: impl ToString) -> Self {
        Self {
            fatal: false,
            what: what.to_string(),
            fix: fix.to_string(),
        }
    }

    /// A job would fail.
    pub fn problem(what: impl ToString, fix: impl ToString) -> Self {
        Self {
            fatal: true,
            ..Self::warning(what, fix)
        }
    }
}

/// rustnet itself: RDMA verbs where they work, and TCP otherwise.
pub struct Rustnet;

impl Plugin for Rustnet {
    const NAME: &'static CStr = c"rustnet";

    fn fabric(settings: &Settings) -> Result<Option<Arc<dyn Transport>>> {
        Ok(Verbs::open(&settings.env)?.map(|verbs| Arc::new(verbs) as _))
    }
}
