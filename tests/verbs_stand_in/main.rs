//! What Soft-RoCE cannot do, against the stand-in for libibverbs in `library/`.

mod addressing;
#[path = "../support/cc.rs"]
mod cc;
#[path = "../support/cost.rs"]
mod cost;
mod doctor;
mod failover;
mod gin;
mod gpu;
mod host;
#[path = "../support/libnccl.rs"]
mod libnccl;
mod memory;
#[path = "../support/namespace.rs"]
mod namespace;
mod parity;
mod recovery;
mod settings;
mod switch;
mod traffic;
#[path = "../support/transfer.rs"]
mod transfer;
