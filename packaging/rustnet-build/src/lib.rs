//! The build script of an NCCL plugin that is made with rustnet. Its `main` calls [`plugin`].

/// Links the crate as the plugin that users choose with `NCCL_NET_PLUGIN=name`.
///
/// The library stays in memory when NCCL closes it, since its threads may outlive that. Its
/// SONAME is `libnccl-net-NAME.so`, so `ldconfig` gives it that name and never NCCL's default.
///
/// # Panics
/// If `name` is not made of letters, digits, `-` and `_`.
pub fn plugin(name: &str) {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    assert!(
        !name.is_empty() && name.chars().all(allowed),
        "{name:?} cannot name a plugin: use letters, digits, - and _"
    );
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete,-soname,libnccl-net-{name}.so");
}
