//! The suite on NCCL's built-in transport, and on every table that we export.

use crate::{Report, check, libnccl, machine};

#[test]
fn the_built_in_socket_passes_everything_required() {
    let Some(library) = libnccl() else { return };
    let _machine = machine();
    let mut command = check("--required --max-size 16M --time-scale 4 -j4");
    let report = Report::of(command.arg(format!("socket:{}", library.display())));
    assert_eq!(report.plugin, "Socket");
    report.assert_passed(&["group/", "devices/fused", "gin/"]);
}
