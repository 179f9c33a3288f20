//! A whole NCCL plugin for a new fabric. The "hardware" is shared memory, so it joins the ranks of
//! one host; rustnet reaches all others over TCP.

#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod ring;

use std::ffi::CStr;
use std::io::{IoSlice, IoSliceMut};
use std::sync::Arc;

use rustnet::settings::Settings;
use rustnet::transport::{Device, Link, LinkOptions, LinkStatus, Transport};
use rustnet::{Error, Plugin, Result};

use ring::Ring;

struct Shm;

impl Plugin for Shm {
    const NAME: &'static CStr = c"shm";

    fn fabric(settings: &Settings) -> Result<Option<Arc<dyn Transport>>> {
        let kib = settings.env.integer("NCCL_SHM_FABRIC_KIB", 4..=1 << 20)?;
        let capacity = (kib.unwrap_or(4096) as usize) << 10;
        tracing::info!("shm: rings of {} KiB", capacity >> 10);
        let devices = [Device::new("shm0", 0, 100_000)];
        Ok(Some(Arc::new(Fabric { devices, capacity })))
    }
}

rustnet::export_plugin!(Shm);

struct Fabric {
    devices: [Device; 1],
    capacity: usize,
}

impl Transport for Fabric {
    fn name(&self) -> &'static str {
        "shm"
    }

    fn devices(&self) -> &[Device] {
        &self.devices
    }

    fn link(&self, _device: usize, _options: &LinkOptions) -> Result<Box<dyn Link>> {
        let inbound = Ring::create(self.capacity);
        Ok(Box::new(Pipe {
            inbound: inbound.map_err(|cause| Error::os("cannot create a ring", cause))?,
            outbound: None,
        }))
    }
}

/// Each end makes the ring that it reads, and writes to the other's.
struct Pipe {
    inbound: Ring,
    outbound: Option<Ring>,
}

impl Link for Pipe {
    fn address(&self) -> Vec<u8> {
        self.inbound.address().into()
    }

    fn connect(&mut self, peer: &[u8]) -> Result<()> {
        let ring = Ring::open(&String::from_utf8_lossy(peer));
        let doing = "cannot open the peer's ring, so it is on another host or in another container";
        self.outbound = Some(ring.map_err(|cause| Error::os(doing, cause))?);
        Ok(())
    }

    fn send(&mut self, parts: &[IoSlice<'_>]) -> Result<usize> {
        let ring = self.outbound.as_mut();
        let ring = ring.ok_or_else(|| Error::usage("the link is not connected"))?;
        ring.write(parts).map_err(Error::remote)
    }

    fn recv(&mut self, parts: &mut [IoSliceMut<'_>]) -> Result<usize> {
        self.inbound.read(parts).map_err(Error::remote)
    }

    fn status(&mut self) -> LinkStatus {
        let mut status = LinkStatus::default();
        status.route = "shared memory".into();
        status
    }
}
