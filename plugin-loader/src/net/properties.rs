//! Reads a device's properties in the layout of any version.

use std::ffi::{CStr, c_char};

use anyhow::{Result, ensure};

use super::Table;

/// What the struct holds before the call: NCCL passes it uninitialised.
const UNSET: u8 = 0xa5;

/// The bit of [`Properties::pointer_support`], and the kind to register, for host memory.
pub const HOST: i32 = 1;
/// The same for GPU memory.
pub const CUDA: i32 = 2;
/// The bit of [`Properties::pointer_support`] for dma-bufs.
pub const DMABUF: i32 = 4;

/// What a plugin says of a device. Fields that its version lacks have the values NCCL assumes.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[allow(missing_docs)]
pub struct Properties {
    pub name: String,
    pub pci_path: Option<String>,
    pub guid: u64,
    pub pointer_support: i32,
    pub reg_is_global: i32,
    pub force_flush: i32,
    pub speed: i32,
    pub port: i32,
    pub latency: f32,
    pub max_comms: i32,
    pub max_recvs: i32,
    pub device_type: i32,
    pub device_version: i32,
    /// `vProps.ndevs`.
    pub member_count: i32,
    /// `vProps.devs`, as far as the count and the struct go.
    pub members: Vec<i32>,
    pub max_p2p_bytes: u64,
    pub max_coll_bytes: u64,
    pub max_multi_request_size: i32,
    pub rail: i16,
    pub plane: i16,
    /// The C names of the fields that the plugin did not write. They read as zero.
    pub unset: Vec<String>,
}

impl Properties {
    pub(super) fn get(table: &Table, device: i32) -> Result<Self> {
        Self::read(table.version(), device, |place| {
            // SAFETY: the place is aligned and larger than any version's struct.
            unsafe { table.get_properties(device, place.cast()) }.check("getProperties")
        })
    }

    /// Reads the struct of `version` that `get` fills.
    pub(crate) fn read(
        version: u8,
        device: i32,
        get: impl FnOnce(super::Opaque) -> Result<()>,
    ) -> Result<Self> {
        #[repr(align(8))]
        struct Raw([u8; 512]);
        let mut raw = Raw([UNSET; 512]);
        get(raw.0.as_mut_ptr().cast())?;
        let mut fields = Fields {
            version,
            bytes: &raw.0,
            end: 0,
            unset: Vec::new(),
        };
        let properties = fields.read(device);
        let size = fields.end.next_multiple_of(8);
        ensure!(
            raw.0[size..].iter().all(|&byte| byte == UNSET),
            "getProperties wrote past the {size} bytes of the v{version} struct"
        );
        Ok(properties)
    }
}

/// Walks a C struct: each field is aligned to its size, and some exist only from some version.
struct Fields<'a> {
    version: u8,
    bytes: &'a [u8],
    end: usize,
    unset: Vec<String>,
}

impl Fields<'_> {
    fn read(&mut self, device: i32) -> Properties {
        // Rust evaluates these in the order written, which is the struct's.
        let member_count;
        Properties {
            name: self.string("name").unwrap_or_default(),
            pci_path: self.string("pciPath"),
            guid: self.long(6, "guid", 0),
            pointer_support: self.int(6, "ptrSupport", 0),
            reg_is_global: self.int(8, "regIsGlobal", 0),
            force_flush: self.int(9, "forceFlush", 0),
            speed: self.int(6, "speed", 0),
            port: self.int(6, "port", 0),
            latency: f32::from_bits(self.int(6, "latency", 0) as u32),
            max_comms: self.int(6, "maxComms", 0),
            max_recvs: self.int(6, "maxRecvs", 0),
            device_type: self.int(7, "netDeviceType", 0),
            device_version: self.int(7, "netDeviceVersion", 0),
            member_count: {
                member_count = self.int(9, "vProps.ndevs", 1);
                member_count
            },
            members: self.members(member_count, device),
            max_p2p_bytes: self.long(9, "maxP2pBytes", 1 << 30),
            max_coll_bytes: self.long(9, "maxCollBytes", 512 << 20),
            max_multi_request_size: self.int(11, "maxMultiRequestSize", 1),
            rail: self.next(12, "railId").map_or(-1, i16::from_ne_bytes),
            plane: self.next(12, "planeId").map_or(-1, i16::from_ne_bytes),
            unset: std::mem::take(&mut self.unset),
        }
    }

    fn next<const N: usize>(&mut self, since: u8, name: &str) -> Option<[u8; N]> {
        if self.version < since {
            return None;
        }
        let start = self.end.next_multiple_of(N);
        self.end = start + N;
        let value = *self.bytes[start..].first_chunk()?;
        if value == [UNSET; N] {
            self.unset.push(name.into());
            return Some([0; N]);
        }
        Some(value)
    }

    fn int(&mut self, since: u8, name: &str, default: i32) -> i32 {
        self.next(since, name).map_or(default, i32::from_ne_bytes)
    }

    fn long(&mut self, since: u8, name: &str, default: u64) -> u64 {
        self.next(since, name).map_or(default, u64::from_ne_bytes)
    }

    fn string(&mut self, name: &str) -> Option<String> {
        let text = self.long(6, name, 0) as *const c_char;
        // SAFETY: the plugin promises a C string that lasts while it is loaded.
        (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into())
    }

    fn members(&mut self, count: i32, device: i32) -> Vec<i32> {
        if self.version < 9 {
            return vec![device];
        }
        let room = super::max_members(self.version);
        let end = self.end + 4 * room;
        let members = (0..count.min(room as i32)).map(|_| self.int(9, "vProps.devs", 0));
        let members = members.collect();
        self.end = end;
        members
    }
}
