//! Reaches the transports built into `libnccl.so.2`, whose tables are local symbols.

use std::ffi::{CStr, c_void};
use std::fs::File;
use std::{io, mem};

use anyhow::{Context, Result, ensure};
use object::read::elf::{ElfFile64, Sym};
use object::{Endianness, Object, ObjectSection, ReadCache};

use crate::Library;

/// Machine code for `return 0`.
const RETURN_ZERO: &[u8] = if cfg!(target_arch = "aarch64") {
    &[0x00, 0x00, 0x80, 0x52, 0xc0, 0x03, 0x5f, 0xd6]
} else if cfg!(target_arch = "x86_64") {
    &[0x31, 0xc0, 0xc3]
} else {
    &[]
};

/// The address of the net table called `name`, and its ABI version.
pub(crate) fn table(library: &Library, name: &str) -> Result<(*const c_void, u8)> {
    let exported = library
        .symbol("ncclGetVersion")
        .context("it is not NCCL: it lacks ncclGetVersion")?;
    // SAFETY: all zeros is a valid `Dl_info`, and `dladdr` fills it for an address in a library.
    let (base, path) = unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        ensure!(libc::dladdr(exported, &mut info) != 0, "dladdr failed");
        let path = CStr::from_ptr(info.dli_fname).to_str()?;
        (info.dli_fbase as usize, path)
    };
    let cache = ReadCache::new(File::open(path)?);
    let file = ElfFile64::<Endianness, _>::parse(&cache)?;
    // Reading the names in one piece is several times faster than asking for each.
    let names = file.section_by_name(".strtab").map(|names| names.data());
    let names = names.transpose()?.unwrap_or_default();
    let (mut table, mut get_device, mut version) = (None, None, None);
    for symbol in file.elf_symbol_table().symbols() {
        let address = base + symbol.st_value(file.endian()) as usize;
        let text = names.get(symbol.st_name(file.endian()) as usize..);
        let text = text.and_then(|text| CStr::from_bytes_until_nul(text).ok());
        match text.and_then(|text| text.to_str().ok()).unwrap_or_default() {
            "cudaGetDevice" if address != base => get_device = Some(address),
            found if found == name => table = Some(address),
            // NCCL has one such function per version it can load, and its own are the newest.
            found => version = version.max(loader_version(found)),
        }
    }
    let (table, version) = table.zip(version).with_context(|| {
        format!("it has no symbol {name}: use NCCL 2.26 or later from NVIDIA's unstripped wheels")
    })?;
    if let Some(address) = get_device {
        // Socket asks for the current GPU only to name a thread, and fails if there is none.
        return_zero(address).context("cannot disable its cudaGetDevice")?;
    }
    Ok((table as *const c_void, version))
}

fn loader_version(symbol: &str) -> Option<u8> {
    let rest = symbol
        .strip_prefix("_Z1")?
        .get(1..)?
        .strip_prefix("getNcclNet_v")?;
    rest.strip_suffix("Pv")?.parse().ok()
}

fn return_zero(function: usize) -> Result<()> {
    ensure!(!RETURN_ZERO.is_empty(), "this processor is not supported");
    // SAFETY: `sysconf` has no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let start = function / page * page;
    let len = function + RETURN_ZERO.len() - start;
    let protect = |access| {
        // SAFETY: the pages are this process's private copy of the library's code.
        match unsafe { libc::mprotect(start as *mut _, len, access | libc::PROT_READ) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    protect(libc::PROT_WRITE | libc::PROT_EXEC)?;
    // SAFETY: the function is longer than the patch, and is now writable.
    unsafe {
        (function as *mut u8).copy_from(RETURN_ZERO.as_ptr(), RETURN_ZERO.len());
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!(
            "dc cvau, {0}", "dc cvau, {1}", "dsb ish", "ic ivau, {0}", "ic ivau, {1}", "dsb ish",
            "isb", in(reg) function, in(reg) function + 4,
        );
    }
    Ok(protect(libc::PROT_EXEC)?)
}
