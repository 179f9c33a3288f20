//! What Soft-RoCE cannot do, against the stand-in for libibverbs in `verbs.c`.

mod addressing;
#[path = "../support/cc.rs"]
mod cc;
mod host;
mod memory;
#[path = "../support/transfer.rs"]
mod transfer;
