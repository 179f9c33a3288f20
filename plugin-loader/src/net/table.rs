//! The net table of every version from 6 to 12, behind the newest signatures.
//!
//! Every method is the plugin's function of that name, and is unsafe on the same terms: pointers
//! must be what NCCL could pass there.
#![allow(clippy::missing_safety_doc, clippy::too_many_arguments, missing_docs)]

use std::ffi::{c_char, c_int, c_void};
use std::{array, mem, ptr};

use crate::Code;
use crate::logger::Logger;

/// Any pointer that is opaque to the caller.
pub type Opaque = *mut c_void;

/// The most buffers in one receive that NCCL posts.
pub const MAX_RECVS: usize = 8;

/// A table's entries, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    Name,
    Init,
    Devices,
    GetProperties,
    Listen,
    Connect,
    Accept,
    RegMr,
    RegMrDmaBuf,
    DeregMr,
    Isend,
    Irecv,
    Iflush,
    Test,
    CloseSend,
    CloseRecv,
    CloseListen,
    GetDeviceMr,
    IrecvConsumed,
    MakeVDevice,
    Finalize,
    SetNetAttr,
}

/// A copy of a plugin's table. Entries that its version lacks are null.
#[derive(Clone, Debug)]
pub struct Table {
    version: u8,
    slots: [usize; Slot::SetNetAttr as usize + 1],
}

/// Calls a slot as a C function of the given argument types.
macro_rules! call {
    ($table:ident.$slot:ident($($value:expr => $type:ty),*)) => {{
        let address = $table.slots[Slot::$slot as usize];
        assert!(address != 0, "the table's {:?} is NULL", Slot::$slot);
        // SAFETY: this is the slot's signature in this version; the caller vouches for the values.
        unsafe {
            mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> Code>(address)($($value),*)
        }
    }};
}

impl Table {
    /// Copies the `ncclNet_vN_t` at `address`.
    pub unsafe fn read(address: *const c_void, version: u8) -> Self {
        let last = match version {
            ..=6 => Slot::CloseListen,
            7 | 8 => Slot::IrecvConsumed,
            9 | 10 => Slot::MakeVDevice,
            11.. => Slot::SetNetAttr,
        };
        let slots = array::from_fn(|index| match index <= last as usize {
            // SAFETY: a table of this version has this entry.
            true => unsafe { address.cast::<usize>().add(index).read() },
            false => 0,
        });
        Self { version, slots }
    }

    pub fn version(&self) -> u8 {
        self.version
    }

    /// Whether the entry exists and is not null.
    pub fn has(&self, slot: Slot) -> bool {
        self.slots[slot as usize] != 0
    }

    pub fn name(&self) -> *const c_char {
        self.slots[Slot::Name as usize] as _
    }

    pub unsafe fn init(
        &self,
        context: *mut Opaque,
        id: u64,
        config: *mut c_int,
        logger: Option<Logger>,
        profiler: Opaque,
    ) -> Code {
        match self.version {
            11.. => call!(self.Init(context => *mut Opaque, id => u64, config => *mut c_int,
                logger => Option<Logger>, profiler => Opaque)),
            10 => call!(self.Init(logger => Option<Logger>, profiler => Opaque)),
            _ => call!(self.Init(logger => Option<Logger>)),
        }
    }

    pub unsafe fn devices(&self, count: *mut c_int) -> Code {
        call!(self.Devices(count => *mut c_int))
    }

    pub unsafe fn get_properties(&self, device: c_int, properties: Opaque) -> Code {
        call!(self.GetProperties(device => c_int, properties => Opaque))
    }

    pub unsafe fn listen(
        &self,
        context: Opaque,
        device: c_int,
        handle: *mut u8,
        comm: *mut Opaque,
    ) -> Code {
        match self.version {
            11.. => call!(self.Listen(context => Opaque, device => c_int, handle => *mut u8,
                comm => *mut Opaque)),
            _ => call!(self.Listen(device => c_int, handle => *mut u8, comm => *mut Opaque)),
        }
    }

    pub unsafe fn connect(
        &self,
        context: Opaque,
        device: c_int,
        config: *mut c_int,
        handle: *mut u8,
        comm: *mut Opaque,
        offload: *mut Opaque,
    ) -> Code {
        match self.version {
            11.. => call!(self.Connect(context => Opaque, device => c_int, handle => *mut u8,
                comm => *mut Opaque, offload => *mut Opaque)),
            10 => call!(self.Connect(device => c_int, config => *mut c_int, handle => *mut u8,
                comm => *mut Opaque, offload => *mut Opaque)),
            7..=9 => call!(self.Connect(device => c_int, handle => *mut u8, comm => *mut Opaque,
                offload => *mut Opaque)),
            _ => call!(self.Connect(device => c_int, handle => *mut u8, comm => *mut Opaque)),
        }
    }

    pub unsafe fn accept(&self, listener: Opaque, comm: *mut Opaque, offload: *mut Opaque) -> Code {
        match self.version {
            7.. => call!(self.Accept(listener => Opaque, comm => *mut Opaque,
                offload => *mut Opaque)),
            _ => call!(self.Accept(listener => Opaque, comm => *mut Opaque)),
        }
    }

