//! Loads any NCCL network plugin through its C ABI, as NCCL does.
