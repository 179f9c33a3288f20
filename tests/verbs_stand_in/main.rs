//! What Soft-RoCE cannot do, against the stand-in for libibverbs in `verbs.c`.

mod addressing;
#[path = "../support/cc.rs"]
mod cc;
#[path = "../support/cost.rs"]
mod cost;
mod doctor;
mod gin;
mod gpu;
mod host;
mod memory;
#[path = "../support/namespace.rs"]
mod namespace;
mod recovery;
mod switch;
mod traffic;
#[path = "../support/transfer.rs"]
mod transfer;
