//! Real verbs without hardware. This binary runs inside `scripts/with-soft-roce`, one test at a
//! time: `make test-rdma`.

mod guest;
mod link;
