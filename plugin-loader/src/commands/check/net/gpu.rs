//! Messages to and from GPU memory, for a device that takes it.

use std::ffi::{c_int, c_void};
use std::mem;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use plugin_loader::net::{CUDA, DMABUF};
use plugin_loader::{Buffer, Library, pattern, wait};

use super::End;
use super::flow::BLANK;
use crate::commands::check::case::{Case, Topic};
use crate::commands::check::trial::Trial;
use crate::commands::nccl::cuda::Gpu;

pub const TOPIC: Topic = Topic {
    title: "GPU memory",
    cases: &[
        Case {
            name: "gpu/messages",
            rule: "A device that offers GPU memory moves messages of any size between it and either kind of memory, and never touches it from the CPU. After `iflush` they are whole, and nothing around them has changed.",
            consequence: "GPUDirect crashes the process, or a collective gives a wrong result.",
            seconds: 60,
            run: |trial| messages(trial, CUDA),
            ..Case::PAIR
        },
        Case {
            name: "gpu/dmabuf",
            rule: "So does one that offers dma-bufs, though the descriptor is closed right after `regMrDmaBuf`.",
            consequence: "GPUDirect fails on hosts without a peer-memory module.",
            seconds: 60,
            run: |trial| messages(trial, DMABUF),
            ..Case::PAIR
        },
    ],
};

/// Whole pages of any GPU, as a dma-buf needs.
const ROOM: usize = 8 << 20;
const MARGIN: usize = 256;

/// A dma-buf for the allocation at `address`, if the driver makes them.
fn export(address: u64) -> Option<OwnedFd> {
    type Export = unsafe extern "C" fn(*mut c_int, u64, usize, c_int, u64) -> c_int;
    const DMA_BUF_FD: c_int = 1;
    let driver = Library::open(Path::new("libcuda.so.1")).ok()?;
    let (symbol, mut file) = (driver.symbol("cuMemGetHandleForAddressRange")?, -1);
    // SAFETY: that is its type, and on success the descriptor is new.
    unsafe {
        let code = mem::transmute::<*const c_void, Export>(symbol)(
            &mut file, address, ROOM, DMA_BUF_FD, 0,
        );
        (code == 0).then(|| OwnedFd::from_raw_fd(file))
    }
}

fn messages(trial: &Trial, kind: i32) -> Result<()> {
    let offered = trial.subject.takes(kind);
    trial.skip_unless(offered, "the device does not offer this kind of memory")?;
    let gpu = Gpu::open(0);
    trial.skip_unless(gpu.is_ok(), "there is no GPU")?;
    let gpu = gpu?;
    gpu.select()?;
    let stream = gpu.stream()?;
    let address = stream.allocate(ROOM)?.address;
    let file = (kind == DMABUF).then(|| export(address));
    trial.skip_unless(
        !matches!(file, Some(None)),
        "the GPU's driver makes no dma-buf",
    )?;

    let context = trial.init()?;
    let end = End::open(trial, &context)?;
    // SAFETY: the memory is never freed.
    let on_gpu = unsafe {
        match file.flatten() {
            Some(file) => end
                .comm()
                .register_dmabuf(address as _, ROOM, 0, file.as_raw_fd()),
            None => end.comm().register_raw(address as _, ROOM, CUDA),
        }
    }?;
    let host = Buffer::new(ROOM)?;
    let on_host = end.comm().register(&host)?;

    let sizes = [1, 8, 1000, 4097, 65_536, 1 << 20, (4 << 20) + 3].map(|size| trial.size(size));
    let ways = [[true, true], [false, true], [true, false]];
    let messages = ways.into_iter().flat_map(|way| sizes.map(|len| (way, len)));
    for (seed, (way, len)) in (0..).zip(messages) {
        let [from, to] = way.map(|is_gpu| if is_gpu { "GPU" } else { "host" });
        let what = format!("{len} bytes from {from} to {to} memory");
        trial.rank.doing(format!("moving {what}"));
        let is_gpu = way[trial.rank.index()];
        let start = MARGIN + seed as usize * 37 % MARGIN;
        let (place, mut image) = (start..start + len, vec![BLANK; start + len + MARGIN]);
        if trial.first() {
            pattern::fill(&mut image[place.clone()], seed);
        }
        match is_gpu {
            true => stream.upload(address, &image)?,
            false => host.write(0, &image),
        }
        let span = if is_gpu { &on_gpu } else { &on_host }.span(place.clone());
        let comm = match &end {
            End::Send(comm) => {
                comm.send(span, 0)?;
                continue;
            }
            End::Recv(comm) => comm,
        };
        let size = comm.recv(span, 0)?;
        ensure!(size == len, "{what}: test gave the size as {size}");
        if is_gpu {
            if let Some(mut flush) = comm.iflush(&[span])? {
                wait(|| comm.test(&mut flush))?;
            }
            stream.download(address, &mut image)?;
        } else {
            image = host.read(..image.len());
        }
        pattern::verify(&image[place.clone()], seed).context(what.clone())?;
        image[place].fill(BLANK);
        ensure!(
            image.iter().all(|&byte| byte == BLANK),
            "{what}: a stray write"
        );
    }
    trial.rank.barrier()
}