    pub unsafe fn reg_mr(
        &self,
        comm: Opaque,
        data: *mut u8,
        len: usize,
        kind: c_int,
        region: *mut Opaque,
    ) -> Code {
        match self.version {
            8.. => call!(self.RegMr(comm => Opaque, data => *mut u8, len => usize, kind => c_int,
                region => *mut Opaque)),
            _ => call!(self.RegMr(comm => Opaque, data => *mut u8, narrow(len) => c_int,
                kind => c_int, region => *mut Opaque)),
        }
    }

    pub unsafe fn reg_mr_dma_buf(
        &self,
        comm: Opaque,
        data: *mut u8,
        len: usize,
        kind: c_int,
        offset: u64,
        descriptor: c_int,
        region: *mut Opaque,
    ) -> Code {
        call!(self.RegMrDmaBuf(comm => Opaque, data => *mut u8, len => usize, kind => c_int,
            offset => u64, descriptor => c_int, region => *mut Opaque))
    }

    pub unsafe fn dereg_mr(&self, comm: Opaque, region: Opaque) -> Code {
        call!(self.DeregMr(comm => Opaque, region => Opaque))
    }

    #[inline]
    pub unsafe fn isend(
        &self,
        comm: Opaque,
        data: *mut u8,
        len: usize,
        tag: c_int,
        region: Opaque,
        request: *mut Opaque,
    ) -> Code {
        match self.version {
            10.. => call!(self.Isend(comm => Opaque, data => *mut u8, len => usize, tag => c_int,
                region => Opaque, ptr::null_mut() => Opaque, request => *mut Opaque)),
            9 => call!(self.Isend(comm => Opaque, data => *mut u8, len => usize, tag => c_int,
                region => Opaque, request => *mut Opaque)),
            _ => call!(self.Isend(comm => Opaque, data => *mut u8, narrow(len) => c_int,
                tag => c_int, region => Opaque, request => *mut Opaque)),
        }
    }

    #[inline]
    pub unsafe fn irecv(
        &self,
        comm: Opaque,
        count: c_int,
        data: *mut *mut u8,
        lens: &mut [usize; MAX_RECVS],
        tags: *mut c_int,
        regions: *mut Opaque,
        profiled: *mut Opaque,
        request: *mut Opaque,
    ) -> Code {
        match self.version {
            10.. => call!(self.Irecv(comm => Opaque, count => c_int, data => *mut *mut u8,
                lens.as_mut_ptr() => *mut usize, tags => *mut c_int, regions => *mut Opaque,
                profiled => *mut Opaque, request => *mut Opaque)),
            9 => call!(self.Irecv(comm => Opaque, count => c_int, data => *mut *mut u8,
                lens.as_mut_ptr() => *mut usize, tags => *mut c_int, regions => *mut Opaque,
                request => *mut Opaque)),
            _ => {
                let mut lens = lens.map(narrow);
                call!(self.Irecv(comm => Opaque, count => c_int, data => *mut *mut u8,
                    lens.as_mut_ptr() => *mut c_int, tags => *mut c_int, regions => *mut Opaque,
                    request => *mut Opaque))
            }
        }
    }

    pub unsafe fn iflush(
        &self,
        comm: Opaque,
        count: c_int,
        data: *mut *mut u8,
        lens: &[usize; MAX_RECVS],
        regions: *mut Opaque,
        request: *mut Opaque,
    ) -> Code {
        let mut lens = lens.map(narrow);
        call!(self.Iflush(comm => Opaque, count => c_int, data => *mut *mut u8,
            lens.as_mut_ptr() => *mut c_int, regions => *mut Opaque, request => *mut Opaque))
    }

    #[inline]
    pub unsafe fn test(&self, request: Opaque, done: *mut c_int, sizes: *mut c_int) -> Code {
        call!(self.Test(request => Opaque, done => *mut c_int, sizes => *mut c_int))
    }

    pub unsafe fn close_send(&self, comm: Opaque) -> Code {
        call!(self.CloseSend(comm => Opaque))
    }

    pub unsafe fn close_recv(&self, comm: Opaque) -> Code {
        call!(self.CloseRecv(comm => Opaque))
    }

    pub unsafe fn close_listen(&self, comm: Opaque) -> Code {
        call!(self.CloseListen(comm => Opaque))
    }

    pub unsafe fn irecv_consumed(&self, comm: Opaque, count: c_int, request: Opaque) -> Code {
        call!(self.IrecvConsumed(comm => Opaque, count => c_int, request => Opaque))
    }

    /// `members` is a count and then that many devices.
    pub unsafe fn make_vdevice(&self, device: *mut c_int, members: *mut c_int) -> Code {
        call!(self.MakeVDevice(device => *mut c_int, members => *mut c_int))
    }

    pub unsafe fn finalize(&self, context: Opaque) -> Code {
        call!(self.Finalize(context => Opaque))
    }

    pub unsafe fn set_net_attr(&self, context: Opaque, attributes: *mut [i32; 11]) -> Code {
        call!(self.SetNetAttr(context => Opaque, attributes => *mut [i32; 11]))
    }
}

fn narrow(len: usize) -> c_int {
    c_int::try_from(len).expect("this ABI version takes sizes below 2 GiB")
}
