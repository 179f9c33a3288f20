//! libfabric's types, and what its headers do in inline functions.

use std::ffi::{CStr, c_char};
use std::ptr::null_mut;

use rustnet::{Error, ErrorKind, Result};

pub use self::bindings::*;

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings {
    include!(concat!(env!("OUT_DIR"), "/libfabric.rs"));
}

/// `call!(object.table.function(..))` calls through one of an object's tables.
macro_rules! call {
    ($object:ident.$($table:ident).+($($argument:expr),*)) => {
        call!(@split $object [] $($table)+ ($($argument),*))
    };
    (@split $object:ident [$($table:ident)+] $function:ident ($($argument:expr),*)) => {
        (*(*$object)$(.$table)+).$function.unwrap()($object.cast() $(, $argument)*) as isize
    };
    (@split $object:ident [$($table:ident)*] $next:ident $($rest:tt)+) => {
        call!(@split $object [$($table)* $next] $($rest)+)
    };
}
pub(crate) use call;

/// # Safety
/// `text` is null or a C string.
pub unsafe fn text(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
    text.unwrap_or_default().to_string_lossy().into()
}

/// The result of the libfabric function `name`.
pub fn check(name: &str, code: isize) -> Result<usize> {
    code.try_into().map_err(|_| {
        // SAFETY: it has a static string for any code.
        let cause = unsafe { text(fi_strerror(-code as i32)) };
        Error::new(ErrorKind::System, format_args!("{name}: {cause}"))
    })
}

/// Likewise, with false for "try again".
pub fn posted(name: &str, code: isize) -> Result<bool> {
    match code == -(FI_EAGAIN as isize) {
        true => Ok(false),
        false => check(name, code).map(|_| true),
    }
}

/// A libfabric object, which is closed when this is dropped.
pub struct Owned<T>(pub *mut T);

// SAFETY: every domain is opened with FI_THREAD_SAFE.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Keeps what the function `name` makes.
    pub fn new(name: &str, make: impl FnOnce(*mut *mut T) -> isize) -> Result<Self> {
        let mut object = null_mut();
        check(name, make(&mut object)).map(|_| Self(object))
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        let object = self.0.cast::<fid>();
        // SAFETY: every object starts with a `fid`, and this one is open.
        let _ = unsafe { call!(object.ops.close()) };
    }
}

/// A list of `fi_info`.
pub struct Info(pub *mut fi_info);

// SAFETY: it is plain data, and only read once it is shared.
unsafe impl Send for Info {}
// SAFETY: as above.
unsafe impl Sync for Info {}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: libfabric allocated it, and it is freed once.
        unsafe { fi_freeinfo(self.0) }
    }
}
